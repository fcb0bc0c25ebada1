"""What an operator can set, and the limits that they cannot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

MAX_PACKETS_A_SECOND = 20_000
MAX_QUEUED_FOR_WORKER = 256 << 20
MAX_BUFFERED_OUTPUT = 32 << 20
MAX_JOB_LOG = 1 << 30
MAX_WIDGET_STATE = 8 << 20


@dataclass(frozen=True)
class Settings:
    """The server's options. Most are flags of `kcoral-jupyter server`, whose help explains them.

    They are sent to a cluster's nodes as JSON.
    """

    device: str = "auto"
    gpus: list[int] | None = None
    workers_per_gpu: int = 4
    num_workers: int = 8
    grace: float = 600
    idle_timeout: float | None = None
    evict_idle: float | None = None
    quotas: Sequence[tuple[str, int]] = ()
    max_queued: int = 100
    max_slots: int | None = None
    keep_for: float = 7 * 86400
    keep_bytes: int = 50 << 30
    cache_dir: Path | None = None
    cache_bytes: int = 8 << 30
    spare_workers: int = 0
    log_dir: Path | None = None
    http_port: int | None = None
    http_cert: Path | None = None
    http_key: Path | None = None
    http_plaintext: bool = False
    sandbox: bool = False
    sandbox_paths: Sequence[Path] = ()
    sandbox_env: Sequence[str] = ()
    ray: str | None = None
    """The address of a Ray cluster, where workers then run."""
    scale_to: Sequence[tuple[str, int]] = ()
    """The kinds of node that Ray's autoscaler can add: an accelerator type, and a count of GPUs."""
    is_private: bool = False
    """Whether the server is one user's own: embedded, started over ssh, or in a Slurm job."""
    is_batch_job: bool = False
    """Whether Slurm has already granted what the one session asks for, which gets all there is."""
    ends_at: float | None = None
    """For a batch job with a time limit, when its session is saved, as `time.time` counts."""
    folder: Path | None = None
    """The one folder of an embedded server, which needs no token and saves nothing."""
