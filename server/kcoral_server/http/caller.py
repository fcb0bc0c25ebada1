"""Who has sent a request, by its key, and the way to the server in their name."""

import base64
import contextlib
from collections.abc import Iterator

from kcoral_jupyter.client import connect
from kcoral_jupyter.client.frontend import Asker, Terminal
from kcoral_jupyter.errors import TokenError
from kcoral_jupyter.hosts.launchers import url
from kcoral_jupyter.hosts.launchers.base import Launcher
from kcoral_jupyter.link.admin import AdminRequest, ServerInfo
from kcoral_jupyter.link.tokens import Token, fingerprint
from kcoral_server.tokens import Keyring, TokenExpired, User

_GET_ONE = "Get one with `kcoral-jupyter token create NAME --http` on the server's machine"


class Caller(Launcher):
    """Reaches the server at `endpoint` with the token that a request's key stands for.

    The constructor raises `TokenError` unless the `Authorization` header has a key that works.
    """

    def __init__(self, endpoint: str, keyring: Keyring, authorization: str) -> None:
        super().__init__(url.parse(endpoint))
        if not (key := _key_in(authorization)):
            raise TokenError(
                f"This server needs a key. {_GET_ONE}, and put it in the URL, as "
                "http://any:KEY@host:port, or in the header `Authorization: Bearer KEY`."
            )
        self._endpoint = endpoint
        self._keyring = keyring
        self._token = keyring.token_for(key)
        self.user = self.check_key()

    def check_key(self) -> User:
        """The key's user. Raises `TokenError` if it has stopped working, or never did."""
        try:
            user = self._keyring.user(fingerprint(self._token.public_key))
        except TokenExpired as error:
            raise TokenError(str(error)) from None
        if user is None:
            raise TokenError(
                f"The key is wrong or revoked, or is a token for notebooks. {_GET_ONE}."
            )
        return user

    def ask(self, request: AdminRequest) -> ServerInfo:
        return connect.send_admin_request(self, request, Terminal())

    def endpoint(self) -> str:
        return self._endpoint

    def tokens(self, asker: Asker) -> Iterator[Token | None]:
        yield self._token


def _key_in(authorization: str) -> str:
    """The key in a Bearer header, or in a Basic one: its password, or else its user name."""
    scheme, _, credentials = authorization.strip().partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            name, _, password = base64.b64decode(credentials).decode().partition(":")
            return (password or name).strip()
    return credentials.strip() if scheme.lower() == "bearer" else ""
