"""What a session needs from whoever is showing it: a shell with magics, or the proxy kernel."""

import contextlib
import getpass
import os
import sys
import time
import uuid
from collections import deque
from typing import Protocol

from kcoral_jupyter.display import notices
from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.wire.chunks import CHUNK
from kcoral_jupyter.wire.jupyter import Message


class Asker(Protocol):
    @property
    def can_ask(self) -> bool: ...

    def ask(self, prompt: str, password: bool) -> str: ...


class Terminal:
    @property
    def can_ask(self) -> bool:
        with contextlib.suppress(AttributeError, ValueError):
            return sys.stdin.isatty()
        return False

    def ask(self, prompt: str, password: bool) -> str:
        """In a kernel, these two are ipykernel's while a cell runs."""
        return getpass.getpass(prompt) if password else input(prompt)


class Frontend(Asker, Protocol):
    def show(self, message: Message) -> None:
        """Show an iopub message under the running cell."""

    def relay(self, channel: str, message: Message) -> None:
        """Deal with a message that is not the running cell's. This is on the link's thread."""

    def worker_lost(self) -> None:
        """Nothing that was asked of the worker will be answered. This is on the link's thread."""

    def notify(
        self, notice: Notice, display_id: str | None = None, update: bool = False
    ) -> None: ...


class LiveLine:
    """A notice that is rewritten in place."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._id: str | None = None

    def set(self, notice: Notice) -> None:
        is_new = self._id is None
        self._id = self._id or uuid.uuid4().hex
        self._frontend.notify(notice, self._id, update=not is_new)

    def finish(self, notice: Notice = notices.NOTHING) -> None:
        if self._id:
            self.set(notice)
        self._id = None


class ProgressBar:
    """Appears once a transfer has taken a second."""

    def __init__(self, frontend: Frontend) -> None:
        self._line = LiveLine(frontend)
        self._transfer = "", 0
        self._began = self._drawn = 0.0
        self._done = 0

    def __call__(self, verb: str, done: int, total: int) -> None:
        now = time.monotonic()
        if (verb, total) != self._transfer or done < self._done:
            self.finish()
            self._transfer, self._began = (verb, total), now
        self._done = done
        if total - done <= CHUNK:  # No credit comes for the last of it.
            self._line.finish()
        elif done > 0 and now - self._began > 1 and now - self._drawn > 0.2:
            self._drawn = now
            self._line.set(notices.progress(verb, done, total, done / (now - self._began)))

    def finish(self) -> None:
        self._line.finish()
        self._transfer = "", 0


class Pacer:
    """jupyter_server mutes a kernel that averages 1,000 messages or 1 MB a second over 3 s."""

    def __init__(self) -> None:
        self._applies = "JPY_SESSION_NAME" in os.environ
        self._recent: deque[tuple[float, int]] = deque()
        self._bytes = 0

    def delay(self, message: Message) -> float:
        """How long to wait before showing `message`, which is counted as shown by then."""
        if not self._applies:
            return 0
        size = (
            len(message.content["text"].encode(errors="replace")) if message.kind == "stream" else 0
        )
        when = now = time.monotonic()
        while self._recent and (
            self._recent[0][0] < when - 3.2
            or len(self._recent) > 2500
            or self._bytes + size > 2_500_000
        ):
            shown, old = self._recent.popleft()
            when, self._bytes = max(when, shown + 3.2), self._bytes - old
        self._recent.append((when, size))
        self._bytes += size
        return when - now
