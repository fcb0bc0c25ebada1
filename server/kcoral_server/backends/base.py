"""The interface of a backend. `local` runs workers here, and `kcoral_server.ray` on a cluster."""

from collections.abc import Callable
from typing import Protocol

from kcoral_jupyter.devices import Gpu
from kcoral_jupyter.link.admin import Device
from kcoral_jupyter.link.packets import Body, Frames, Gauge
from kcoral_server.runner.events import WorkerEvents
from kcoral_server.scheduling.scheduler import Capacity, SlotRequest
from kcoral_server.session_store import SessionDir


class Worker(Protocol):
    """A worker process, wherever it runs. Once started, a worker waits for an `Assign`."""

    def send(self, body: Body, payload: Frames) -> None: ...

    def interrupt(self) -> None: ...

    def kill(self, reason: str) -> None:
        """End the process. `on_exit` follows, with this reason."""

    def pause_output(self, paused: bool) -> None: ...

    def has_lost_its_copy(self) -> bool:
        """Whether the project's copy has been deleted in a way that only a new worker can mend."""

    def memory(self) -> int:
        """The worker's resident memory, in bytes."""


class Allocation(Protocol):
    """The machine and GPUs that an active request has, where at most one worker runs at a time."""

    host: str
    gpus: list[Gpu]

    def gauges(self) -> list[Gauge]: ...

    def start(self, events: WorkerEvents) -> Worker: ...

    def keep_backups(self, then: Callable[[str], None]) -> None:
        """Bring the workers' backups to the session's folder on the server.

        `then` is told why that failed, or "".
        """

    def release(self, keep: bool, then: Callable[[], None]) -> None:
        """Give the allocation up, once no worker is left, and call `then`.

        With `keep`, all that the workers wrote is in the session's folder on the server by then.
        """


class Backend(Protocol):
    """Provides slots, and runs workers in them."""

    @property
    def capacity(self) -> Capacity: ...

    @property
    def warning(self) -> str:
        """Why any GPU that was hoped for is not served."""

    def summary(self) -> list[str]:
        """Lines that describe the backend to the operator, at start-up."""

    def devices(self) -> list[Device]: ...

    def check_sandbox(self, request: SlotRequest) -> None:
        """Raise `NoSandbox` if a token's request could run only where the sandbox does not work."""

    def new_session_dir(self, owner: str, is_job: bool) -> SessionDir:
        """A folder for a new session of `owner`."""

    def allocate(
        self, request: SlotRequest, session_dir: SessionDir, on_lost: Callable[[str], None]
    ) -> Allocation:
        """Set up a request that `capacity` has taken. After `on_lost`, any worker will exit."""

    def forget(self, session_dir: SessionDir) -> None:
        """Drop what is kept for a session that has ended, whether or not it was allocated."""

    def close(self) -> None: ...
