"""Reach a running server over TCP, and say what is wrong when that fails."""

import contextlib
import hashlib
import os
import socket
from collections.abc import Iterator

from kcoral_jupyter import home
from kcoral_jupyter.client.frontend import Asker
from kcoral_jupyter.errors import ConnectError, TokenError
from kcoral_jupyter.hosts.launchers.address import Address, Scheme
from kcoral_jupyter.hosts.launchers.base import Launcher, NoServer
from kcoral_jupyter.link.tokens import Token

DEFAULT_PORT = 8000
_TIMEOUT = 3
_PROMPTS = 3


class Tcp(Launcher):
    """A server that is running already, and needs a token."""

    scheme = Scheme("tcp://host:port", default_port=DEFAULT_PORT)

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        key = hashlib.sha256(str(address).encode()).hexdigest()[:32]
        self._remembered = home.folder("client", "tokens", f"{key}.json")
        self._typed: Token | None = None

    def endpoint(self) -> str:
        """ZeroMQ would retry in silence, so a plain socket goes first to learn the reason."""
        with self._open() as probe:
            host, port, *_ = probe.getpeername()
            if problem := self._identify(probe):
                raise problem
        return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"

    def tokens(self, asker: Asker) -> Iterator[Token | None]:
        url = self.address
        get_one = "Get one with `kcoral-jupyter token create NAME` on the server's machine"
        refused = f"The server at {url} refused the token {{}}: it is wrong or revoked. {get_one}."
        if text := os.environ.get("KCORAL_TOKEN", "").strip():
            yield Token.parse(text, "KCORAL_TOKEN")
            raise TokenError(refused.format("in KCORAL_TOKEN"))
        remembered = home.load(self._remembered, "token")
        if remembered:
            yield Token.parse(remembered["token"], str(self._remembered))
        if own := home.load(home.folder("server", "operator.json"), "token"):
            yield Token.parse(own["token"], "The token of this machine's server")
        if problem := self.diagnose():
            raise problem
        if asker.can_ask:
            preface = "The saved token was refused. " if remembered else ""
            for _ in range(_PROMPTS):
                typed = asker.ask(f"{preface}Token for {url}: ", password=True)
                try:
                    self._typed = Token.parse(typed, "What you entered")
                except TokenError as mistyped:
                    if not typed.strip():
                        raise
                    error = mistyped
                    preface = "That token is mistyped or cut short. "
                else:
                    yield self._typed
                    error = TokenError(refused.format("that you entered"))
                    preface = "That token is wrong or revoked. "
            raise error
        if remembered:
            raise TokenError(refused.format("that was saved for it"))
        raise TokenError(
            f"A token is needed for {url}, and none is set. {get_one}, and put it in KCORAL_TOKEN."
        )

    def accepted(self, token: Token | None) -> None:
        if token and token is self._typed:
            home.store(self._remembered, {"url": str(self.address), "token": token.reveal()})

    def diagnose(self) -> ConnectError | None:
        with self._open() as probe:
            return self._identify(probe)

    def stopped(self, session: str) -> str:
        return (
            f"{super().stopped(session)} If only a port forward has, the session may still be "
            f"running: restore it, and run `%kcoral_connect {self.address} --attach {session}`."
        )

    def _identify(self, probe: socket.socket) -> ConnectError | None:
        """An error, unless ZeroMQ is listening. That speaks first; an HTTP server must be asked."""
        answer = b""
        with contextlib.suppress(OSError):
            try:
                probe.settimeout(1)
                answer = probe.recv(16)
            except TimeoutError:
                probe.settimeout(_TIMEOUT)
                probe.sendall(b"HEAD / HTTP/1.0\r\n\r\n")
                answer = probe.recv(16)
        if answer.startswith(b"\xff"):
            return None
        what = "An HTTP server answers" if answer.startswith(b"HTTP") else "Something else answers"
        return ConnectError(
            f"{what if answer else 'Nothing answers'} at {self.address}, not a kcoral-jupyter "
            "server. Check the port, or start one there with `kcoral-jupyter server`."
        )

    def _open(self) -> socket.socket:
        url = self.address
        try:
            return socket.create_connection((url.host, url.port or 0), _TIMEOUT)
        except ConnectionRefusedError:
            raise NoServer(
                f"Cannot reach {url}: nothing is listening on that port. Start `kcoral-jupyter "
                "server` there, with `--host 0.0.0.0` if it is another machine."
            ) from None
        except (socket.gaierror, UnicodeError):
            why = f"the name {url.host} is not known. Check its spelling"
        except OSError as error:
            cause = error.strerror or "no answer"
            why = f"{cause}. Check the address, the network and any firewall"
        raise ConnectError(f"Cannot reach {url}: {why}.")
