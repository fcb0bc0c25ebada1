"""Give a cell's ranks the worker's values, and take rank 0's changes back in place.

A second replica does both, with the ranks as its peer. To the replica that serves the notebook,
the changes are then those of any cell.
"""

import contextlib
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kcoral_jupyter import formatting, interrupts
from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import KCoralError, UsageError, imitation
from kcoral_jupyter.files import access_hook
from kcoral_jupyter.namespace import results
from kcoral_jupyter.namespace.replica import Replica
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.values import copies
from kcoral_jupyter.values.path_map import PathMap
from kcoral_jupyter.wire.chunks import Reader, of_file
from kcoral_jupyter.wire.environment import Environment
from kcoral_server.worker import peek
from kcoral_server.worker.ranks.messages import INPUTS, RESULT, Assignment, Outcome
from kcoral_server.worker.ranks.processes import Processes
from kcoral_server.worker.set_up import SetUpCells

_NO_RESULT = object()


class Ranks:
    """Runs cells in ranks. No call is answered within `alone`, where the replica is replaced."""

    def __init__(
        self,
        sync: ShellSync,
        set_up: SetUpCells,
        alone: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._sync = sync
        self._set_up = set_up
        self._alone = alone
        self._running: tuple[Processes, Replica] | None = None

    @property
    def are_running(self) -> bool:
        return bool(self._running)

    def run(self, code: str, asked: int, count: int) -> Any:
        """Run cell number `count`, and return its result. `asked` is 0 for all of the GPUs."""
        ranks, has_gpu = _count_ranks(asked)
        context = self._sync.context
        with tempfile.TemporaryDirectory(prefix="kcoral-ranks-") as temporary:
            folder = Path(temporary)
            hidden = list(self._sync.replica.unavailable)
            replica = self._write_inputs(code, folder / "inputs")
            set_up = list(self._set_up.has_run)
            shared = context.folder, context.mounts, os.getcwd(), sys.path
            assignments = (
                Assignment(code, count, rank, ranks, has_gpu, folder, *shared, set_up, hidden)
                for rank in range(ranks)
            )
            processes = Processes(self._display)
            with interrupts.handled_by(processes.interrupt), contextlib.closing(processes):
                try:
                    with socket.create_server(("127.0.0.1", 0)) as probe:
                        port = probe.getsockname()[1]
                    for assignment in assignments:
                        processes.start(assignment, port)
                    self._running = processes, replica
                    processes.wait()
                finally:
                    with self._alone():
                        self._running = None
            first = processes.outcomes.get(0)
            with interrupts.held_back():
                result = self._read_results(replica, folder / "results", first) if first else None
        if processes.failure:
            raise imitation(_explained(processes))
        if result is _NO_RESULT and first and first.shown:
            self._sync.shell.display_pub.publish(*first.shown)
        return None if result is _NO_RESULT else result

    def evaluate(self, expression: str, given: dict[str, Any]) -> Any:
        """A copy of an expression's value in rank 0. Before that has its inputs, they are here."""
        assert self._running
        processes, replica = self._running
        table, context = replica.table, copies.apart(self._sync.context)
        context.peer = Environment.here()
        context.path_map = PathMap()
        connection = processes.connections[0]
        shared = table.targets(table.objects) if given else {}
        try:
            connection.send((expression, peek.pickled(given, context, shared).data))
            answer = connection.recv()
        except (EOFError, OSError):
            raise KCoralError("Rank 0 has ended.") from None
        if isinstance(answer, KCoralError):
            raise answer
        if answer is None:
            return peek.evaluate(self._sync, expression, given)
        return copies.load(answer, context, table.shared_classes())

    @contextlib.contextmanager
    def _with_ranks_as_peer(self) -> Iterator[None]:
        sync = self._sync
        path_map = sync.context.path_map
        with self._alone(), access_hook.suspended(), sync.keeping_peer():
            sync.context.path_map = PathMap()
            try:
                yield
            finally:
                sync.context.path_map = path_map

    def _write_inputs(self, code: str, path: Path) -> Replica:
        sync = self._sync
        wanted = sync.read(code)
        wanted.names |= sync.settings() | sync.set_up_names
        with self._with_ranks_as_peer(), open(path, "wb") as file:
            sync.attach_peer(Environment.here(), same_folder=True)
            sync.process_state.restart(leading=True)
            sync.context.set_up_keys.clear()
            file.writelines(sync.replica.hand_over(wanted).pieces())
            sync.replica.assume_delivered()
            return sync.replica

    def _read_results(self, replica: Replica, path: Path, outcome: Outcome) -> Any:
        """Apply rank 0's changes, and return its result. What cannot come back stays as it was."""
        sync = self._sync
        namespace = sync.shell.user_ns
        before = dict(namespace)
        if not path.exists():
            return _NO_RESULT
        with self._with_ranks_as_peer(), open(path, "rb") as file:
            sync.context.peer = Environment.here()
            sync.replica = replica
            replica.receive(Reader(of_file(file)), lambda name: "theirs")
            lacking = replica.find_unavailable(replica.table.bindings)
        for name in lacking:
            namespace.pop(name, None)
        namespace.update({name: before[name] for name in lacking.keys() & before.keys()})
        namespace.pop(INPUTS, None)
        notes = list(outcome.notes)
        if names := set(filter(results.is_users, lacking)) - {INPUTS, RESULT}:
            notes.append(f"Not back from rank 0: {formatting.names(names)}.")
            if kept := names & before.keys():
                notes.append(f"The value from before this cell stays in {formatting.names(kept)}.")
        if notes:
            sync.shell.display_pub.publish(**notices.quiet(" ".join(notes)).content())
        return namespace.pop(RESULT, _NO_RESULT)

    def _display(self, method: str, options: dict[str, Any]) -> None:
        getattr(self._sync.shell.display_pub, method)(**options)


def _count_ranks(asked: int) -> tuple[int, bool]:
    """How many ranks to start, and whether each has a GPU."""
    try:
        import torch
    except ImportError:
        raise UsageError("--ranks needs torch on the worker.") from None
    gpus = torch.cuda.device_count()
    if 0 < gpus < asked:
        raise UsageError(
            f"--ranks {asked} needs a GPU for each, and the session has {gpus}. Ask for more with "
            f"`%kcoral_connect --gpus {asked}`."
        )
    return asked or gpus or 1, bool(gpus)


def _explained(processes: Processes) -> dict[str, Any]:
    """A rank's error, with which rank that was, and what has become of the cell's changes."""
    failure = processes.failure
    assert failure and failure.error
    lines = list(failure.error["traceback"])
    if failure.error["ename"] not in ("KeyboardInterrupt", "RankDied"):
        lines.append(f"This is the error of rank {failure.rank}, which failed first.")
    finished = formatting.listed(map(str, sorted(processes.finished_first)))
    if finished and failure.error["ename"] in ("RuntimeError", "DistBackendError"):
        lines.append(f"Rank {finished} had finished, so no collective could complete.")
    if 0 not in processes.outcomes:
        lines.append("Rank 0 was killed, so the cell has changed no variable.")
    return failure.error | {"traceback": lines}
