"""Write a worker's values to its session's folder, and read them back."""

import contextlib
import functools
import gc
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from kcoral_jupyter import atomic, environ, formatting
from kcoral_jupyter.errors import KCoralError, describe
from kcoral_jupyter.link import rpc
from kcoral_jupyter.link.chunks import Reader, of_file
from kcoral_jupyter.link.packets import Saved
from kcoral_jupyter.namespace import results
from kcoral_jupyter.namespace.delta.writer import NO_ROOM
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.saves import checkpoint, save_files
from kcoral_jupyter.saves.checkpoint import Header, Restored
from kcoral_jupyter.saves.messages import SaveReport


class _NotWritten(KCoralError):
    """The disk refused a save, after it had taken `room` bytes."""

    def __init__(self, error: OSError, room: int) -> None:
        super().__init__(f"The server's disk refused it ({error.strerror}).")
        self.room = room


class _Written(NamedTuple):
    """A save that is on the disk: its size, its header, and the names that it has."""

    size: int
    header: Header
    names: set[str]
    too_large: list[str]
    """The names that were left out for lack of room."""


class Saves:
    """A session's saves, as one worker sees them. `header` gives what goes beside the values.

    A new save replaces the backups whose values this worker has. Any other holds the work of a
    worker that died, and stays until it has been recovered.
    """

    def __init__(self, sync: ShellSync, folder: Path, header: Callable[[], Header]) -> None:
        self.last_restored: Path | None = None
        self._sync = sync
        self._folder = folder
        self._header = header
        self._own: dict[Path, set[str]] = {}
        """The backups whose values this worker has, with their names."""
        self._last_written: Path | None = None

    @property
    def has_final(self) -> bool:
        return (self._folder / save_files.FINAL).exists()

    def unrecovered(self) -> list[Path]:
        """The backups whose values this worker lacks, newest first."""
        return [path for path in save_files.backups(self._folder) if path not in self._own]

    # Writing

    def back_up(self) -> SaveReport:
        """Write a backup. If that fails, the earlier ones are as they were."""
        path = save_files.new_backup(self._folder)
        written = self._write(path)
        self._remove_own(written.header)
        self._own[path] = written.names
        self._last_written = path
        save_files.remove_surplus(self._folder)
        header = written.header
        outdated = checkpoint.outdated_warning(header.outdated)
        return SaveReport(written.size, header.warnings + header.unsaved_warnings() + outdated)

    def save_final(self, is_backup_current: bool) -> Saved:
        """Write the final save. With too little room, it has the smallest values."""
        path = self._folder / save_files.FINAL
        if is_backup_current and self._last_written:
            self._last_written.rename(path)
            save_files.flush(self._folder)
            return Saved(path.stat().st_size)
        written = self._write_what_fits(path)
        self._remove_own(written.header)
        if not written.too_large:
            return Saved(written.size)
        shown = filter(checkpoint.is_variable, written.too_large)
        return Saved(
            written.size, f"Not saved: {formatting.names(shown) or 'some parts'}{NO_ROOM}."
        )

    def _write_what_fits(self, path: Path) -> _Written:
        try:
            return self._write(path)
        except _NotWritten as error:
            failure = error.with_traceback(None)  # Its frames hold the pickles.
        room = failure.room * 9 // 10
        while room:
            with contextlib.suppress(_NotWritten):
                return self._write(path, room)
            room //= 2
        raise failure

    def _write(self, path: Path, room: int = 0) -> _Written:
        """Write a save. With `room`, it has only the values that fit in that many bytes."""
        _flush_files()
        secrets = environ.recognisable_secrets()
        header = self._header()
        set_up = [code for code in header.set_up if not any(s in code for s in secrets.values())]
        if set_up != header.set_up:
            header.warnings = ["Not saved: a --both cell that has a secret in its text."]
            header.set_up = set_up
        with checkpoint.taken(self._sync, header, secrets, room) as saved:
            written = _Written(_write_durably(path, saved), header, saved.names, saved.too_large)
            del saved
        return written

    def _remove_own(self, newer: Header) -> None:
        """Delete this worker's backups, except one with a value that the newer save lacks."""
        lacking = {name for name in newer.unsaved if results.is_users(name)}
        for path, names in self._own.items():
            if names.isdisjoint(lacking):
                path.unlink(missing_ok=True)
        self._own.clear()

    # Reading

    def restore(self, join: rpc.Join) -> Restored:
        """Restore the final save, which stays as a backup."""
        load = functools.partial(checkpoint.restore, self._sync, join=join)
        found = self.read(self._folder / save_files.FINAL, load)
        self.last_restored = save_files.demote(self._folder)
        assert self.last_restored
        self.take_over(self.last_restored, found)
        return found

    def drop_restored(self) -> None:
        """Delete the save that was restored, unless it has values that this worker never had."""
        if self.last_restored and self.last_restored in self._own:
            self.last_restored.unlink(missing_ok=True)

    def read(self, path: Path, load: Callable[[Header, Reader], Restored]) -> Restored:
        """Read a save with `load`. What goes wrong is a warning."""
        try:
            with open(path, "rb") as file:
                reader = Reader(of_file(file))
                return load(checkpoint.read_header(reader), reader)
        except Exception as error:
            return Restored([f"The saved values could not be restored: {describe(error)}."])

    def take_over(self, path: Path, found: Restored) -> None:
        """Note that this worker has a backup's values, if it has them all."""
        if found.is_whole:
            self._own[path] = found.names


def _write_durably(path: Path, saved: checkpoint.Checkpoint) -> int:
    """Write a file that is whole or absent after a power cut. Returns its size."""
    size = 0
    try:
        with atomic.replacing(path) as file:
            try:
                file.writelines(saved.pieces())
                file.flush()
                os.fsync(file.fileno())
            finally:
                size = os.fstat(file.fileno()).st_size
        save_files.flush(path.parent)
    except OSError as error:
        raise _NotWritten(error, size) from None
    return size


def _flush_files() -> None:
    """Flush every open file, such as a log, since the process may end without its clean-up."""
    for each in gc.get_objects():
        if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                each.flush()
