"""The errors that users see. Each says what happened, to what, and what to do next."""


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
        self.status_code, self.kind, self.request_id = status_code, kind, request_id or None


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
