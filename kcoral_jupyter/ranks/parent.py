"""Give a cell's ranks the worker's values, and take rank 0's changes back in place.

The ranks are a second `Peer`, which does both. To the replica that serves the notebook, rank 0's
changes are then those of any cell.
"""

import contextlib
import os
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kcoral_jupyter import formatting, interrupts
from kcoral_jupyter.background import peek
from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import KCoralError, UsageError, imitation
from kcoral_jupyter.files import access_hook
from kcoral_jupyter.link.chunks import Reader, of_file
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.namespace import results
from kcoral_jupyter.namespace.peer import Peer
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.ranks.messages import INPUTS, RESULT, Assignment, Outcome
from kcoral_jupyter.ranks.processes import Processes
from kcoral_jupyter.values import copies
from kcoral_jupyter.worker.set_up import SetUpCells

_NO_RESULT = object()


class Ranks:
    """Runs cells in ranks. No call is answered within `alone`, where values are read or written."""

    def __init__(
        self,
        sync: ShellSync,
        set_up: SetUpCells,
        alone: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._sync = sync
        self._set_up = set_up
        self._alone = alone
        self._running: tuple[Processes, Peer] | None = None

    @property
    def are_running(self) -> bool:
        return bool(self._running)

    def run(self, code: str, asked: int, count: int) -> Any:
        """Run cell number `count`, and return its result. `asked` is 0 for all of the GPUs."""
        ranks, has_gpu = _count_ranks(asked)
        sync = self._sync
        context = sync.context
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kcoral-ranks-")))
            hidden = list(sync.replica.unavailable)
            with self._alone(), access_hook.suspended():
                second = sync.second_peer(Environment.here(), same_folder=True, leading=True)
                peer = stack.enter_context(second)
                self._write_inputs(peer, code, folder / "inputs")
            set_up = list(self._set_up.has_run)
            shared = context.folder, context.mounts, os.getcwd(), sys.path
            assignments = [
                Assignment(code, count, rank, ranks, has_gpu, folder, *shared, set_up, hidden)
                for rank in range(ranks)
            ]
            processes = self._run_processes(peer, assignments)
            first = processes.outcomes.get(0)
            with interrupts.held_back():
                result = self._read_results(peer, folder / "results", first) if first else None
        if processes.failure:
            raise imitation(_explained(processes))
        if result is _NO_RESULT and first and first.shown:
            self._sync.shell.display_pub.publish(*first.shown)
        return None if result is _NO_RESULT else result

    def _run_processes(self, peer: Peer, assignments: list[Assignment]) -> Processes:
        processes = Processes(self._display)
        with interrupts.handled_by(processes.interrupt), contextlib.closing(processes):
            try:
                with socket.create_server(("127.0.0.1", 0)) as probe:
                    port = probe.getsockname()[1]
                for assignment in assignments:
                    processes.start(assignment, port)
                self._running = processes, peer
                processes.wait()
            finally:
                with self._alone():
                    self._running = None
        return processes

    def evaluate(self, expression: str, given: dict[str, Any]) -> Any:
        """Return a copy of an expression's value in rank 0, or here until rank 0 has its inputs."""
        assert self._running
        processes, peer = self._running
        table = peer.replica.table
        context = peer.context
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

    def _write_inputs(self, peer: Peer, code: str, path: Path) -> None:
        wanted = self._sync.read(code)
        wanted.names |= self._sync.settings() | self._sync.set_up_names
        with open(path, "wb") as file:
            file.writelines(peer.replica.hand_over(wanted).pieces())
        peer.replica.assume_delivered()

    def _read_results(self, peer: Peer, path: Path, outcome: Outcome) -> Any:
        """Apply rank 0's changes, and return its result. What cannot come back stays as it was."""
        sync = self._sync
        replica = peer.replica
        namespace = sync.shell.user_ns
        before = dict(namespace)
        if not path.exists():
            return _NO_RESULT
        with self._alone(), access_hook.suspended(), open(path, "rb") as file:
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
