"""Write results into the user's project. No other part of sync changes a file there."""

import contextlib
import enum
import os
from collections.abc import Iterator
from pathlib import Path

from kcoral_jupyter import atomic, home
from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files import selection
from kcoral_jupyter.files.decide import Action, decide, has_same_content
from kcoral_jupyter.files.messages import FileEntry, Origin, Writing, nothing
from kcoral_jupyter.files.paths import join, parent
from kcoral_jupyter.files.sync_state import SyncState
from kcoral_jupyter.files.trash import Trash
from kcoral_jupyter.files.writer import Arrival, FileWriter, is_growth


class Demand(enum.Enum):
    """Who wants a file downloaded, which decides what it may replace."""

    NOBODY = enum.auto()
    """The file comes unasked, and replaces a finished file only if it is finished too."""
    CELL = enum.auto()
    """A local cell needs the file, which may be unfinished if no code is writing to it now."""
    USER = enum.auto()
    """`%kcoral_fetch` names the file, which may be unfinished, and need not be a result."""
    FORCE = enum.auto()
    """`%kcoral_fetch --force` names the file, which replaces the user's own changes too."""


class LaptopWriter(FileWriter):
    """Decides each path again just before it changes, and puts what was there in the trash.

    `is_busy` says whether code is running on the server.
    """

    def __init__(self, state: SyncState, trash: Trash, demand: Demand, is_busy: bool) -> None:
        super().__init__(state.folder, force=demand is Demand.FORCE)
        self.trashed: dict[str, bool] = {}
        """The paths that went to the trash, each with whether it counts as the user's own."""
        self.held_back: list[str] = []
        """Unfinished files that did not replace finished ones."""
        self._state = state
        self._trash = trash
        self._demand = demand
        self._is_busy = is_busy
        self._is_own = True
        """Whether the version that is about to be replaced is the user's own."""

    def rename(self, path: str, new: FileEntry) -> bool:
        """Move a file as a cell has moved it. Returns False if its content must be fetched."""
        state = self._state
        source = self._folder.place(path)
        try:
            target = self._target(new.path)
            if not has_same_content(state.on_disk(path), new):
                return False
            # Where names ignore case, the new name may be the old one.
            if os.path.lexists(target) and not os.path.samefile(source, target):
                if not (state.on_disk(new.path).is_file and self._may_place(Arrival(new))):
                    return False
                self._back_up(new.path, is_overwritten=False)
            os.replace(source, target)
        except (OSError, CannotMove):
            return False
        state.note_renamed(path, new.path)
        return True

    def respell(self, new_spellings: dict[str, str], deletions: list[FileEntry]) -> dict[str, str]:
        """Give files and folders the letter case that cells have. Returns the renames made.

        This disk cannot hold the new name beside the old one, so the name changes first. Any change
        of content is then an ordinary one. The `deletions` are of what such folders have lost.
        """
        self._place_batch(list(map(Arrival, deletions)))
        done: dict[str, str] = {}
        for old, new in sorted(new_spellings.items()):
            if done.get(parent(old), parent(old)) != parent(new):
                continue
            source = self._folder.place(join(parent(new), old.rpartition("/")[2]))
            target = self._folder.place(new)
            with contextlib.suppress(OSError):
                if os.path.samestat(os.lstat(source), os.lstat(target)):
                    os.rename(source, target)
                    self._state.note_renamed(old, new)
                    done[old] = new
        return done

    def withdraw(self, path: str) -> None:
        """Take back the beginning of a file whose rest stays on the server."""
        state = self._state
        if has_same_content(state.on_disk(path), state.agreed(path)):
            with contextlib.suppress(OSError):
                os.unlink(self._folder.place(path))
                state.note_agreed(nothing(path))

    @contextlib.contextmanager
    def _placing(self, entries: list[FileEntry]) -> Iterator[None]:
        state = self._state
        state.index.refresh_paths(entry.path for entry in entries)
        state.compare()
        written, occupied = len(self.written), len(self.occupied)
        try:
            yield
        finally:
            for entry in self.written[written:]:
                state.note_fetched(entry)
            for path in self.occupied[occupied:]:
                state.note_agreed(nothing(path))  # The folder now counts as a new one of ours.

    def _may_place(self, arrival: Arrival) -> bool:
        """Decide again from the disk itself, as the user may have saved during the download."""
        state = self._state
        entry = arrival.entry
        agreed = state.agreed(entry.path)
        if not entry.exists and entry.path not in state.index.stamps:
            return False
        here = state.on_disk(entry.path)
        if here.exists and not (here.folder and entry.folder):
            self._refuse_other_spelling(entry.path)
        action = decide(agreed, here, entry)
        is_unchanged = has_same_content(here, agreed)
        is_result = here.is_file and is_unchanged and agreed.origin is Origin.CELL
        # A file that has lost most of its size may be what a killed program left of a good one.
        has_shrunk = entry.is_file and 2 * (entry.size or 0) < (here.size or 0)
        self._is_own = has_shrunk or not is_result
        if action is Action.AGREE:
            return entry.folder  # It may have been made just now, for a file in it.
        if self._demand is Demand.FORCE or (self._demand is Demand.USER and not here.exists):
            return True
        if action is Action.CONFLICT:
            raise CannotMove(selection.explain_conflict(state, [entry.path]))
        if action is not Action.FETCH:
            return False
        if here.is_file and agreed.writing is not Writing.OPEN and not entry.is_finished:
            return self._may_replace_finished(arrival)
        return True

    def _refuse_other_spelling(self, path: str) -> None:
        """Raise if what this disk finds at a path is what the worker knows by another name."""
        if path in self._state.index.stamps or self._force:
            return
        if (ours := self._folder.spelling(path)) != path:
            raise CannotMove(
                f"this disk ignores letter case, and takes it for {self._folder.shown(ours)}. "
                "Rename or delete it on the worker, or have it replace that one with "
                f"`%kcoral_fetch --force {self._folder.typed(path)}`"
            )

    def _may_replace_finished(self, arrival: Arrival) -> bool:
        path = arrival.entry.path
        if is_growth(arrival, Path(self._folder.place(path))):
            return True
        if self._demand is Demand.NOBODY:
            self.held_back.append(path)
            return False
        if self._demand is Demand.CELL and arrival.entry.writing is Writing.OPEN and self._is_busy:
            raise CannotMove(
                "it is still being written there, and would replace a finished one. Wait, or take "
                f"it as it is with `%kcoral_fetch {self._folder.typed(path)}`"
            )
        self._is_own = True  # It may be the only whole one.
        return True

    def _back_up(self, path: str, is_overwritten: bool) -> None:
        if is_overwritten and not self._is_own:  # A log would be copied at each line.
            return
        is_own = self._is_own or self._force
        is_stored = self._trash.put(Path(self._folder.place(path)), is_own, is_overwritten)
        if is_stored and not is_overwritten:  # An append is not worth a notice.
            self.trashed[path] = is_own

    def _draft_folder(self, path: str) -> Path:
        """Our folder of drafts, so that a killed kernel leaves none in the project.

        A rename cannot cross disks, so on another disk the draft is beside its file after all.
        """
        beside = super()._draft_folder(path)
        with contextlib.suppress(OSError):
            ours = home.make_private(home.folder("client", "drafts"))
            atomic.remove_orphans(ours, os.listdir(ours))
            if ours.stat().st_dev == beside.stat().st_dev:
                return ours
        return beside
