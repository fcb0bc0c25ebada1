"""A namespace as one stream of bytes: a header, and a delta whose receiver is a later worker."""

import contextlib
import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from kcoral_jupyter import formatting
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.link.chunks import Reader, framed
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.link.rpc import Join
from kcoral_jupyter.link.transfer import Payload
from kcoral_jupyter.namespace import checkpoint, results
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.checkpoint import TableCheckpoint
from kcoral_jupyter.namespace.peer import Peer
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.namespace.table import SyncStatus
from kcoral_jupyter.values.codec import ATOMS
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.path_map import PathMap
from kcoral_jupyter.values.problems import Cause
from kcoral_jupyter.worker import gpu_state

_FORMAT = 1
"""Of saved values alone. Keys, tokens and session records have `home.FORMAT`."""


class Header(Struct):
    """What comes before the delta in a checkpoint. Its field names are a stored format."""

    format: int = _FORMAT
    outdated: list[str] = []
    unsaved: dict[str, str] = {}
    ack: int = 0
    failure: str = ""
    """From release 0.1.0: why no delta follows."""
    next_number: int = 2
    epoch: str = ""
    suspension: TableCheckpoint | None = None
    settings_owed: dict[str, bytes] = {}
    settings_waiting: dict[str, list[bytes]] = {}
    generators: list[bytes] = []
    environment: dict[bytes, bytes | None] = {}
    """The variables that cells have set, or with None removed."""
    finished_cell: str = ""
    folder: str = ""
    """Where the worker had the project, which may be elsewhere for the next."""
    set_up: list[str] = []
    """The `--both` cells."""
    warnings: list[str] = []
    begun_cell: str | None = None

    def unsaved_warnings(self) -> list[str]:
        return [_lacks("saved", k, why) for k, why in self.unsaved.items() if _is_shown(k)]


@dataclass
class Restored:
    """How the reading of a checkpoint went."""

    warnings: list[str]
    header: Header = field(default_factory=Header)
    is_whole: bool = False
    """Whether the whole checkpoint has been read."""
    is_resumed: bool = False
    """Whether the table is as the notebook last knew it."""
    names: set[str] = field(default_factory=set)
    """The user's variables that the checkpoint had."""
    passed_over: set[str] = field(default_factory=set)
    """The saved variables that a merge did not take, as they have other values here."""


class Checkpoint(Payload):
    """All values that can be pickled, for any Python that may come to read them."""

    def __init__(self, peer: Peer, header: Header, room: int) -> None:
        self.header = header
        everything = CellUsage(names=_names(peer, with_results=bool(header.epoch)))
        self._delta = peer.replica.hand_over(everything, room)
        header.warnings = list(dict.fromkeys(header.warnings + peer.context.take_warnings()))
        unsendable = self._delta.manifest.unsendable
        header.unsaved = {str(each.key): each.problem for each in unsendable}
        self.too_large = [str(each.key) for each in unsendable if each.cause is Cause.NO_DISK_SPACE]
        header.next_number = peer.replica.table.next_number
        self.names = set(self._delta.sent)
        self.size = self._delta.size

    def pieces(self) -> Iterator[Buffer]:
        yield framed(self.header)
        yield from self._delta.pieces()


@contextlib.contextmanager
def taken(
    sync: ShellSync, header: Header, secrets: dict[str, str], room: int = 0
) -> Iterator[Checkpoint]:
    """Take a checkpoint, to be read within the block. The worker can go on afterwards.

    With the `epoch` of a notebook that keeps values too, that notebook can resume from it. A value
    that holds one of the `secrets` is left out, and so is what does not fit in `room` bytes, if
    that is not 0. The rest of `header` is filled in.
    """
    header.outdated = sync.absent_and_outdated()[1]
    header.ack = sync.replica.ack
    header.folder = str(sync.context.folder)
    if header.epoch:
        _add_unsent_settings(sync, header, secrets)
    any_python = replace(Environment.here(), python="")
    with sync.second_peer(any_python, same_folder=False, leading=True) as peer:
        peer.context.unsavable = secrets
        try:
            if header.epoch:
                header.suspension = checkpoint.suspend(sync.replica, peer.replica.table)
            yield Checkpoint(peer, header, room)
        finally:
            checkpoint.delete_kept(sync.context.namespace)
            sync.replica.table.skip_numbers_of(peer.replica.table)


def _add_unsent_settings(sync: ShellSync, header: Header, secrets: dict[str, str]) -> None:
    """Put in the header the settings that the notebook lacks, and those that wait for an import."""
    context = sync.context.apart()
    context.unsavable = secrets
    header.settings_owed = sync.process_state.ledger.fork(context).changes()
    header.settings_waiting = {
        module: [each for each in changes if not context.secret_in([each])]
        for module, changes in sync.process_state.modules.waiting.items()
    }
    header.warnings = header.warnings + context.take_warnings()


def read_header(reader: Reader) -> Header:
    header = reader.value(Header)
    if header.format > _FORMAT:
        raise KCoralError("a newer kcoral-jupyter saved them")
    return header


def restore(sync: ShellSync, header: Header, reader: Reader, join: Join) -> Restored:
    """Fill an empty worker, and resume with the notebook if it is the one that was there."""
    sync.attach_peer(Environment.here(), same_folder=False)
    found = _load(sync, sync.peer, header, reader, with_settings=True)
    if header.suspension and header.epoch == join.resumes:
        sync.context.peer = join.environment
        checkpoint.resume(sync.replica, header.suspension, join.ack, join.refused)
        sync.peer.settings.restart(leading=False)
        is_delivered = join.ack == header.suspension.serial
        sync.process_state.ledger.owed = {} if is_delivered else header.settings_owed
        found.is_resumed = True
        return found
    checkpoint.release_kept(sync.replica)
    for name in filter(results.is_result, list(sync.replica.table.bindings)):
        sync.replica.names.unbind(name)  # They are numbered by another notebook's cells.
    sync.detach_peer()
    sync.replica.ack = header.ack
    found.warnings[:0] = outdated_warning(header.outdated)
    return found


def merge(
    sync: ShellSync,
    header: Header,
    reader: Reader,
    keep: Collection[str],
    with_settings: bool,
    known: Collection[tuple[int, Any, SyncStatus]] = (),
) -> Restored:
    """Add a checkpoint's names to those of a worker, as a cell might. Those in `keep` stay as is.

    `known` has objects that are here already, by their numbers in the checkpoint. They take the
    place of their saved copies, from which the stale ones are filled.
    """
    namespace = sync.context.namespace
    before = dict(namespace)
    with sync.second_peer(Environment.here(), same_folder=False, leading=False) as peer:
        try:
            found = _load(sync, peer, header, reader, with_settings, known)
            found.passed_over = {
                name
                for name in found.names.intersection(keep)
                if name not in before or _differs(namespace[name], before[name])
            }
        finally:
            sync.replica.table.skip_numbers_of(peer.replica.table)
            for name in namespace.keys() | before.keys():
                if name not in keep and name in namespace and _is_shown(name):
                    continue
                if name in before:
                    namespace[name] = before[name]
                else:
                    del namespace[name]
    found.warnings += peer.context.take_warnings()
    return found


def _load(
    sync: ShellSync,
    peer: Peer,
    header: Header,
    reader: Reader,
    with_settings: bool,
    known: Collection[tuple[int, Any, SyncStatus]] = (),
) -> Restored:
    """Read the delta through a peer that is new. The delta's names replace any that are bound."""
    if header.failure:
        return Restored([header.failure], header, is_whole=True)
    replica = peer.replica
    replica.table.next_number = header.next_number
    entries = [replica.table.add(obj, status, number) for number, obj, status in known]
    if with_settings:
        for variable, value in header.environment.items():
            os.environb.pop(variable, None)
            os.environb.update({} if value is None else {variable: value})
    else:
        replica.ignore_settings()
    with _as_when_saved(peer.context, header.folder), peer.settings.receiving():
        summary = replica.receive(reader, lambda name: "theirs")
        if with_settings:
            for module, changes in header.settings_waiting.items():
                for change in changes:
                    sync.process_state.apply({module: change})
            gpu_state.set_generators(header.generators)
        sync.arrivals.check_parts(_names(peer))
    for tracked in entries:
        if not tracked.problem:  # It may be newer than the checkpoint.
            replica.table.mark_shared(tracked)
    failed = replica.find_unavailable({*summary.arrived, *summary.stayed})
    warnings = header.warnings + header.unsaved_warnings()
    for name, unavailable in failed.items():
        replica.names.unbind(name)
        replica.table.mark_outdated(replica.table.bindings[name])
        if _is_shown(name) and name not in header.unsaved:
            warnings.append(_lacks("restored", name, unavailable.problem.text))
    names = set(filter(is_variable, summary.arrived))
    is_whole = failed.keys() <= header.unsaved.keys()
    return Restored(warnings, header, is_whole, names=names - failed.keys())


@contextlib.contextmanager
def _as_when_saved(context: Context, folder: str) -> Iterator[None]:
    """Have paths and imports find the project, which was at `folder`."""
    top = str(context.folder)
    path_map = context.path_map
    context.path_map = PathMap({folder or top: top})
    context.is_restoring = True
    sys.path.append(top)  # Its modules were imported before any `%cd`.
    try:
        yield
    finally:
        sys.path.remove(top)
        context.path_map = path_map
        context.is_restoring = False


def _names(peer: Peer, with_results: bool = False) -> set[str]:
    peer.replica.names.refresh()
    return {
        name for name in peer.replica.table.bindings if with_results or not results.is_result(name)
    }


def _differs(saved: Any, present: Any) -> bool:
    """False only for one object, such as a module, or for equal plain values."""
    is_plain = type(saved) is type(present) and type(saved) in ATOMS
    return bool(saved != present) if is_plain else saved is not present


def is_variable(name: str) -> bool:
    """Whether a name in a checkpoint is that of one of the user's variables."""
    return _is_shown(name) and results.is_users(name)


def _is_shown(name: str) -> bool:
    """False for a temporary name or a cell's result, which no message mentions."""
    return not (str(name).startswith(checkpoint.KEPT) or results.is_result(name))


def _lacks(verb: str, name: str, problem: str) -> str:
    return f"Not {verb}: {results.spelling(name)}{problem}."


def outdated_warning(names: list[str]) -> list[str]:
    if not names:
        return []
    return [f"The worker's copy of {formatting.names(names)} may lack the notebook's last changes."]
