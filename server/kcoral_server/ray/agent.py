"""On a node: run one session's workers for the server, and leave nothing behind."""

import asyncio
import contextlib
import fcntl
import os
import secrets
import shutil
import threading
import time
from pathlib import Path

import msgspec

from kcoral_jupyter import home
from kcoral_jupyter.errors import ProtocolError, describe
from kcoral_jupyter.wire import packets
from kcoral_jupyter.wire.packets import Body, Frames
from kcoral_server import save_files, tasks
from kcoral_server.devices import Gpu
from kcoral_server.project_store import ProjectDir
from kcoral_server.ray import messages
from kcoral_server.ray.connection import AgentConnection
from kcoral_server.ray.folder_transfer import FolderTransfer
from kcoral_server.runner.launcher import WorkerSpawner
from kcoral_server.runner.process import WorkerProcess
from kcoral_server.session_store import SessionDir

_TIMEOUT = 120
_WINDOW = 2 << 20
_MIN_AGE_TO_SWEEP = 60


class Agent:
    """Starts and kills workers as the server says, and forwards their messages both ways."""

    def __init__(self, spawner: WorkerSpawner) -> None:
        self.connection = AgentConnection(_TIMEOUT, self._on_message, lambda reason: self.stop())
        self.stopped = asyncio.Event()
        self._spawner = spawner
        self._session_dir = SessionDir(_claim_folder(), owner="", name="", server_pid=os.getpid())
        self._transfer = FolderTransfer(
            self._session_dir.worker_dir, self.connection, self._fail, messages.SESSION
        )
        self._project_path = self._session_dir.path / "project"
        self._project_transfer = FolderTransfer(
            self._project_path, self.connection, self._fail, messages.PROJECT
        )
        self._backups: FolderTransfer | None = None
        self._project_dir: ProjectDir | None = None
        self._gpus: list[Gpu] = []
        self._worker: WorkerProcess | None = None
        self._is_paused = self._is_stopping = False

    def stop(self) -> None:
        """Hang up, kill any worker, delete the session's folder, and stop the loop."""
        if self._is_stopping:
            return
        self._is_stopping = True
        self.connection.close()
        if self._worker:
            self._worker.kill("")
        else:
            self._close_transfers()

    def _close_transfers(self) -> None:
        self._transfer.close(lambda: self._project_transfer.close(self._finish))

    def _finish(self) -> None:
        self._session_dir.discard()
        self.stopped.set()

    def _fail(self, reason: str) -> None:
        self.connection.send(messages.AgentFailed(reason))

    # From the server

    def _on_message(self, message: messages.Message, payload: Frames) -> None:
        match message:
            case messages.Open(owner, gpus):
                self._session_dir.owner = owner
                self._gpus = gpus
                self._transfer.pull(lambda: self.connection.send(messages.Opened()))
                self._tick()
            case messages.OpenProject(project):
                self._project_dir = ProjectDir(self._project_path, project)
                self._project_transfer.pull(lambda: self.connection.send(messages.Opened()))
            case messages.GetBatch() | messages.Batch():
                self._transfer_named(message.transfer).on_message(message)
            case messages.StartWorker():
                self._start()
            case _ if not self._worker:
                pass
            case messages.Forward(body):
                try:
                    self._worker.send(body, payload)
                except ProtocolError as error:
                    self._fail(str(error))
            case messages.InterruptWorker():
                self._worker.interrupt()
            case messages.KillWorker(reason):
                self._worker.kill(reason)
            case messages.PauseOutput(paused):
                self._is_paused = paused
        self._throttle()

    def _transfer_named(self, name: str) -> FolderTransfer:
        """The transfer that a message is for. An unknown name begins a copying of the backups."""
        for transfer in (self._transfer, self._project_transfer, self._backups):
            if transfer and transfer.name == name:
                return transfer
        if self._backups:
            self._backups.close(lambda: None)
        folder = self._session_dir.worker_dir
        self._backups = FolderTransfer(
            folder, self.connection, self._fail, name, save_files.BACKUPS
        )
        return self._backups

    def _start(self) -> None:
        self._is_paused = False
        try:
            home.make_private(self._session_dir.files)
            self._worker = WorkerProcess(
                self._spawner.spec(self._session_dir, self._project_dir), self
            )
        except Exception as error:
            self._fail(f"a worker could not start ({describe(error)})")

    def _tick(self) -> None:
        tasks.later(1, self._tick)
        self._send_readings()

    def _send_readings(self) -> None:
        memory = self._worker.memory() if self._worker else 0
        self.connection.send(messages.Readings([gpu.gauge() for gpu in self._gpus], memory))

    def _throttle(self) -> None:
        """Pause the worker's output while the server asks for that, or is behind in reading."""
        if self._worker:
            self._worker.pause_output(self._is_paused or self.connection.unacked > _WINDOW)

    # From the worker

    def on_text(self, name: str, parent: bytes | None, text: str) -> None:
        self.connection.send(messages.WorkerText(name, parent, text))
        self._throttle()

    def on_message(self, body: Body, payload: Frames) -> None:
        if isinstance(body, packets.Ready):
            body = msgspec.structs.replace(body, rings="")
            self._send_readings()  # The notebook asks for them at once, for its banner.
        self.connection.send(messages.Forward(body), payload)
        self._throttle()

    def on_exit(self, reason: str, stack: str) -> None:
        self._worker = None
        self.connection.send(messages.WorkerExited(reason, stack))
        if self._is_stopping:
            self._close_transfers()


def _claim_folder() -> Path:
    """Make a folder for this agent's session.

    It is locked while this process lives. What a crash or a power cut left is swept away.
    """
    folder = home.make_private(home.folder("seats", secrets.token_hex(8)))
    fcntl.flock(os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
    threading.Thread(target=_sweep, args=[folder], daemon=True).start()
    return folder


def _sweep(own: Path) -> None:
    """Delete the folders beside `own` that no agent has locked."""
    for folder in set(own.parent.iterdir()) - {own}:
        with contextlib.suppress(OSError), open(folder / "lock", "r+b") as lock:
            if time.time() - os.fstat(lock.fileno()).st_mtime > _MIN_AGE_TO_SWEEP:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
