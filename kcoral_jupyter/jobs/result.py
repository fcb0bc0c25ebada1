"""The result of a program, and the error of a remote function that failed."""

from dataclasses import dataclass
from typing import Any

from kcoral_jupyter.errors import KCoralError


@dataclass
class ProgramResult:
    """A program's status, returned values, output and times.

    `status` is COMPLETED or FAILED. `results` has what was returned, even before a failure.

    `error` has the keys `kind`, `message`, `instruction_index`, `instruction_op`, `instruction_id`
    and `traceback`; the kind `gpu_access` adds `cuda_call`, `location` and `interfered_request_id`.
    `queue_ms` is the wait for a worker. The two lease times are parts of `elapsed_ms`.
    """

    status: str
    request_id: str
    queue_ms: float
    elapsed_ms: float
    lease_wait_ms: float
    lease_held_ms: float
    results: dict[str, Any]
    stdout: str
    stderr: str
    stdout_truncated: bool
    stderr_truncated: bool
    error: dict[str, Any] | None = None
    gpu_ids: tuple[int, ...] = ()

    @property
    def completed(self) -> bool:
        return self.status == "COMPLETED"

    def __getitem__(self, key: str) -> Any:
        return self.results[key]


class RemoteExecutionError(KCoralError, RuntimeError):
    """A remote function failed. `result` has the error in full, and the output."""

    def __init__(self, result: ProgramResult) -> None:
        super().__init__(result)
        self.result = result
        self.request_id = result.request_id
        self.kind = (result.error or {}).get("kind")

    def __str__(self) -> str:
        error = self.result.error or {}
        headline = f"The remote function failed ({self.kind}): {error.get('message')}"
        return f"{headline}\n{error.get('traceback', '')}".rstrip()
