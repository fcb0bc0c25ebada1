"""What notebook and worker tell each other about a project's files."""

import enum

from msgspec import Struct

from kcoral_jupyter.link.packets import Tagged
from kcoral_jupyter.link.project import Project

ELSEWHERE = ".."
"""In place of a path: somewhere that does not sync, such as outside the project."""


class Origin(enum.Enum):
    """How the server's copy came to hold a version. The values are stored."""

    LAPTOP = "laptop"
    """A notebook sent it, unasked."""
    BY_HAND = "by hand"
    """`%kcoral_send` sent it."""
    CELL = "cell"
    """A cell made it, or a thread or a program that a cell left. It is a result."""
    UNEXPLAINED = "unexplained"
    """It replaced a file of the user's while a cell ran, with no sign that the cell wrote it."""
    OUTSIDE = "outside"
    """It appeared while no code of any session ran. It is damage."""
    CUT_UPLOAD = "cut upload"
    """An upload to its path began, and is not known to have ended."""


class Writing(enum.Enum):
    """Whether a file in the server's copy is whole. The values are stored."""

    FINISHED = "finished"
    OPEN = "open"
    """A process has it open for writing."""
    CUT_SHORT = "cut short"
    """Its worker died, perhaps in the midst of writing it."""


class FileEntry(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One version of a path: a file, a folder, a link, or with a size of None, nothing.

    `path` is relative, with `/`. A file that was too large to hash has no digest. Jobs' results and
    the record of a copy store these, so a new field goes last.
    """

    path: str
    size: int | None
    digest: str = ""
    folder: bool = False
    executable: bool = False
    modified_ns: int = 0
    link: str | None = None
    """The path that a symbolic link leads to, or `ELSEWHERE`."""
    origin: Origin = Origin.LAPTOP
    writing: Writing = Writing.FINISHED
    moved_to: str = ""
    """For a file that is gone because it was moved: its new path, or `ELSEWHERE`."""
    is_edited_in_place: bool = False
    """Whether the sender's file has kept its inode, so that open handles there saw the change."""

    @property
    def exists(self) -> bool:
        return self.size is not None

    @property
    def is_file(self) -> bool:
        """Whether it is a regular file, which alone has content."""
        return self.size is not None and not self.folder and self.link is None

    @property
    def is_file_or_link(self) -> bool:
        return self.size is not None and not self.folder

    @property
    def leads_elsewhere(self) -> bool:
        """Whether it is a link to somewhere that does not sync."""
        return self.link == ELSEWHERE

    @property
    def is_finished(self) -> bool:
        return self.writing is Writing.FINISHED


def nothing(path: str) -> FileEntry:
    """The version of a path at which there is nothing."""
    return FileEntry(path, None)


class Report(Struct, frozen=True, omit_defaults=True):
    """What has changed in the server's copy since the worker's last report."""

    held: list[FileEntry] = []
    """The version that the copy now has of each path that has changed."""
    agreed: list[FileEntry] = []
    """For those paths, the version that both sides last had, wherever that is another one."""
    is_complete: bool = False
    """Whether it covers every path, and replaces all earlier reports."""
    was_wiped: bool = False
    """Whether the copy's folder has been deleted or replaced as a whole."""
    is_busy: bool = False
    """Whether any session's code may be writing in the copy right now."""
    folder_times: dict[str, int] = {}
    """When each folder with a change in it was last modified."""
    unwritten: dict[str, str] = {}
    """Files that came from the notebook and could not be written, with the reason for each."""
    not_found: list[str] = []
    """Places outside the project that the cell used, and that the worker lacks."""

    @property
    def has_news(self) -> bool:
        return bool(self.held or self.is_complete)


class Need(Struct, frozen=True, omit_defaults=True):
    """The files that a remote cell may read."""

    texts: list[str] = []
    """Paths and patterns that it names, each with all that is below it."""
    modules: list[str] = []
    paths: list[str] = []
    """Paths and patterns that it is using now."""
    changes: list[tuple[str, str, str]] = []
    """From a forked process to its worker: each sign that it gives, its path, and any new place."""
    git: bool | None = None
    """Likewise: that it may use git, and whether that is sure."""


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


class LaptopFiles(Tagged, frozen=True):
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


class CopyFiles(Tagged, frozen=True):
    """The worker's half of file sync. It carries the files that were `wanted`."""

    report: Report
    need: Need | None = None
    is_before_cell: bool = False
    """Whether a cell is about to begin, so that the copy must be brought up to date."""


class GetSkeletons(Tagged, frozen=True):
    """Asks for the skeleton of each of the project's repositories. Answered by `Skeletons`."""

    version: str
    """That of the last answer which the worker has had."""
    named: list[str]
    """The files that the cell names, and so may change before it asks git for a diff."""
    names_git: bool
    """Whether the cell is known to use git, and has not merely started a program."""


class Skeletons(Tagged, frozen=True):
    """By each repository's folder, its skeleton's files. None is for one that has not changed."""

    version: str
    files: dict[str, dict[str, bytes | None]]


Rpc = LaptopFiles | CopyFiles | GetSkeletons | Skeletons
