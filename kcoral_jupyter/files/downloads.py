"""Choose which results are downloaded: unasked, and when a local cell needs them."""

from collections.abc import Iterable

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files import path_literals, patterns, selection
from kcoral_jupyter.files.decide import Action, has_same_content
from kcoral_jupyter.files.folder import FOLDER
from kcoral_jupyter.files.messages import FileEntry, Writing
from kcoral_jupyter.files.paths import folded, parents
from kcoral_jupyter.files.patterns import PathSet
from kcoral_jupyter.files.privacy import Reason
from kcoral_jupyter.files.selection import Plan
from kcoral_jupyter.files.sync_state import SyncState
from kcoral_jupyter.link.chunks import CHUNK

_LARGEST_GROWING_LOG = 32 << 20


class Downloads:
    """Plans downloads from a `SyncState`."""

    def __init__(self, state: SyncState) -> None:
        self.fresh: set[str] = set()
        """What has changed in the copy, and has not been considered for a download."""
        self.rewritten: set[str] = set()
        """Unfinished files that turned out to be no growth of the laptop's."""
        self._state = state
        self._left: dict[str, FileEntry] = {}
        """The versions that stay on the worker until a cell needs them."""
        self._spent: dict[str, int] = {}
        """The size of each file that has come during this cell, which counts against its budget."""
        self._begun: set[str] = set()
        """Files that are at home only because their unfinished beginning was taken for a log."""

    def begin_cell(self) -> None:
        self._spent.clear()

    def note_results(self, paths: Iterable[str]) -> None:
        """Have changed paths considered for a download, unless that very version was left."""
        self.fresh.update(path for path in paths if self._left.get(path) != self._state.copy(path))

    def leave(self, paths: Iterable[str]) -> None:
        """Leave the copy's present version of each path on the worker until a cell needs it."""
        self._left.update((path, self._state.copy(path)) for path in paths)

    def automatic(self, is_cell_running: bool) -> Plan:
        """The fresh results that are downloaded unasked, smallest first.

        Small files have a budget of their own, so that checkpoints do not keep logs from coming.
        """
        state = self._state
        plan = Plan()
        rooms = {False: selection.BUDGET, True: selection.BUDGET}
        for size in self._spent.values():
            rooms[size > CHUNK] -= size
        entries = map(state.copy, self.fresh & state.newer.paths)
        self.fresh = set()
        for entry in sorted(entries, key=lambda each: each.size or 0):
            path = entry.path
            size = entry.size or 0
            growth = size - self._spent.get(path, 0)  # A log that comes each second counts once.
            fits = growth <= rooms[size > CHUNK] and len(self._spent) < selection.MOST_FILES
            if reason := self._why_it_stays(entry):
                plan.withheld[path] = reason
            elif state.action(path) is Action.CONFLICT:
                plan.conflicts.append(path)
            elif is_cell_running and not (entry.is_file and self._may_come_now(entry)):
                # A deletion waits for the cell's end, by when a purge shows for what it is.
                self.fresh.add(path)
            elif self._may_come_now(entry) and fits:
                rooms[size > CHUNK] -= growth
                self._spent[path] = size
                plan.entries.append(entry)
                if entry.writing is Writing.OPEN and path not in state.index.stamps:
                    self._begun.add(path)
            else:
                plan.too_large.append(path)
        self.leave(plan.too_large)
        return plan

    def false_starts(self, left: list[str]) -> list[str]:
        """Those of the paths `left` on the worker of which the laptop has only the beginning."""
        state = self._state
        begun = self._begun.intersection(left)
        return [p for p in begun if state.copy(p).is_finished and not state.agreed(p).is_finished]

    def needed(self, names: Iterable[str], *, is_guess: bool) -> Plan:
        """The results that a local cell uses, or with `is_guess` only names."""
        state = self._state
        plan = Plan()
        for name in names:
            is_listing = path_literals.is_listing(name)
            found = list(state.newer.find(name, deep=is_guess and not is_listing))
            found += PathSet(state.lost).find(name, deep=is_guess)
            group = []
            # A listing needs only names, so it is not held up by a file that both sides have.
            for entry in map(state.copy, found):
                is_on_both_sides = entry.is_file and entry.path in state.index.stamps
                if reason := self._why_it_stays(entry):
                    if entry.path == name and is_on_both_sides and not is_guess:
                        plan.withheld[name] = reason
                elif not (is_listing and is_on_both_sides and self._is_in_doubt(entry)):
                    group.append(entry)
            is_bounded = is_guess or patterns.is_pattern(name)
            if not is_bounded or sum(each.size or 0 for each in group) <= selection.LIMIT:
                plan.entries += group
            elif is_guess:
                plan.too_large.append(name)
            else:
                raise CannotMove(selection.explain_size(state.folder, name, "%kcoral_fetch"))
        plan.entries = self.with_prerequisites(plan.entries)
        return plan

    def outdated(self) -> list[FileEntry]:
        """The finished results of which the laptop has an older version."""
        state = self._state
        entries = (state.copy(path) for path in state.newer.paths if state.agreed(path).exists)
        due = (each for each in entries if state.action(each.path) is Action.FETCH)
        return self.with_prerequisites([each for each in due if not self._why_it_stays(each)])

    def with_prerequisites(self, entries: list[FileEntry]) -> list[FileEntry]:
        """`entries`, the content of each folder that is to go, and each moved file's new name."""
        state = self._state
        found = {entry.path for entry in entries}
        for entry in entries:
            if not entry.folder and state.index.stamps.get(entry.path) == FOLDER:
                found.update(state.newer.find(entry.path, deep=True))
        found |= state.newer.paths.intersection(state.copy(path).moved_to for path in found)
        return [state.copy(path) for path in sorted(found)]

    def ready(self, paths: set[str]) -> set[str]:
        """The paths that can be downloaded in this round. The caller asks again for the rest.

        A moved file's old name stays until the new one is safe, and so do the folders above it.
        Otherwise a link that broke between the two would leave the laptop with neither.
        """
        state = self._state
        moved = {path for path in paths if state.copy(path).moved_to in state.newer.paths}
        above = {each for path in moved for each in parents(path) if not state.copy(each).folder}
        # A link that counts as a folder goes as a link does, and leaves what it leads to alone.
        return {path for path in paths - moved - above if not self._is_below_removed_link(path)}

    def renames(self) -> list[tuple[str, FileEntry]]:
        """Each file that was moved as it is, with its version under the new name."""
        state = self._state
        found = []
        for path in state.removed & state.newer.paths:
            new = state.copy(state.copy(path).moved_to)
            is_due = state.action(path) is state.action(new.path) is Action.FETCH
            if self._is_below_removed_link(path):
                continue
            if is_due and new.is_file and has_same_content(state.laptop(path), new):
                found.append((path, new))
        return found

    def respellings(self) -> dict[str, str]:
        """The new spelling of each path that a cell has replaced by one in another letter case."""
        state = self._state
        if not state.folder.ignores_case:
            return {}
        return {
            old: new
            for old in state.removed & state.newer.paths
            for new in state.newer.find(old)
            if folded(new) == folded(old)
            and state.copy(new).exists
            and new not in state.index.stamps
            and not (self._why_it_stays(state.copy(old)) or self._why_it_stays(state.copy(new)))
        }

    def deletions_below(self, respelled: dict[str, str]) -> list[FileEntry]:
        """What has gone from respelled folders, and so must not move with them. Deepest first."""
        state = self._state
        gone = (state.removed & state.newer.paths) - respelled.keys()
        below = (path for path in gone if not respelled.keys().isdisjoint(parents(path)))
        due = (state.copy(path) for path in below if not self._is_below_removed_link(path))
        return sorted(due, key=lambda entry: -len(entry.path))

    def _is_below_removed_link(self, path: str) -> bool:
        state = self._state
        links = state.folder.linked.keys() & parents(path)
        return any(link in state.newer.paths and not state.copy(link).folder for link in links)

    def _may_come_now(self, entry: FileEntry) -> bool:
        """False for an unfinished file that cannot be the growth of a log."""
        if entry.is_finished:
            self.rewritten.discard(entry.path)
            return True
        here = self._state.index.stamps.get(entry.path)
        has_shrunk = bool(here and here.size > (entry.size or 0))
        is_small = 0 < (entry.size or 0) <= (_LARGEST_GROWING_LOG if here else CHUNK)
        return is_small and not has_shrunk and entry.path not in self.rewritten

    def _is_in_doubt(self, entry: FileEntry) -> bool:
        return not entry.is_finished or self._state.action(entry.path) is Action.CONFLICT

    def _why_it_stays(self, entry: FileEntry) -> Reason | None:
        is_folder = entry.folder or self._state.index.stamps.get(entry.path) == FOLDER
        return self._state.privacy.why_it_stays(entry.path, is_folder)
