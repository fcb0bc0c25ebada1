"""One run of a program, from its RPC to its `ProgramResult`."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from kcoral_jupyter.errors import RequestError, SessionEnded, WorkerDied
from kcoral_jupyter.hosts.launchers.base import Launcher
from kcoral_jupyter.jobs import result_codec
from kcoral_jupyter.jobs.job import Job, say
from kcoral_jupyter.jobs.result import ProgramResult
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.link.rpc import Fault, ProgramEnded, RunProgram
from kcoral_jupyter.link.transfer import Payload, Received


class Limits(NamedTuple):
    """What a program may use: GPUs, seconds, and bytes of each output stream."""

    gpus: int | None
    timeout: float
    output: int


class _Capture:
    """The first `limit` bytes of a stream. With a limit of 0, the stream is of no interest."""

    def __init__(self, limit: int) -> None:
        self.is_truncated = False
        self._limit = limit
        self._data = bytearray()

    def __str__(self) -> str:
        return self._data.decode(errors="ignore")  # The limit may have cut a character in two.

    def write(self, text: str) -> None:
        data = text.encode(errors="replace")
        room = self._limit - len(self._data)
        self._data += data[:room]
        self.is_truncated |= bool(self._limit) and len(data) > room


class Execution:
    """Runs a program as a job, and collects its results and its output.

    `payload` has the `instructions` and their blobs. `decode` reads each payload of results, and
    `say` gets our own notices.
    """

    def __init__(
        self,
        instructions: list[dict[str, Any]],
        payload: Payload,
        limits: Limits,
        decode: Callable[[Reader], dict[str, Any]] = result_codec.decode,
        say: Callable[[str], None] = say,
        request_id: str = "",
    ) -> None:
        self.job = Job("a program", limits.gpus, limits.timeout, self._write, say, request_id)
        self._instructions = instructions
        self._payload = payload
        self._decode = decode
        self._say = say
        self._streams = {"stdout": _Capture(limits.output), "stderr": _Capture(limits.output)}
        self._results: dict[str, Any] = {}
        self._ended: ProgramEnded | None = None

    def run(self, launcher: Launcher) -> ProgramResult:
        try:
            self.job.run(launcher, RunProgram(), [self._payload], self._receive)
        except SessionEnded:
            raise
        except WorkerDied as death:
            self._ended = self._ended or self._blame_running_instruction(death)
        if not self._ended:
            raise RequestError("The worker did not report on the program.", request_id=self.job.id)
        return self._result(self._ended)

    def _write(self, stream: str, text: str) -> None:
        self._streams[stream].write(text)

    def _receive(self, received: Received) -> None:
        self._results |= self._decode(received.payload)
        if isinstance(received.message, ProgramEnded):
            self._ended = received.message

    def _blame_running_instruction(self, death: WorkerDied) -> ProgramEnded:
        """Report the worker's death as a fault of the instruction that was running."""
        if self.job.step is None:
            raise RequestError(str(death), request_id=self.job.id) from None
        reason, _, stack = str(death).partition("\n")
        _, first, rest = stack.partition('  File "<uploaded:')
        elapsed = time.monotonic() - self.job.began
        return ProgramEnded(Fault(self.job.step, "runtime", reason, first + rest), elapsed)

    def _result(self, ended: ProgramEnded) -> ProgramResult:
        stdout, stderr = self._streams.values()
        return ProgramResult(
            status="FAILED" if ended.fault else "COMPLETED",
            request_id=self.job.id,
            queue_ms=self.job.queued * 1000,
            elapsed_ms=ended.elapsed * 1000,
            lease_wait_ms=ended.lease_wait * 1000,
            lease_held_ms=ended.lease_held * 1000,
            results=self._results,
            stdout=str(stdout),
            stderr=str(stderr),
            stdout_truncated=stdout.is_truncated,
            stderr_truncated=stderr.is_truncated,
            error=self._error(ended.fault) if ended.fault else None,
            gpu_ids=tuple(ended.gpus),
        )

    def _error(self, fault: Fault) -> dict[str, Any]:
        instruction = self._instructions[fault.index]
        error = {
            "kind": fault.kind,
            "message": fault.message,
            "instruction_index": fault.index,
            "instruction_op": instruction["op"],
            "instruction_id": instruction.get("id"),
            "traceback": fault.traceback,
        }
        if fault.kind == "gpu_access":
            error.update(
                cuda_call=fault.cuda_call, location=fault.location, interfered_request_id=None
            )
        return error
