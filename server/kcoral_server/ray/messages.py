"""What a server and an agent say to each other.

The server opens every stream, with a request as its first message:

    PutFolder    ──▶ Part… ──▶ Done ──▶ ◀── Done
    GetFolder    ──▶ ◀── Part… ◀── Done  Done ──▶
    StartWorker  ──▶ then `Forward` both ways, and the rest as it happens ◀── WorkerExited

Either end fails a request by aborting its stream, with the reason.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

from kcoral_jupyter.devices import Gpu
from kcoral_jupyter.link.admin import Count
from kcoral_jupyter.link.packets import Body, Gauge
from kcoral_jupyter.link.project import Project

FolderName: TypeAlias = Literal["session", "project"]


class _Message(Struct, tag=True, frozen=True):
    """The base of all messages. Both ends have the same version, so any of them may change."""


# In no stream.


class Heartbeat(_Message, frozen=True):
    """A sign of life, from either end."""


class Open(_Message, frozen=True):
    """The server's first message."""

    owner: str
    gpus: list[Gpu]


class Readings(_Message, frozen=True):
    """The use of the GPUs and of memory, which the agent sends every second."""

    gauges: list[Gauge]
    worker_memory: int


# In a folder's stream.


class PutFolder(_Message, frozen=True):
    """Replace one of the agent's folders with the entries that follow."""

    name: FolderName


class GetFolder(_Message, frozen=True):
    """Send those top-level entries of a folder that match `pattern`, with all that is in them."""

    name: FolderName
    pattern: str = "*"


class FolderEntry(Struct, frozen=True, array_like=True):
    """A folder, a link to `target`, or a file whose content of `size` bytes follows."""

    kind: Literal["folder", "link", "file"]
    path: bytes
    target: bytes = b""
    size: Count = 0
    mode: int = 0
    modified_ns: int = 0


class Part(_Message, frozen=True):
    """Its payload is the next chunk of what `folders.pack` makes."""


class Done(_Message, frozen=True):
    """From the sender: that was the whole folder. From the receiver: the folder is in place."""


# In a worker's stream.


class StartWorker(_Message, frozen=True):
    """Start a worker once "session" has been put, and with a `project`, that too.

    To cancel the stream ends this wait, and `WorkerExited` follows.
    """

    project: Project | None = None


class Forward(_Message, frozen=True):
    """A packet to or from the worker, with its payload.

    The agent itself carries out `Interrupt`, and `Kill`, which `WorkerExited` follows.
    """

    body: Body


class WorkerText(_Message, frozen=True):
    """Text that the worker printed, as in `WorkerEvents.on_text`."""

    name: str
    parent: bytes | None
    text: str


class WorkerExited(_Message, frozen=True):
    """The worker has ended, as in `WorkerEvents.on_exit`."""

    reason: str
    stack: str = ""


Message: TypeAlias = (
    Heartbeat | Open | Readings
    | PutFolder | GetFolder | Part | Done
    | StartWorker | Forward | WorkerText | WorkerExited
)  # fmt: skip
