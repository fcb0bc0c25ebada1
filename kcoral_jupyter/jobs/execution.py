"""One run of a program, from its RPC to its `ProgramResult`."""

import time
from typing import Any

from kcoral_jupyter.errors import RequestError, SessionEnded, WorkerDied
from kcoral_jupyter.hosts.launchers.base import Launcher
from kcoral_jupyter.jobs import result_codec
from kcoral_jupyter.jobs.job import Job, Limits
from kcoral_jupyter.jobs.result import ProgramResult
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.link.rpc import Fault, ProgramEnded, RunProgram
from kcoral_jupyter.link.transfer import Payload, Received


class Execution(Job):
    """Runs a program, and collects its results and its output.

    `payload` has the `instructions` and their blobs.
    """

    def __init__(
        self, instructions: list[dict[str, Any]], payload: Payload, limits: Limits, id: str = ""
    ) -> None:
        super().__init__("a program", limits, id)
        self._instructions = instructions
        self._payload = payload
        self._output = {"stdout": bytearray(), "stderr": bytearray()}
        self._results: dict[str, Any] = {}
        self._ended: ProgramEnded | None = None

    def run(self, launcher: Launcher) -> ProgramResult:
        try:
            self._run(launcher, RunProgram(), [self._payload])
        except SessionEnded:
            raise
        except WorkerDied as death:
            self._ended = self._ended or self._blame_running_instruction(death)
        if not self._ended:
            raise RequestError("The worker did not report on the program.", request_id=self.id)
        return self._result(self._ended)

    def _write(self, stream: str, data: bytes) -> None:
        self._output[stream] += data

    def _receive(self, received: Received) -> None:
        self._read_results(received.payload)
        if isinstance(received.message, ProgramEnded):
            self._ended = received.message

    def _read_results(self, payload: Reader) -> None:
        self._results |= result_codec.decode(payload)

    def _blame_running_instruction(self, death: WorkerDied) -> ProgramEnded:
        """Report the worker's death as a fault of the instruction that was running."""
        if self.step is None:
            raise RequestError(str(death), request_id=self.id) from None
        reason, _, stack = str(death).partition("\n")
        _, first, rest = stack.partition('  File "<uploaded:')
        elapsed = time.monotonic() - self.began
        return ProgramEnded(Fault(self.step, "runtime", reason, first + rest), elapsed)

    def _result(self, ended: ProgramEnded) -> ProgramResult:
        is_wanted = bool(self.limits.output)  # With a limit of 0, the output is of no interest.
        return ProgramResult(
            status="FAILED" if ended.fault else "COMPLETED",
            request_id=self.id,
            queue_ms=self.queued * 1000,
            elapsed_ms=ended.elapsed * 1000,
            lease_wait_ms=ended.lease_wait * 1000,
            lease_held_ms=ended.lease_held * 1000,
            results=self._results,
            # The limit may have cut a character in two.
            stdout=self._output["stdout"].decode(errors="ignore"),
            stderr=self._output["stderr"].decode(errors="ignore"),
            stdout_truncated=is_wanted and self._room["stdout"] < 0,
            stderr_truncated=is_wanted and self._room["stderr"] < 0,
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
