"""Put the files of a payload into a folder, each only once all of it has arrived."""

import contextlib
import functools
import importlib
import importlib.util
import os
import shutil
import stat
from collections.abc import Iterator, Set
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash
from msgspec.structs import replace

from kcoral_jupyter import atomic
from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files import open_files, paths
from kcoral_jupyter.files.folder import FOLDER, NOT_SENT, Folder, unescaped
from kcoral_jupyter.files.messages import FileEntry, Writing
from kcoral_jupyter.link.chunks import CHUNK, Reader, of_file
from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.link.project import SKELETON

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
_LITTER = (paths.BYTECODE, ".DS_Store", ".ipynb_checkpoints", ".cache")
_BATCH_ENTRIES = 1000
_BATCH_BYTES = 16 * CHUNK


class Arrival(NamedTuple):
    """A version that has arrived whole. A small file's content is `data`, a large one's a draft."""

    entry: FileEntry
    data: bytes = b""
    draft: Path | None = None


class _Occupied(Exception):
    """A folder that is to go holds something that was not to go with it."""


class FileWriter:
    """Writes a payload in batches. Each side of a project's sync adds its guards in a subclass.

    With `force`, a folder that is in the way goes with all that is in it.
    """

    def __init__(self, folder: Folder, force: bool = False) -> None:
        self.received: set[str] = set()
        """The paths that the payload had."""
        self.written: list[FileEntry] = []
        self.failures: dict[str, str] = {}
        """By path, why a file was not written. The others are written all the same."""
        self.occupied: list[str] = []
        """The folders that stay, as they were not empty."""
        self._folder = folder
        self._force = force
        self._parents: dict[str, str] = {}

    def read(self, reader: Reader, asked: Set[str] | None = None) -> None:
        """Read a payload. With `asked`, accept no other paths."""
        entries = reader.value(list[FileEntry])
        self.received = {entry.path for entry in entries}
        if asked is not None and (unasked := self.received - asked):
            raise CannotMove(f"{min(unasked)} arrived, but was not asked for.")
        # Deletions go first and deepest first, so that a folder can give way to a file.
        gone = sorted((each for each in entries if not each.exists), key=lambda e: -len(e.path))
        batch: list[Arrival] = []
        size = 0
        # A batch is placed under one lock and one scan, which would be slow for each small file.
        for entry in [*gone, *(each for each in entries if each.exists)]:
            content = reader.pieces(entry.size or 0)
            with self._noting_failure(entry.path):
                batch.append(self._receive(entry, content))
            for _ in content:  # What is left of a file that failed.
                pass
            size += entry.size or 0
            has_draft = bool(batch and batch[-1].draft)  # It must not outlive a failed transfer.
            if has_draft or len(batch) >= _BATCH_ENTRIES or size >= _BATCH_BYTES:
                self._place_batch(batch)
                batch = []
                size = 0
        if entries:
            self._place_batch(batch)
            importlib.invalidate_caches()

    # For subclasses

    def _placing(self, entries: list[FileEntry]) -> contextlib.AbstractContextManager[object]:
        """Around the placing of one batch, during which nothing waits for the link."""
        return contextlib.nullcontext()

    def _may_place(self, arrival: Arrival) -> bool:
        """The last check before a path changes. It may raise `CannotMove` with a reason."""
        return True

    def _back_up(self, path: str, is_overwritten: bool) -> None:
        """Called before a file or a link is replaced or deleted, or is overwritten in place."""

    def _draft_folder(self, path: str) -> Path:
        """Where a file is written until it is whole: the nearest folder above it."""
        found = next(p for p in [*reversed(paths.parents(path)), ""] if self._is_folder(p))
        return self._folder.locate(found)

    # Receiving

    def _receive(self, entry: FileEntry, content: Iterator[Buffer]) -> Arrival:
        if not entry.is_file:
            return Arrival(entry)
        if (entry.size or 0) <= CHUNK:
            data = b"".join(content)
            return Arrival(_with_digest(entry, xxhash.xxh3_128_hexdigest(data)), data)
        hasher = xxhash.xxh3_128()
        with self._drafting(entry) as (draft, file):
            for piece in content:
                hasher.update(piece)
                file.write(piece)
        return Arrival(_with_digest(entry, hasher.hexdigest()), draft=draft)

    @contextlib.contextmanager
    def _drafting(self, entry: FileEntry) -> Iterator[tuple[Path, BinaryIO]]:
        draft = atomic.draft_in(self._draft_folder(entry.path))
        try:
            with open(os.open(draft, _CREATE, _new_mode(entry)), "wb") as file:
                yield draft, file
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    @contextlib.contextmanager
    def _noting_failure(self, path: str) -> Iterator[None]:
        try:
            yield
        except _Occupied:
            self.occupied.append(path)
        except (OSError, CannotMove) as error:
            self.failures[path] = getattr(error, "strerror", None) or str(error)

    # Placing

    def _place_batch(self, batch: list[Arrival]) -> None:
        self._parents.clear()
        try:
            with self._placing([arrival.entry for arrival in batch]):
                for arrival in batch:
                    with self._noting_failure(arrival.entry.path):
                        if self._may_place(arrival):
                            self._place(arrival)
                            self.written.append(arrival.entry)
        finally:
            for draft in filter(None, (arrival.draft for arrival in batch)):
                draft.unlink(missing_ok=True)

    def _place(self, arrival: Arrival) -> None:
        entry = arrival.entry
        if not (entry.exists or os.path.lexists(self._folder.place(entry.path))):
            return
        target = self._target(entry.path)
        if entry.is_file and not arrival.draft and self._create(target, entry, arrival.data):
            return
        old = self._folder.stamp(entry.path)
        if old == FOLDER and entry.folder:
            return
        if old == FOLDER:
            self._remove_folder(entry.path, Path(target))
        if entry.is_file:
            self._place_file(arrival, Path(target))
            return
        link = None if entry.link is None else self._link_text(entry.link, target)
        if os.path.lexists(target):
            self._back_up(entry.path, is_overwritten=False)
            os.unlink(target)
        if entry.folder:
            os.mkdir(target)
        elif link:
            os.symlink(link, target)

    def _target(self, path: str) -> str:
        """Where a path is, in a folder that exists and is inside. No link is followed."""
        above, _, name = path.rpartition("/")
        if os.name == "nt" and not paths.suits_windows(path):
            advice = ". On the worker, only `/` separates folders" if "\\" in path else ""
            raise CannotMove(f"Windows does not allow that name{advice}")
        is_root = path == f"/{name}"
        if is_root or name in ("", ".", "..") or os.path.basename(name) != name or "\0" in name:
            raise CannotMove("its name cannot be used on this machine")
        if above not in self._parents:  # Resolving is slow, so it is done once for a batch.
            place = self._folder.locate(above)
            if place != Path(self._folder.place(above)):
                raise CannotMove(f"{self._folder.shown(above)} is a link here, and not a folder")
            place.mkdir(parents=True, exist_ok=True)
            self._parents[above] = os.path.join(place, "")
        return self._parents[above] + unescaped(name)

    def _link_text(self, path: str, target: str) -> str:
        self._folder.locate(path)
        return os.path.relpath(self._folder.place(path), os.path.dirname(target))

    def _is_folder(self, path: str) -> bool:
        return path in self._folder.roots or self._folder.stamp(path) == FOLDER

    def _remove_folder(self, path: str, target: Path) -> None:
        self._parents.clear()
        if target.is_symlink():  # It only counts as a folder, and goes as any link does.
            return
        if not (self._force or all(map(_is_litter, target.iterdir()))):
            raise _Occupied
        for below, stamp in list(self._folder.walk(path)):
            if stamp != FOLDER:
                self._back_up(below, is_overwritten=False)
        shutil.rmtree(target)

    def _create(self, target: str, entry: FileEntry, data: bytes) -> bool:
        """Write a small file with no draft, which takes half the time. False if it is not new."""
        try:
            handle = os.open(target, _CREATE, _new_mode(entry))
        except (FileExistsError, IsADirectoryError, PermissionError):  # As for Windows' folders.
            return False
        try:
            while data:  # A file object would add a third to the time.
                data = data[os.write(handle, data) :]
            self._folder.inodes[entry.path] = os.fstat(handle).st_ino
        except OSError:
            os.unlink(target)
            raise
        finally:
            os.close(handle)
        _set_time(target, entry)
        return True

    def _place_file(self, arrival: Arrival, target: Path) -> None:
        entry = arrival.entry
        draft = arrival.draft
        if not draft:
            with self._drafting(entry) as (draft, file):
                file.write(arrival.data)
        try:
            old = target.lstat() if os.path.lexists(target) else None
            is_in_place = bool(old and self._suits_in_place(arrival, target, old))
            if old:
                self._back_up(entry.path, is_overwritten=is_in_place)
            if is_in_place:
                _overwrite(draft, target)
            else:
                _rename(draft, target)
        finally:
            draft.unlink(missing_ok=True)
        if old and stat.S_ISREG(old.st_mode):
            target.chmod(old.st_mode | stat.S_IXUSR if entry.executable else old.st_mode & ~0o111)
        self._folder.inodes[entry.path] = target.stat().st_ino
        _set_time(str(target), entry)

    def _suits_in_place(self, arrival: Arrival, target: Path, old: os.stat_result) -> bool:
        """Whether a file is to be written over, and not replaced by a rename.

        A log that is being followed, or a database that is open, would be cut off by a rename. But
        a file with a second name is never written over, as that may be a snapshot.
        """
        is_plain = stat.S_ISREG(old.st_mode) and old.st_mode & stat.S_IWUSR
        if not is_plain or old.st_nlink > 1:
            return False
        if is_growth(arrival, target):
            return True
        if not arrival.entry.is_edited_in_place:
            return False
        # Windows cannot replace a file that is open, and is slow to say which are.
        return os.name == "nt" or os.path.realpath(target) in self._open_here

    @functools.cached_property
    def _open_here(self) -> set[str]:
        return open_files.open_here()


def is_growth(arrival: Arrival, place: Path) -> bool:
    """Whether an arrival begins with all that the file at `place` has."""
    if place.stat().st_size > (arrival.entry.size or 0):
        return False
    if not arrival.draft:
        return arrival.data.startswith(place.read_bytes())
    with open(place, "rb") as old, open(arrival.draft, "rb") as new:
        return all(chunk == new.read(len(chunk)) for chunk in of_file(old))


def _with_digest(entry: FileEntry, digest: str) -> FileEntry:
    """An entry with the digest of what came. If another was announced, it changed on the way."""
    if entry.digest and entry.digest != digest:
        return replace(entry, digest=digest, writing=Writing.OPEN)
    return entry if entry.digest else replace(entry, digest=digest)


def _new_mode(entry: FileEntry) -> int:
    return 0o777 if entry.executable else 0o666


def _is_litter(place: Path) -> bool:
    """Whether something is made by tools for themselves, and may go with its folder."""
    is_placeholder = place.is_symlink() and os.readlink(place).endswith((NOT_SENT, f"/{SKELETON}"))
    return is_placeholder or place.name in _LITTER


def _set_time(target: str, entry: FileEntry) -> None:
    """Give a file its original's time. A module keeps this machine's, for `%autoreload`."""
    if not target.endswith(".py"):
        os.utime(target, ns=(entry.modified_ns, entry.modified_ns))
        return
    with contextlib.suppress(OSError):  # Its bytecode goes by whole seconds, and may look current.
        os.unlink(importlib.util.cache_from_source(target))


def _rename(draft: Path, target: Path) -> None:
    """Replace a file in one step, also with a draft that is on another mount."""
    beside = atomic.draft_in(target.parent)
    try:
        os.replace(shutil.move(draft, beside), target)
    finally:
        beside.unlink(missing_ok=True)


def _overwrite(draft: Path, target: Path) -> None:
    """Copy one file into another, its new end first, so that a full disk leaves the old whole."""
    with open(draft, "rb") as source, open(target, "r+b") as file:
        length = source.seek(file.seek(0, os.SEEK_END))
        try:
            shutil.copyfileobj(source, file)
            file.flush()
        except OSError:
            os.truncate(target, length)
            raise
        source.seek(0)
        for start in range(0, length, CHUNK):
            chunk = source.read(CHUNK)
            file.seek(start)
            if file.read(len(chunk)) != chunk:
                file.seek(start)
                file.write(chunk)
        file.truncate(source.seek(0, os.SEEK_END))
