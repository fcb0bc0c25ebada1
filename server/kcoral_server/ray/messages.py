"""What a server and an agent say to each other.

The server opens every stream, with a request as its first message:

    PutFolder    ──▶ Entries… ──▶ Done ──▶ ◀── Done
    GetFolder    ──▶ ◀── Entries… ◀── Done  Done ──▶
    StartWorker  ──▶ then `Forward` both ways, and the rest as it happens ◀── WorkerExited

Either end fails a request by aborting its stream, with the reason.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

from kcoral_jupyter.devices import Gpu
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
    """Part of a folder. `data` is a link's target, or content; "more" adds to the last file."""

    kind: Literal["folder", "link", "file", "more"]
    path: bytes
    data: bytes = b""
    mode: int = 0
    modified_ns: int = 0


class Entries(_Message, frozen=True):
    entries: list[FolderEntry]


class Done(_Message, frozen=True):
    """From the sender: that was the whole folder. From the receiver: the folder is in place."""


# In a worker's stream.


class StartWorker(_Message, frozen=True):
    """Start a worker. With a `project`, it uses the copy that was put as "project"."""

    project: Project | None = None


class Forward(_Message, frozen=True):
    """A packet to or from the worker, with its payload."""

    body: Body


class InterruptWorker(_Message, frozen=True):
    """Send the worker SIGINT."""


class KillWorker(_Message, frozen=True):
    """End the worker. `WorkerExited` follows."""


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
    | PutFolder | GetFolder | Entries | Done
    | StartWorker | Forward | InterruptWorker | KillWorker | WorkerText | WorkerExited
)  # fmt: skip
