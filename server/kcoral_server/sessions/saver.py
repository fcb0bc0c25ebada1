"""Have a session's worker write saves, one at a time."""

import enum
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from kcoral_jupyter.link.packets import Body, Frames, Save, Saved
from kcoral_server import logs
from kcoral_server.backends.base import Allocation

_FIRST_RETRY = 2
_LAST_RETRY = 600
_CURRENT_FOR = 3  # A thread may change values while no cell runs.


class Kind(enum.Enum):
    """What a `Saver` may be asked for."""

    BACKUP = enum.auto()
    """It is whole or fails, and the worker goes on."""
    FINAL = enum.auto()
    """It has all that fits on the disk, and the next worker restores it."""
    WRITTEN = enum.auto()
    """A backup that the client has had the worker write, and that only needs to be kept."""


@dataclass(eq=False)
class _Request:
    """A save that has been asked for, and who gets the report."""

    kind: Kind
    then: Callable[[Saved], None]


@dataclass
class Saver:
    """Asks for backups and for the final save, and knows whether the last backup is current.

    `_last_used` gives the time when the worker last had something to do.
    """

    _session: str
    _send: Callable[[Body, Frames], None]
    _allocation: Allocation
    _last_used: Callable[[], float]
    failures: int = 0
    """How many backups in a row have failed."""
    _requests: deque[_Request] = field(default_factory=deque)
    _began: float = -math.inf
    """When the latest save began."""
    _saved_as_of: float = -math.inf
    """When the last good backup began."""
    _saved_at: float = -math.inf
    _retry_at: float = -math.inf

    @property
    def is_current(self) -> bool:
        """Whether a backup has just been made, and the worker has done nothing since it began."""
        is_recent = time.monotonic() - self._saved_at < _CURRENT_FOR
        return is_recent and self._saved_as_of >= self._last_used()

    @property
    def is_ready(self) -> bool:
        """Whether no save is under way, and none has failed lately."""
        return not self._requests and time.monotonic() >= self._retry_at

    @property
    def saving_for(self) -> float:
        """The seconds that the save under way has taken, or else 0."""
        return time.monotonic() - self._began if self._requests else 0

    def save(self, kind: Kind, then: Callable[[Saved], None]) -> None:
        """Ask for a save, and give `then` the report, unless the worker dies first."""
        self._requests.append(_Request(kind, then))
        if len(self._requests) == 1:
            self._begin()

    def on_report(self, report: Saved) -> None:
        if not self._requests:
            return
        request = self._requests[0]

        def finish(failure: str) -> None:
            if request in self._requests:
                self._finish(replace(report, failure=failure))

        is_nothing_new = request.kind is Kind.BACKUP and not report.size
        if request.kind is Kind.FINAL or report.failure or is_nothing_new:
            finish(report.failure)
        else:
            self._allocation.keep_backups(finish)

    def on_exit(self) -> None:
        self._requests.clear()
        self._saved_as_of = -math.inf

    def _begin(self) -> None:
        self._began = time.monotonic()
        kind = self._requests[0].kind
        if kind is Kind.WRITTEN:
            self.on_report(Saved())
        else:
            self._send(Save(kind is Kind.FINAL, self.is_current), ())

    def _finish(self, report: Saved) -> None:
        request = self._requests.popleft()
        if report.failure:
            logs.event("save failed", session=self._session, reason=report.failure)
            self._retry_at = time.monotonic() + min(_FIRST_RETRY << self.failures, _LAST_RETRY)
            self.failures += 1
        else:
            logs.event("saved", quiet=True, session=self._session, size=report.size)
            self._saved_as_of = self._began if request.kind is Kind.BACKUP else -math.inf
            self._saved_at = time.monotonic()
            self.failures = 0
        if self._requests:
            self._begin()
        request.then(report)
