"""What a worker process reports to whoever started it."""

from typing import Protocol

from kcoral_jupyter.link.packets import Body, Frames


class WorkerEvents(Protocol):
    """Receives a worker's output, its packets and its exit."""

    def on_text(self, name: str, parent: bytes | None, text: str) -> None:
        """It printed to the stream `name`. `parent` is None for C code or a child process."""

    def on_message(self, body: Body, payload: Frames) -> None: ...

    def on_exit(self, reason: str, stack: str) -> None:
        """It has ended. `reason` completes "The worker ...", and `stack` is that of a crash."""
