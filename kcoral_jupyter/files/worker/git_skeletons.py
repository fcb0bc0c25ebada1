"""Keep the skeletons of the laptop's repositories on the worker, current whenever they are used.

    record/git/bin/git            runs `git_shim`, and comes first on PATH
               ID/skeleton.git/   as `files.git_skeleton` has made it, with `copy.json` for the shim
                  link            leads to the copy's `.git`
                  top/            stands for the folders above the project, if the worker lacks them

The copy has only a link to each, which sync never sees. So nothing in one can come home.
A skeleton is asked for when a cell first looks at `.git` or starts a program, as any may run git.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import sys
import time
import uuid
from pathlib import Path

from kcoral_jupyter import atomic, home
from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files.folder import unescaped
from kcoral_jupyter.files.messages import GetSkeletons, Skeletons
from kcoral_jupyter.files.paths import join
from kcoral_jupyter.files.worker.activity import Sign
from kcoral_jupyter.files.worker.sync import WorkerFileSync
from kcoral_jupyter.link.project import SKELETON, skeleton_place

_GIT = re.compile(r"(?<![\w.-])git\b")
_EARLY = 2.0
"""For this many seconds of a cell, the notebook that has sent it can be counted on to answer."""
_SHIM = Path(__file__).with_name("git_shim.py")


def names_git(words: list[str]) -> bool:
    return any(map(_GIT.search, words))


class GitSkeletons:
    """Asks the notebook for skeletons before a cell looks at `.git` or starts any program."""

    def __init__(self, files: WorkerFileSync) -> None:
        self._copy = files.copy
        self._files = files
        self._place = files.copy.record.place / "git"
        self._version = ""
        self._skeletons: dict[str, dict[str, bytes]] = {}
        self._asked_with: object = None
        """The state of the copy when the notebook was last asked during this cell."""
        self._late_from = 0.0
        self._unchanged: set[str] = set()
        """The tracked files whose content no skeleton has."""
        shim = f"{self._place}/bin{os.pathsep}"
        without_shim = os.environ.get("PATH", os.defpath).replace(shim, "")
        self._git = shutil.which("git", path=without_shim)
        if self._git:
            os.environ["PATH"] = shim + without_shim

    def begin_cell(self) -> None:
        self._asked_with = None
        self._late_from = time.monotonic() + _EARLY

    def refresh_if_late(self) -> None:
        """Ask during a long cell, which may use git hours from now, while the laptop sleeps."""
        if not self._asked_with and time.monotonic() > self._late_from:
            self.refresh(is_git=False)

    def refresh(self, is_git: bool) -> None:
        """Bring the skeletons up to date. `is_git` tells that git itself is about to run."""
        copy = self._copy
        signs = copy.activity.signs.paths
        named = list(signs[Sign.NAMED])
        may_diff = is_git or names_git(named)
        is_without_git = self._version and not (self._skeletons or may_diff)
        if is_without_git and not any(p.endswith(".git") for p in list(self._files.absent.paths)):
            return
        if self._asked_with:
            lacks_content = self._unchanged & (signs[Sign.WROTE] | signs[Sign.REMOVED])
            is_early = time.monotonic() < self._late_from
            if not (may_diff and (is_early or lacks_content)):
                return
        with self._files.channel.calling(with_files=True) as can_ask:
            if not can_ask:
                if is_git and self._place.exists() and not self._asked_with:
                    raise CannotMove(
                        "The worker cannot ask for the state of the laptop's git repository "
                        "between cells. Use git in the cell that starts this thread."
                    )
                return
            copy.scan()
            named = sorted(filter(copy.index.stamps.__contains__, named)) if may_diff else []
            if self._asked_with == (copy.record.serial, named, may_diff):
                return
            self._files.exchange()
            answer = self._files.channel.ask(GetSkeletons(self._version, named, may_diff)).message
            assert isinstance(answer, Skeletons)
            self._skeletons = {
                path: {p: self._skeletons[path][p] if c is None else c for p, c in files.items()}
                for path, files in answer.files.items()
            }
            self._version = answer.version
            with copy.locked():
                self._write_all(is_git)
                self._asked_with = copy.record.serial, named, may_diff

    def refuse_change(self, place: str) -> None:
        """Raise if a place is in a skeleton, as when a library makes a commit without git."""
        if ".git/" in place and Path(place).resolve().is_relative_to(self._place.resolve()):
            raise CannotMove(
                f"Cannot change {place}: the repository is the laptop's, and nothing in the "
                "worker's .git comes home. Do this in a local cell."
            )

    def _write_all(self, is_git: bool) -> None:
        places = {skeleton_place(self._copy.record.place, path): path for path in self._skeletons}
        self._unchanged = set()
        try:
            for gone in set(self._place.glob(f"*/{SKELETON}")) - places.keys():
                self._remove(gone)
            for place, path in places.items():
                self._write(place, path)
            if self._git and places:
                command = shlex.join([sys.executable, "-IS", str(_SHIM), self._git])
                script = os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n')
                atomic.write(self._place / "bin/git", script, 0o755)
            else:
                (self._place / "bin/git").unlink(missing_ok=True)
        except OSError as error:
            shutil.rmtree(self._place, ignore_errors=True)  # Half of one would give wrong answers.
            if is_git:
                raise CannotMove(f"Cannot write the worker's .git: {error.strerror}.") from None

    def _remove(self, place: Path) -> None:
        """Delete a skeleton that the notebook has not sent, unless it is of another one's mount."""
        with contextlib.suppress(OSError):
            link = (place.parent / "link").readlink()
            folder = self._copy.folder
            if folder.path_of(str(link)) is None and link.parent not in folder.root.parents:
                return
            if link.resolve() == place.resolve():
                link.unlink()
        shutil.rmtree(place.parent)

    def _write(self, place: Path, path: str) -> None:
        """Write the skeleton of the repository that holds a folder of the copy."""
        root = top = Path(self._copy.folder.place(path))
        files = dict(self._skeletons[path])
        branches = [name for name in files if name.startswith("refs/")]
        if not all((place / unescaped(name)).is_file() for name in branches):
            shutil.rmtree(place / "refs/heads", ignore_errors=True)  # `a/b` is in the way of `a`.
        # Locks stop a library, or a git that the shim has not started, from making a commit.
        # They are folders, as GitPython would take a file for a branch.
        for name in ("index", "HEAD", "config", *branches):
            (place / f"{unescaped(name)}.lock").mkdir(parents=True, exist_ok=True)
        if "worktree.json" in files:  # A laptop with no git sends only HEAD and the branches.
            laptop = json.loads(files["worktree.json"])
            for folder in ("objects", "refs"):
                (place / folder).mkdir(parents=True, exist_ok=True)
            if prefix := laptop["prefix"]:
                top = _top(root, prefix, place)
                files["config"] += os.fsencode(f'[core]\nworktree = "{top}"\n')
            times = self._times(path) | dict.fromkeys(laptop["results"], -1)
            described = {"root": str(root), "top": str(top), "times": times}
            files["copy.json"] = json.dumps(described).encode()
            unchanged = {each.removeprefix(prefix) for each in laptop["unchanged"]}
            self._unchanged.update(join(path, p) for p in unchanged.difference(laptop["results"]))

        # Only the disk can tell what is there: another worker may have written it, or a purge.
        wanted = {f"{place}/{unescaped(name)}": content for name, content in files.items()}
        found = {f"{above}/{name}" for above, _, names in os.walk(place) for name in names}
        # Git may be reading it meanwhile, so what is referred to comes first and goes last.
        for each in sorted(wanted, key=lambda each: not re.search("/(objects|worktree)/", each)):
            if each not in found or Path(each).read_bytes() != wanted[each]:
                atomic.write(Path(each), wanted[each], 0o644)
        for each in found - wanted.keys():
            os.unlink(each)

        # In a sandbox the link is there already, as nothing can be written above the copy.
        has_room = top in root.parents and (os.access(top, os.W_OK) or (top / ".git").is_symlink())
        self._link((top if has_room else root) / ".git", place, path)

    def _times(self, folder: str) -> dict[str, int]:
        """When each file in a folder of the copy last changed, as far as the notebook has heard."""
        start = join(folder, "")
        return {
            unescaped(path.removeprefix(start)): stamp.changed
            for path, stamp in self._copy.index.stamps.items()
            if path.startswith(start) and path not in self._copy.unreported
        }

    def _link(self, link: Path, place: Path, path: str) -> None:
        copy = self._copy
        if not link.parent.is_dir() or link.resolve() == place.resolve():
            return
        if link.exists() and not link.is_symlink():
            if path not in copy.folder.roots:
                return  # A cell has made or cloned its own there.
            aside = home.make_private(copy.record.place / "set-aside") / f"git-{uuid.uuid4().hex}"
            with copy.changing(join(path, ".git")):
                shutil.move(link, aside)
        _symlink(link, place)
        _symlink(place.parent / "link", link)


def _top(root: Path, prefix: str, skeleton: Path) -> Path:
    """The top of a working tree that has `root` at `prefix`. Failing that, one that links to it."""
    if f"{root}/".endswith(f"/{prefix}"):
        return root.parents[prefix.count("/") - 1]
    top = skeleton.parent / "top"
    _symlink(top / prefix, root)
    _symlink(top / ".git", skeleton)
    return top


def _symlink(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    if not (link.is_symlink() and link.readlink() == target):
        link.unlink(missing_ok=True)
        link.symlink_to(target)
