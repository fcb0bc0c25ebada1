"""What a server and an agent say to each other."""

from typing import Literal, TypeAlias

from msgspec import Struct

from kcoral_jupyter.wire.packets import Body, Gauge
from kcoral_jupyter.wire.project import Project
from kcoral_server.devices import Gpu

SESSION = "session"
PROJECT = "project"
"""The names of the transfers of these two folders. Any other is a copying of the backups."""


class _Message(Struct, tag=True, frozen=True, array_like=True):
    """The base of all messages. Both ends have the same version, so any of them may change."""


# Either way.


class Heartbeat(_Message, frozen=True):
    """A sign of life, with the bytes that have arrived so far."""

    received: int


class Forward(_Message, frozen=True):
    """A packet to or from the worker, with its payload."""

    body: Body


class FolderEntry(Struct, frozen=True, array_like=True):
    """Part of a folder. `data` is a link's target, or content; "more" adds to the last file."""

    kind: Literal["folder", "link", "file", "more"]
    path: bytes
    data: bytes = b""
    mode: int = 0
    modified_ns: int = 0


class GetBatch(_Message, frozen=True):
    """Asks for the next `Batch` of the folder that is being copied under this name."""

    transfer: str


class Batch(_Message, frozen=True):
    """The next part of a folder."""

    entries: list[FolderEntry]
    is_last: bool
    transfer: str = ""


# From server to agent.


class Open(_Message, frozen=True):
    """The first message. The agent pulls the session's folder, and says `Opened`."""

    owner: str
    gpus: list[Gpu]


class OpenProject(_Message, frozen=True):
    """The agent pulls the copy of the session's project, and says `Opened`."""

    project: Project


class StartWorker(_Message, frozen=True):
    """Starts a worker. Its `WorkerExited` comes before the next is started."""


class InterruptWorker(_Message, frozen=True):
    """Sends the worker SIGINT."""


class KillWorker(_Message, frozen=True):
    """Ends the worker. `WorkerExited` follows, with this reason."""

    reason: str


class PauseOutput(_Message, frozen=True):
    """Stops or resumes the reading of the worker's output."""

    paused: bool


# From agent to server.


class Opened(_Message, frozen=True):
    """A folder has arrived."""


class WorkerText(_Message, frozen=True):
    """Text that the worker printed, as in `WorkerEvents.on_text`."""

    name: str
    parent: bytes | None
    text: str


class WorkerExited(_Message, frozen=True):
    """The worker has ended, as in `WorkerEvents.on_exit`."""

    reason: str
    stack: str


class Readings(_Message, frozen=True):
    """The use of the GPUs and of memory, which is sent every second."""

    gauges: list[Gauge]
    worker_memory: int


class AgentFailed(_Message, frozen=True):
    """The agent cannot go on with the session."""

    reason: str


Message: TypeAlias = (
    Heartbeat | Forward | GetBatch | Batch
    | Open | OpenProject | StartWorker | InterruptWorker | KillWorker | PauseOutput
    | Opened | WorkerText | WorkerExited | Readings | AgentFailed
)  # fmt: skip
