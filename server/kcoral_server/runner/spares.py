"""Workers that are started before their sessions, so that nobody waits for torch's import.

A sandbox is fixed when its first process starts, and that shapes both kinds of spare:

- A notebook's worker needs a sandbox of its own. So a `WarmWorker` is a whole process, and already
  has the folder of the session to come, and the project of its owner's last session.
- Jobs come too often for that. A `ForkServer` imports torch once and forks a worker for each job.
  A fork shares its parent's sandbox. So jobs take turns there, each in a new folder, and only for
  as long as none has left anything behind that the next could find.
"""

import contextlib
import dataclasses
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import msgspec
import psutil

from kcoral_jupyter.link.packets import Body, Frames
from kcoral_jupyter.link.project import Project
from kcoral_jupyter.worker.ipc.launch import ForkRequest, WorkerArgs
from kcoral_server import session_store
from kcoral_server.runner.process import WorkerProcess
from kcoral_server.runner.spec import Keeper, WorkerSpec, reap
from kcoral_server.runner.spec_factory import SpecFactory, packages_stamp

_SCRATCH = ("tmp", "dev/shm")


class Spare:
    """A `worker` that waits for a session of `owner`, and the folder that it was started in.

    Until a session takes the worker, the spare stands in as its `WorkerEvents`.
    """

    worker: WorkerProcess

    def __init__(self, owner: str, project: Project | None) -> None:
        self.owner = owner
        self.session_dir = session_store.new(owner)
        self.session_dir.project = project  # Recorded, so that the project's copy is not pruned.
        self.session_dir.open()
        self._packages: list[int] = []

    @property
    def is_current(self) -> bool:
        """Whether the worker lives, and no `%pip` can have outdated the modules that it holds."""
        return not self.worker.is_ending and self._packages == packages_stamp(self.owner)

    def close(self) -> None:
        self.worker.kill("")
        self.session_dir.discard()

    def on_text(self, name: str, parent: bytes | None, text: str) -> None:
        """What an import prints is no cell's output."""

    def on_message(self, body: Body, payload: Frames) -> None:
        """A worker sends nothing before its `Assign`."""

    def on_exit(self, reason: str, stack: str) -> None:
        """The pool finds that out when it next looks at the worker."""


class WarmWorker(Spare):
    """One worker, for the session that takes over its `session_dir`."""

    def __init__(self, specs: SpecFactory, owner: str, project: Project | None) -> None:
        super().__init__(owner, project)
        self.project = project
        spec = specs.spec(self.session_dir, self.session_dir.project_dir)
        self.worker = WorkerProcess(dataclasses.replace(spec, warm=True), self)
        self.session_dir.project = None  # The session adopts its own notebook's.
        self._packages = packages_stamp(owner)


class ForkServer(Spare):
    """The server's end of `runner/fork_server.py`. `worker` is the fork for the next job."""

    def __init__(self, specs: SpecFactory, owner: str) -> None:
        super().__init__(owner, None)
        spec = specs.spec(self.session_dir, None)
        # A job may write in this folder, but cannot put a link for the server in its place.
        self._spec = dataclasses.replace(spec, state_dir=self.session_dir.files)
        prefix, python, env = self._spec.command()
        self._is_sandboxed = bool(prefix)
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with theirs:
            module = ["-u", "-m", "kcoral_server.runner.fork_server", str(theirs.fileno())]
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
        self._packages = packages_stamp(owner)
        self._inodes_at_start: list[int] | None = None
        self._folders: list[Path] = []
        """Of the last job's worker, if there has been a job, and of the next one's."""
        self._last: WorkerProcess | None = None
        self.worker = self._fork()

    @property
    def is_free(self) -> bool:
        """Whether the imports are done, and no job is running."""
        if self._inodes_at_start is None:
            with contextlib.suppress(OSError, psutil.Error):
                self._socket.recv(16, socket.MSG_PEEK)  # This raises until it has said "ready".
                self._inodes_at_start = self._free_inodes()
        return self._inodes_at_start is not None and (not self._last or self._last.is_ending)

    def take(self, spec: WorkerSpec) -> WorkerProcess | None:
        """Give out the next worker, if it is as good as a new one with `spec`, and fork another."""
        with contextlib.suppress(OSError, psutil.Error):
            if self._is_clean() and spec.hides_devices == self._spec.hides_devices:
                successor = self._fork()
                self._last = self.worker
                self.worker = successor
                return self._last
        return None

    def close(self) -> None:
        """End the fork server. A job that is running goes on, and keeps its folder meanwhile."""
        self.worker.kill("")
        self._socket.close()
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        reap(self._process)
        if self._last and not self._last.is_ending:
            self._last.exited.add_done_callback(lambda _: self.session_dir.discard())
        else:
            self.session_dir.discard()

    def _is_clean(self) -> bool:
        """Whether all is alive, and no job has left a file beside its folder or in `_SCRATCH`."""
        return (
            self.is_current
            and self._process.poll() is None
            and self._free_inodes() == self._inodes_at_start
            and set(self._spec.folder.iterdir()).issubset(self._folders)
        )

    def _free_inodes(self) -> list[int]:
        """For each scratch folder of the sandbox, a number that any new file changes."""
        if not self._is_sandboxed:
            return []
        inside = psutil.Process(self._process.pid).children()
        root = f"/proc/{inside[0].pid if inside else 0}/root"
        return [os.statvfs(f"{root}/{folder}").f_ffree for folder in _SCRATCH]

    def _fork(self) -> WorkerProcess:
        folder = Path(tempfile.mkdtemp(dir=self._spec.folder))
        self._folders = [*self._folders[-1:], folder]
        spec = dataclasses.replace(self._spec, folder=folder, state_dir=None)
        worker = WorkerProcess(spec, self, self._start_keeper)
        worker.exited.add_done_callback(lambda _: shutil.rmtree(folder, ignore_errors=True))
        return worker

    def _start_keeper(self, spec: WorkerSpec, args: WorkerArgs, passed: list[int]) -> Keeper:
        """The `StartKeeper` that forks. A fork server that is still importing does so later."""
        its_input, stdin = os.pipe()
        stdout, its_output = os.pipe()
        keeper = Keeper(open(stdin, "wb", 0), open(stdout, "rb", 0))  # noqa: SIM115
        request = ForkRequest(args, [its_input, its_output, *passed], self._is_sandboxed)
        try:
            socket.send_fds(self._socket, [msgspec.json.encode(request)], request.descriptors)
        finally:
            os.close(its_input)
            os.close(its_output)
        return keeper
