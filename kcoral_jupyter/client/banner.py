"""A session's banner, which is rewritten in place when the link or the GPU's load changes."""

import contextlib
import math
import threading
import time
import uuid
from dataclasses import replace

from kcoral_jupyter.client.frontend import NotebookFrontend, Sink
from kcoral_jupyter.display import status
from kcoral_jupyter.display.status import Facts, Link
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.link.packets import Usage

_READ_EVERY = 2.0


class LiveBanner:
    """A banner that hears of changes on the connection's thread. It ignores them until `show`."""

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex
        self._facts: Facts | None = None
        self._sink: Sink | None = None
        self._next_reading = math.inf
        self._has_read = False
        self._lock = threading.RLock()

    def show(self, facts: Facts, frontend: NotebookFrontend) -> None:
        frontend.notify(replace(status.banner(facts), banner_id=self._id))
        if frontend.has_page:
            self._sink = frontend.pin()
            self._facts = facts

    def set_link(self, link: Link) -> None:
        with self._lock:
            if self._facts and self._facts.link is not link:
                self._update(replace(self._facts, link=link, since=time.time()))

    def set_usage(self, usage: Usage) -> None:
        with self._lock:
            if self._facts and self._facts.load.gauges != usage.gauges:
                self._update(replace(self._facts, load=usage))

    def wants_usage(self, is_cell_running: bool, now: float) -> bool:
        """Whether to read the GPUs now: every few seconds of a cell, and once after a long one."""
        if not (is_cell_running and self._facts and self._facts.load.gauges):
            self._next_reading = math.inf
            had_read = self._has_read
            self._has_read = False
            return had_read
        if is_due := now >= self._next_reading:
            self._has_read = True
        if is_due or self._next_reading == math.inf:
            self._next_reading = now + _READ_EVERY
        return is_due

    def _update(self, facts: Facts) -> None:
        assert self._sink
        self._facts = facts
        with contextlib.suppress(Exception):  # At exit, the kernel's sockets may be closed.
            self._sink(Message.new("update_display_data", status.banner(facts).content(self._id)))
