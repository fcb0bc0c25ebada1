"""The server's end of a fork server, which is `worker/fork_server.py`."""

import contextlib
import os
import signal
import socket
import subprocess

import msgspec
import psutil

from kcoral_server.ipc.launch import ForkRequest, WorkerArgs
from kcoral_server.runner.spec import Keeper, WorkerSpec, reap

_SCRATCH = ("tmp", "dev/shm")


class ForkClient:
    """Starts a fork server in the sandbox that `spec` describes, and has it fork keepers."""

    def __init__(self, spec: WorkerSpec) -> None:
        prefix, python, env = spec.command()
        self._is_sandboxed = bool(prefix)
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with theirs:
            module = ["-u", "-m", "kcoral_server.worker.fork_server", str(theirs.fileno())]
            self._process = subprocess.Popen(
                [*prefix, python, *module],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env=env,
                start_new_session=True,
            )
        self._files_at_start: list[int] | None = None

    @property
    def is_ready(self) -> bool:
        """Whether it has finished its imports. Until then no job has run in its sandbox."""
        if self._files_at_start is None:
            with contextlib.suppress(OSError, psutil.Error):
                self._socket.recv(16, socket.MSG_PEEK)
                self._files_at_start = self._scratch_files()
        return self._files_at_start is not None

    @property
    def is_as_new(self) -> bool:
        """Whether it lives, and no job has left a file in its sandbox's `/tmp` or `/dev/shm`."""
        try:
            return self._process.poll() is None and (
                not self.is_ready or self._scratch_files() == self._files_at_start
            )
        except (OSError, psutil.Error):
            return False

    def start_keeper(self, spec: WorkerSpec, args: WorkerArgs, passed: list[int]) -> Keeper:
        """The `StartKeeper` that forks. If the fork server is not ready, it will do so later."""
        (its_input, stdin), (stdout, its_output) = os.pipe(), os.pipe()
        keeper = Keeper(open(stdin, "wb", 0), open(stdout, "rb", 0))  # noqa: SIM115
        request = ForkRequest(args, [its_input, its_output, *passed], self._is_sandboxed)
        try:
            socket.send_fds(self._socket, [msgspec.json.encode(request)], request.descriptors)
        finally:
            os.close(its_input)
            os.close(its_output)
        return keeper

    def close(self) -> None:
        """End the fork server. The workers that it has forked go on."""
        self._socket.close()
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        reap(self._process)

    def _scratch_files(self) -> list[int]:
        if not self._is_sandboxed:
            return []
        inside = psutil.Process(self._process.pid).children()[:1]
        root = f"/proc/{inside[0].pid if inside else 0}/root"
        return [os.statvfs(f"{root}/{folder}").f_ffree for folder in _SCRATCH]
