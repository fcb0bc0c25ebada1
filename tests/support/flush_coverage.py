"""Have a measured process write its coverage as it goes, since a worker ends by SIGKILL.

`make coverage` installs this in the environment, where each Python imports it as it starts.
"""

import _thread
import contextlib
import os
import sys
import time

_EVERY = 0.2
_flushing = _thread.allocate_lock()


def _flush_for_ever(measurement):
    while True:
        time.sleep(_EVERY)
        # `save` would also search all of the source for files that have not run.
        with _flushing, contextlib.suppress(Exception):  # A sandbox has no place to write.
            measurement._collector.flush_data()


def _start():
    """`threading` does not list this thread, so the product cannot take it for a cell's."""
    if measurement := sys.modules["coverage"].Coverage.current():
        _thread.start_new_thread(_flush_for_ever, (measurement,))


if "coverage" in sys.modules:
    _start()
    # A fork in the midst of a flush would leave the child with locks that nobody releases.
    os.register_at_fork(
        before=_flushing.acquire,
        after_in_parent=_flushing.release,
        after_in_child=_flushing.release,
    )
    os.register_at_fork(after_in_child=_start)
