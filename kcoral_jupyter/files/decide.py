"""Decide what happens to one path of a project. The package's docstring gives the reasons.

The server's disk is not the user's. A purge of scratch space, a colleague who is short of room and
a crash in mid-upload all change the copy, and none of them may change the laptop. So each path has
three versions:

    agreed   the last that both sides had, whichever notebook of this laptop moved it
    laptop   what is on the laptop now
    copy     what is in the copy now, with its `Origin`, which the worker works out

Only a version whose origin is a cell ever changes the laptop, and only if the laptop still has the
agreed one. Any other difference is mended from the laptop, or left for the user to settle. A
version is a file, a folder, a link or nothing, so a deletion or a change of kind is one more row.

    agreed  laptop  copy
    lr=1    lr=2    lr=1              SEND       the user edited it
    lr=1    lr=1    lr=3, by a cell   FETCH      a result
    lr=1    lr=1    gone, by a purge  SEND       damage
    lr=1    lr=2    lr=3, by a cell   CONFLICT   neither is touched

This module is the only place that compares versions. `selection` says when an action is carried
out, and `privacy` says which paths it is never carried out for.
"""

import enum

from kcoral_jupyter.files.messages import ELSEWHERE, FileEntry, Origin

DAMAGE = (Origin.OUTSIDE, Origin.CUT_UPLOAD)


class Action(enum.Enum):
    """What brings the two sides of one path into step."""

    AGREE = enum.auto()
    """Both have the same version already."""
    SEND = enum.auto()
    """The laptop's version, which may be nothing, replaces the copy's."""
    FETCH = enum.auto()
    """The copy's version, which may be nothing, replaces the laptop's."""
    CONFLICT = enum.auto()
    """Each has a version that the other would destroy. A cell that needs the path fails."""
    LEAVE = enum.auto()
    """They differ, and each side keeps what it has."""


def decide(agreed: FileEntry, laptop: FileEntry, copy: FileEntry) -> Action:
    """The action for one path. The first rule that fits wins, so their order matters."""
    may_be_result = copy.origin in (Origin.CELL, Origin.UNEXPLAINED)
    is_edited = not has_same_content(laptop, agreed)

    if has_same_content(laptop, copy):
        if laptop.executable == copy.executable:
            return Action.AGREE
        # Only the executable bit differs. It follows the same rule as content does.
        is_mode_edited = is_edited or laptop.executable != agreed.executable
        return Action.FETCH if may_be_result and not is_mode_edited else Action.SEND

    if has_same_content(copy, agreed):
        return Action.SEND  # Only the laptop has changed, whoever last wrote the copy's.

    if not may_be_result:
        # What the laptop never had may be someone's work, such as a data set put there by scp.
        is_foreign = copy.origin is Origin.OUTSIDE and not (laptop.exists or agreed.exists)
        return Action.LEAVE if is_foreign else Action.SEND

    if copy.leads_elsewhere:
        return Action.LEAVE  # A cell has made it lead to the GPU machine's own data.

    if copy.moved_to == ELSEWHERE:
        # The new name cannot be downloaded, so the old one must stay.
        return Action.SEND if is_edited else Action.LEAVE

    # An unexplained change may be a cell's or a stranger's, and only the user can say which.
    if is_edited or copy.origin is Origin.UNEXPLAINED:
        return Action.CONFLICT
    return Action.FETCH


def has_same_content(one: FileEntry, other: FileEntry) -> bool:
    """Whether two versions are equal, but for the executable bit."""
    if (one.size, one.folder, one.link) != (other.size, other.folder, other.link):
        return False
    if not one.is_file:
        return True
    if one.digest and other.digest:
        return one.digest == other.digest
    return one.modified_ns == other.modified_ns  # A file's time travels with its content.


def is_same(one: FileEntry, other: FileEntry) -> bool:
    """Whether two versions are equal in all that syncs."""
    return one is other or (has_same_content(one, other) and one.executable == other.executable)
