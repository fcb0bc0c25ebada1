"""What notebook and worker say to each other, beside Jupyter's own messages.

Each RPC and its answer have a stream of their own, for one of the services below. An RPC's payload
may be files, or a delta of values. A feature's RPCs are in the `messages` module of its folder.

The notebook asks with `RunCell`, `Sync`, `LaptopFiles`, `GetCheckpoint`, `ListVariables`, `BackUp`,
`Recover`, `DropRestored`, `Install`, `Peek` or `Join`. While the worker serves one of those, it may
ask with `Sync`, `CopyFiles`, `GetSkeletons`, `GetPackage`, `ExplainModule`, `InstallProgress`,
`RunMagic` or `Detach`. A job's session has one request, which is `RunProgram` or `RunTool`.
"""

from argparse import Namespace
from typing import TypeAlias

from msgspec import Struct, structs

from kcoral_jupyter.background import messages as background
from kcoral_jupyter.background.messages import Failure, WriteSet
from kcoral_jupyter.files import messages as files
from kcoral_jupyter.files.messages import ProjectView, Report
from kcoral_jupyter.hosts.packages import messages as packages
from kcoral_jupyter.link.dedup import Segment
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.packets import GpuUse, Tagged
from kcoral_jupyter.saves import messages as saves

CELL = "cell"
"""The service that takes a cell's inputs, and gives its results. The code goes by Jupyter."""
CALL = "call"
"""The service for an RPC between cells, which the worker's main thread answers."""
TURN = "turn"
"""The service that lends the notebook a turn beside a running cell. See `background/worker.py`."""
CALL_IN_TURN = "call in turn"
"""The service for an RPC in such a turn, or during a `RunMagic`."""

SET_UP = "kcoral_set_up"
"""In the `execute_reply` of a `--both` cell, the key of the code that repeats it."""


class Join(Tagged, frozen=True):
    """Introduce a notebook to the worker. Answered by `Done`."""

    environment: Environment
    same_folder: bool
    with_values: bool
    absent: list[str]
    """The names at the top of the project's folders, to ask about until more is known."""
    with_checkpoint: bool = False
    """Whether this carries what another worker gave in answer to `GetCheckpoint`."""
    epoch: str = ""
    """A random name for the sync between this notebook and this worker."""
    resumes: str = ""
    """An earlier epoch to go on with, if the worker can. `ack` and `refused` are a `Receipt`."""
    ack: int = 0
    refused: list[str | int] = []
    project: ProjectView | None = None
    catalog: packages.Catalog | None = None
    """The notebook's packages, for a worker that installs them as they are needed."""


class Receipt(Struct, frozen=True):
    """The last of the worker's deltas that the notebook has applied, and what in it could not be.

    The notebook's next delta says so too, but that one may be aborted. This goes ahead of each
    delta, so the worker always knows before it writes another.
    """

    ack: int = 0
    refused: list[str | int] = []


class CellMetadata(Struct, frozen=True):
    """What an `execute_request` has under `kcoral` in its metadata, if an RPC goes with it."""

    stream: int
    count: int
    below_magic: bool = False
    """Whether the code begins on the cell's second line."""
    raised_there: bool = False
    """Whether the notebook shows the cell's error by raising it."""
    use: GpuUse = "shared"
    job: bool = False
    """Whether the RPC is `RunProgram` or `RunTool` instead, and the request has no code."""
    receipt: Receipt = Receipt()
    is_stored: bool = False
    """Whether it is a detached job, whose request is in a file."""


class RunCell(Tagged, frozen=True):
    """Run the cell that goes with this. Carries a delta. Answered by `Done`.

    These are all of a cell's options. A flag of `%%kcoral` fills the field that has its name.
    """

    count: int = 0
    """The cell's prompt number."""
    below_magic: bool = False
    """As in `CellMetadata`."""
    use: GpuUse = "shared"
    timeout: float | None = None
    inputs: list[str] = []
    cards: bool = True
    time: bool = False
    profile: bool = False
    environment: dict[str, str | None] = {}
    """Variables that go by name. They are here since no cache keeps a header, as it may a delta."""
    set_up: list[str] = []
    """The `--both` cells so far. The worker first runs those that it has not."""
    both: bool = False
    """Whether this is a `--both` cell."""
    is_partial_fetch: bool = False
    """Whether it is a statement of a local cell, which only shows values."""
    catalog: packages.Catalog | None = None
    """As in `Join`, when it has changed."""
    background: bool = False
    """Whether the worker sends `Detach` once it has the cell's inputs."""
    failures: list[Failure] = []
    """If the cell depends on one of these, it fails with that error and does not run."""
    ranks: int | None = None
    """The number of processes that run it, or 0 for one on each GPU."""

    def with_flags(self, args: Namespace) -> "RunCell":
        flags = {name: getattr(args, name) for name in self.__struct_fields__ if name in args}
        return structs.replace(self, **flags)


class Done(Tagged, frozen=True):
    """The usual answer. It may carry a delta."""

    files: Report | None = None
    """From a worker with a copy of the project, in answer to `Join` and at the end of its turn."""
    warnings: list[str] = []
    last_ack: int = 0
    """In answer to `Join`: the last delta that the worker had from the notebook before."""
    names: list[str] | None = None
    """For a notebook that keeps no values: the worker's names, if they have changed."""
    resumed: bool = False
    finished_cell: str = ""
    """In answer to `Join`: the id of the last cell that ran with no error, or "" for none."""
    secrets: dict[str, str | None] = {}
    """The environment variables that the cell set or removed, and that no delta may hold."""
    begun_cell: str | None = None
    """In answer to `Join`, from a worker that has just restored: the last cell that began."""
    backup_age: float | None = None
    """In answer to `Join`: if values are missing, the age in seconds of a backup to try."""
    must_finish: bool = False
    """At the end of a turn: whether the worker needs a `Sync` that `is_last` before it is ended."""
    threads: WriteSet | None = None
    """At the end of a turn: what the threads that cells have left running may use."""


class Sync(Tagged, frozen=True):
    """Carries a delta, and is answered with one. With `turn`, all that changed is reported.

    One that is `empty` carries nothing, and asks again for an answer that was cut off.
    """

    turn: bool = False
    empty: bool = False
    is_last: bool = False
    """Whether the worker is about to be ended, so that libraries must finish their work."""
    receipt: Receipt = Receipt()
    """Only the notebook's `Sync` has a receipt."""


class ListVariables(Tagged, frozen=True):
    """Asks what variables the worker has. Answered by `VariableList`."""


class VariableInfo(Struct, frozen=True):
    """One variable, as `%kcoral_status` lists it."""

    name: str
    kind: str
    size: int
    device: str = ""
    outdated: bool = False


class VariableList(Tagged, frozen=True):
    """The worker's variables."""

    variables: list[VariableInfo]


class RunMagic(Tagged, frozen=True):
    """A magic that ran on the worker, but is the notebook's to carry out. Answered by `Done`."""

    name: str
    line: str


class Detach(Tagged, frozen=True):
    """A background cell has its inputs, so the notebook need not wait. Answered by `Done`."""

    write_set: WriteSet
    receipt: Receipt


class RunProgram(Tagged, frozen=True):
    """Run the program that this carries as `JsonWithBlobs`. Answered by `ProgramEnded`."""


class PartialResults(Tagged, frozen=True):
    """Carries a program's results so far, which a crash would lose. Answered by `Done`."""


class Fault(Struct, frozen=True):
    """The error that ended a program, at the instruction with this `index`."""

    index: int
    kind: str
    message: str
    traceback: str = ""
    cuda_call: str = ""
    """For the kind `gpu_access`: the call that was seen. `location` is `FILE:LINE in FUNCTION`."""
    location: str = ""


class ProgramEnded(Tagged, frozen=True):
    """A program has ended. Carries the rest of its results. The times are in seconds."""

    fault: Fault | None = None
    elapsed: float = 0
    lease_wait: float = 0
    lease_held: float = 0
    gpus: list[int] = []


class RunTool(Tagged, frozen=True, tag="Invoke"):  # Queued jobs store this tag.
    """Run a tool. Carries this many `bundles` of files. Answered by `ToolEnded`."""

    tool: str
    arguments: list[bytes]
    environment: dict[str, bytes]
    bundles: int
    fetch: list[str]


class ToolEnded(Tagged, frozen=True):
    """A tool has ended. Carries this many `bundles`; `problems` are about files that they lack."""

    status: int
    """As a shell reports it."""
    bundles: int = 0
    problems: list[str] = []


class Failed(Tagged, frozen=True):
    """The answer to any RPC that could not be carried out."""

    reason: str


_OfCells: TypeAlias = (
    Join | RunCell | Done | Sync | ListVariables | VariableList | RunMagic | Detach
)
_OfJobs: TypeAlias = RunProgram | PartialResults | ProgramEnded | RunTool | ToolEnded
_OfFeatures: TypeAlias = files.Rpc | packages.Rpc | saves.Rpc | background.Rpc
Rpc: TypeAlias = _OfCells | _OfJobs | _OfFeatures | Failed


class RpcHeader(Struct, array_like=True):
    """The start of each RPC. `size` is roughly that of its payload, for a progress bar."""

    message: Rpc
    size: int
    plan: list[Segment] = []
