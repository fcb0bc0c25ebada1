"""Who may connect. The server keeps only public keys, one file each, and reads them every time.

The files are written to `server/tokens/`. They also count in `server/` itself, beside the server's
key, since a Kubernetes Secret is mounted as one flat folder.

A key for HTTP stands for a token whose secret is the key's hash. So it is stored as any token is,
while neither its file nor another token's secret gives a key that works.
"""

import datetime
import hashlib
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

from kcoral_jupyter import home
from kcoral_jupyter.errors import ConnectError, KCoralError, UsageError
from kcoral_jupyter.link.admin import TOP_PRIORITY
from kcoral_jupyter.link.tokens import HTTP_PREFIX, Token, fingerprint
from kcoral_server.message_socket import MessageSocket

OPERATOR = "(operator)"
DEFAULT_WORKSPACE = "default"
_NAME = re.compile(r"\w[\w .@+'-]{0,63}")
_TOKEN_FILE = "[0-9a-f]" * 64 + ".json"
_OPTIONAL_FIELDS = "workspace", "max_priority", "suffix", "expires", "is_http"
_LATEST_DATE = 2e11  # `datetime` ends with the year 9999.
_LONGEST_LIFE = 36_500 * 86_400


class TokenExpired(ConnectError):
    """A token is past its date. This is no `TokenError`, whose words a client would replace."""


@dataclass(frozen=True)
class User:
    """Who a token belongs to, and what it allows. `path` is its file, which the operator lacks."""

    name: str
    created: str = ""
    path: Path | None = None
    workspace: str = DEFAULT_WORKSPACE
    max_priority: int = TOP_PRIORITY
    suffix: str = ""
    """What tells this token from earlier ones of its name. Those of release 0.1.0 have none."""
    expires: float | None = None
    """When the token stops working, as `time.time` counts."""
    is_http: bool = False

    @property
    def owner(self) -> str:
        """What the user's sessions and folders are kept under."""
        return f"{self.name}#{self.suffix}" if self.suffix else self.name

    @property
    def is_expired(self) -> bool:
        return self.expires is not None and time.time() >= self.expires

    @property
    def is_revoked(self) -> bool:
        return self.path is not None and not self.path.exists()

    def may_use(self, owner: str) -> bool:
        """Whether the user may attach to or end a session of `owner`."""
        return self.owner in (owner, OPERATOR)

    def may_see(self, workspace: str) -> bool:
        """Whether the user may list the sessions of `workspace`."""
        return self.name == OPERATOR or workspace == self.workspace


class Keyring:
    """The server's key and its users' tokens, on disk. The first use creates the key."""

    def __init__(self) -> None:
        self._tokens = home.folder("server", "tokens")
        self._folders = self._tokens, self._tokens.parent
        self.secret_key = _load_or_store(
            "key.json", "secret_key", zmq.curve_keypair()[1].decode()
        ).encode()
        fresh = Token(zmq.curve_public(self.secret_key), zmq.curve_keypair()[1])
        kept = Token.parse(
            _load_or_store("operator.json", "token", fresh.reveal()), "operator.json"
        )
        self.operator = Token(fresh.server_key, kept.secret_key)
        """The token of the server's own user, which their notebooks on this machine find."""
        if kept != self.operator:
            home.store(home.folder("server", "operator.json"), {"token": self.operator.reveal()})

    def create(
        self, name: str, workspace: str, max_priority: int, life: float | None, is_http: bool
    ) -> str:
        """Make a token or a key for HTTP, store its public half, and return the secret.

        With a `life`, it expires after that many seconds.
        """
        name = _validate_name(name, "token")
        workspace = workspace_name(workspace)
        if self._named(name):
            raise UsageError(
                f"There is already a token named {name}, though it may have expired. Choose "
                "another name, or revoke it first."
            )
        if life and life > _LONGEST_LIFE:
            raise UsageError("--expires is over 100 years. Leave it out, and the token never does.")
        if is_http:
            secret = HTTP_PREFIX + secrets.token_hex(32)
            token = self.token_for(secret)
        else:
            token = Token(self.operator.server_key, zmq.curve_keypair()[1])
            secret = token.reveal()
        now = time.time()
        fields = {
            "name": name,
            "created": local_time(now),
            "suffix": secrets.token_hex(4),
            "workspace": workspace,
            "max_priority": max_priority,
            "expires": now + life if life else None,
            "is_http": is_http,
        }
        home.store(self._tokens / f"{fingerprint(token.public_key)}.json", fields)
        return secret

    def token_for(self, http_key: str) -> Token:
        """The token that a key for HTTP stands for. `user` says whether it was ever issued."""
        secret = hashlib.sha256(http_key.encode(errors="replace")).digest()
        return Token(self.operator.server_key, z85.encode(secret))

    def revoke(self, name: str) -> None:
        users = self._named(name.strip())
        if not users:
            raise UsageError(f"There is no token named {name}. See `kcoral-jupyter token list`.")
        for user in users:
            assert user.path
            try:
                user.path.unlink(missing_ok=True)
            except OSError as error:
                raise KCoralError(
                    f"Cannot revoke the token of {user.name}: {user.path}: {error.strerror}. "
                    "If the keys come from a Secret, revoke it where that is made."
                ) from None

    def users(self) -> list[User]:
        """Everyone who has a token, in order of name."""
        paths = (path for folder in self._folders for path in folder.glob(_TOKEN_FILE))
        found = filter(None, map(_read, paths))
        return sorted(found, key=lambda user: user.name.casefold())

    def user(self, key: str) -> User | None:
        """The user whose public key has this fingerprint, if any. Raises `TokenExpired`."""
        if key == fingerprint(self.operator.public_key):
            return User(OPERATOR)
        found = (_read(folder / f"{key}.json") for folder in self._folders)
        try:
            user = next(filter(None, found), None)
        except KCoralError:
            return None
        if user and user.expires and user.is_expired:
            what = "key" if user.is_http else "token"
            then = "" if user.is_http else ", and put it in KCORAL_TOKEN"
            raise TokenExpired(
                f"The {what} of {user.name} expired at {local_time(user.expires)}. Ask the "
                f"server's operator for a new one{then}."
            )
        return user

    def _named(self, name: str) -> list[User]:
        return [user for user in self.users() if user.name.casefold() == name.casefold()]


def authenticate(
    socket: "zmq.Socket[Any]", secret_key: bytes, is_allowed: Callable[[str, str], bool]
) -> MessageSocket:
    """Encrypt a listening socket with CURVE, and answer ZeroMQ's requests (ZAP) to admit peers.

    Without ZAP, libzmq admits anyone who knows the socket's public key. `is_allowed` gets the
    fingerprint of a peer's key, and the peer's address. That fingerprint is then the `User-Id` of
    the peer's messages. Returns the socket on which the requests arrive.
    """

    def answer(frames: list[memoryview]) -> None:
        version, request, _, address, _, mechanism, *keys = map(bytes, frames)
        key = fingerprint(z85.encode(keys[0])) if mechanism == b"CURVE" else ""
        try:
            status = b"200" if is_allowed(key, address.decode(errors="replace")) else b"400"
        except TokenExpired:  # ZAP cannot give a reason. `Keyring.user` refuses the first packet.
            status = b"200"
        requests.send([version, request, status, b"", key.encode(), b""])

    requests = MessageSocket(socket.context.socket(zmq.REP), answer)
    requests.raw.bind("inproc://zeromq.zap.01")
    socket.curve_server = True
    socket.curve_secretkey = secret_key
    socket.zap_domain = b"kcoral"
    return requests


def _read(path: Path) -> User | None:
    fields = home.load(path, "name", "created")
    if not fields:
        return None
    rest = {key: fields[key] for key in _OPTIONAL_FIELDS if key in fields}
    return User(fields["name"], fields["created"], path, **rest)


def local_time(stamp: float) -> str:
    """A `time.time` in ISO 8601, to the second and with this machine's offset."""
    local = datetime.datetime.fromtimestamp(min(stamp, _LATEST_DATE)).astimezone()
    return local.isoformat(timespec="seconds")


def owner_name(owner: str) -> str:
    """The token's name in a `User.owner`."""
    return owner.partition("#")[0]


def workspace_name(text: str) -> str:
    """Check a workspace's name, and put it in lower case."""
    return _validate_name(text, "workspace").lower()


def _validate_name(name: str, what: str) -> str:
    if not _NAME.fullmatch(name := name.strip()):
        raise UsageError(
            f"{name!r} cannot name a {what}. Use up to 64 letters, digits, spaces and .@+'-_"
        )
    return name


def _load_or_store(name: str, field: str, fresh: str) -> str:
    """Read a field of one of the server's files, storing `fresh` first if there is no file."""
    path = home.folder("server", name)
    while not (fields := home.load(path, field)):
        home.store(path, {field: fresh}, replace=False)
    return str(fields[field])
