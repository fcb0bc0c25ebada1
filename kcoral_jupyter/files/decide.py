"""Decide what happens to one path of a project. The laptop has the original.

A project exists twice: on the laptop, and as a copy on the server. The obvious way to keep two
folders in step is to treat them as equals, and carry each side's changes to the other. That is
unsafe, as the server's disk is not the user's. A purge of scratch space, a colleague who is short
of room and a crash in mid-upload all change the copy, and would be carried home as deletions.

So the copy is a cache, plus results. For each path there are three versions:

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

from kcoral_jupyter.wire.files import ELSEWHERE, FileEntry, Origin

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
    """The action for a path that has these three versions."""
    may_be_result = copy.origin in (Origin.CELL, Origin.UNEXPLAINED)
    is_edited = not has_same_content(laptop, agreed)

    if has_same_content(laptop, copy):
        if laptop.executable == copy.executable:
            return Action.AGREE
        is_mode_edited = is_edited or laptop.executable != agreed.executable
        return Action.FETCH if may_be_result and not is_mode_edited else Action.SEND

    if has_same_content(copy, agreed):
        return Action.SEND

    if not may_be_result:
        # What the laptop never had may be someone's work, such as a data set put there by scp.
        is_foreign = copy.origin is Origin.OUTSIDE and not (laptop.exists or agreed.exists)
        return Action.LEAVE if is_foreign else Action.SEND

    if copy.link == ELSEWHERE:
        return Action.LEAVE  # A cell has made it lead to the GPU machine's own data.

    if copy.moved_to == ELSEWHERE:
        # The new name cannot come home, so the old one must stay.
        return Action.SEND if is_edited else Action.LEAVE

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
