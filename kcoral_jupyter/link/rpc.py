"""What notebook and worker say to each other, beside Jupyter's own messages.

Each RPC and its answer have a stream of their own, for one of the services below. An RPC's payload
may be files, or a delta of values.

The notebook asks with `RunCell`, `Sync`, `LaptopFiles`, `GetCheckpoint`, `ListVariables`, `Save`,
`Recover`, `Install`, `Peek` or `Join`. While the worker serves one of those, it may ask with
`Sync`, `CopyFiles`, `GetSkeletons`, `GetPackage`, `ExplainModule`, `InstallProgress`, `RunMagic` or
`Detach`. A job's session has one request, which is `RunProgram` or `RunTool`.
"""

from argparse import Namespace
from typing import Any, TypeAlias

from msgspec import Struct, structs

from kcoral_jupyter.background.messages import Failure, WriteSet
from kcoral_jupyter.files.messages import FileEntry, Need, Report
from kcoral_jupyter.hosts.packages.messages import Catalog
from kcoral_jupyter.link.dedup import Segment
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.packets import GpuUse
from kcoral_jupyter.link.project import Project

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


class _Rpc(Struct, frozen=True, omit_defaults=True, tag=True):
    pass


class ProjectView(Struct, frozen=True):
    """The project as a joining notebook has it, which may be a copy elsewhere of the session's."""

    project: Project
    cwd: str = ""
    import_paths: list[str] = []
    aliases: dict[str, str] = {}
    """Folders that the worker has already, and its paths for them."""
    metadata: dict[str, str] = {}
    """The `.dist-info` files of the packages that were installed from the project."""
    ignores_case: bool = False
    """Whether the notebook's disk takes `Data` for `data`. Then Unicode form is ignored too."""


class Join(_Rpc, frozen=True):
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
    catalog: Catalog | None = None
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


class RunCell(_Rpc, frozen=True):
    """Run the cell that goes with this. Carries a delta. Answered by `Done`.

    These are all of a cell's options. A flag of `%%kcoral` fills the field that has its name.
    """

    count: int = 0
    """Its prompt number."""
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
    """Whether this cell is one."""
    is_partial_fetch: bool = False
    """Whether it is a statement of a local cell, which only shows values."""
    catalog: Catalog | None = None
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


class Done(_Rpc, frozen=True):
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


class Sync(_Rpc, frozen=True):
    """Carries a delta, and is answered with one. With `turn`, all that changed is reported.

    One that is `empty` carries nothing, and asks again for an answer that was cut off.
    """

    turn: bool = False
    empty: bool = False
    is_last: bool = False
    """Whether the worker is about to be ended, so that libraries must finish their work."""
    receipt: Receipt = Receipt()
    """From the notebook."""


class LaptopFiles(_Rpc, frozen=True):
    """The notebook's half of file sync, which carries files. `CopyFiles` is the other half.

    Either may be the request, and the other answers it.
    """

    wanted: list[str] = []
    """The paths whose content the worker's next message is to carry."""
    confirmed: list[tuple[FileEntry, FileEntry]] = []
    """For each path that the sides now agree on, the version agreed before, and the new one."""
    absent: dict[str, bool] = {}
    """The paths that have come to be, or ceased to be, ones that the worker must ask for."""
    is_complete: bool = False
    """Whether no other path is absent."""
    names: dict[str, int] = {}
    """Files whose content stays at home, each with the time that a listing is to show."""
    folder_times: dict[str, int] = {}
    to_track: list[str] = []
    """Paths that the user asks for by hand, which may be in folders that are not watched."""
    force: bool = False
    """Whether a folder that is in the way may go, with all that is in it."""
    everything: bool = False
    """Whether the worker's next report is to be complete."""
    project: ProjectView | None = None
    """As in `Join`, when a package has been installed from the project or removed."""


class CopyFiles(_Rpc, frozen=True):
    """The worker's half of file sync. It carries the files that were `wanted`."""

    report: Report
    need: Need | None = None
    is_before_cell: bool = False
    """Whether a cell is about to begin, so that the copy must be brought up to date."""


class GetSkeletons(_Rpc, frozen=True):
    """Asks for the skeleton of each of the project's repositories. Answered by `Skeletons`."""

    version: str
    """That of the last answer which the worker has had."""
    named: list[str]
    """The files that the cell names, and so may change before it asks git for a diff."""
    names_git: bool
    """Whether the cell is known to use git, and has not merely started a program."""


class Skeletons(_Rpc, frozen=True):
    """By each repository's folder, its skeleton's files. None is for one that has not changed."""

    version: str
    files: dict[str, dict[str, bytes | None]]


class Install(_Rpc, frozen=True):
    """Match some of a catalog's packages, or none. Answered by `PackageList`."""

    catalog: Catalog
    names: list[str]


class PackageList(_Rpc, frozen=True):
    """The worker's packages by version, and the modules that its cells did not find."""

    versions: dict[str, str]
    imported: list[str]
    not_found: list[str]
    environment: Environment
    changed: list[str]
    """The packages that the `Install` has added or replaced."""


class GetPackage(_Rpc, frozen=True):
    """Asks the notebook about the files of one of its packages. Answered by `PackageFiles`."""

    name: str
    as_wheel: bool


class PackageFiles(_Rpc, frozen=True):
    """A package as a wheel, or else the hashes of its Python files."""

    wheel_name: str = ""
    wheel: bytes = b""
    source_hashes: dict[str, str] = {}


class InstallProgress(_Rpc, frozen=True):
    """A line of the installer's output, during an `Install`. Answered by `Done`."""

    line: str


class ExplainModule(_Rpc, frozen=True):
    """A module was not found on the worker. `Done` answers, with a warning if it is the user's."""

    name: str


class GetCheckpoint(_Rpc, frozen=True):
    """Asks for all values in one piece. Answered by another of these, which carries them."""


class Save(_Rpc, frozen=True):
    """Asks the worker to write a backup of its values, and go on. Answered by `SaveReport`."""


class SaveReport(_Rpc, frozen=True):
    """The size of a backup, and what it lacks."""

    size: int
    warnings: list[str]


class DropRestored(_Rpc, frozen=True):
    """Has the save that was restored deleted, as the notebook has all values. `Done` answers."""


class Recover(_Rpc, frozen=True):
    """Take a turn to add the values of earlier workers' backups. Answered by `Done`.

    A notebook with variables sends a delta. In it are the objects that it shared with the worker
    of `epoch`, each under a temporary name with the number that it had then.
    """

    just_joined: bool = False
    """Whether this is part of the same attach as the `Join`."""
    is_guest: bool = True
    """Whether the notebook knows nothing of those workers. All its names then give way."""
    older_copies: list[str] = []
    """Otherwise, the names that give way: they still lack the lost worker's changes."""
    lacking: list[str] = []
    """The names that it has no current value of. They give way if the worker has none either."""
    damaged: list[str] = []
    """The names that the loss affected. If one of these does not give way, the user is told."""
    epoch: str = ""
    outdated: list[int] = []
    """The objects that the worker had changed. They are filled from the backup."""


class ListVariables(_Rpc, frozen=True):
    """Asks what variables the worker has. Answered by `VariableList`."""


class VariableInfo(Struct, frozen=True):
    """One variable, as `%kcoral_status` lists it."""

    name: str
    kind: str
    size: int
    device: str = ""
    outdated: bool = False


class VariableList(_Rpc, frozen=True):
    """The worker's variables."""

    variables: list[VariableInfo]


class RunMagic(_Rpc, frozen=True):
    """A magic that ran on the worker, but is the notebook's to carry out. Answered by `Done`."""

    name: str
    line: str


class Detach(_Rpc, frozen=True):
    """A background cell has its inputs, so the notebook need not wait. Answered by `Done`."""

    write_set: WriteSet
    receipt: Receipt


class Peek(_Rpc, frozen=True):
    """Asks for a copy of an expression's value. Each way, the payload is one of `copies`.

    The notebook's is a dict of the variables that it has newer. `Peeked` answers.
    """

    expression: str
    classes: list[int] = []
    """The numbers of the classes that the notebook has, which are not copied."""
    bind: str | None = None
    """For a notebook with no values: the name that gets the copy, or "" to have it shown."""


class Peeked(_Rpc, frozen=True):
    """The answer to `Peek`. `shown` is the content of a `display_data` message."""

    shown: dict[str, Any] | None = None


class RunProgram(_Rpc, frozen=True):
    """Run the program that this carries as `JsonWithBlobs`. Answered by `ProgramEnded`."""


class PartialResults(_Rpc, frozen=True):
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


class ProgramEnded(_Rpc, frozen=True):
    """A program has ended. Carries the rest of its results. The times are in seconds."""

    fault: Fault | None = None
    elapsed: float = 0
    lease_wait: float = 0
    lease_held: float = 0
    gpus: list[int] = []


class RunTool(_Rpc, frozen=True, tag="Invoke"):  # Queued jobs store this tag.
    """Run a tool. Carries this many `bundles` of files. Answered by `ToolEnded`."""

    tool: str
    arguments: list[bytes]
    environment: dict[str, bytes]
    bundles: int
    fetch: list[str]


class ToolEnded(_Rpc, frozen=True):
    """A tool has ended. Carries this many `bundles`; `problems` are about files that they lack."""

    status: int
    bundles: int = 0
    problems: list[str] = []


class Failed(_Rpc, frozen=True):
    """The answer to any RPC that could not be carried out."""

    reason: str


Rpc: TypeAlias = (
    Join
    | RunCell
    | Done
    | Sync
    | LaptopFiles
    | CopyFiles
    | GetSkeletons
    | Skeletons
    | ExplainModule
    | Install
    | PackageList
    | GetPackage
    | PackageFiles
    | InstallProgress
    | GetCheckpoint
    | Save
    | SaveReport
    | DropRestored
    | Recover
    | ListVariables
    | VariableList
    | RunMagic
    | Detach
    | Peek
    | Peeked
    | Failed
    | RunProgram
    | PartialResults
    | ProgramEnded
    | RunTool
    | ToolEnded
)


class RpcHeader(Struct, array_like=True):
    """The start of each RPC. `size` is roughly that of its payload, for a progress bar."""

    message: Rpc
    size: int
    plan: list[Segment] = []
