"""Each user's copies of their projects, which last from one session to the next.

projects/USER/KEY/ID/NAME/    a copy of one of the notebook's folders
                  record/     what those hold, and what the laptop has (see `files.worker.record`)

A sandboxed worker sees only those innermost folders, so it cannot put a link on the way to them.
"""

import contextlib
import os
import re
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from kcoral_jupyter import home
from kcoral_jupyter.link.project import Project, short_hash

Listing = dict[Path, tuple[int, int]]
_DISCARDED = ".discarded-"


@dataclass(frozen=True)
class ProjectDir:
    """The folder that holds one project's copies."""

    path: Path
    project: Project

    @property
    def record(self) -> Path:
        return self.path / "record"

    @property
    def copies(self) -> list[Path]:
        """One for each of the notebook's folders, under the same name if that is a plain one."""
        return [
            self.path
            / short_hash(folder)
            / (re.findall(r"\w[\w .-]{0,60}\Z", folder) or ["files"])[0]
            for folder in self.project.folders
        ]

    def open(self) -> None:
        """Create what is missing, and mark the project as used now."""
        for folder in (self.record, *self.copies):
            home.make_private(folder)
        self.path.touch()


def of(owner: str, project: Project) -> ProjectDir:
    """A project's folder. Aliases are links in the copy, so each set of them has its own."""
    name = project.key
    if project.aliases:
        name += f"-{short_hash(repr(sorted(project.aliases.items())))}"
    return ProjectDir(home.folder("projects", home.user_name(owner), name), project)


def with_existing_copy(owner: str, project: Project) -> Project:
    """A project, without its aliases if release 0.2.0 has put their links in its plain copy."""
    plain = replace(project, aliases={})
    if project.aliases and not of(owner, project).path.exists():
        root = of(owner, plain).copies[0]
        with contextlib.suppress(OSError, ValueError):
            if all(os.readlink(root / path) == to for path, to in project.aliases.items()):
                return plain
    return project


def every() -> list[Path]:
    """The `ProjectDir.path` of every project. What a `discard` left unfinished is deleted."""
    for leftover in home.folder("projects").glob(f"{_DISCARDED}*"):
        shutil.rmtree(leftover, ignore_errors=True)
    return list(home.folder("projects").glob("[!.]*/*"))


def listing(folder: Path) -> Listing:
    """The size and time of each file of a project's copies."""
    found = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            status = path.lstat()
            found[path.relative_to(folder)] = status.st_size, status.st_mtime_ns
    return {path: each for path, each in found.items() if path.parts[0] != "record"}


def merge(returned: Path, into: Path, sent: Listing) -> bool:
    """Take back a copy that a session has had on another machine. `sent` lists it as it left.

    The `returned` copy replaces the one in `into`, record and all. But a file that another session
    has changed in `into` meanwhile is carried over, unless the returned file has a newer change.
    Returns whether any file was carried over.
    """
    theirs = listing(returned)
    has_kept = False
    for path, ours in listing(into).items():
        is_newer = theirs.get(path) == sent.get(path) or ours[1] > theirs.get(path, (0, 0))[1]
        target = returned / path
        # The session's code could have made a link of a folder, to have us write outside the copy.
        has_no_link = os.path.realpath(target.parent) == str(returned.resolve() / path.parent)
        if ours != sent.get(path) and is_newer and has_no_link:
            with contextlib.suppress(OSError):
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(into / path, target)
                has_kept = True
    home.make_private(into.parent)
    discard(into)
    returned.rename(into).touch()
    return has_kept


def size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def discard(path: Path) -> None:
    """Delete a copy all at once, as half of one would pass for files that a cell had deleted."""
    with contextlib.suppress(FileNotFoundError):
        aside = path.rename(path.parents[1] / f"{_DISCARDED}{uuid.uuid4().hex}")
        shutil.rmtree(aside, ignore_errors=True)
