"""What notebook and worker say to each other, beside Jupyter's own messages.

Every exchange is one letter and one answer. The notebook opens with `Run`, `Sync`, `Pull`,
`Push`, `Survey` or `Join`. While it serves a `Run`, the worker may open exchanges of its own with
`Sync`, `Name` or `Command`. A letter may enclose files and a parcel of values, in that order.
"""

from typing import TypeAlias

from msgspec import Struct

from kcoral_jupyter.wire.environment import Environment


class _Letter(Struct, tag=True, frozen=True, omit_defaults=True):
    pass


class FileEntry(Struct, frozen=True, array_like=True):
    """A file or folder. `path` is relative, with `/`. A size of None means that it is gone."""

    path: str
    size: int | None
    digest: str = ""
    folder: bool = False
    executable: bool = False


class Join(_Letter, frozen=True):
    """Start afresh with this notebook. Answered by `Joined`."""

    environment: Environment
    same_folder: bool


class Joined(_Letter, frozen=True):
    count: int
    unsaved: dict[str, str] = {}


class Run(_Letter, frozen=True):
    """Goes with an `execute_request`. Encloses edited modules and a parcel. Answered by `Done`."""

    count: int
    inputs: list[str] = []
    outputs: list[str] = []
    below_magic: bool = False
    listing: list[str] | None = None


class Done(_Letter, frozen=True):
    """Encloses a parcel. `written` lists what changed in the worker's folder."""

    written: list[FileEntry] = []
    remarks: list[str] = []


class Sync(_Letter, frozen=True):
    """Encloses a parcel, and is answered in kind. With `turn`, all that changed is reported."""

    turn: bool = False


class Name(_Letter, frozen=True):
    """A cell on the worker names these paths and modules. Answered by `Push`."""

    texts: list[str] = []
    modules: list[str] = []


class Pull(_Letter, frozen=True):
    """Asks for files, and is answered by `Push`. With `listing_only`, by `Done`."""

    paths: list[str]
    listing_only: bool = False


class Push(_Letter, frozen=True):
    """Encloses files. As an opening, it is answered by `Done`."""


class Survey(_Letter, frozen=True):
    """Answered by `Inventory`."""


class Holding(Struct, frozen=True):
    name: str
    kind: str
    size: int
    device: str = ""
    outdated: bool = False


class Inventory(_Letter, frozen=True):
    holdings: list[Holding]


class Command(_Letter, frozen=True):
    """A magic that ran on the worker, but is the notebook's to carry out. Answered by `Done`."""

    name: str
    line: str


class Failed(_Letter, frozen=True):
    """May answer anything."""

    reason: str


Letter: TypeAlias = (
    Join | Joined | Run | Done | Sync | Name | Pull | Push | Survey | Inventory | Command | Failed
)


class Envelope(Struct, array_like=True):
    """`size` is about how many bytes are enclosed, for a progress bar."""

    letter: Letter
    size: int
