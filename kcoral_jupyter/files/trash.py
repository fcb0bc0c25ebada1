"""The laptop's trash, which has what sync has deleted or replaced there.

    client/trash/TIME-own/PLACE       the user's own content, which stays for 30 days
                 TIME-result/PLACE    what had come from a worker, which goes when room is needed

`TIME` is in nanoseconds, and `PLACE` is the file's whole path. So the trash needs no index, and can
be searched with any file manager. It is outside the project, where git never sees it.
"""

import contextlib
import math
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from kcoral_jupyter import formatting, home
from kcoral_jupyter.errors import CannotMove, UsageError

RETENTION_DAYS = 30
SIZE_VARIABLE = "KCORAL_TRASH_GIB"
_DEFAULT_GIB = 20
_RETENTION_NS = RETENTION_DAYS * 86400 * 10**9
_BATCH = re.compile(r"(\d+)-(own|result)")
_MEASURE_EVERY = 300.0


class Item(NamedTuple):
    """One version of a file in the trash. `place` is where it was, and `stored` where it is."""

    place: Path
    stored: Path
    trashed_ns: int
    size: int
    is_own: bool


def limit() -> int:
    """The most bytes that the trash may hold."""
    text = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_GIB)
    try:
        return int(float(text) * 2**30)
    except (ValueError, OverflowError):
        raise UsageError(f"{SIZE_VARIABLE} must be a number of GiB, and not {text!r}.") from None


class Trash:
    """The trash of this user of this machine, which all their notebooks share."""

    def __init__(self) -> None:
        self.folder = home.folder("client", "trash")
        self._batch_ns = time.time_ns()
        self._size = 0
        self._droppable: dict[Path, Item] = {}
        """The newest result of each place, oldest first."""
        self._measured_at = -math.inf

    def begin_batch(self) -> None:
        """Have what comes next stand apart, as one cell's work that can be undone together."""
        self._batch_ns = max(time.time_ns(), self._batch_ns + 1)

    def put(self, place: Path, is_own: bool, must_copy: bool = False) -> bool:
        """Store the file or link at `place`, which the caller then replaces or deletes.

        Returns whether there was room. If there is none for the user's own content, this raises.
        """
        size = place.lstat().st_size
        if not self._make_room(size, superseded=None if is_own else place):
            if is_own:
                raise CannotMove(
                    f"your version would be lost, as the trash has no room for it. Move it away, "
                    f"or set {SIZE_VARIABLE} above {limit() / 2**30:g}"
                )
            return False
        try:
            item = self._store(place, is_own, must_copy)
        except OSError as error:
            if is_own:
                why = f"your version cannot be put in the trash, {self.folder} ({error.strerror})"
                raise CannotMove(why) from None
            return False
        self._size += size
        if not is_own:
            self._droppable[item.place] = item
        return True

    def items(self) -> list[Item]:
        """All that is there, newest first."""
        found = [item for batch in self._batches() for item in _items_in(batch)]
        return sorted(found, key=lambda item: -item.trashed_ns)

    def restore(self, item: Item, roots: Sequence[Path]) -> list[Path]:
        """Put a version back. What is in its way goes to the trash, and is returned.

        A link from one place in the `roots` to another is in the way, as it leads to other files.
        """

        def is_inside(place: Path) -> bool:
            return any(map(place.is_relative_to, roots))

        def blocks(above: Path) -> bool:
            if above.is_symlink() and is_inside(above) and is_inside(above.resolve()):
                return True
            return os.path.lexists(above) and not above.is_dir()

        in_the_way = next(filter(blocks, reversed(item.place.parents)), item.place)
        displaced = list(_files_at(in_the_way))
        for file in displaced:
            self._store(file, is_own=True, must_copy=False)  # Even if the trash is full.
            file.unlink()
        if item.place.is_dir():
            shutil.rmtree(item.place)
        item.place.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(item.stored, item.place)
        self._remove_empty_above(item.stored)
        return displaced

    def _new_place(self, place: Path, is_own: bool) -> Path:
        """Where a file is to be stored. If this batch has that name already, another begins."""
        while True:
            batch = self.folder / f"{self._batch_ns}-{'own' if is_own else 'result'}"
            # A drive of Windows becomes a folder, such as `C%3A`. Elsewhere there is none.
            stored = batch.joinpath(quote(place.drive, safe=""), *place.parts[1:])
            if not batch.exists():
                home.make_private(batch)
                (self.folder / ".gitignore").write_text("*\n")  # KCORAL_HOME may be in a project.
            above = next(each for each in stored.parents if os.path.lexists(each))
            has_no_link = above.resolve() == batch.resolve() / above.relative_to(batch)
            if has_no_link and above.is_dir() and not os.path.lexists(stored):
                stored.parent.mkdir(parents=True, exist_ok=True)
                os.utime(batch)  # Its days count from its last file, as a cell may run for weeks.
                return stored
            self.begin_batch()

    def _store(self, place: Path, is_own: bool, must_copy: bool) -> Item:
        stored = self._new_place(place, is_own)
        found = place.lstat()
        # A second name costs nothing, and the file is never missing from its place. But one that
        # has other names could still be changed through them.
        if not must_copy and stat.S_ISREG(found.st_mode) and found.st_nlink == 1:
            with contextlib.suppress(OSError):
                os.link(place, stored)
        if not os.path.lexists(stored):
            try:
                shutil.copy2(place, stored, follow_symlinks=False)
            except BaseException:
                stored.unlink(missing_ok=True)
                raise
        return Item(place, stored, self._batch_ns, found.st_size, is_own)

    def _make_room(self, size: int, superseded: Path | None) -> bool:
        """Drop old results until `size` more bytes fit. The user's own content is never dropped."""
        if time.monotonic() - self._measured_at > _MEASURE_EVERY:  # Other notebooks add to it.
            self._measure()
        if superseded in self._droppable:
            self._drop(self._droppable.pop(superseded))
        excess = self._size + size - limit()
        # Asked first, so that no result is dropped for a file that would not fit anyway.
        if excess > 0 and excess > sum(item.size for item in self._droppable.values()):
            return False
        while self._size + size > limit():
            self._drop(self._droppable.pop(next(iter(self._droppable))))
        return True

    def _measure(self) -> None:
        """Delete what has expired, and count the rest."""
        self._measured_at = time.monotonic()
        for batch in self._batches():
            with contextlib.suppress(FileNotFoundError):  # Another notebook may have been first.
                if time.time_ns() - batch.stat().st_mtime_ns > _RETENTION_NS:
                    shutil.rmtree(batch, ignore_errors=True)
        items = self.items()
        self._size = sum(item.size for item in items)
        self._droppable = {}
        for item in reversed(items):
            if not item.is_own:
                if older := self._droppable.pop(item.place, None):
                    self._drop(older)
                self._droppable[item.place] = item

    def _drop(self, item: Item) -> None:
        self._size -= item.size
        item.stored.unlink(missing_ok=True)
        self._remove_empty_above(item.stored)

    def _remove_empty_above(self, stored: Path) -> None:
        with contextlib.suppress(OSError):  # It ends at the trash, which has its `.gitignore`.
            os.removedirs(stored.parent)

    def _batches(self) -> list[Path]:
        return [each for each in self.folder.glob("*-*") if _BATCH.fullmatch(each.name)]

    def describe(self, items: list[Item]) -> str:
        used = formatting.size(sum(item.size for item in items))
        return f"{formatting.path(self.folder)} holds {used} of {formatting.size(limit())}"


def _items_in(batch: Path) -> Iterator[Item]:
    trashed_ns, kind = batch.name.split("-")
    for stored in _files_at(batch):
        with contextlib.suppress(OSError):  # Another notebook may have just dropped it.
            parts = stored.relative_to(batch).parts
            anchor = unquote(parts[0]) + os.sep if os.name == "nt" else f"/{parts[0]}"
            place = Path(anchor, *parts[1:])
            yield Item(place, stored, int(trashed_ns), stored.lstat().st_size, kind == "own")


def _files_at(place: Path) -> Iterator[Path]:
    """The file or link at a place, or every file and link below the folder there."""
    if place.is_symlink() or place.is_file():
        yield place
    elif place.is_dir():
        with contextlib.suppress(OSError):
            for child in place.iterdir():
                yield from _files_at(child)
