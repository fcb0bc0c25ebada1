"""Save a namespace to a file, and restore it: a parcel whose receiver is a later worker."""

import functools
from pathlib import Path

from msgspec import Struct

from kcoral_jupyter import home, wording
from kcoral_jupyter.errors import KCoralError, describe
from kcoral_jupyter.namespace import results
from kcoral_jupyter.namespace.reads import Reads
from kcoral_jupyter.namespace.side import Side
from kcoral_jupyter.wire.chunks import CHUNK, Reader, framed
from kcoral_jupyter.wire.environment import Environment


class _Cover(Struct):
    format: int
    outdated: list[str]
    unsaved: dict[str, str]
    failure: str = ""


def save(side: Side, path: Path) -> None:
    outdated = side.behind()[1]
    side.meet(Environment.here(), same_folder=False)
    side.settings.restart(leading=True)
    side.replica.names.notice()
    names = {name for name in side.replica.table.bindings if not results.is_result(name)}
    draft = path.with_suffix(".draft")
    try:
        parcel = side.replica.hand_over(Reads(names=names))
        unsaved = {n.key: n.problem for n in parcel.manifest.unsendable if isinstance(n.key, str)}
        with open(draft, "wb") as file:
            file.write(framed(_Cover(home.FORMAT, outdated, unsaved)))
            file.writelines(parcel.pieces())
    except Exception as error:
        failure = f"{wording.names(names)} could not be saved ({describe(error)})."
        draft.write_bytes(framed(_Cover(home.FORMAT, [], {}, failure)))
    draft.replace(path)


def restore(side: Side, path: Path) -> list[str]:
    """Returns remarks on what could not be restored."""
    side.meet(Environment.here(), same_folder=False)
    side.replica.table.next_number = 1  # The saved objects have the even ones.
    side.site.keep_devices = True
    try:
        with open(path, "rb") as file:
            reader = Reader(iter(functools.partial(file.read, CHUNK), b""))
            cover = reader.value(_Cover)
            if cover.format > home.FORMAT:
                raise KCoralError("a newer kcoral-jupyter saved them")
            if not cover.failure:
                side.replica.receive(reader, lambda name: "theirs")
    except Exception as error:
        return [f"The saved values could not be restored: {describe(error)}. They are in {path}."]
    finally:
        side.site.keep_devices = False
    bindings = side.replica.table.bindings
    failed = side.replica.find_obstacles(name for name in bindings if not results.is_result(name))
    for name in failed:
        side.shell.user_ns.pop(name, None)
    remarks = [
        f"Not saved: {name}{cover.unsaved[name]}." for name in failed if name in cover.unsaved
    ]
    broken = [each for name, each in failed.items() if name not in cover.unsaved]
    remarks += [f"Not restored: {each.name}{each.problem}." for each in broken]
    remarks += outdated_remark(cover.outdated) + [cover.failure] * bool(cover.failure)
    path.replace(path.with_suffix(".restored")) if broken else path.unlink()
    side.part()
    return remarks


def outdated_remark(names: list[str]) -> list[str]:
    if not names:
        return []
    return [f"The worker's copy of {wording.names(names)} lacks the notebook's last changes."]
