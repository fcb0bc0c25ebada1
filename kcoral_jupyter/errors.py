"""The errors that users see. Each says what happened, to what, and what to do next."""


class KCoralError(Exception):
    """Anything that stops kcoral-jupyter from doing what was asked."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, whose frames would all be ours."""
        return [headline(type(self).__name__, str(self))]


class UsageError(KCoralError):
    """A magic or a command was given arguments that make no sense."""


class ConnectError(KCoralError):
    """The server cannot be reached, or will not open a session."""


class TokenError(ConnectError):
    """A token is missing, malformed, wrong or revoked."""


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
