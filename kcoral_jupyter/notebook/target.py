"""Where a notebook's sessions are opened."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from kcoral_jupyter.files.project import LocalProject
from kcoral_jupyter.hosts.launchers import url as urls
from kcoral_jupyter.hosts.launchers.address import Address
from kcoral_jupyter.link.packets import Hello


@dataclass
class Target:
    """Where a session is opened, on what terms, and with which folders."""

    url: Address
    hello: Hello
    project: LocalProject

    def change_terms(self, **changes: float) -> None:
        self.hello = replace(self.hello, terms=replace(self.hello.terms, **changes))


@dataclass
class Destination:
    """What the user has said about where cells are to go."""

    target: Target | None = None
    """Where the user last connected. No cell ever goes anywhere else."""
    default_url: str = ""
    is_chosen: bool = False
    """Whether a `%kcoral_connect` has succeeded."""
    failure: str = ""
    """Why the last `%kcoral_connect` failed. Remote cells then do not run, lest they go astray."""
    visited: dict[str, Target] = field(default_factory=dict)
    """Where each session was, by id and by name, for an `--attach` with no URL."""

    def default_address(self) -> Address:
        return urls.parse(self.default_url) if self.default_url else urls.default()
