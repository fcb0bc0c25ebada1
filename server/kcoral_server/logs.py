"""Events: a JSON line each in a rotating file, and a readable line on the console."""

import datetime
import json
import logging
import logging.handlers
import time
from collections import deque
from pathlib import Path

from kcoral_jupyter import home
from kcoral_jupyter.errors import UsageError

_log = logging.getLogger("kcoral_server")
_deferred: deque[tuple[str, dict[str, object]]] = deque()


def event(name: str, /, *, quiet: bool = False, **fields: object) -> None:
    """Log an event. A `quiet` one goes to the file only."""
    flush()
    _log.log(logging.DEBUG if quiet else logging.INFO, name, extra={"fields": fields})


def internal_error(error: BaseException | None = None) -> None:
    """Log a fault of ours with its traceback: `error`, or else the one that is being handled."""
    _log.error("internal error", exc_info=error or True)


def later(name: str, /, **fields: object) -> None:
    """Log a quiet event at the next `flush`, so that a running cell is not held up for it."""
    _deferred.append((name, {"fields": fields, "when": time.time()}))


def flush() -> None:
    """Write the events that `later` has deferred."""
    while _deferred:
        name, extra = _deferred.popleft()
        _log.debug(name, extra=extra)


def start(folder: Path, *, console: bool) -> None:
    """Begin logging to `server.jsonl` in `folder`, and to standard error if `console`."""
    try:
        path = home.make_private(folder) / "server.jsonl"
        file = logging.handlers.RotatingFileHandler(path, "a", 10 << 20, 5, "utf-8")
    except OSError as error:
        raise UsageError(f"Cannot log to {folder}: {error.strerror}. Set --log-dir.") from None
    file.setFormatter(_Json())
    _log.addHandler(file)
    _log.setLevel(logging.DEBUG)
    if console:
        screen = logging.StreamHandler()
        screen.setFormatter(_Readable())
        screen.setLevel(logging.INFO)
        _log.addHandler(screen)


class _Json(logging.Formatter):
    """Formats an event as a line of the log file."""

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.datetime.fromtimestamp(
            getattr(record, "when", record.created), datetime.timezone.utc
        )
        line = {"format": home.FORMAT, "time": when.isoformat(), "event": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}), default=str)


class _Readable(logging.Formatter):
    """Formats an event for the console."""

    def format(self, record: logging.LogRecord) -> str:
        """Values are quoted, so that a user's text cannot pass for a line or a terminal code."""
        fields = (f"{k}={v!r}" for k, v in getattr(record, "fields", {}).items() if v != "")
        words = [self.formatTime(record, "%H:%M:%S"), record.getMessage(), *fields]
        trace = f"\n{self.formatException(record.exc_info)}" if record.exc_info else ""
        return " ".join(words) + trace
