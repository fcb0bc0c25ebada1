"""What a server and an agent say to each other."""

from typing import Literal, TypeAlias

from msgspec import Struct

from kcoral_jupyter.wire.packets import Body, Gauge
from kcoral_server.devices import Gpu


class _Message(Struct, tag=True, frozen=True, array_like=True):
    pass


# Either way.


class Beat(_Message, frozen=True):
    """A sign of life, with the bytes that have arrived so far."""

    received: int


class Carried(_Message, frozen=True):
    """To or from the worker, with its payload."""

    body: Body


class Item(Struct, frozen=True, array_like=True):
    """Part of a folder. `data` is a link's target, or content; "more" adds to the last file."""

    kind: Literal["folder", "link", "file", "more"]
    path: bytes
    data: bytes = b""
    mode: int = 0
    modified_ns: int = 0


class Pull(_Message, frozen=True):
    """Asks for the next `Crate` of the session's folder."""


class Crate(_Message, frozen=True):
    items: list[Item]
    is_last: bool


# From server to agent.


class Open(_Message, frozen=True):
    """The first message. The agent pulls the session's folder, and says `Opened`."""

    owner: str
    gpus: list[Gpu]


class Start(_Message, frozen=True):
    pass


class Interrupt(_Message, frozen=True):
    pass


class Kill(_Message, frozen=True):
    reason: str


class Pause(_Message, frozen=True):
    paused: bool


# From agent to server.


class Opened(_Message, frozen=True):
    pass


class Text(_Message, frozen=True):
    name: str
    parent: bytes | None
    text: str


class Exited(_Message, frozen=True):
    reason: str
    stack: str


class Readings(_Message, frozen=True):
    gauges: list[Gauge]
    worker_memory: int


class Failed(_Message, frozen=True):
    reason: str


Message: TypeAlias = (
    Beat | Carried | Pull | Crate
    | Open | Start | Interrupt | Kill | Pause
    | Opened | Text | Exited | Readings | Failed
)  # fmt: skip
