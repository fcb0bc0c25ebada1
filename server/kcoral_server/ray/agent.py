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
from kcoral_jupyter.devices import Gpu
from kcoral_jupyter.errors import describe
from kcoral_jupyter.link import packets
from kcoral_jupyter.link.packets import Body, Chunk, Credit, Frames
from kcoral_jupyter.link.project import Project
from kcoral_jupyter.link.streams import Stream
from kcoral_server import tasks
from kcoral_server.project_store import ProjectDir
from kcoral_server.ray import folders, messages
from kcoral_server.ray.connection import AgentConnection
from kcoral_server.runner.process import WorkerProcess
from kcoral_server.runner.spec_factory import SpecFactory
from kcoral_server.session_store import SessionDir

_TIMEOUT = 120
_MIN_AGE_TO_SWEEP = 60


class Agent:
    """Carries out each of the server's requests in a task of its own, until the connection closes.

    The agent is also the `WorkerEvents` of its one worker, and sends those up the worker's stream.
    """

    def __init__(self, specs: SpecFactory) -> None:
        self.connection = AgentConnection(_TIMEOUT, self._on_packet, lambda reason: None)
        self._specs = specs
        self._session_dir = SessionDir(_claim_folder(), owner="", name="", server_pid=os.getpid())
        self._folders = {
            "session": self._session_dir.worker_dir,
            "project": self._session_dir.path / "project",
        }
        self._arrived: set[str] = set()
        """The names of the folders that the server has put here."""
        self._requests: set[asyncio.Task[None]] = set()
        self._gpus: list[Gpu] = []
        self._running: tuple[WorkerProcess, Stream] | None = None

    async def run(self) -> None:
        """Serve until the connection closes. Then wait for any worker's end, and delete all."""
        await self.connection.until(lambda: self.connection.is_closed)
        await asyncio.gather(*self._requests)
        self._session_dir.discard()

    # From the server

    def _on_packet(self, packet: object) -> None:
        match packet:
            case messages.Open(owner, gpus):
                self._session_dir.owner = owner
                self._gpus = gpus
                tasks.repeat(1, self._send_readings)
            case Chunk() if packet.opens:
                task = tasks.spawn(self._serve(self.connection.streams.by_number[packet.stream]))
                self._requests.add(task)
                task.add_done_callback(self._requests.remove)
            case Credit():
                self._throttle()

    async def _serve(self, stream: Stream) -> None:
        try:
            request, _ = await self.connection.read(stream)
            match request:
                case messages.PutFolder(name):
                    await folders.receive(self.connection, stream, self._folders[name])
                    self._arrived.add(name)
                    self.connection.wake()
                case messages.GetFolder(name, pattern):
                    await folders.send(self.connection, stream, self._folders[name], pattern)
                case messages.StartWorker(project):
                    await self._run_worker(stream, project)
        except Exception as error:
            stream.close(describe(error))

    async def _run_worker(self, stream: Stream, project: Project | None) -> None:
        """Wait for the folders, and run a worker for as long as the server keeps its stream."""
        needed = {"session", "project"} if project else {"session"}
        await self.connection.until(lambda: needed <= self._arrived or stream.is_cancelled)
        if stream.is_cancelled:
            self.connection.write(stream, messages.WorkerExited("was stopped"), is_last=True)
            return
        home.make_private(self._session_dir.files)
        project_dir = ProjectDir(self._folders["project"], project) if project else None
        worker = WorkerProcess(self._specs.spec(self._session_dir, project_dir), self)
        self._running = worker, stream
        try:
            while True:
                message, payload = await self.connection.read(stream)
                match message:
                    case _ if worker.is_ending:
                        pass
                    case messages.Forward(packets.Interrupt()):
                        worker.interrupt()
                    case messages.Forward(packets.Kill()):
                        worker.kill("")
                    case messages.Forward(body):
                        worker.send(body, payload)
        except Exception as error:
            stream.close(describe(error))  # Before the kill, whose report would hide the cause.
            worker.kill("")
            await worker.exited

    def _send_readings(self) -> None:
        memory = self._running[0].memory() if self._running else 0
        self.connection.send(messages.Readings([gpu.gauge() for gpu in self._gpus], memory))

    def _throttle(self) -> None:
        """Have the worker's prints block while the server is not reading its stream."""
        if self._running:
            worker, stream = self._running
            worker.pause_output(not stream.has_room)

    # From the worker

    def on_text(self, name: str, parent: bytes | None, text: str) -> None:
        self._report(messages.WorkerText(name, parent, text))

    def on_message(self, body: Body, payload: Frames) -> None:
        if isinstance(body, packets.Ready):
            body = msgspec.structs.replace(body, rings="")
            self._send_readings()  # The notebook asks for them at once, for its banner.
        self._report(messages.Forward(body), payload)

    def on_exit(self, reason: str, stack: str) -> None:
        self._report(messages.WorkerExited(reason, stack), is_last=True)
        self._running = None

    def _report(
        self, message: messages.Message, payload: Frames = (), is_last: bool = False
    ) -> None:
        assert self._running
        self.connection.write(self._running[1], message, payload, is_last)
        self._throttle()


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
