"""What an operator can set, and the limits that they cannot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

MOST_PACKETS_A_SECOND = 20_000
MOST_QUEUED_FOR_WORKER = 256 << 20
MOST_BACKLOG = 32 << 20


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    gpus: list[int] | None = None
    workers_per_gpu: int = 4
    num_workers: int = 8
    grace: float = 600
    idle_timeout: float | None = None
    quotas: Sequence[tuple[str, int]] = ()
    keep_for: float = 7 * 86400
    keep_bytes: int = 50 << 30
    cache_dir: Path | None = None
    cache_bytes: int = 8 << 30
    spare_workers: int = 0
    log_dir: Path | None = None
    sandbox: bool = False
    sandbox_paths: Sequence[Path] = ()
    sandbox_env: Sequence[str] = ()
    ray: str | None = None
    """The address of a Ray cluster, where workers then run."""
    folder: Path | None = None
    """The one folder of an embedded server, which needs no token and saves nothing."""
