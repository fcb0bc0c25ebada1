"""The limits on what moves, a plan of moves, and the words for why one cannot be made."""

from dataclasses import dataclass, field

from kcoral_jupyter import formatting
from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files.decide import Action
from kcoral_jupyter.files.folder import Folder
from kcoral_jupyter.files.messages import FileEntry, Origin
from kcoral_jupyter.files.privacy import IGNORE_FILE, Reason
from kcoral_jupyter.files.sync_state import SyncState

BUDGET = 256 << 20
"""How much moves at a time, either way, that no cell has asked for."""
LIMIT = 2 << 30
"""How much moves for one name or one listing. A file that Python opens has no limit."""
MOST_FILES = 100_000


@dataclass
class Plan:
    """What is to move, and what is not."""

    entries: list[FileEntry] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    """Files of which only the name goes, for a listing."""
    too_large: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    withheld: dict[str, Reason] = field(default_factory=dict)
    """What a cell uses or has written, and that stays where it is."""


def refuse_unsettled(state: SyncState, paths: list[str]) -> None:
    """Raise if a cell cannot have the current version of one of `paths`."""
    if lost := sorted(state.lost.intersection(paths)):
        state.forget_lost(lost)
        then = "Run the cell again to go on with what this machine has."
        raise CannotMove(f"{explain_loss(state.folder, lost)} {then}")
    if conflicts := sorted(path for path in paths if state.action(path) is Action.CONFLICT):
        raise CannotMove(explain_conflict(state, conflicts))


def explain_loss(folder: Folder, paths: list[str]) -> str:
    names = formatting.listed(map(folder.shown, paths))
    return f"The newest {names} had not come home, and the server's copy has lost it."


def explain_conflict(state: SyncState, paths: list[str]) -> str:
    names = formatting.listed(map(state.folder.shown, paths))
    first = state.folder.typed(paths[0])
    what = f"{names} changed both here and on the worker"
    if all(state.copy(path).origin is Origin.UNEXPLAINED for path in paths):
        what = f"{names} changed on the worker, though no cell is known to have written there"
    return (
        f"{what}, so neither copy was touched. Keep yours with `%kcoral_send --force {first}`, or "
        f"the worker's with `%kcoral_fetch --force {first}`."
    )


def explain_size(folder: Folder, path: str, magic: str) -> str:
    limit = f"{formatting.size(LIMIT)} or {MOST_FILES:,} files"
    return (
        f"{folder.shown(path)} is over {limit}, which is too much to move unasked. Move it with "
        f"`{magic} {folder.typed(path)}`, or list what should stay in {IGNORE_FILE}."
    )
