"""What the worker does for a cell that runs in the background.

Values and files are synced strictly in turns, and while a cell runs, the turn is the worker's. For
a local cell to fetch something meanwhile, the notebook borrows a turn, on a stream of its own:

    notebook: whether it wants the files too  ──▶  a new thread takes the locks
                                              ◀──  True, or False if the cell has ended
    calls, each on its own stream            ◀──▶  that thread answers them
    its receipt, which ends the stream        ──▶  the locks are released

The cell's results wait for those locks. So they are made only when the worker knows which of its
answers the notebook has applied.
"""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from kcoral_jupyter.background.messages import BOUND, INHERITED, Failure, WriteSet
from kcoral_jupyter.errors import CannotMove, KCoralError, imitation
from kcoral_jupyter.link import rpc
from kcoral_jupyter.link.blocking import BlockingStream, Waiter
from kcoral_jupyter.link.chunks import Reader, framed
from kcoral_jupyter.namespace import write_sets
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.namespace.table import SyncStatus
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.worker.channel import Channel, Handler

_POLL = 0.02


class Background:
    """A background cell from its `Detach` to its end. `answer` answers one call."""

    def __init__(self, sync: ShellSync, channel: Channel, answer: Handler) -> None:
        self.for_reply: dict[str, Any] = {}
        """What the running cell's `execute_reply` is to say about failed background cells."""
        self._sync = sync
        self._channel = channel
        self._answer = answer
        self._write_set: WriteSet | None = None
        self._objects: dict[int, object] = {}
        """By id, what the cell may change. They are held so that a walk takes them for shared."""
        self._lock = threading.RLock()
        self._to_bind: dict[str, Any] = {}

    def refuse_if_failed(self, failures: list[Failure], cell: CellUsage) -> None:
        """Raise the error of an earlier background cell that this one depends on."""
        walk = write_sets.walk_all(self._sync.replica.table, cell)
        for failure in failures:
            if touched := write_sets.touched(failure.write_set, walk, ()):
                self.for_reply = {INHERITED: failure.count}
                raise imitation(failure.error_for(touched))
        self.for_reply = {BOUND: sorted(cell.writes)}

    def detach(self, cell: CellUsage, count: int, paths: set[str]) -> None:
        """Tell the notebook what a cell that names `paths` may change. It then waits no longer."""
        replica = self._sync.replica
        walk = write_sets.walk_all(replica.table, cell)
        found = replace(write_sets.find(walk, cell, count), paths=sorted(paths))
        self._objects = {id(each): _hold(each) for each in write_sets.mutable_objects(walk)}
        del walk
        self._sync.context.scratch.clear()
        replica.in_background = True
        self._write_set = found
        self._channel.ask(rpc.Detach(found, rpc.Receipt(replica.ack, list(replica.table.refused))))

    def finish(self) -> None:
        """At the end of any cell, wait for the call that is being answered, and take no more."""
        with self._lock:
            self._write_set = None
            self._objects = {}
            self._sync.replica.in_background = False
        self._sync.shell.user_ns.update(self._to_bind)
        self._to_bind = {}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around the cell's own use of the replica, during which no call is answered."""
        with self._lock:
            yield

    def bind(self, name: str, value: Any) -> None:
        """Bind a name, but not before the background cell has ended."""
        (self._to_bind if self._write_set else self._sync.shell.user_ns)[name] = value

    def check_request(self) -> None:
        """Refuse to send what the notebook has just asked for, if the cell may change it."""
        if self._write_set:
            replica = self._sync.replica
            walk = Walk(replica.table, frozenset(SyncStatus), follow_reach=True)
            walk.from_items(list(replica.table.get_all(replica.last_received.wanted)))
            if not self._objects.keys().isdisjoint(map(id, write_sets.mutable_objects(walk))):
                raise CannotMove("The background cell uses it.")

    def lend_turn(self, stream: BlockingStream) -> None:
        """Serve a stream for `rpc.TURN` on a new thread."""
        arguments = stream, self._write_set
        threading.Thread(target=self._lend, args=arguments, name="kcoral turn", daemon=True).start()

    def _lend(self, stream: BlockingStream, cell: WriteSet | None) -> None:
        with contextlib.suppress(KCoralError), contextlib.closing(stream):
            request = Reader(stream.read(Waiter()))
            with_files = request.value(bool)
            while cell and cell is self._write_set:  # Until its code begins, it waits for the GPU.
                with self._lock, self._channel.calling(with_files) as is_running:
                    if is_running and cell is self._write_set:
                        self._serve_turn(stream, request)
                        return
                time.sleep(_POLL)
            stream.write([framed(False)], Waiter())

    def _serve_turn(self, stream: BlockingStream, request: Reader) -> None:
        replica = self._sync.replica
        try:
            grant = functools.partial(stream.write, [framed(True)], Waiter())
            # A turn with no call may have been given up long ago, and its receipt be outdated.
            if self._channel.serve_until_written(stream, grant, self._answer):
                receipt = request.value(rpc.Receipt)
                replica.acknowledge(receipt.ack, receipt.refused)
        finally:
            replica.report_unacknowledged()


def _hold(obj: object) -> object:
    """A weak reference if there can be one, so that the cell can still free a model."""
    return weakref.ref(obj) if type(obj).__weakrefoffset__ else obj
