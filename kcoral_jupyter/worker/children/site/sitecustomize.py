"""Load `children.hooks` in a Python that has kcoral-jupyter, and then any other `sitecustomize`."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != here]
    ours = sys.modules.pop(__name__)
    # Any Python at all may get here, so the names in this function are all old ones.
    for module in ("kcoral_jupyter.worker.children.start_up", __name__):
        try:  # noqa: SIM105
            __import__(module)
        except ImportError:
            pass
    sys.modules.setdefault(__name__, ours)


_start()
