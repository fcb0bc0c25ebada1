"""Match paths and glob patterns, against a folder on disk or against a set of paths."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator

from kcoral_jupyter.files.paths import folded, join, parent, parents

_MOST_VISITED = 200_000


def is_pattern(text: str) -> bool:
    return bool(re.search(r"[*?]|\[.+\]", text))


def on_disk(pattern: str) -> Iterable[str]:
    """The places that a pattern matches on this machine. A name that exists is no pattern."""
    return [pattern] if os.path.lexists(pattern) else glob.iglob(pattern)


def overlap(one: str, other: str) -> bool:
    """Whether two paths or patterns may name the same thing, or one something inside the other."""
    for ours, theirs in zip(one.split("/"), other.split("/"), strict=False):
        if "**" in (ours, theirs):
            return True
        is_match = fnmatch.fnmatchcase(ours, theirs) or fnmatch.fnmatchcase(theirs, ours)
        if not (is_match or ours == theirs):
            return False
    return True


def levels(
    pattern: str, children: Callable[[str], Iterable[str]], exists: Callable[[str], bool]
) -> Iterator[list[str]]:
    """What a pattern matches up to each of its parts in turn. A name that exists is no pattern."""

    def matching(folder: str, part: str) -> Iterable[str]:
        if exists(path := join(folder, part)):
            return [path]
        inside = children(folder) if is_pattern(part) else ()
        return (each for each in inside if fnmatch.fnmatchcase(each.rpartition("/")[2], part))

    level = [""]
    for part in re.findall(r"^/[^/]+|[^/]+", pattern):
        if part == "**":
            for folder in level:  # The list grows as it is read, breadth first.
                if len(level) < _MOST_VISITED:
                    level += children(folder)
        else:
            level = [found for folder in level for found in matching(folder, part)]
        yield list(level)


class PathSet:
    """A set of paths, kept as a tree so that a pattern is matched without a look at all of them."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self.paths: set[str] = set()
        self._below: dict[str, set[str]] = {}
        for path in paths:
            self.add(path)

    def add(self, path: str) -> None:
        self.paths.add(path)
        while path and path not in self._below.setdefault(above := parent(path), set()):
            self._below[above].add(path)
            path = above

    def discard(self, path: str) -> None:
        self.paths.discard(path)
        while path and self._exists(path) and path not in self.paths and not self._below.get(path):
            self._below.pop(path, None)
            self._below[parent(path)].remove(path)
            path = parent(path)

    def find(self, pattern: str, *, deep: bool = False) -> Iterator[str]:
        """The paths that a pattern matches or leads through. If `deep`, also all below a match."""
        if not (deep or is_pattern(pattern)):
            yield from self.paths.intersection([*parents(pattern), pattern])
            return
        for level in levels(join(pattern, "**") if deep else pattern, self.children, self._exists):
            yield from self.paths.intersection(level)

    def children(self, folder: str) -> list[str]:
        return [each for each in list(self._below.get(folder, ())) if folder or each[0] != "/"]

    def _exists(self, path: str) -> bool:
        return path in self._below.get(parent(path), ())


class CaselessPathSet(PathSet):
    """A set of paths in which `find` takes any spelling, as a disk that ignores case does."""

    def __init__(self) -> None:
        super().__init__()
        self._folded = PathSet()
        self._spellings: dict[str, set[str]] = {}

    def add(self, path: str) -> None:
        super().add(path)
        self._folded.add(key := folded(path))
        self._spellings.setdefault(key, set()).add(path)

    def discard(self, path: str) -> None:
        super().discard(path)
        if others := self._spellings.pop(key := folded(path), set()) - {path}:
            self._spellings[key] = others
        else:
            self._folded.discard(key)

    def find(self, pattern: str, *, deep: bool = False) -> Iterator[str]:
        for key in self._folded.find(folded(pattern), deep=deep):
            yield from self._spellings[key]
