"""The interface of a way to start or reach a server."""

from collections.abc import Iterator

from kcoral_jupyter.client.frontend import Asker, Console
from kcoral_jupyter.errors import ConnectError
from kcoral_jupyter.hosts.launchers.address import Address, Scheme
from kcoral_jupyter.link.packets import Ended, Hello
from kcoral_jupyter.link.tokens import Token


class NoServer(ConnectError):
    """The machine answers, and says that no server is there."""


class SessionOver(ConnectError):
    """The server has gone, and what it left behind says how the session ended."""

    def __init__(self, ended: Ended) -> None:
        super().__init__(ended.reason)
        self.ended = ended


class Launcher:
    """Starts or reaches the server at an address. There is one subclass for each URL scheme."""

    scheme = Scheme()
    same_folder = False
    """Whether the worker runs on this machine, in the notebook's own folder."""
    obstacle = ""
    """While the server cannot be reached until the user does something, what that is."""

    def __init__(self, address: Address) -> None:
        self.address = address

    @classmethod
    def start(cls, address: Address, console: Console, hello: Hello | None) -> "Launcher":
        """Make the launcher. A subclass that needs the console or the request overrides this."""
        return cls(address)

    def endpoint(self) -> str:
        """Where ZeroMQ can connect right now. This is asked before every attempt."""
        raise NotImplementedError

    def try_again(self) -> None:
        """Try at once, since a user is waiting. This may ask them to deal with the `obstacle`."""

    def tokens(self, asker: Asker) -> Iterator[Token | None]:
        """The tokens to try, in order. Raises when there are no more."""
        yield None

    def accepted(self, token: Token | None) -> None:
        """Take note that the server has accepted this token."""

    def diagnose(self) -> ConnectError | None:
        """After a failed handshake: what is wrong, if it is not the token."""
        return ConnectError(f"The server at {self.address} did not answer.")

    def stopped(self, session: str) -> str:
        """What to tell the user when the server has gone, with their session."""
        return f"The server at {self.address} has stopped."

    def close(self) -> None:
        """End whatever was started to reach the server."""
