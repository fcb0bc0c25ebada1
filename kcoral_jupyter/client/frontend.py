"""What a session needs from whoever is showing it: a shell with magics, or the proxy kernel."""

import contextlib
import getpass
import os
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from typing import Protocol

from kcoral_jupyter.display import notices
from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.link.blocking import Progress
from kcoral_jupyter.link.chunks import CHUNK
from kcoral_jupyter.link.jupyter import Message


class Asker(Protocol):
    """Something that can prompt the user, for a token or for a cell's `input()`."""

    @property
    def can_ask(self) -> bool: ...

    def ask(self, prompt: str, password: bool) -> str: ...


class Console(Asker, Protocol):
    """Something that can prompt the user, and show them our notices."""

    def notify(self, notice: Notice, display_id: str | None = None, update: bool = False) -> None:
        """Show a notice of ours. With `update`, it replaces the one with that `display_id`."""


class Terminal:
    """A `Console` that uses standard input and standard error."""

    def notify(self, notice: Notice, display_id: str | None = None, update: bool = False) -> None:
        if notice.text:
            print(notice.text, file=sys.stderr)

    @property
    def can_ask(self) -> bool:
        with contextlib.suppress(AttributeError, ValueError):
            return sys.stdin.isatty()
        return False

    def ask(self, prompt: str, password: bool) -> str:
        """While a cell runs, ipykernel replaces `getpass` and `input` with its own prompts."""
        return getpass.getpass(prompt) if password else input(prompt)


class Frontend(Console, Protocol):
    """Where a session shows the worker's output and its own notices."""

    def show(self, message: Message) -> None:
        """Show an iopub message under the running cell."""

    def forward(self, channel: str, message: Message) -> None:
        """Deal with a message that is not the running cell's, on the connection's thread."""

    def worker_lost(self) -> None:
        """Nothing that was asked of the worker will be answered. On the connection's thread."""


Sink = Callable[[Message], None]


class NotebookFrontend(Frontend, Protocol):
    """A `Frontend` that has cells."""

    @property
    def has_page(self) -> bool:
        """Whether what has been shown can be changed later, which in a terminal it cannot."""

    def pin(self) -> Sink:
        """What shows messages under the running cell, from any thread and after it has ended."""


class SplitFrontend:
    """A `Frontend` that puts a background cell's output under that cell, and not the running one.

    That is all output of the worker's, and the notices of the thread that follows the cell.
    """

    def __init__(self, frontend: NotebookFrontend) -> None:
        self._frontend = frontend
        self._sink: Sink | None = None
        self._thread: threading.Thread | None = None

    def split(self, thread: threading.Thread) -> None:
        """Have the running cell be the background one, until `rejoin`. `thread` follows it."""
        self._sink = self._frontend.pin()
        self._thread = thread

    def rejoin(self) -> None:
        self._sink = self._thread = None

    @property
    def can_ask(self) -> bool:
        return threading.current_thread() is not self._thread and self._frontend.can_ask

    def ask(self, prompt: str, password: bool) -> str:
        return self._frontend.ask(prompt, password)

    def forward(self, channel: str, message: Message) -> None:
        self._frontend.forward(channel, message)

    def worker_lost(self) -> None:
        self._frontend.worker_lost()

    def show(self, message: Message) -> None:
        (self._sink or self._frontend.show)(message)

    def notify(self, notice: Notice, display_id: str | None = None, update: bool = False) -> None:
        if self._sink and threading.current_thread() is self._thread:
            kind = "update_display_data" if update else "display_data"
            self._sink(Message.new(kind, notice.content(display_id)))
        else:
            self._frontend.notify(notice, display_id, update)


class LiveLine:
    """A notice that is rewritten in place."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._id: str | None = None

    @property
    def is_shown(self) -> bool:
        return self._id is not None

    def set(self, notice: Notice) -> None:
        is_new = self._id is None
        self._id = self._id or uuid.uuid4().hex
        self._console.notify(notice, self._id, update=not is_new)

    def finish(self, notice: Notice = notices.NOTHING) -> None:
        if self._id:
            self.set(notice)
        self._id = None


class ProgressBar:
    """A line that shows how far a transfer is, once that has taken a second."""

    def __init__(self, frontend: Console) -> None:
        self._line = LiveLine(frontend)
        self._began = self._drawn = 0.0
        self._last = Progress("", 0, 0)

    def update(self, progress: Progress) -> None:
        if progress == self._last:
            return
        verb, done, total = progress
        now = time.monotonic()
        if (verb, total) != (self._last.verb, self._last.total) or done < self._last.done:
            self.finish()
            self._began = now
        self._last = progress
        if total - done <= CHUNK:  # No credit comes for the last of it.
            self.finish()
        elif done > 0 and now - self._began > 1 and now - self._drawn > 0.2:
            self._drawn = now
            self._line.set(notices.progress(verb, done, total, done / (now - self._began)))

    def finish(self) -> None:
        self._line.finish()


class Pacer:
    """Slows a flood of output down to what jupyter_server passes on.

    It mutes a kernel that averages 1,000 messages or 1 MB a second over 3 s.
    """

    def __init__(self) -> None:
        self._applies = "JPY_SESSION_NAME" in os.environ
        self._recent: deque[tuple[float, int]] = deque()
        self._bytes = 0

    def delay(self, message: Message) -> float:
        """How long to wait before showing `message`, which is counted as shown by then."""
        if not self._applies:
            return 0
        size = len(message.content.get("text", "").encode(errors="replace"))
        when = now = time.monotonic()
        while self._recent and (
            self._recent[0][0] < when - 3.2
            or len(self._recent) > 2500
            or self._bytes + size > 2_500_000
        ):
            shown, old = self._recent.popleft()
            when = max(when, shown + 3.2)
            self._bytes -= old
        self._recent.append((when, size))
        self._bytes += size
        return when - now
