"""The server's end of an agent: an allocation and its worker, as if they were on this machine."""

import enum
import uuid
from collections.abc import Callable

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.wire import packets
from kcoral_jupyter.wire.packets import Body, Frames, Gauge
from kcoral_server import logs, save_files, tasks
from kcoral_server.backends.base import Worker
from kcoral_server.devices import Gpu
from kcoral_server.ray import messages
from kcoral_server.ray.connection import AgentConnection
from kcoral_server.ray.folder_transfer import FolderTransfer
from kcoral_server.ray.handshake import AgentEndpoint
from kcoral_server.ray.messages import Message
from kcoral_server.ray.project_checkout import ProjectCheckout
from kcoral_server.runner.events import WorkerEvents
from kcoral_server.runner.process import check_queue_size
from kcoral_server.session_store import SessionDir

_TIMEOUT = 12


class _Phase(enum.Enum):
    """Where the session's folder is. It moves down this list, and can skip to the end."""

    COPYING = enum.auto()  # It is on its way to the node, and messages wait.
    COPIED = enum.auto()  # Both copies are the same.
    IN_USE = enum.auto()  # A worker has run, so the node's copy is the newer.
    CLOSED = enum.auto()


class RemoteAllocation:
    """An `Allocation` on another node. It is its own `Worker`, as it has only one at a time."""

    def __init__(
        self,
        host: str,
        gpus: list[Gpu],
        session_dir: SessionDir,
        on_lost: Callable[[str], None],
    ) -> None:
        self.host = host
        self.gpus = gpus
        self.connection = AgentConnection(_TIMEOUT, self._on_message, self._lose)
        self._session_dir = session_dir
        self._on_lost = on_lost
        self._transfer = FolderTransfer(
            session_dir.worker_dir, self.connection, self._fail, messages.SESSION
        )
        self._backups: FolderTransfer | None = None
        self._project: ProjectCheckout | None = None
        self._copying = 1
        """How many folders are on their way to the node."""
        self._readings = messages.Readings([Gauge(g.label, 0, g.memory, None) for g in gpus], 0)
        self._phase = _Phase.COPYING
        self._pending: list[tuple[Message, Frames]] = []
        """What waits until the session's folder is on the node."""
        self._pending_bytes = 0
        self._events: WorkerEvents | None = None
        self._kill_reason = ""
        self._is_paused = False
        self._on_released: Callable[[], None] | None = None

    def open(self, agent: AgentEndpoint, secret_key: bytes) -> None:
        """Connect to the agent, which then fetches the session's folder."""
        self.connection.connect(agent.endpoint, secret_key, agent.key)
        self.connection.send(messages.Open(self._session_dir.owner, self.gpus))

    # As an `Allocation`

    def gauges(self) -> list[Gauge]:
        return self._readings.gauges

    def start(self, events: WorkerEvents) -> Worker:
        self._events = events
        self._kill_reason = ""
        self._is_paused = False
        if (project_dir := self._session_dir.project_dir) and not self._project:
            scratch = self._session_dir.path / "project"
            self._project = ProjectCheckout(project_dir, scratch, self.connection, self._fail)
            self._phase = _Phase.COPYING
            self._copying += 1
            self._project.send()
        self._send(messages.StartWorker())
        return self

    def keep_backups(self, then: Callable[[str], None]) -> None:
        def finish(failure: str = "") -> None:
            self._stop_copying_backups(lambda: then(failure))

        def keep() -> None:
            save_files.replace_backups(self._session_dir.worker_dir, scratch)

        scratch = self._session_dir.path / "backups"
        transfer = FolderTransfer(scratch, self.connection, finish, uuid.uuid4().hex)
        self._backups = transfer
        transfer.pull(lambda: transfer.do(keep, finish))

    def _stop_copying_backups(self, then: Callable[[], None]) -> None:
        if transfer := self._backups:
            self._backups = None
            transfer.close(then)
        else:
            then()

    def release(self, keep: bool, then: Callable[[], None]) -> None:
        def flush() -> None:
            self._transfer.do(lambda: save_files.flush_all(self._session_dir.worker_dir), finish)

        def finish() -> None:
            project.take_back(self._close) if project else self._close()

        project = self._project
        self._on_released = then
        if keep and self._phase is _Phase.IN_USE:
            if project:
                project.expect_back()
            self._stop_copying_backups(lambda: self._transfer.pull(flush))
        else:
            self._stop_copying_backups(self._close)

    # As a `Worker`

    def send(self, body: Body, payload: Frames) -> None:
        if isinstance(body, packets.ShareMemory):
            return
        check_queue_size(self.connection.unacked + self._pending_bytes)
        self._send(messages.Forward(body), payload)

    def interrupt(self) -> None:
        if self._phase is not _Phase.COPYING:
            self._send(messages.InterruptWorker())

    def kill(self, reason: str) -> None:
        if self._kill_reason:
            return
        self._kill_reason = reason
        if self._phase is not _Phase.COPYING:
            self._send(messages.KillWorker(reason))
        else:
            self._clear_pending()
            tasks.later(0, lambda: self._exit(reason))

    def pause_output(self, paused: bool) -> None:
        if paused != self._is_paused:
            self._is_paused = paused
            self._send(messages.PauseOutput(paused))

    def has_lost_its_copy(self) -> bool:
        return False  # Its copy is on its node, where the server cannot look.

    def memory(self) -> int:
        return self._readings.worker_memory

    # The connection to the agent

    def _send(self, message: Message, payload: Frames = ()) -> None:
        """Send to the agent, or hold the message while the folder is being copied."""
        if self._phase is not _Phase.COPYING:
            self.connection.send(message, payload)
        elif not self._kill_reason:
            self._pending.append((message, payload))
            self._pending_bytes += packets.weight(payload)

    def _clear_pending(self) -> None:
        self._pending.clear()
        self._pending_bytes = 0

    def _on_message(self, message: Message, payload: Frames) -> None:
        match message:
            case messages.WorkerText(name, parent, text) if self._events:
                self._events.on_text(name, parent, text)
            case messages.Forward(body) if self._events:
                self._forward(self._events, body, payload)
            case messages.WorkerExited(reason, stack):
                self._exit(reason, stack)
            case messages.Readings():
                self._readings = message
            case messages.GetBatch() | messages.Batch():
                project = self._project.transfer if self._project else None
                for transfer in filter(None, (self._transfer, project, self._backups)):
                    transfer.on_message(message)
            case messages.Opened() if self._copying > 1:
                self._copying -= 1
            case messages.Opened():
                self._copying = 0
                self._phase = _Phase.COPIED
                for each in self._pending:
                    self.connection.send(*each)
                self._clear_pending()
            case messages.AgentFailed(reason):
                self._fail(reason)

    def _forward(self, events: WorkerEvents, body: Body, payload: Frames) -> None:
        """Give a worker's packet to its session."""
        if self._phase is _Phase.COPIED:
            # The node's copy now moves on. Were it lost, ours must not pass for the final save.
            self._phase = _Phase.IN_USE
            self._transfer.do(lambda: save_files.demote(self._session_dir.worker_dir))
        try:
            events.on_message(body, payload)
        except (ProtocolError, ValueError) as error:
            self.kill(f"was stopped, because it sent something unreadable ({error})")

    def _exit(self, reason: str, stack: str = "") -> None:
        """Report the worker's exit, at most once."""
        if events := self._events:
            self._events = None
            events.on_exit(self._kill_reason or reason, stack)

    def _lose(self, why: str) -> None:
        self._give_up(f"The node {self.host} was lost: {why}.")

    def _fail(self, why: str) -> None:
        self._give_up(f"The session failed on the node {self.host}: {why.rstrip('.')}.")

    def _give_up(self, reason: str) -> None:
        """Close the connection, and report the loss of the allocation and of any worker."""
        if self._phase is _Phase.CLOSED:
            return
        self._phase = _Phase.CLOSED
        self.connection.close()
        logs.event("seat lost", session=self._session_dir.id, reason=reason)
        is_releasing = bool(self._on_released)
        self._on_lost(reason)
        self._exit(f"was lost with the node {self.host}")
        if is_releasing:
            self._close()

    def _close(self) -> None:
        """Close the connection, and finish any `release` that is under way."""
        self._phase = _Phase.CLOSED
        self.connection.close()
        if then := self._on_released:
            self._on_released = None
            project = self._project
            self._transfer.close(lambda: project.close(then) if project else then())
