"""Save a namespace to a file, and restore it: a parcel whose receiver is a later worker."""

import functools
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from kcoral_jupyter import home, wording
from kcoral_jupyter.errors import KCoralError, describe
from kcoral_jupyter.namespace import results
from kcoral_jupyter.namespace.reads import Reads
from kcoral_jupyter.namespace.side import Side
from kcoral_jupyter.wire.chunks import CHUNK, Reader, framed
from kcoral_jupyter.wire.environment import Environment
from kcoral_jupyter.wire.packets import Buffer
from kcoral_jupyter.wire.post import Enclosure


class _Cover(Struct):
    format: int
    outdated: list[str]
    unsaved: dict[str, str]
    ack: int = 0
    failure: str = ""


class Packed(Enclosure):
    """All values that can be pickled, for any Python that may come to read them."""

    def __init__(self, side: Side) -> None:
        outdated, ack = side.behind()[1], side.replica.ack
        side.meet(Environment("", Environment.here().packages), same_folder=False)
        side.settings.restart(leading=True)
        self._parcel = side.replica.hand_over(Reads(names=_names(side)))
        unsendable = self._parcel.manifest.unsendable
        self._cover = _Cover(
            home.FORMAT, outdated, {str(n.key): n.problem for n in unsendable}, ack
        )
        self.size = self._parcel.size

    def pieces(self) -> Iterator[Buffer]:
        yield framed(self._cover)
        yield from self._parcel.pieces()


def unpack(side: Side, reader: Reader) -> tuple[list[str], bool]:
    """Returns remarks on what is missing, and whether all that was saved has been restored."""
    side.meet(Environment.here(), same_folder=False)
    side.replica.table.next_number = 1  # The saved objects have the even ones.
    side.site.keep_devices = True
    try:
        cover = reader.value(_Cover)
        if cover.format > home.FORMAT:
            raise KCoralError("a newer kcoral-jupyter saved them")
        if cover.failure:
            return [cover.failure], True
        side.replica.receive(reader, lambda name: "theirs")
    finally:
        side.site.keep_devices = False
    failed = side.replica.find_obstacles(_names(side))
    remarks = outdated_remark(cover.outdated)
    for name, obstacle in failed.items():
        side.shell.user_ns.pop(name, None)
        verb = "saved" if name in cover.unsaved else "restored"
        remarks.append(f"Not {verb}: {name}{cover.unsaved.get(name, obstacle.problem)}.")
    side.part()
    side.replica.ack = cover.ack
    return remarks, failed.keys() <= cover.unsaved.keys()


def save(side: Side, path: Path) -> None:
    draft = path.with_suffix(".draft")
    try:
        with open(draft, "wb") as file:
            file.writelines(Packed(side).pieces())
    except Exception as error:
        failure = f"{wording.names(_names(side))} could not be saved ({describe(error)})."
        draft.write_bytes(framed(_Cover(home.FORMAT, [], {}, failure=failure)))
    draft.replace(path)


def restore(side: Side, path: Path) -> list[str]:
    """A file that was not restored whole is set aside, and not deleted."""
    try:
        with open(path, "rb") as file:
            remarks, is_whole = unpack(side, Reader(iter(functools.partial(file.read, CHUNK), b"")))
    except Exception as error:
        remarks, is_whole = [f"The saved values could not be restored: {describe(error)}."], False
    if is_whole:
        path.unlink()
        return remarks
    return [*remarks, f"What was saved is kept in {path.replace(path.with_suffix('.kept'))}."]


def _names(side: Side) -> set[str]:
    side.replica.names.notice()
    return {name for name in side.replica.table.bindings if not results.is_result(name)}


def outdated_remark(names: list[str]) -> list[str]:
    if not names:
        return []
    return [f"The worker's copy of {wording.names(names)} lacks the notebook's last changes."]
