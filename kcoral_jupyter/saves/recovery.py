"""Add to a worker the values that earlier ones had: from backups, or brought by the notebook."""

from collections.abc import Set
from pathlib import Path
from typing import Any

from kcoral_jupyter import formatting
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.namespace.table import SyncStatus
from kcoral_jupyter.saves import checkpoint, save_files
from kcoral_jupyter.saves.checkpoint import Header, Restored
from kcoral_jupyter.saves.messages import Recover
from kcoral_jupyter.saves.worker import Saves
from kcoral_jupyter.worker.set_up import SetUpCells

_OLD_OBJECTS = " Its other variables still hold the old objects."


def giving_way(request: Recover, notebooks: Set[str], carried: Set[str]) -> set[str]:
    """The present names that a saved value replaces.

    `notebooks` are those that the worker has no value for. The proxy kernel has `carried` its own
    to this worker.
    """
    if request.is_guest:
        return {*notebooks, *(carried if request.just_joined else ())}
    return {*request.older_copies, *(notebooks & set(request.lacking))}


class Recovery:
    """Merges checkpoints into a worker's variables, and warns the user of the outcome."""

    def __init__(self, sync: ShellSync, set_up: SetUpCells, saves: Saves | None) -> None:
        self.has_settings = False
        """Whether cells or a save have given this worker settings, which a merge must not undo."""
        self._sync = sync
        self._set_up = set_up
        self._saves = saves
        self._carried: set[str] = set()

    def note(self, found: Restored) -> None:
        """Take what a checkpoint that has been read holds besides values."""
        self._set_up.add(found.header.set_up)
        self._set_up.was_restored |= found.is_whole

    def carry_over(self, payload: Reader) -> list[str]:
        """Add what the proxy kernel has brought from its last worker. Returns warnings."""
        own = self._present() & self._sync.context.namespace.keys()
        header = checkpoint.read_header(payload)
        found = checkpoint.merge(self._sync, header, payload, own, not self.has_settings)
        self.note(found)
        self._carried = found.names - own
        if found.passed_over:
            names = formatting.names(found.passed_over)
            found.warnings.append(f"The session's {names} replace the notebook's.{_OLD_OBJECTS}")
        return found.warnings

    def recover(self, request: Recover, objects: dict[int, Any]) -> None:
        """Add what the unrecovered backups have, newest first. `objects` came with the request."""
        if not (saves := self._saves):
            return
        present = self._present()
        notebooks = present - self._sync.context.namespace.keys()
        keep = present - giving_way(request, notebooks, self._carried)
        to_explain = set(keep) if request.is_guest else keep & set(request.damaged)
        outdated = set(request.outdated)

        def merge(header: Header, reader: Reader) -> Restored:
            known = [
                (number, obj, SyncStatus.STALE if number in outdated else SyncStatus.SHARED)
                for number, obj in objects.items()
                if header.epoch == request.epoch
            ]
            with_settings = request.is_guest and not self.has_settings
            return checkpoint.merge(self._sync, header, reader, keep, with_settings, known)

        for path in saves.unrecovered():
            if request.just_joined and path == saves.last_restored:
                continue  # The `Join` has just tried it.
            found = saves.read(path, merge)
            found.passed_over &= to_explain
            taken = found.names - keep
            is_in_place = bool(outdated) and found.header.epoch == request.epoch
            self._report(path, found, taken, taken & present, is_in_place, request.is_guest)
            if not found.passed_over:
                saves.take_over(path, found)
            self.note(found)
            self.has_settings = True
            keep |= taken
            # A newer save may have only the older copy that the notebook sent after a crash.
            to_explain |= taken if request.is_guest else taken & set(request.older_copies)
            outdated.clear()

    def _report(
        self,
        path: Path,
        found: Restored,
        taken: set[str],
        replaced: set[str],
        is_in_place: bool,
        is_guest: bool,
    ) -> None:
        warnings = self._sync.context.warnings
        save = f"the save of {formatting.duration(save_files.age(path))} ago"
        if taken:
            text = f"From {save}: {formatting.names(taken)}."
            if replaced:
                text += f" That replaces the notebook's {formatting.names(replaced)}."
            if replaced and not is_in_place:
                text += _OLD_OBJECTS
            if is_guest and self.has_settings:
                text += " Seeds and other settings stay as they are now."
            warnings.append(text)
        if found.passed_over:
            warnings.append(
                f"Not taken from {save}: {formatting.names(found.passed_over)}, as the present "
                "values may be newer. To have a saved one, `del` its name and attach again."
            )
        if not is_in_place:
            warnings += checkpoint.outdated_warning(sorted(taken & set(found.header.outdated)))
        warnings += found.warnings

    def _present(self) -> set[str]:
        """The names that the worker or the notebook has."""
        self._sync.replica.names.refresh()
        return set(self._sync.replica.table.bindings)
