"""The errors that users see. Each says what happened, to what, and what to do next."""

import builtins
from typing import Any

# IPython shows these in ways of its own, which would ignore the original's traceback.
_SPECIAL = (SyntaxError, getattr(builtins, "BaseExceptionGroup", SyntaxError))


class KCoralError(Exception):
    """Anything that stops kcoral-jupyter from doing what was asked."""

    # Scripts for stock KCoral read these and `message` from whatever they catch under this name.
    status_code: int | None = None
    kind: str | None = None
    request_id: str | None = None

    @property
    def message(self) -> str:
        return str(self)

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, whose frames would all be ours."""
        return [headline(type(self).__name__, str(self))]


class UsageError(KCoralError):
    """A magic or a command was given arguments that make no sense."""


class ConnectError(KCoralError):
    """The server cannot be reached, or will not open a session."""


class TokenError(ConnectError):
    """A token is missing, malformed, wrong or revoked."""

    status_code = 401


class RequestError(KCoralError):
    """A program was refused or cut short. `status_code` is the one that stock KCoral gives."""

    def __init__(
        self, message: str, status_code: int = 500, kind: str = "engine", request_id: str = ""
    ) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.kind = kind
        self.request_id = request_id or None


class ProtocolError(KCoralError):
    """The other end sent something that this version cannot read."""


class CannotMove(KCoralError):
    """A value or a file that a cell needs cannot be brought to where the cell runs."""


class WorkerDied(KCoralError):
    """The worker process is gone, with whatever only it held."""


class SessionEnded(WorkerDied):
    """The server no longer has the session."""


def headline(name: str, text: str) -> str:
    """The last line of a traceback, as IPython colours it."""
    return f"\x1b[31m{name}\x1b[39m: {text}"


def describe(error: BaseException) -> str:
    """One line for an error that may be ours or anyone's."""
    return str(error) if isinstance(error, KCoralError) else f"{type(error).__name__}: {error}"


def describe_for_peer(error: BaseException) -> str:
    """As `describe`, less the lone surrogates of odd file names, which no message can carry."""
    return describe(error).encode(errors="replace").decode()


def imitation(content: dict[str, Any], base: Any = None) -> BaseException:
    """Another process's error, from the content of Jupyter's `error` message.

    It has the original's name and traceback, and `except` of the same built-in type catches it.
    """
    name, text = content["ename"], content["evalue"]
    lines = content.get("traceback") or [headline(name, text)]
    if not base:
        base = getattr(builtins, name, None)
        is_ordinary = isinstance(base, type) and issubclass(base, Exception | KeyboardInterrupt)
        base = base if is_ordinary and not issubclass(base, _SPECIAL) else Exception
    body = {
        "__init__": BaseException.__init__,
        "__str__": lambda self: text,
        "_render_traceback_": lambda self: lines,
    }
    error: BaseException = type(name, (base,), body)(text)
    return error


def as_content(error: BaseException) -> dict[str, Any]:
    """The reverse of `imitation`, for an error whose frames are of no use to the user."""
    name = type(error).__name__
    render = getattr(error, "_render_traceback_", None)
    text = str(error) if render or isinstance(error, KeyboardInterrupt) else describe(error)
    lines = render() if render else [headline(name, text)]
    return {"ename": name, "evalue": text, "traceback": lines}
