"""What a client can ask of a server without opening a session, and what it is told."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from kcoral_jupyter.link.environment import Environment

DEFAULT_PRIORITY = 101
TOP_PRIORITY = 300

Status: TypeAlias = Literal["queued", "active", "released", "cancelled", "expired", "failed"]
Count = Annotated[int, Meta(ge=0)]
Word = Annotated[str, Meta(max_length=200)]
Priority = Annotated[int, Meta(ge=1, le=TOP_PRIORITY)]
Seconds = Annotated[float, Meta(gt=0, le=1e15)]


class Resources(Struct, frozen=True, omit_defaults=True):
    """What a request asks for. The server fills in what is left out."""

    gpus: Count | None = None
    shape: Word = ""
    priority: Priority | None = None
    duration: Seconds | None = None
    memory: Count = 0
    """The bytes that the session needs on each GPU."""
    capability: Count = 0
    """The lowest compute capability, as 80 for 8.0."""

    @property
    def describes_gpu(self) -> bool:
        return bool(self.shape or self.memory or self.capability)

    def overridden_by(self, newer: "Resources") -> "Resources":
        """These resources, except where `newer` asks for something."""
        gpu = Resources() if newer.gpus == 0 else self
        return Resources(
            self.gpus if newer.gpus is None else newer.gpus,
            newer.shape or gpu.shape,
            newer.priority or self.priority,
            newer.duration or self.duration,
            newer.memory or gpu.memory,
            newer.capability or gpu.capability,
        )


class _AdminRequest(Struct, frozen=True, omit_defaults=True, tag=True):
    """A request that opens no session. `ServerInfo` answers each."""


class Describe(_AdminRequest, frozen=True):
    """Ask for the server's devices and load."""


class ListSessions(_AdminRequest, frozen=True):
    """Ask for the sessions that the user may see."""


class Reserve(_AdminRequest, frozen=True):
    """Queue a named session, for a notebook to attach to later."""

    name: Word
    terms: Resources


class Validate(_AdminRequest, frozen=True):
    """Refuse these terms now if they would be refused, before a session is given up for them."""

    terms: Resources


class Release(_AdminRequest, frozen=True):
    """End a session, or take it out of the queue."""

    session: Word


class Prioritise(_AdminRequest, frozen=True):
    """Change a session's priority, and so its place if it is queued."""

    session: Word
    priority: Priority


class ListUsage(_AdminRequest, frozen=True):
    """Ask for the GPU hours that the user may see."""


class ReadJob(_AdminRequest, frozen=True):
    """Ask about a detached job, and for some of its log or its result from `offset` on.

    Those bytes come as `Chunk`s, ahead of the answer.
    """

    job: Word
    part: Literal["log", "result"]
    offset: Count


AdminRequest: TypeAlias = (
    Describe | ListSessions | Reserve | Validate | Release | Prioritise | ListUsage | ReadJob
)


class JobOutcome(Struct, frozen=True):
    """How a detached job has gone so far. The outcome is also stored, so its names are a format."""

    exit_code: int | None = None
    """As a shell reports it. None if the tool has not exited."""
    bundles: int = 0
    """How many payloads of files the job is known to have stored."""
    problems: list[str] = []


class GpuHours(Struct, frozen=True):
    """What one owner has used in one workspace, as `kcoral-jupyter usage --json` prints it."""

    owner: str
    workspace: str
    gpu_hours: float
    since: str


class SessionInfo(Struct, frozen=True):
    """A request, as `kcoral-jupyter sessions --json` prints it."""

    id: str
    name: str
    owner: str
    workspace: str
    priority: int
    status: Status
    gpus: int
    gpu_shape: str
    submitted: str
    place: int | None
    seconds_left: float | None
    host: str | None
    devices: list[int]
    kept_bytes: int | None = None
    """For an ended session that can be attached to, what it takes on disk."""
    kept_until: str | None = None
    seconds_to_start: float | None = None
    """For a queued request, its wait if all those ahead use their whole durations."""
    job: JobOutcome | None = None


class Device(Struct, frozen=True):
    """A GPU, or with no `index` the CPU. What the driver does not report is None."""

    host: str
    index: int | None
    name: str
    slots: int
    slots_taken: int
    uuid: str | None = None
    arch: str | None = None
    memory_total: int | None = None
    memory_used: int | None = None
    utilisation: int | None = None
    driver: str | None = None


class ServerInfo(Struct, frozen=True):
    """The answer to every admin request."""

    instance: str
    started: float
    environment: Environment
    devices: list[Device]
    active: int
    queued: int
    requests: list[SessionInfo]
    usage: list[GpuHours] = []
