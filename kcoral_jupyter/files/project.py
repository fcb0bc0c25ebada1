"""Find the notebook's project, its mounts, and the folders that it imports from."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.files.folder import Folder, escaped
from kcoral_jupyter.files.paths import is_hidden
from kcoral_jupyter.link.project import MOST_FOLDERS, Project, short_hash

_MARKERS = (".git", "pyproject.toml")


@dataclass(frozen=True)
class LocalProject:
    """The folders of this machine that a worker is to have."""

    root: Path
    start: Path
    """The working directory that it was found from."""
    is_marked: bool = False
    """Whether the root is known to be a project, so that its files may be prefetched."""
    mounts: tuple[Path, ...] = ()
    aliases: dict[str, str] = field(default_factory=dict)
    """Folders that the worker has already, and its paths for them."""

    @classmethod
    def find(cls, chosen: str = "", mounts: Sequence[str] = ()) -> "LocalProject":
        """The project of the working directory, unless one is `chosen`, with each `--mount`."""
        cwd = Path.cwd().resolve()
        home = Path.home().resolve()
        candidates = (each for each in (cwd, *cwd.parents) if not home.is_relative_to(each))
        marked = (c for c in candidates if any(os.path.exists(c / name) for name in _MARKERS))
        root = _existing_folder(chosen, "--project") if chosen else next(marked, None)
        if root and not cwd.is_relative_to(root):
            raise UsageError(f"--project {chosen} does not hold the working directory, {cwd}.")
        synced = [root or cwd]
        aliases = {}
        for mount in mounts:
            local, _, remote = (mount, "", "") if os.path.isdir(mount) else mount.partition("=")
            folder = _existing_folder(local.strip(), "--mount")
            if remote := remote.strip():
                if not remote.startswith("/"):
                    raise UsageError(f"--mount {mount}: the worker's path must be absolute.")
                aliases[folder.as_posix()] = remote.rstrip("/")
            elif any(each != folder and each.is_relative_to(folder) for each in synced):
                raise UsageError(f"--mount {local} holds the project or a mount. Try --project.")
            elif not any(map(folder.is_relative_to, synced)):
                synced.append(folder)
        if len(synced) > MOST_FOLDERS:
            raise UsageError(f"At most {MOST_FOLDERS - 1} folders can be mounted.")
        return cls(synced[0], cwd, bool(root), tuple(synced[1:]), aliases)

    def has_folders_of(self, other: "LocalProject") -> bool:
        return (self.root, self.mounts, self.aliases) == (other.root, other.mounts, other.aliases)

    def for_server(self) -> Project:
        """The inode is in the key, so that another laptop's folder at this path is another one."""
        folders = [escaped(each.as_posix()) for each in (self.root, *self.mounts)]
        aliases = {
            escaped(Path(here).relative_to(self.root).as_posix()): there
            for here, there in self.aliases.items()
            if Path(here).is_relative_to(self.root)
        }
        key = short_hash(f"{folders[0]} {self.root.stat().st_ino}")
        top = repository_of(self.root)
        above = escaped(top.as_posix()) if top and top != self.root else None
        return Project(key, folders, aliases, above)


def repository_of(folder: Path) -> Path | None:
    """The top of the git repository that holds a folder. One that holds the home does not count."""
    top = next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), None)
    return None if top is None or Path.home().resolve().is_relative_to(top) else top


def import_roots(folder: Folder, search: Iterable[str] = ()) -> list[str]:
    """The entries of `sys.path` that are in the project, and are not a virtual environment's."""
    environment = sys.prefix, sys.base_prefix
    entries = search or sys.path
    own = (each for each in entries if isinstance(each, str) and not each.startswith(environment))
    roots = dict.fromkeys(folder.resolve(each or ".") for each in own)
    return [root for root in roots if root is not None and not is_hidden(root)]


def locate_module(name: str) -> str | None:
    """The file or folder that this Python would import a top-level module from."""
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            return spec.origin or next(iter(spec.submodule_search_locations or ()), None)
    return None


def _existing_folder(text: str, flag: str) -> Path:
    folder = Path(text).expanduser().resolve()
    if not text or not folder.is_dir():
        raise UsageError(f"{flag} {text}: there is no such folder on this machine.")
    return folder
