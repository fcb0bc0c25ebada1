"""Start a cell's ranks, show their output, and see that all of them end together."""

import contextlib
import math
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from kcoral_jupyter.errors import KCoralError, as_content, describe
from kcoral_jupyter.ranks import messages
from kcoral_jupyter.ranks.messages import Assignment, Outcome
from kcoral_jupyter.ranks.output import MergedStream, RankPipe

_POLL = 0.05
_GRACE = 1.0
"""How long the other ranks have to stop. Their end frees a rank 0 that waits in a collective."""
_GRACE_OF_RANK_0 = 2.5
"""How long rank 0 has to take an interrupt, before it is killed. A `--timeout` allows us 3 s."""


class RankDied(KCoralError):
    """One of a cell's ranks has exited, or was killed."""


class Processes:
    """The running ranks. `display` gets the calls of rank 0's display publisher."""

    def __init__(self, display: Callable[..., None]) -> None:
        self.outcomes: dict[int, Outcome] = {}
        """The finished ranks' outcomes. Once rank 0 is here, its results are in their file."""
        self.failure: Outcome | None = None
        """The outcome of the rank that failed first."""
        self.finished_first: list[int] = []
        """The ranks that had finished before the first failure."""
        self.connections: list[Connection] = []
        self._display = display
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[RankPipe] = []
        self._streams = {
            name: MergedStream(getattr(sys, name).write, time.monotonic)
            for name in ("stdout", "stderr")
        }
        self._mailbox, self._their_mailbox = socket.socketpair(type=socket.SOCK_DGRAM)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._mailbox, selectors.EVENT_READ)
        self._is_interrupted = False
        self._is_rank_0_ending = False
        """Whether rank 0 is handling the user's interrupt or writing its results, however long."""
        self._stopped_at = math.inf

    def start(self, assignment: Assignment, port: int) -> None:
        ours, theirs = socket.socketpair()
        inherited = self._their_mailbox.fileno(), theirs.fileno()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", __package__, *map(str, inherited)],
                cwd="/",  # Or a file of the project could be taken for one of our modules.
                env=_environment(assignment, port),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=inherited,
                start_new_session=True,
            )
        self._processes.append(process)
        self.connections.append(Connection(ours.detach()))
        for name, stream in self._streams.items():
            self._pipes.append(pipe := RankPipe(getattr(process, name), assignment.rank, stream))
            self._selector.register(pipe.file, selectors.EVENT_READ)
        self.connections[-1].send(assignment)

    def interrupt(self) -> None:
        """Pass an interrupt on. It is safe in a signal handler."""
        self._is_interrupted = True
        self._stop()

    def wait(self) -> None:
        """Serve the ranks until all have finished, or one has failed and rank 0 has ended."""
        while len(self.outcomes) < len(self._processes) and not (
            self.failure and 0 in self.outcomes
        ):
            stopping_for = time.monotonic() - self._stopped_at
            if stopping_for > _GRACE_OF_RANK_0 and not self._is_rank_0_ending:
                break
            if stopping_for > _GRACE and any(each.poll() is None for each in self._processes[1:]):
                self._kill_others()
            ready = [key.fileobj for key, _ in self._selector.select(_POLL)]
            self._show_output()
            self._note_deaths()
            if self._mailbox in ready:
                self._answer_message()
        if self._is_interrupted and not self.failure and len(self.outcomes) < len(self._processes):
            self.failure = Outcome(0, as_content(KeyboardInterrupt()))

    def close(self) -> None:
        _kill(self._processes)
        self._show_output()
        owned: list[Any] = [self._selector, self._mailbox, self._their_mailbox]
        for each in [*owned, *self._pipes, *self._streams.values(), *self.connections]:
            each.close()

    def _stop(self) -> None:
        self._stopped_at = min(self._stopped_at, time.monotonic())
        for rank, process in enumerate(self._processes):
            if rank not in self.outcomes:
                process.send_signal(signal.SIGINT)

    def _kill_others(self) -> None:
        if len(self.outcomes.keys() | {0}) < len(self._processes):
            self.failure = self.failure or Outcome(0, as_content(KeyboardInterrupt()))
        _kill(self._processes[1:])

    def _fail(self, outcome: Outcome) -> None:
        if not self.failure:
            self.failure = outcome
            self.finished_first = [rank for rank in self.outcomes if rank != outcome.rank]
            if not self._is_interrupted:
                self._stop()

    def _note_deaths(self) -> None:
        for rank, process in enumerate(self._processes):
            if rank not in self.outcomes and (status := process.poll()) is not None:
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else ""
                error = RankDied(f"Rank {rank} {how or f'exited with status {status}'}.")
                self._fail(Outcome(rank, as_content(error)))
                if rank == 0:
                    self._is_rank_0_ending = False
                    self._stopped_at = -math.inf

    def _answer_message(self) -> None:
        with messages.accept(self._mailbox) as connection, contextlib.suppress(EOFError, OSError):
            message = connection.recv()
            self._show_output()
            try:
                self._act(*message)
            except Exception as error:
                connection.send(KCoralError(describe(error)))
            else:
                connection.send(None)

    def _act(self, *message: Any) -> None:
        match message:
            case "interrupted", rank:
                self._is_rank_0_ending |= rank == 0 and self._is_interrupted
            case "handing over", outcome:
                self._is_rank_0_ending = True
                self._note_error(outcome)
            case "outcome", outcome:
                self.outcomes[outcome.rank] = outcome
                self._note_error(outcome)
            case "display", method, options:
                self._display(method, options)

    def _note_error(self, outcome: Outcome) -> None:
        if outcome.error:
            if not self.failure:
                time.sleep(_POLL)  # The cause may be another rank's death.
            self._note_deaths()
            self._fail(outcome)

    def _show_output(self) -> None:
        for pipe in self._pipes:
            if not pipe.pass_on():
                with contextlib.suppress(KeyError):
                    self._selector.unregister(pipe.file)
        for stream in self._streams.values():
            stream.step()


def _kill(processes: "list[subprocess.Popen[bytes]]") -> None:
    """Kill these ranks with their children, and wait until they have gone."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    for process in processes:
        process.wait()


def _environment(assignment: Assignment, port: int) -> dict[str, str]:
    """The worker's variables, with torchrun's. The ranks reach each other only over loopback."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    threads = max((os.cpu_count() or 1) // assignment.ranks, 1)
    defaults = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    defaults["OMP_NUM_THREADS"] = "1" if assignment.has_gpu else str(threads)
    if not assignment.has_gpu:  # Or Accelerate would take each rank for the only one.
        defaults["ACCELERATE_USE_CPU"] = "true"
    torchruns = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), assignment.rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), assignment.ranks),
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    return defaults | dict(os.environ) | {name: str(value) for name, value in torchruns.items()}
