"""One side's folders, whose files are named by paths that cannot lead out of them.

A path is relative to the project's root. In a mounted folder, it begins with that folder's `/ID`.
"""

import contextlib
import functools
import os
import re
import shlex
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import xxhash

from kcoral_jupyter import atomic
from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files.messages import ELSEWHERE, FileEntry, nothing
from kcoral_jupyter.files.paths import folded, is_hidden, is_transient, join, parent, parents
from kcoral_jupyter.link.chunks import CHUNK
from kcoral_jupyter.link.project import SKELETON


class Stamp(NamedTuple):
    """What changes whenever a file does. `modified` is its mtime, and `changed` its ctime."""

    size: int
    modified: int = 0
    changed: int = 0
    inode: int = 0

    def is_settled(self) -> bool:
        """False for a file so new that it could change again within a clock tick, stamp and all."""
        # On Windows, `changed` is when the file was created.
        changed = self.modified if os.name == "nt" else self.changed
        return time.time_ns() - changed > _CLOCK_TICK_NS


FOLDER = Stamp(-1)
LINK = -2
"""The size in the stamp of a symbolic link."""
NOT_SENT = "/dev/null/this file was not sent"
"""Where a placeholder leads: a link that shows a name in listings, and can never be opened."""

_CLOCK_TICK_NS = 2_000_000_000
# A name that is not UTF-8 cannot be put in a message, so its stray bytes go as private characters.
_ESCAPE = {0xDC00 + byte: 0x10FE00 + byte for byte in range(128, 256)}
_UNESCAPE = {private: stray for stray, private in _ESCAPE.items()}


def escaped(name: str) -> str:
    return name if name.isascii() else name.translate(_ESCAPE)


def unescaped(name: str) -> str:
    return name if name.isascii() else name.translate(_UNESCAPE)


def quoted(place: str) -> str:
    """A place as it is typed after a magic."""
    if place.startswith(("-", "#")):
        place = f"./{place}"
    if '"' in place:
        return shlex.quote(place)
    return f'"{place}"' if re.search(r"[\s']", place) else place


class Folder:
    """A root and any mounted folders. It lists and describes what is in them.

    With `follows_links`, a link to a folder outside counts as that folder, as when a laptop keeps
    its outputs on a bigger disk. The worker follows none, as its links lead to its own data.
    """

    def __init__(
        self, root: Path, mounts: Mapping[str, Path] = {}, *, follows_links: bool = False
    ) -> None:
        self.root = root.resolve()
        self.roots = {"": self.root} | {prefix: each.resolve() for prefix, each in mounts.items()}
        self.digests: dict[str, tuple[Stamp, str]] = {}
        """Hashes of content, each of which holds as long as its stamp does."""
        self.inodes: dict[str, int] = {}
        """Each file's inode when it last moved, or else when it was first seen."""
        self.linked: dict[str, str] = {}
        """The links that count as folders, each with where it leads, ending in a separator."""
        self.placeholders: set[str] = set()
        """The links to `NOT_SENT` that have been met. They count as nothing."""
        self._follows_links = follows_links
        self._starts = {prefix: os.path.join(each, "") for prefix, each in self.roots.items()}

    # Paths and places

    def place(self, path: str) -> str:
        """Where `path` is on this machine. It is not checked: see `locate`."""
        prefix = ""
        if path.startswith("/"):
            name, _, path = path[1:].partition("/")
            prefix = f"/{name}"
        if prefix not in self._starts:
            raise CannotMove(f"{prefix}/{path} is in a folder that is not mounted here.")
        return self._starts[prefix] + unescaped(path)

    def has(self, path: str) -> bool:
        """False for a path in a folder that another session mounted, and this one has not."""
        return root_of(path) in self.roots

    def locate(self, path: str) -> Path:
        """Where `path` leads. Raises if that is outside the folders, by `..` or by a link."""
        if "\0" in path or (inside := self.resolve(self.place(path))) is None:
            raise CannotMove(f"{self.shown(path)} is outside {self.root}, so it cannot move.")
        return Path(self.place(inside))

    def path_of(self, place: str) -> str | None:
        """The path for a place on this machine, with no link followed. None if it is outside."""
        place = os.path.join(os.path.abspath(place), "")
        for prefix, start in (*self._starts.items(), *self.linked.items()):
            if os.path.normcase(place[: len(start)]) == os.path.normcase(start):
                inside = escaped(place[len(start) : -1].replace(os.sep, "/"))
                return join(prefix, inside) if inside else prefix
        return None

    def path_of_name(self, place: str) -> str | None:
        """The path for a place, following all links but one at its end, as a removal does."""
        above, name = os.path.split(os.path.abspath(place))
        return self.path_of(os.path.join(os.path.realpath(above), name))

    def resolve(self, place: str) -> str | None:
        """The path for a place, with every link followed. None if that is outside."""
        real = os.path.realpath(place)
        found = self.path_of(real)
        if found is None and self._follows_links and (path := self.path_of(place)):
            self._meet_links(path, set())
            return self.path_of(real)
        return found

    def paths_of(self, place: str) -> set[str]:
        """The path for a place, and the one that any links lead to, where those can sync."""
        paths = self.path_of(place), self.resolve(place)
        return {each for each in paths if each and not is_transient(each)}

    def _meet_links(self, path: str, seen: set[str]) -> None:
        """Look at each link on the way to a path, as one to follow may not have been met yet."""
        for each in (*parents(path), path):
            stamp = None if each in seen else self.stamp(each)
            seen.add(each)
            if stamp and stamp.size == LINK:
                above = os.path.dirname(self.place(each))
                with contextlib.suppress(OSError):
                    if named := self.path_of(os.path.join(above, os.readlink(self.place(each)))):
                        self._meet_links(named, seen)

    def shown(self, path: str) -> str:
        """A path as the user knows it."""
        return os.path.normpath(self.place(path)) if path.startswith("/") else path or "."

    def typed(self, path: str) -> str:
        """A path as the user would type it after a magic, from the working directory."""
        if not path.startswith("/"):
            with contextlib.suppress(OSError, ValueError):
                return quoted(os.path.relpath(self.place(path)))
        return quoted(os.path.normpath(self.place(path)))

    # What is there

    def stamp(self, path: str) -> Stamp | None:
        """Something that changes when a file does. None for nothing, or for a special file."""
        return self._look(path)[0]

    def exists(self, path: str) -> bool:
        return self.stamp(path) is not None

    @functools.cached_property
    def ignores_case(self) -> bool:
        return disk_ignores_case(self.root)

    def spelling(self, path: str) -> str:
        """A path as its folders list it. That takes a listing of each, so it is not for loops."""
        found = root_of(path)
        for name in filter(None, path.removeprefix(found).split("/")):
            listed = self.children(found)
            found = join(found, name)
            if found not in listed and self.exists(found):
                found = next((each for each in listed if folded(each) == folded(found)), found)
        return found

    def entry(self, path: str, *, with_digest: bool = True) -> FileEntry:
        """Describe what is at `path` now: a file, a folder, a link or nothing."""
        stamp, mode = self._look(path)
        if stamp is None:
            return nothing(path)
        if stamp == FOLDER:
            return FileEntry(path, 0, folder=True)
        if stamp.size == LINK:
            return FileEntry(path, 0, link=self._link_target(path))
        digest = self._digest(path, stamp, may_read=with_digest)
        return FileEntry(path, stamp.size, digest, False, bool(mode & stat.S_IXUSR), stamp.modified)

    def children(self, path: str = "") -> list[str]:
        """What is directly in a folder. One that cannot be read is empty.

        A draft whose writer has died is deleted on the way.
        """
        place = self.place(path)
        try:
            names = os.listdir(place)
        except (OSError, ValueError):
            return []
        atomic.remove_orphans(place, names)
        return [join(path, escaped(name)) for name in sorted(names) if not is_transient(name)]

    def walk(
        self, path: str = "", skip: Callable[[str], bool] = lambda folder: False
    ) -> Iterator[tuple[str, Stamp]]:
        """All that is under a folder, nearest first. It enters no link, nor a folder to `skip`."""
        folders = [path]
        for folder in folders:
            for child in self.children(folder):
                if stamp := self.stamp(child):
                    if stamp == FOLDER and not skip(child):
                        folders.append(child)
                    yield child, stamp

    # Folders' times, by which programs find the latest run

    def times(self, folders: Iterable[str]) -> dict[str, int]:
        """When each folder was last modified. A path that is no folder is left out."""
        found = {}
        for path in folders:
            with contextlib.suppress(OSError, ValueError):
                if path not in self.roots and self.stamp(path) == FOLDER:
                    found[path] = os.stat(self.place(path)).st_mtime_ns
        return found

    def times_around(self, entries: Iterable[FileEntry]) -> dict[str, int]:
        """The `times` of the folders that these are or are in, and of the folders above those."""
        folders = {each.path if each.folder else parent(each.path) for each in entries}
        return self.times(folders | set(map(parent, folders)))

    @contextlib.contextmanager
    def keeping_times(self, theirs: Mapping[str, int]) -> Iterator[None]:
        """Around writes in some folders, each of which ends with the later of its two times."""
        before = self.times(theirs)
        try:
            yield
        finally:
            for path, now in self.times(theirs).items():
                if (wanted := max(theirs[path], before.get(path, 0))) != now:
                    with contextlib.suppress(OSError, CannotMove):
                        os.utime(self.locate(path), ns=(wanted, wanted))

    def _look(self, path: str) -> tuple[Stamp | None, int]:
        try:
            found = os.lstat(place := self.place(path))
            mode = found.st_mode
            is_link = stat.S_ISLNK(mode)
            if is_link and os.readlink(place) == NOT_SENT:
                self.placeholders.add(path)
                return None, 0
            if is_link and os.readlink(place).endswith(f"/{SKELETON}"):
                return None, 0
        except (OSError, ValueError):
            self.linked.pop(path, None)
            return None, 0
        if is_link and self._follows_links and self._follow(path):
            return FOLDER, mode
        self.linked.pop(path, None)
        if stat.S_ISDIR(mode):
            return FOLDER, mode
        if not (is_link or stat.S_ISREG(mode)):
            return None, mode
        size = LINK if is_link else found.st_size
        return Stamp(size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino), mode

    def _follow(self, path: str) -> bool:
        """Have a link count as a folder if it leads to a plain one outside. Returns whether."""
        place = self.place(path)
        real = os.path.realpath(place)
        start = os.path.join(real, "")
        if not os.path.isdir(real):
            return False
        named = os.path.abspath(os.path.join(os.path.dirname(place), os.readlink(place)))
        if os.path.join(named, "").startswith(tuple(self._starts.values())):
            return False  # It leads outside by way of another link, which is the one to follow.
        if self.linked.get(path) == start:
            return True
        # One above ours would hold the link itself, and a hidden one may be `~/.ssh`.
        others = (*self._starts.values(), *self.linked.values())
        known = (*self.root.parts, ".cache", ".local")
        own_names = "/".join(name for name in Path(real).parts if name not in known)
        is_above = any(each.startswith(start) for each in others)
        if is_above or is_hidden(own_names) or self.path_of(real) is not None:
            return False
        self.linked[path] = start
        return True

    def _link_target(self, path: str) -> str:
        """The path that a link names. That may be another link, which can change by itself."""
        place = self.place(path)
        with contextlib.suppress(OSError):
            if (final := self.resolve(place)) is not None:
                above = os.path.realpath(os.path.dirname(place))
                named = self.path_of(os.path.join(above, os.readlink(place)))
                return final if named is None else named
        return ELSEWHERE

    def _digest(self, path: str, stamp: Stamp, may_read: bool) -> str:
        """The hash of a file's content, or "" if it is not known and is not read."""
        known = self.digests.get(path)
        if known and known[0] == stamp:
            return known[1]
        if not may_read:
            return ""
        may_cache = stamp.is_settled()  # Asked before the read, during which the file may change.
        hasher = xxhash.xxh3_128()
        try:
            with open(self.place(path), "rb", 0) as file:
                while chunk := file.read(min(stamp.size + 1, CHUNK)):
                    hasher.update(chunk)
        except OSError:
            return ""
        if may_cache:
            self.digests[path] = stamp, hasher.hexdigest()
        return hasher.hexdigest()


def disk_ignores_case(folder: Path) -> bool:
    """Whether a folder's disk ignores letter case. A name is tried, so nothing is written."""
    with contextlib.suppress(OSError):
        for above, names in ((folder, os.listdir(folder)), (folder.parent, [folder.name])):
            for name in names:
                other = name.swapcase()
                if name.isascii() and other != name and not is_transient(name):
                    return os.path.lexists(above / other) and other not in os.listdir(above)
    return False


def root_of(path: str) -> str:
    """The prefix of the folder that a path is in: "" for the project's root, else `/ID`."""
    return f"/{path.split('/', 2)[1]}" if path.startswith("/") else ""
