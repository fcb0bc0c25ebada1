"""An IPython kernel in a subprocess, which is given cells as a notebook gives them."""

import getpass
import queue
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from kcoral_jupyter import formatting
from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import KCoralError

_START_LIMIT = 90
_INTERRUPT_LIMIT = 4
_DISCONNECT_LIMIT = 20


class NoAnswer(KCoralError):
    """The kernel died, or a cell did not finish in time."""


@dataclass
class CellOutput:
    """What a cell printed, the last notice under it, and its error's name and text, if any."""

    printed: str = ""
    notice: str = ""
    error: str = ""
    message: str = ""


class Notebook:
    """Starts a kernel. Closing `stack` ends it and its session, however far the start got.

    `progress` is told how each installation on the host is getting on.
    """

    def __init__(
        self, stack: ExitStack, folder: Path, env: dict[str, str], progress: Callable[[str], None]
    ) -> None:
        self._progress = progress
        self._running: str | None = "start"
        """The id of the request that the kernel is busy with."""
        self._manager = KernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # So it runs in this Python.
            connection_file=str(folder / "kernel.json"),
        )
        stack.callback(self._shut_down)
        self._manager.start_kernel(cwd=str(folder), env=env, stdout=DEVNULL, stderr=DEVNULL)
        self._client = self._manager.blocking_client()
        self._client.start_channels(hb=False)
        stack.callback(self._client.stop_channels)
        try:
            self._client.wait_for_ready(_START_LIMIT)
        except RuntimeError as error:
            raise NoAnswer(f"The notebook's IPython kernel did not start: {error}.") from None
        self._running = None
        stack.callback(self._disconnect)

    def run(self, code: str, timeout: float) -> CellOutput:
        """Run a cell to its end. Raises `NoAnswer` if that takes over `timeout` seconds.

        An installation is not timed: it may be gigabytes, and the installer ends one that stalls.
        """
        self._running = self._client.execute(
            code, allow_stdin=sys.stdin.isatty(), stop_on_error=False
        )
        return self._wait(timeout, may_install=True)

    def _shut_down(self) -> None:
        if self._manager.has_kernel:
            self._manager.shutdown_kernel(now=self._running is not None)

    def _disconnect(self) -> None:
        """End the session. Only the first form rejoins a saved one, and so removes its files."""
        for code in ("%kcoral_disconnect", "%kcoral_disconnect --discard"):
            for _ in range(3):  # A repeated interrupt kills a worker that ignores the first.
                if self._running and self._manager.is_alive():
                    self._manager.interrupt_kernel()
                    with suppress(NoAnswer):
                        self._wait(_INTERRUPT_LIMIT)
            with suppress(NoAnswer):
                if not self._running and not self.run(code, _DISCONNECT_LIMIT).error:
                    return

    def _wait(self, timeout: float, may_install: bool = False) -> CellOutput:
        """Collect the running cell's output until the cell ends."""
        output = CellOutput()
        deadline = time.monotonic() + timeout
        installations: set[str] = set()
        while (may_install and installations) or time.monotonic() < deadline:
            if self._client.stdin_channel.msg_ready():  # The magics are asking for a token.
                prompt = self._client.stdin_channel.get_msg()["content"]["prompt"]
                self._client.input(getpass.getpass(prompt))
                deadline = time.monotonic() + timeout
            try:
                message = self._client.iopub_channel.get_msg(timeout=0.2)
            except queue.Empty:
                if not self._manager.is_alive():
                    raise NoAnswer("The notebook's IPython kernel died.") from None
                continue
            if message["parent_header"].get("msg_id") != self._running:
                continue
            match message["content"]:
                case {"name": "stdout", "text": text}:
                    output.printed += text
                case {"metadata": {"kcoral": _}, "data": {"text/plain": text}}:
                    output.notice = text
                    if may_install and installations:
                        deadline = time.monotonic() + timeout
                    notices.track_installations(installations, message["content"])
                    if installations and text:
                        self._progress(text)
                case {"ename": name, "evalue": text}:
                    output.error = name
                    output.message = text
                case {"execution_state": "idle"}:
                    self._running = None
                    return output
        late = f"A cell did not finish in {formatting.duration(timeout)}; --timeout allows more."
        raise NoAnswer(f"{late} {output.notice}")
