"""The record of a project's copy: what the copy holds, and what each laptop has agreed to.

    record/copy.sqlite   a row for each path of the copy, and for each path of each laptop's folder
           lock          held while a worker looks at the copy, or changes it for a notebook
           run-*         see `run_marks`
           set-aside/    the last damaged version of each file that has been mended

All of a copy's workers share it. It is also the copy's marker: if it goes, so may have the copy.
"""

import contextlib
import fcntl
import os
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
from msgspec.structs import replace

from kcoral_jupyter import home
from kcoral_jupyter.files.decide import is_same
from kcoral_jupyter.files.folder import FOLDER, LINK, Folder, Stamp, root_of
from kcoral_jupyter.files.messages import FileEntry, Origin, nothing
from kcoral_jupyter.worker.ipc import run_marks

UNKNOWN = Stamp(-3)
"""A stamp that no file has."""
COPY = "copy"
"""The scope of the rows that describe the copy. Any other scope is a laptop folder's key."""
_SCHEMA = """
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS versions (
        serial INTEGER PRIMARY KEY AUTOINCREMENT, scope TEXT, path TEXT, is_there INTEGER,
        row BLOB, UNIQUE (scope, path)
    );
    DELETE FROM versions WHERE path NOT IN (SELECT path FROM versions WHERE is_there);
"""


class Row(NamedTuple):
    """A version. One that the copy holds comes with the stamp that it has there."""

    entry: FileEntry
    stamp: Stamp | None = None


_DECODER = msgspec.msgpack.Decoder(Row)


class FileRecord:
    """The record, with all of it in memory too, so that a full or wiped disk does not stop a cell.

    A notebook that attaches from another folder has a scope of its own, which starts empty. So it
    cannot take a file of the copy's for an old version of one of its own.
    """

    def __init__(self, place: Path, folder: Folder) -> None:
        self.place = place
        self.is_new = not (place / "copy.sqlite").exists()
        self.folder = folder
        self.notebook = ""
        """The key of the laptop's folder that this worker now syncs with."""
        self._rows: defaultdict[str, dict[str, Row]] = defaultdict(dict)
        self._unsaved: set[tuple[str, str]] = set()
        self.serial = 0
        """The number of the last row that was read or written."""
        self._database: sqlite3.Connection | None = None
        self._lock_file: BinaryIO | None = None
        self._identity: os.stat_result | None = None
        self._mutex = threading.RLock()
        self._depth = 0

    def row(self, path: str, scope: str = COPY) -> Row:
        return self._rows[scope].get(path) or Row(nothing(path))

    def held(self, path: str) -> FileEntry:
        return self.row(path).entry

    def agreed(self, path: str) -> FileEntry:
        return self.row(path, self.notebook).entry

    def as_reported(self, path: str) -> FileEntry:
        """What the copy holds. To this notebook, what another laptop has sent is a result."""
        held = self.held(path)
        is_upload = held.exists and held.origin in (Origin.LAPTOP, Origin.BY_HAND)
        if is_upload and not is_same(held, self.agreed(path)):
            laptops = self._rows.keys() - {COPY}
            if any(is_same(held, self.row(path, each).entry) for each in laptops):
                return replace(held, origin=Origin.CELL)
        return held

    def agreed_otherwise(self, versions: list[FileEntry]) -> Iterator[FileEntry]:
        """The agreed versions that a notebook needs beside these, which the copy holds."""
        for held in versions:
            agreed = self.agreed(held.path)
            has_same_history = (held.origin, held.writing) == (agreed.origin, agreed.writing)
            if not (is_same(held, agreed) and (has_same_history or not held.exists)):
                yield agreed

    def agree(self, entries: Iterable[FileEntry]) -> None:
        self.update(self.notebook, {entry.path: Row(entry) for entry in entries})

    def confirm(self, changes: list[tuple[FileEntry, FileEntry]]) -> set[str]:
        """Record new agreed versions, each given with the one before.

        Returns the paths that are left out, as another notebook has recorded one meanwhile.
        """
        accepted = [new for old, new in changes if is_same(old, self.agreed(old.path))]
        self.agree(accepted)
        rows: dict[str, Row] = {}
        for entry in accepted:
            held, stamp = self.row(entry.path)
            # The notebook may have hashed a large file, or accepted one that was in doubt.
            origins = {Origin.UNEXPLAINED: Origin.CELL, Origin.OUTSIDE: entry.origin}
            origin = origins.get(held.origin, held.origin)
            known = replace(held, digest=entry.digest or held.digest, origin=origin)
            if held.is_file and is_same(held, entry) and known != held:
                rows[entry.path] = Row(known, stamp)
        self.update(COPY, rows)
        return {new.path for _, new in changes} - {each.path for each in accepted}

    def paths(self, scope: str = COPY) -> set[str]:
        return set(self._rows[scope])

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out this process's other threads, and the copy's other workers."""
        with self._mutex:
            self._depth += 1
            try:
                if self._depth == 1:
                    self._lock()
                yield
            finally:
                self._depth -= 1
                if not self._depth and self._lock_file:
                    with contextlib.suppress(OSError):
                        fcntl.lockf(self._lock_file, fcntl.LOCK_UN)

    def read(self) -> tuple[set[tuple[str, str]], bool]:
        """Take in other workers' rows. Returns their keys, and whether the record had been lost."""
        if self._database and _is_at(self._identity, self.place / "copy.sqlite"):
            with contextlib.suppress(sqlite3.Error, msgspec.DecodeError):
                return self._read_rows(self._database), False
        was_lost = self._identity is not None
        try:
            return self._open(), was_lost
        except (sqlite3.Error, msgspec.DecodeError):
            with contextlib.suppress(OSError, sqlite3.Error):
                (self.place / "copy.sqlite").unlink()
                return self._open(), was_lost
        except OSError:
            pass
        return set(), was_lost

    def update(self, scope: str, rows: Mapping[str, Row]) -> None:
        """Record rows. Any that the disk has no room for are written with later ones."""
        self._rows[scope].update(rows)
        self._unsaved.update((scope, path) for path in rows)
        if not (self._unsaved and self._database):
            return
        unsaved = ((key, self._rows[key[0]][key[1]]) for key in self._unsaved)
        values = [(*key, row.entry.exists, msgspec.msgpack.encode(row)) for key, row in unsaved]
        with contextlib.suppress(sqlite3.Error):
            with self._database as database:
                database.executemany("REPLACE INTO versions VALUES (NULL, ?, ?, ?, ?)", values)
                (serial,) = database.execute("SELECT MAX(serial) FROM versions").fetchone()
            self.serial = serial
            self._unsaved.clear()

    def _lock(self) -> None:
        # Without locks, as on some network disks, one worker at a time is still safe.
        with contextlib.suppress(OSError):
            place = self.place / "lock"
            if self._lock_file and not _is_at(os.fstat(self._lock_file.fileno()), place):
                self._lock_file.close()
                self._lock_file = None
            if not self._lock_file:
                self._lock_file = open(home.make_private(self.place) / "lock", "ab")  # noqa: SIM115
            fcntl.lockf(self._lock_file, fcntl.LOCK_EX)

    def _open(self) -> set[tuple[str, str]]:
        """Open the file. If it is a new one, it is filled from memory."""
        if self._database:
            self._database.close()
            self._database = None
        database = sqlite3.connect(self.place / "copy.sqlite", check_same_thread=False)
        try:
            database.executescript(_SCHEMA)
            self.serial = 0
            changed = self._read_rows(database)
        except BaseException:
            database.close()
            raise
        self._database = database
        self._identity = os.stat(self.place / "copy.sqlite")
        if not self.serial:
            self._unsaved = {(scope, path) for scope, rows in self._rows.items() for path in rows}
            self.update(COPY, {})
        self._migrate()
        return changed

    def _read_rows(self, database: sqlite3.Connection) -> set[tuple[str, str]]:
        query = "SELECT serial, scope, path, row FROM versions WHERE serial > ? ORDER BY serial"
        changed = set()
        for serial, scope, path, encoded in database.execute(query, (self.serial,)).fetchall():
            self._rows[scope][path] = _DECODER.decode(encoded)
            self.serial = serial
            changed.add((scope, path))
        self._unsaved -= changed
        return changed

    def _migrate(self) -> None:
        """Take over release 0.2.0's record, which has only what was agreed."""
        if not (old := self.place / "agreed.sqlite").exists():
            return
        rows: defaultdict[str, dict[str, Row]] = defaultdict(dict)
        roots = set(self.folder.roots)
        query = "SELECT * FROM agreed WHERE digest IS NOT NULL ORDER BY serial"
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(old)) as source:
            for _, scope, path, digest, size, modified, _ in source.execute(query).fetchall():
                entry = self._entry_from_0_2(path, digest, size, modified)
                rows[scope][path] = Row(entry)
                rows[COPY][path] = Row(entry, Stamp(size, modified))
                roots.add(root_of(path))
        run_marks.vouch(self.place, roots)  # What else is there are its results.
        for scope, own in rows.items():
            self.update(scope, own)
        if not self._unsaved:
            old.unlink()

    def _entry_from_0_2(self, path: str, digest: str, size: int, modified: int) -> FileEntry:
        if size == FOLDER.size or not digest:
            return FileEntry(path, 0, folder=True)
        if size == LINK or digest.startswith("-> "):
            return FileEntry(path, 0, link=digest.removeprefix("-> "))
        folder = self.folder
        is_executable = folder.has(path) and folder.entry(path, with_digest=False).executable
        return FileEntry(path, size, digest, False, is_executable, modified)


def _is_at(identity: os.stat_result | None, place: Path) -> bool:
    """Whether a file that is held open is still the one at its place."""
    try:
        return identity is not None and os.path.samestat(identity, os.stat(place))
    except OSError:
        return False
