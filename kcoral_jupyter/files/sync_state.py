"""The notebook's view of each path's three versions, and of the action that they call for."""

import os
from collections.abc import Iterable

from msgspec.structs import replace

from kcoral_jupyter.files.decide import DAMAGE, Action, decide, has_same_content, is_same
from kcoral_jupyter.files.folder import FOLDER, Folder
from kcoral_jupyter.files.index import Index
from kcoral_jupyter.files.messages import ELSEWHERE, FileEntry, Origin, Report, Writing, nothing
from kcoral_jupyter.files.paths import is_transient, parent, parents
from kcoral_jupyter.files.patterns import CaselessPathSet, PathSet
from kcoral_jupyter.files.privacy import Privacy


class SyncState:
    """Keeps `decide`'s answer for each path up to date, as either side changes.

    The agreed versions and the copy's are the worker's to keep, and are mirrored here from its
    reports. Each folder that the copy has is open in the index, so whatever the copy lacks is
    either in `absent` or below something that is.
    """

    def __init__(self, folder: Folder, privacy: Privacy) -> None:
        self.folder = folder
        self.privacy = privacy
        self.index = Index(folder)
        self.actions: dict[str, Action] = {}
        """The action for each path that is not in step."""
        self.newer = CaselessPathSet() if folder.ignores_case else PathSet()
        """The paths for which the laptop lacks a result, conflicts included."""
        self.absent: set[str] = set()
        """The paths that a remote cell must ask for before it uses them."""
        self.absent_changes: dict[str, bool] | None = None
        """The changes to `absent` that the worker has yet to hear, or None if it must hear all."""
        self.unconfirmed: dict[str, tuple[FileEntry, FileEntry]] = {}
        """The changes to agreed versions that the worker has yet to hear: from which, to which."""
        self.lost: set[str] = set()
        """Results that were destroyed on the server before they were downloaded."""
        self.compared: set[str] = set()
        """The paths that `compare` has looked at since they were last considered for sending."""
        self.results = PathSet()
        """The files in the copy that cells have made, whether or not they were downloaded."""
        self.removed: set[str] = set()
        """The paths at which a cell has deleted something, or from which it has moved it."""
        self._unacknowledged: dict[str, tuple[FileEntry, FileEntry]] = {}
        """The entries of `unconfirmed`, and those that were sent after the worker's last report."""
        self._agreed: dict[str, FileEntry] = {}
        self._copy: dict[str, FileEntry] = {}
        self._outward_links: set[str] = set()
        self._to_compare: set[str] = set()

    def continue_from(self, earlier: "SyncState") -> None:
        """Take what was known under an earlier worker, to tell what has become of its results."""
        self._agreed = earlier._agreed
        self._copy = {path: earlier.copy(path) for path in earlier.newer.paths}
        for path in self._copy:
            self.newer.add(path)
        self.unconfirmed = earlier.unconfirmed
        self._unacknowledged = earlier._unacknowledged
        self.lost = earlier.lost

    # The three versions

    def agreed(self, path: str) -> FileEntry:
        return self._agreed.get(path) or nothing(path)

    def copy(self, path: str) -> FileEntry:
        return self._copy.get(path) or nothing(path)

    def laptop(self, path: str) -> FileEntry:
        """What the index has at a path, which is nothing if that is below a link."""
        self.index.open(parent(path))
        return self.on_disk(path) if path in self.index.stamps else nothing(path)

    def on_disk(self, path: str) -> FileEntry:
        """What is at a path this very moment. It is read only if another version has its size."""
        copy = self.copy(path)
        entry = self.folder.entry(path, with_digest=False)
        if entry.is_file and not entry.digest and entry.size in (self.agreed(path).size, copy.size):
            entry = self.folder.entry(path)
        if os.name == "nt" and entry.is_file:  # Windows has no executable bit.
            return replace(entry, executable=copy.executable)
        return entry

    def action(self, path: str) -> Action:
        return self.actions.get(path, Action.AGREE)

    def is_known(self, path: str) -> bool:
        """Whether the copy has something at a path, or had when the sides last agreed."""
        return path in self._copy and (self._copy[path].exists or self.agreed(path).exists)

    def is_shadowed(self, path: str) -> bool:
        """Whether a path is below a link of the copy's that leads to the GPU machine's own data."""
        return bool(self._outward_links) and not self._outward_links.isdisjoint(parents(path))

    def known_paths(self) -> Iterable[str]:
        """Each path that the copy has, or had."""
        return self._copy.keys()

    # Changes

    def look_again(self, paths: Iterable[str] | None = None) -> None:
        """Bring the actions up to date with the laptop's disk: all, or at least for `paths`."""
        if self.privacy.reload():
            self._to_compare.update(self._copy, self.index.stamps)
        if paths is None:
            self.index.refresh()
        else:
            self.index.refresh_paths(paths)
        self.compare()

    def apply(self, report: Report) -> set[str]:
        """Take in a report. Returns the results that it shows to be lost."""
        self._check_confirmations(report)
        if not report.has_news:
            return set()
        held = [e for e in report.held if self.folder.has(e.path) and not is_transient(e.path)]
        affected = self.newer.paths if report.is_complete else {each.path for each in held}
        # Noted before the report replaces them, to tell afterwards which have been destroyed.
        awaited = [self.copy(path) for path in self.newer.paths & affected]
        remembered = self._agreed
        if report.is_complete:
            self._to_compare.update(self._copy, self._agreed, self.index.stamps)
            self._copy = {}
            self._agreed = {}
            self.results = PathSet()
            self.removed = set()
            self._outward_links = set()
            self.absent_changes = None
        agreed = {each.path: each for each in report.agreed}
        for entry in held:
            self._set_copy(entry)
            recorded = agreed.get(entry.path, entry)
            is_unrecorded = entry.origin is Origin.OUTSIDE and entry.exists and not recorded.exists
            if is_unrecorded and (ours := remembered.get(entry.path)) and ours.exists:
                self.unconfirmed[entry.path] = recorded, ours  # The record has been lost.
            self._agreed[entry.path] = self._with_unconfirmed(recorded)
            self._to_compare.add(entry.path)
            if entry.origin is Origin.CELL:
                self.lost.discard(entry.path)
        self.index.refresh_paths(each.path for each in held)
        lost = {each.path for each in awaited if self._is_lost(each)}
        self.lost |= lost
        self.compare()
        return lost

    def note_sent(self, entries: Iterable[FileEntry]) -> None:
        """Record uploads as made. The next report tells of any that the worker refused."""
        for entry in (replace(each, writing=Writing.FINISHED) for each in entries):
            self._agreed[entry.path] = entry
            self._set_copy(entry)
            self.unconfirmed.pop(entry.path, None)
            self._unacknowledged.pop(entry.path, None)
            is_dropped = not entry.exists and entry.path in self.index.stamps
            self._set_action(entry.path, Action.SEND if is_dropped else Action.AGREE)

    def stays_absent(self, sent: FileEntry) -> bool:
        """Whether the worker must still ask for a path, as a deletion only drops its copy."""
        return sent.path in self.lost or (not sent.exists and sent.path in self.index.stamps)

    def note_agreed(self, entry: FileEntry) -> None:
        """Record a version that both sides have. With `nothing`, they have none in common."""
        before = self.agreed(entry.path)
        recorded, _ = self.unconfirmed.get(entry.path, (before, entry))
        self.unconfirmed[entry.path] = self._unacknowledged[entry.path] = recorded, entry
        self._agreed[entry.path] = entry
        self._to_compare.add(entry.path)

    def note_renamed(self, old: str, new: str) -> None:
        """Record that the laptop's file has another name, to which its history now belongs."""
        self.note_agreed(replace(self.agreed(old), path=new))
        self.note_agreed(nothing(old))

    def note_fetched(self, entry: FileEntry) -> None:
        """Record that the laptop now has a version that the worker has sent."""
        before = self.agreed(entry.path)
        if entry.is_file and has_same_content(before, entry):  # Then it is still the user's own.
            entry = replace(entry, origin=before.origin)
        self.note_agreed(entry)
        stamp = self.folder.stamp(entry.path)
        if stamp and entry.is_file and stamp[:2] == (entry.size, entry.modified_ns):
            # Any later write changes the time that we gave it, so it need not be read again.
            self.folder.digests[entry.path] = stamp, entry.digest

    def forget_lost(self, paths: Iterable[str]) -> None:
        """Let cells go on with the laptop's older version of lost results."""
        self._to_compare.update(paths := set(paths))
        self.lost -= paths
        self.compare()

    def compare(self) -> None:
        """Decide anew for each path that has changed on either side."""
        # Comparing a folder may open it in the index, which brings more paths to compare.
        while paths := self.index.take_changes() | self._to_compare:
            self._to_compare = set()
            for path in paths:
                self._compare(path)
            self.compared |= paths

    def _compare(self, path: str) -> None:
        if path not in self._copy and path not in self._agreed:  # Most paths of a large project.
            self._set_action(path, Action.SEND if path in self.index.stamps else Action.AGREE)
            return
        agreed = self.agreed(path)
        laptop = self.laptop(path)
        copy = self.copy(path)
        # A move to a private name would delete the old name here, and never bring the new one.
        if copy.moved_to and self.privacy.why_it_stays(copy.moved_to, is_folder=False):
            copy = replace(copy, moved_to=ELSEWHERE)
        action = decide(agreed, laptop, copy)
        if action is Action.AGREE and not is_same(agreed, copy):
            # The user may have written the very same, so it counts as theirs.
            self.note_agreed(replace(copy, digest=laptop.digest, origin=Origin.LAPTOP))
        elif action is Action.AGREE and agreed.writing is Writing.OPEN and copy.is_finished:
            self.note_agreed(replace(agreed, writing=Writing.FINISHED))
        if laptop.folder and (copy.exists or agreed.exists):
            self.index.open(path)
        self._set_action(path, action)

    def _set_action(self, path: str, action: Action) -> None:
        if action is Action.AGREE:
            self.actions.pop(path, None)
        else:
            self.actions[path] = action
        if action in (Action.FETCH, Action.CONFLICT):
            self.newer.add(path)
        elif path in self.newer.paths:
            self.newer.discard(path)

        is_absent = action is Action.SEND or path in self.lost
        if action is Action.CONFLICT:  # Where nothing has ever moved, each side has its own.
            stays = self.privacy.why_it_stays(path, self.index.stamps.get(path) == FOLDER)
            is_absent = not stays or self.agreed(path).is_file
        if is_absent != (path in self.absent):
            if is_absent:
                self.absent.add(path)
            else:
                self.absent.remove(path)
            if self.absent_changes is not None:
                self.absent_changes[path] = is_absent

    def _set_copy(self, entry: FileEntry) -> None:
        self._copy[entry.path] = entry
        for paths, belongs in (
            (self.results, entry.is_file),
            (self.removed, not entry.exists),
            (self._outward_links, entry.leads_elsewhere),
        ):
            if belongs and entry.origin is Origin.CELL:
                paths.add(entry.path)
            else:
                paths.discard(entry.path)

    def _check_confirmations(self, report: Report) -> None:
        """Make the last confirmations again, if the worker may not have read them.

        They may have gone in the answer to a call that the worker gave up at a cell's end. Its next
        report is then a complete one. A download that it never heard of would pass for the user's
        own file, and so outlive its deletion: a database's journal would then undo a commit.
        """
        if report.is_complete:
            for path in self._unacknowledged.keys() & (each.path for each in report.held):
                self.unconfirmed.setdefault(path, self._unacknowledged[path])
        self._unacknowledged = dict(self.unconfirmed)

    def _with_unconfirmed(self, reported: FileEntry) -> FileEntry:
        """The agreed version, given the one that the worker has reported.

        A report may cross our confirmation of a download, and then still names the version before.
        So the unconfirmed one stands, unless another notebook has agreed on a third one since.
        """
        if reported.path in self.unconfirmed:
            recorded, ours = self.unconfirmed[reported.path]
            if is_same(recorded, reported):
                return ours
            del self.unconfirmed[reported.path]
            self._unacknowledged.pop(reported.path, None)
        return reported

    def _is_lost(self, result: FileEntry) -> bool:
        """Whether a finished result that was yet to be downloaded is now on neither side."""
        now = self._copy.get(result.path)
        is_destroyed = now is None or now.origin in DAMAGE
        was_awaited = result.is_file and result.is_finished
        if not (was_awaited and is_destroyed and result.origin is Origin.CELL):
            return False
        if self.privacy.why_it_stays(result.path, is_folder=False):
            return False
        survivors = self.copy(result.path), self.folder.entry(result.path)
        return not any(has_same_content(result, each) for each in survivors)
