"""A server's address, and the rules that a URL scheme sets for one."""

from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.syntax import options


class Scheme(NamedTuple):
    """What a URL of one scheme may hold, and what kind of server is behind it.

    Each launcher declares its own, as `Launcher.scheme`.
    """

    form: str = ""
    """How the URL is written, for error messages."""
    options: tuple[str, ...] = ()
    """The options that the URL takes, each as a flag and as a key of the query."""
    default_port: int | None = None
    needs_host: bool = True
    logs_in: bool = False
    """Whether the URL names a login, so that it may have a user, and its host may be an alias."""
    is_embedded: bool = False
    """Whether the server is a child of this process. Such a URL is the scheme's name alone."""
    is_batch: bool = False
    """Whether each session is a job that a scheduler has to start."""


@dataclass(frozen=True)
class Address:
    """A server's URL, parsed. The fields from `python` to `home` are `options.HOST_OPTIONS`."""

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
    schemes: Mapping[str, Scheme] = field(default_factory=dict, compare=False, repr=False)
    """All schemes, by name. The parser hands them over, since the launchers import this module."""

    def __str__(self) -> str:
        if self.is_embedded:
            return self.scheme
        user = f"{self.user}@" if self.user else ""
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = f":{self.port}" if self.port else ""
        return f"{self.scheme}://{user}{host}{port}"

    @property
    def is_embedded(self) -> bool:
        """Whether the server starts and ends with this process."""
        return self._rules.is_embedded

    @property
    def is_batch(self) -> bool:
        """Whether a session is a scheduler's job. It holds its own GPUs, for a fixed time."""
        return self._rules.is_batch

    @property
    def may_set_up_host(self) -> bool:
        """Whether connecting may make a private environment, from the notebook's packages."""
        return "python" in self._rules.options and not self.python

    @property
    def with_query(self) -> str:
        """The URL from which `url.parse` gives this address again, options included."""
        query = {name: value for name in self._rules.options if (value := getattr(self, name))}
        return f"{self}?{urlencode(query, True, '/~:', quote_via=quote)}".removesuffix("?")

    def with_options(self, pairs: Iterable[tuple[str, str]]) -> "Address":
        """This address with more options. An option that is a tuple gains the new value."""
        changes: dict[str, Any] = {}
        for name, value in pairs:
            flag = f"--{name.replace('_', '-')}"
            if name not in self._rules.options:
                takers = (f"{key}://" for key, each in self.schemes.items() if name in each.options)
                raise UsageError(f"{flag} is only for a URL with {' or '.join(takers)}.")
            try:
                value = options.HOST_OPTIONS[name](value)
            except ArgumentTypeError as error:
                raise UsageError(f"{flag}: {error}") from None
            old = changes.get(name, getattr(self, name))
            if isinstance(old, tuple):
                changes[name] = tuple(dict.fromkeys([*old, value]))
            elif name == "slurm" and name in changes:
                changes[name] = f"{old} {value}"
            else:
                changes[name] = value
        return replace(self, **changes)

    def with_flags(self, args: Namespace) -> "Address":
        """This address, with the flags of `options.add_host_options` that `args` has."""
        pairs = ((name, each) for name in options.HOST_OPTIONS for each in getattr(args, name, ()))
        return self.with_options(pairs)

    @property
    def _rules(self) -> Scheme:
        return self.schemes.get(self.scheme, Scheme())
