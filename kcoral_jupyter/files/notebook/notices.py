"""Tell the user which files have moved, which have not, and why."""

import os
import posixpath
from collections.abc import Callable, Iterable

from kcoral_jupyter import formatting
from kcoral_jupyter.display import notices
from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files import patterns, private_names, selection
from kcoral_jupyter.files.decide import Action
from kcoral_jupyter.files.folder import quoted, root_of
from kcoral_jupyter.files.messages import FileEntry, Origin, Report, Writing
from kcoral_jupyter.files.privacy import SENT_BY_HAND, Reason
from kcoral_jupyter.files.selection import Plan
from kcoral_jupyter.files.sync_state import SyncState

_MOST_WARNINGS = 5
_MOST_LISTED = 5
_WIPED = (
    "The server's copy of the project has been deleted or replaced. Nothing was changed here, and "
    "files go again as they are needed."
)


class FileNotices:
    """Gathers the files that move, to report them in one line, and gives each warning once."""

    def __init__(self, state: SyncState, notify: Callable[[Notice], None]) -> None:
        self._state = state
        self._folder = state.folder
        self._notify = notify
        self._sent: dict[str, FileEntry] = {}
        self._fetched: dict[str, FileEntry] = {}
        self._renamed: dict[str, str] = {}
        self._trashed: dict[str, bool] = {}
        """What went to the trash, each with whether it was the user's own content."""
        self._staying: set[str] = set()
        self._only_listed: set[str] = set()
        self._logs_sent: set[str] = set()
        self._logs_fetched: set[str] = set()
        self._warned: set[str] = set()
        self._warned_in_cell: set[str] = set()

    def begin_cell(self) -> None:
        """Have each cell that uses a file which cannot go be told so again."""
        self._warned -= self._warned_in_cell
        self._warned_in_cell.clear()

    # What has moved

    def sent(self, entries: list[FileEntry]) -> None:
        _gather(self._sent, [e for e in entries if e.exists or self._state.copy(e.path).exists])
        self._note_logs(self._logs_sent, entries)

    def fetched(self, entries: list[FileEntry], trashed: dict[str, bool]) -> None:
        self._note_trashed(trashed)
        _gather(self._fetched, entries)
        cut_short = (each.path for each in entries if each.writing is Writing.CUT_SHORT)
        if doubted := [path for path in cut_short if path in trashed]:
            self.warn([f"{self._listed(doubted)} may have been cut short by its worker's end."])
        self._fetched |= {e.path: e for e in entries if self._trashed.get(e.path)}
        self._note_logs(self._logs_fetched, entries)

    def withdrawn(self, path: str) -> None:
        self._fetched.pop(path, None)

    def renamed(self, new_names: dict[str, str], trashed: dict[str, bool]) -> None:
        self._renamed |= new_names
        self._note_trashed(trashed)

    def staying(self, paths: Iterable[str]) -> None:
        self._staying.update(paths)

    def flush(self) -> None:
        """Report what has moved since the last time, and which results have not."""
        sent, fetched = self._sent.values(), self._fetched.values()
        if files := [each for each in sent if each.is_file_or_link]:
            self.say(f"Sent {self._describe(files)}.")
        if names := self._only_listed - self._sent.keys():
            self.say(
                f"Only the name and time went of {self._listed(names)}. Until a cell opens or "
                "names it, a file that git ignores, or one of too many, is listed as a link."
            )
        self._only_listed = set()
        if gone := [each.path for each in sent if not each.exists]:
            self.say(f"Deleted {self._listed(gone)} on the worker.")
        if files := [each for each in fetched if each.is_file_or_link]:
            self.say(f"Fetched {self._describe(files)}.")
        if self._renamed:
            shown = self._folder.shown
            moves = (f"{shown(old)} to {shown(new)}" for old, new in sorted(self._renamed.items()))
            self.say(f"Moved {formatting.listed(moves, _MOST_LISTED)} here, as on the worker.")
        self._flush_removals([each.path for each in fetched if not each.exists])
        staying = map(self._state.copy, self._staying & self._state.newer.paths)
        if files := list(filter(self.is_of_note, staying)):
            self.say(
                f"On the worker until needed: {self._describe(files)}. A local cell that reads one "
                "fetches it, and so does `%kcoral_fetch`."
            )
        for gathered in (self._sent, self._fetched, self._renamed, self._trashed, self._staying):
            gathered.clear()

    def _flush_removals(self, gone: list[str]) -> None:
        if gone:
            stored = sorted(self._trashed.keys() & gone)
            self.say(f"Deleted {self._listed(gone)} here, as on the worker.{self._undo(stored)}")
        own = {path for path, is_own in self._trashed.items() if is_own}
        if replaced := sorted(own.difference(gone)):
            self.say(
                f"The earlier {self._listed(replaced)} went to the trash.{self._undo(replaced)}"
            )

    def _undo(self, trashed: list[str]) -> str:
        if not trashed:
            return ""
        tops = sorted({root_of(path) or path.partition("/")[0] for path in trashed})
        common = posixpath.commonpath(trashed) if len(tops) == 1 else ""
        them = "it" if len(trashed) == 1 else "them"
        return f" `%kcoral_trash restore {self._folder.typed(common)}` brings {them} back."

    def is_of_note(self, result: FileEntry) -> bool:
        """Whether the user would miss a file that stays on the worker."""
        return result.is_file_or_link and not private_names.is_tooling(result.path)

    # What has not

    def reported(self, report: Report, lost: set[str]) -> None:
        """Warn of what a report shows: damage, losses, and what the worker lacks."""
        state = self._state
        if report.was_wiped:
            self._warn_in_cell([_WIPED])
        else:
            self._warn_of_damage([each for each in report.held if each.origin is Origin.OUTSIDE])
        if lost:
            self.warn([selection.explain_loss(self._folder, sorted(lost))])
        moved = (each.path for each in report.held if each.moved_to)
        if unmoved := [path for path in moved if state.action(path) is Action.LEAVE]:
            where = "to a place that does not sync, and so stays here under its old name"
            self.warn([f"{self._listed(unmoved)} was moved on the worker {where}."])
        self.failed(report.unwritten, "was not written on the worker")
        self.warn(filter(None, map(self._explain_outside, report.not_found)))

    def _warn_of_damage(self, entries: list[FileEntry]) -> None:
        state = self._state
        known = (each.path for each in entries if state.agreed(each.path).is_file_or_link)
        if damaged := [path for path in known if state.action(path) is Action.SEND]:
            what = f"The server's copy of {self._listed(damaged)} was changed or deleted"
            self._warn_in_cell([f"{what}, and not by a cell. It gets yours again."])
        files = (each.path for each in entries if each.is_file and self.is_of_note(each))
        if foreign := [path for path in files if state.action(path) is Action.LEAVE]:
            what = f"The server's copy has {self._listed(foreign)}"
            self.warn([f"{what}, which no cell made. It comes home only by `%kcoral_fetch`."])

    def explain(self, plan: Plan, magic: str = "") -> None:
        """Warn of what a plan leaves out. `magic` is the one that would move what is too large."""
        folder = self._folder
        if plan.conflicts:
            self.warn([selection.explain_conflict(self._state, plan.conflicts)])
        if magic != "%kcoral_fetch":
            self._warn_in_cell(self._explain_withheld(*each) for each in plan.withheld.items())
        self._only_listed.update(plan.names)
        if magic:
            then = "Until then, only what Python code opens moves, and other code misses the rest."
            self.warn(f"{selection.explain_size(folder, p, magic)} {then}" for p in plan.too_large)

    def explain_results(self, plan: Plan) -> None:
        """Tell of the results that are not downloaded unasked."""
        self.explain(Plan(conflicts=plan.conflicts))
        self.staying(plan.too_large)
        hidden = (path for path, reason in plan.withheld.items() if reason is Reason.HIDDEN)
        for name in sorted({p.partition("/")[0] for p in hidden if self._state.copy(p).exists}):
            what = f"Written on the worker only: {name}. A hidden name at the project's root"
            self.warn([f"{what} comes home by `%kcoral_fetch {self._folder.typed(name)}`."])

    def refuse_withheld(self, plan: Plan) -> None:
        """Raise if a local cell would read an outdated file that is not downloaded unasked."""
        for path, reason in plan.withheld.items():
            if reason is Reason.HIDDEN and self._state.action(path) is Action.CONFLICT:
                raise CannotMove(selection.explain_conflict(self._state, [path]))
            if reason in SENT_BY_HAND and self._state.action(path) is Action.FETCH:
                raise CannotMove(
                    f"The worker has a newer {self._folder.shown(path)}, which stays there, as "
                    f"{reason.value}. Get it with `%kcoral_fetch {self._folder.typed(path)}`."
                )

    def failed(self, reasons: dict[str, str], what: str) -> None:
        for path in reasons:
            self._sent.pop(path, None)
        shown = self._folder.shown
        self.warn(f"{shown(path)} {what}: {why.rstrip('.')}." for path, why in reasons.items())

    def warn(self, texts: Iterable[str]) -> None:
        new = [text for text in dict.fromkeys(texts) if text not in self._warned]
        self._warned.update(new)
        if len(new) > _MOST_WARNINGS:
            new[_MOST_WARNINGS:] = [f"The same goes for {len(new) - _MOST_WARNINGS:,} more."]
        if new:
            self._notify(notices.warning("\n".join(new)))

    def say(self, text: str) -> None:
        self._notify(notices.quiet(text))

    def _warn_in_cell(self, texts: Iterable[str]) -> None:
        self._warned_in_cell.update(texts := list(texts))
        self.warn(texts)

    def _explain_withheld(self, path: str, reason: Reason) -> str:
        text = f"{self._folder.shown(path)} did not go, as {reason.value}."
        if reason in SENT_BY_HAND:
            return f"{text} To send it, run `%kcoral_send {self._folder.typed(path)}`."
        return text

    def _note_trashed(self, trashed: dict[str, bool]) -> None:
        for path, is_own in trashed.items():
            self._trashed[path] = is_own or self._trashed.get(path, False)

    def _note_logs(self, logs: set[str], entries: list[FileEntry]) -> None:
        """An SQLite database has a write-ahead log only while it is open."""
        logs.update(each.path for each in entries if each.path.endswith("-wal") and each.size)
        for path in self._logs_sent & self._logs_fetched:
            database = self._folder.shown(path.removesuffix("-wal"))
            advice = "Changes can be lost. Close it on one side before you use it on the other."
            self.warn([f"{database} has been open on both sides in WAL mode. {advice}"])

    def _explain_outside(self, theirs: str) -> str:
        """A hint if this machine has what the worker lacks. A relative place is from the root."""
        place = os.path.normpath(os.path.join(self._folder.root, os.path.expanduser(theirs)))
        if all(map(self._folder.root.is_relative_to, patterns.on_disk(place))):
            return ""
        folder = place if os.path.isdir(place) else os.path.dirname(place)
        return (
            f"The worker lacks {place}, which is outside the project. To add it, connect with "
            f"`--mount {quoted(folder)}`."
        )

    def _listed(self, paths: Iterable[str]) -> str:
        return formatting.listed(sorted(map(self._folder.shown, paths)), _MOST_LISTED)

    def _describe(self, files: list[FileEntry]) -> str:
        total = formatting.size(sum(entry.size or 0 for entry in files))
        return f"{self._listed(entry.path for entry in files)} ({total})"


def _gather(moved: dict[str, FileEntry], entries: list[FileEntry]) -> None:
    """Add to what has moved, but leave out a file that came and went, as a journal does."""
    for entry in entries:
        if not moved.pop(entry.path, None) or entry.exists:
            moved[entry.path] = entry
