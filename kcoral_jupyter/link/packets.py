"""The messages between a client and a server.

A packet is one ZeroMQ message: a head frame, then any payload frames. The head is `kcoral`, one
byte of protocol number, and a `Packet` in MessagePack.

Both ends must speak the same protocol. So that a mismatch can always be explained, three things
never change: that start of the head, the `version` of a `Hello`, and the form of `Refused`, which a
server sends under the client's own protocol number.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.link import admin
from kcoral_jupyter.link.admin import Count, Resources, Word
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.project import Project
from kcoral_jupyter.version import __version__

PROTOCOL = 2
"""Raise this in each release that changes any packet, RPC or pickle."""
_FIRST_PROTOCOLS_RELEASES = "0.1.0 or 0.2.0"
MAX_FRAME = 64 << 20
_MAGIC = b"kcoral"
_START = len(_MAGIC) + 1
_MAX_HEAD = 1 << 20

Buffer: TypeAlias = bytes | bytearray | memoryview
Frames: TypeAlias = Sequence[Buffer]
JupyterChannel: TypeAlias = Literal["shell", "control", "stdin", "iopub"]
CloseMode: TypeAlias = Literal["release", "leave", "keep"]
Then: TypeAlias = Literal["more", "end", "abort"]
GpuUse: TypeAlias = Literal["shared", "exclusive", "none"]


class Tagged(Struct, frozen=True, omit_defaults=True, tag=True):
    """A packet or an RPC. It is encoded with its class's name, by which a union is decoded."""


# About one connection. These are not numbered, and never sent again.


class Hello(Tagged, frozen=True):
    """The first packet on every connection. `client` is random, and the same on a reconnect."""

    client: Word = ""
    resume: bool = False
    is_proxy_kernel: bool = False
    name: Word = ""
    attach: Word = ""
    terms: Resources = Resources()
    only_if_free: bool = False
    job: Word = ""
    """For a session that runs one thing and leaves nothing behind: what to call it."""
    admin_request: admin.AdminRequest | None = None
    version: Word = ""
    project: Project | None = None
    detached: bool = False
    """Whether the client only uploads a `StoredJob`, in `Chunk`s, for the server to run later."""


class Welcome(Tagged, frozen=True):
    """The server's answer to a `Hello` that it accepts."""

    session: str = ""
    name: str = ""
    warning: str = ""
    busy: bool = False
    report: admin.ServerInfo | None = None
    """The answer to an admin request, for which there is no session."""


class Refused(Tagged, frozen=True):
    """The server's answer to a `Hello` that it does not accept."""

    reason: str
    token_at_fault: bool = False


class Ping(Tagged, frozen=True):
    """A heartbeat, which the server echoes. `stamp` is the client's clock, or 0 for a bare ack."""

    stamp: float = 0


# Between client and worker. The server passes these on.


class Jupyter(Tagged, frozen=True):
    """A Jupyter message. The payload is header, parent, metadata, content, and any buffers."""

    channel: JupyterChannel


class Chunk(Tagged, frozen=True):
    """Part of a stream (see `streams`). Its content is the payload frames, of 1 MiB at most."""

    stream: int
    then: Then
    size: Count = 0
    compressed: bool = False
    opens: Word = ""
    """In a stream's first chunk, the service that the stream is for."""
    shared_at: tuple[Count, list[Count]] | None = None
    """The place and sizes of the frames, if they are in shared memory instead."""


class Credit(Tagged, frozen=True):
    """The reader has taken a stream's oldest chunk, of `count` bytes."""

    stream: int
    count: Count
    pace: float | None = None
    """How long the reader waited for a plain chunk, in seconds a byte."""


class CachedSegments(Tagged, frozen=True):
    """For each segment in an RPC's plan, whether the reader's cache has it."""

    stream: int
    segments: list[bool]


class Cancel(Tagged, frozen=True):
    """Asks the other end of a stream to give up."""

    stream: int


StreamPacket: TypeAlias = Chunk | Credit | CachedSegments | Cancel


# From client to server.


class Interrupt(Tagged, frozen=True):
    """Send SIGINT to the worker."""


class Kill(Tagged, frozen=True):
    """End the worker. `Died` answers, unless the worker had died already."""

    reason: Word


class Start(Tagged, frozen=True):
    """Ask for a worker after `Died`. Until then, whatever was meant for the old one is dropped.

    From server to worker, it says that the client has changed. The worker echoes it, to mark where
    its packets to the new client begin.
    """


class ShareMemory(Tagged, frozen=True):
    """The client has opened `Ready.rings`, and takes over the server's end of them."""


class Close(Tagged, frozen=True):
    """End the connection. To "leave" ends the session too, unless it was requested ahead."""

    how: CloseMode = "leave"


class Extend(Tagged, frozen=True):
    """Have the session end this long from now."""

    seconds: admin.Seconds


class SetPriority(Tagged, frozen=True):
    """Change the priority with which the session queues, now and whenever it is rejoined."""

    priority: admin.Priority


class GetUsage(Tagged, frozen=True):
    """Ask what the session uses of its machine. `Usage` answers."""


class KeepBackups(Tagged, frozen=True):
    """Have the server keep the backup that the worker has just written. `Saved` answers."""


# Between server and worker.


class ClientAway(Tagged, frozen=True):
    """The client is long gone, so the worker is to end its waits for it."""


class Save(Tagged, frozen=True):
    """Has the worker write a backup, or its final save. `Saved` answers."""

    is_final: bool
    is_backup_current: bool


class Saved(Tagged, frozen=True):
    """How a save went. It also answers a client's `KeepBackups`."""

    size: int = 0
    failure: str = ""
    """Why there is no save, or for a session's last one, why only a part could be written."""
    has_new_files: bool = False
    """For a session's last one: whether the copy may have results that no report has told of."""


class Assign(Tagged, frozen=True):
    """A worker's first packet, when a session takes it. `gpus` is for `CUDA_VISIBLE_DEVICES`."""

    gpus: str
    is_proxy_kernel: bool


class WantLease(Tagged, frozen=True):
    """The worker changes its lease on the GPU in the midst of a cell."""

    use: GpuUse


class Lease(Tagged, frozen=True):
    """Whether the worker may use the GPU, or must wait. `gpus` is as in `Assign`."""

    granted: bool
    gpus: str


# From server to client.


class Waiting(Tagged, frozen=True):
    """Why the session or its cell is waiting. With no reason, the wait is over."""

    reason: str = ""


class Warn(Tagged, frozen=True):
    """A warning for the user."""

    text: str


class Ready(Tagged, frozen=True):
    """The worker can take cells."""

    environment: Environment
    pid: int
    folder: str
    has_cache: bool = False
    rings: str = ""
    """Where a notebook on the same machine finds the memory that it can share."""
    project: Project | None = None
    """What the worker has a copy of. With none, `folder` is the session's own."""
    copies: list[str] = []
    """Where it has each of the project's folders."""


class Died(Tagged, frozen=True):
    """The worker has exited. `stack` is faulthandler's dump, if it crashed."""

    reason: str
    stack: str = ""
    backup_age: float | None = None
    """The age in seconds of the session's last save, if it has one."""


class Ended(Tagged, frozen=True):
    """The session is over. If it was `saved`, it can be rejoined."""

    reason: str
    saved: bool = False
    problem: str = ""
    """A sentence on what the save lacks, or why there is none."""
    backup_age: float | None = None
    """As in `Died`."""
    is_routine: bool = False
    """Whether the user need not hear of it: the server stopped, and the session was saved whole."""
    has_new_files: bool = False
    """As in `Saved`."""


class MissedOutput(Tagged, frozen=True):
    """Output for an earlier client of this session. The payload is as for `Jupyter`."""


class Gauge(Struct, frozen=True):
    """One GPU's memory, in bytes, and how busy it is, in percent."""

    name: str
    used: int
    total: int
    utilisation: int | None


class Usage(Tagged, frozen=True):
    """What a session uses of its machine."""

    gauges: list[Gauge]
    worker_memory: int
    host: str = ""
    time_left: float | None = None


Body: TypeAlias = (
    Hello | Welcome | Refused | Ping
    | Jupyter | StreamPacket
    | Interrupt | Kill | Start | ShareMemory | Close | Extend | SetPriority | GetUsage
    | KeepBackups | ClientAway | Save | Saved | Assign | WantLease | Lease
    | Waiting | Warn | Ready | Died | Ended | MissedOutput | Usage
)  # fmt: skip


class Packet(Struct, array_like=True, frozen=True):
    """A numbered message. `number` counts from 1, or is 0; `ack` is the last that arrived."""

    body: Body
    number: Count = 0
    ack: Count = 0


class _AnyHello(Struct):
    """What every protocol has of `Hello`. The first release names no version."""

    version: Word = "0.1.0"


class _AnyGreeting(Struct, array_like=True):
    """What every protocol has of a connection's first `Packet`."""

    hello: _AnyHello


class OtherProtocol(ProtocolError):
    """A packet of another protocol. Its text is for the notebook that got it from a server."""

    def __init__(self, head: Buffer) -> None:
        # A later server answers in our protocol, so only one of the first sends such a packet.
        super().__init__(_mismatch(__version__, _FIRST_PROTOCOLS_RELEASES, is_server_older=True))
        self._head = bytes(head)

    def refusal(self) -> bytes:
        """For the server that got the packet: an answer that its sender can read and show."""
        protocol = self._head[_START - 1]
        try:
            hello = msgspec.msgpack.decode(self._head[_START:], type=_AnyGreeting).hello
        except (ValueError, msgspec.DecodeError, RecursionError):
            hello = _AnyHello(f"protocol {protocol}")
        reason = _mismatch(hello.version, __version__, is_server_older=protocol > PROTOCOL)
        return encode(Packet(Refused(reason)), protocol)


def _mismatch(notebook: str, server: str, is_server_older: bool) -> str:
    older, newest = ("server", notebook) if is_server_older else ("notebook", server)
    return (
        f"The notebook has kcoral-jupyter {notebook}, and the server has {server}. Upgrade the "
        f"{older}: run `pip install .` in a clone of {newest}, and start it again."
    )


_decoder = msgspec.msgpack.Decoder(Packet)


def encode(packet: Packet, protocol: int = PROTOCOL) -> bytes:
    return _MAGIC + bytes([protocol]) + msgspec.msgpack.encode(packet)


def decode(frames: Frames) -> tuple[Packet, Frames]:
    """The packet and its payload. Raises nothing but `ProtocolError`."""
    head = frames[0] if frames else b""
    if not _START <= len(head) <= _MAX_HEAD or head[: len(_MAGIC)] != _MAGIC:
        raise ProtocolError("A message was not a kcoral-jupyter packet.")
    if head[_START - 1] != PROTOCOL:
        raise OtherProtocol(head)
    try:
        packet = _decoder.decode(head[_START:])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ProtocolError(f"A packet was malformed: {error}") from None
    count = len(frames) - 1
    if isinstance(packet.body, Jupyter | MissedOutput):
        fits = count >= 4
    else:
        fits = bool(count) == (isinstance(packet.body, Chunk) and not packet.body.shared_at)
    if not fits:
        raise ProtocolError(f"A packet was malformed: it had {count} payload frames.")
    return packet, frames[1:]


def weight(payload: Frames) -> int:
    """Roughly the memory that a queued packet takes."""
    return 200 + sum(map(len, payload))
