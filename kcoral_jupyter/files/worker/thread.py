"""The worker's thread for files, which works while the main thread runs a cell."""

import contextlib
import threading
import time
from collections.abc import Callable

from kcoral_jupyter.files import access_hook

_OFFER_EVERY = 1.0
_LONGEST_PAUSE = 60.0


def start(offer_changes: Callable[[], None]) -> None:
    """Call `offer_changes` about once a second, for as long as the process lives."""

    def run() -> None:
        pause = _OFFER_EVERY / 4
        with access_hook.suspended():
            while True:
                time.sleep(pause)
                began = time.monotonic()
                with contextlib.suppress(Exception):  # The cell's last report makes up for it.
                    offer_changes()
                # On a slow link, a growing log takes a tenth of the time at most.
                pause = max(min(10 * (time.monotonic() - began), _LONGEST_PAUSE), _OFFER_EVERY)

    threading.Thread(target=run, name="kcoral files", daemon=True).start()
