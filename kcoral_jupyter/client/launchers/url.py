"""The URLs that name a server."""

import os
import re
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from kcoral_jupyter.client.launchers import ssh_line
from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.syntax import options
from kcoral_jupyter.wire.tokens import HTTP_PREFIX

DEFAULT_PORT = 8000
_HOST = re.compile(r"\w[\w.-]*|[0-9a-f:.]+(%\w+)?")
_USER = re.compile(r"\w[\w.@\\-]*")
_FORMS = "Use local, tcp://host:port, ssh://[user@]host[:port] or slurm://[user@]login-node."
_ON_A_HOST = ("ssh", "slurm")
_SCHEMES_OF = {
    "python": _ON_A_HOST,
    "home": _ON_A_HOST,
    "index_url": _ON_A_HOST,
    "extra_index_url": _ON_A_HOST,
    "find_links": _ON_A_HOST,
    "slurm": ("slurm",),
    "setup": ("slurm",),
    "idle": ("slurm",),
}
"""Each option of an address, and the schemes that have it. It is a flag, and a key of the query."""


@dataclass(frozen=True)
class Address:
    """A server's URL, parsed. The fields from `python` on are options, as in `_SCHEMES_OF`."""

    scheme: str
    host: str = ""
    port: int | None = None
    user: str = ""
    python: str = ""
    index_url: str = ""
    extra_index_url: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    slurm: str = ""
    setup: tuple[str, ...] = ()
    idle: str = ""
    home: str = ""

    def __str__(self) -> str:
        if self.scheme == "local":
            return "local"
        user = f"{self.user}@" if self.user else ""
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = f":{self.port}" if self.port else ""
        return f"{self.scheme}://{user}{host}{port}"

    @property
    def with_query(self) -> str:
        """The URL from which `parse` gives all of this again."""
        query = {name: value for name in _SCHEMES_OF if (value := getattr(self, name))}
        return f"{self}?{urlencode(query, True, '/~:', quote_via=quote)}".removesuffix("?")

    def with_options(self, pairs: Iterable[tuple[str, str]]) -> "Address":
        """This address with more options. Those that are tuples are added to."""
        changes: dict[str, Any] = {}
        for name, value in pairs:
            flag = f"--{name.replace('_', '-')}"
            if self.scheme not in _SCHEMES_OF[name]:
                schemes = " or ".join(f"{each}://" for each in _SCHEMES_OF[name])
                raise UsageError(f"{flag} is only for a URL with {schemes}.")
            try:
                value = options.HOST_OPTIONS[name](value)
            except ArgumentTypeError as error:
                raise UsageError(f"{flag}: {error}") from None
            old = changes.get(name, getattr(self, name))
            if isinstance(old, tuple):
                changes[name] = tuple(dict.fromkeys([*old, value]))
            else:
                changes[name] = f"{old} {value}" if name == "slurm" and name in changes else value
        return replace(self, **changes)

    def with_flags(self, args: Namespace) -> "Address":
        """This address, with those flags of `options.add_host_options` that `args` has."""
        given = vars(args)
        return self.with_options((name, v) for name in _SCHEMES_OF for v in given.get(name, ()))


def default() -> Address:
    return parse(os.environ.get("KCORAL_URL", "").strip() or "local")


def parse(url: str) -> Address:
    text = url.strip().strip("'\"").strip()
    if text.lower() == "local":
        return Address("local")
    if HTTP_PREFIX in text.lower():
        raise UsageError(
            "This URL, or KCORAL_URL, has a key for stock KCoral's clients. Here, use the server's "
            "tcp://host:port and a token. Revoke the key if a notebook with it was shared."
        )
    if "kcoral1_" in text.lower():
        raise UsageError(
            "A token does not belong in a URL or a notebook. Set KCORAL_TOKEN, or connect without "
            "it and be asked. Revoke this one if the notebook was shared."
        )
    ssh_line.refuse(text)

    def malformed(why: str) -> UsageError:
        return UsageError(f"{text!r} is not a server's URL: {why}. {_FORMS}")

    try:
        parts = urlsplit(text if "://" in text else f"tcp://{text}")
        port, host = parts.port, parts.hostname or ""
    except ValueError:
        raise malformed("its host or port is malformed") from None
    if parts.password is not None:
        raise UsageError(f"A server's URL cannot hold a password. {_FORMS}")
    scheme = "tcp" if parts.scheme == "http" else parts.scheme
    query = parse_qsl(parts.query)
    if scheme not in ("tcp", *_ON_A_HOST):
        raise malformed(f"{scheme}:// is not supported")
    if not (_HOST.fullmatch(host) or (scheme == "slurm" and not parts.netloc)):
        raise malformed("its host is missing or malformed")
    if port == 0:
        raise malformed("its port is 0")
    user = unquote(parts.username or "")
    has_unknown = any(scheme not in _SCHEMES_OF.get(name, ()) for name, _ in query)
    if parts.path.strip("/") or parts.fragment or has_unknown or (scheme == "tcp" and user):
        raise malformed("it has more than a host and a port")
    if scheme == "tcp":
        return Address(scheme, host, port or DEFAULT_PORT)
    if user and not _USER.fullmatch(user):
        raise malformed("its user name is malformed")
    at = parts.netloc.lower().rindex(host)  # An alias in ssh's config keeps its letter case.
    return Address(scheme, parts.netloc[at : at + len(host)], port, user).with_options(query)
