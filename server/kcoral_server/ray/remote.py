"""The server's end of an agent: an allocation and its workers, as if they were on this machine.

The session's folder is copied to the node at the start, and back at the end. In between, only
backups come back. One copying runs at a time, in the order asked, so the end waits for a backup
that is on its way. If the node is lost, each copying fails at its next wait, and the server's
folder stays as it was.
"""

import asyncio
import shutil
from collections.abc import Awaitable, Callable

from kcoral_jupyter.devices import Gpu
from kcoral_jupyter.errors import ProtocolError, describe
from kcoral_jupyter.link import packets
from kcoral_jupyter.link.packets import Body, Frames, Gauge
from kcoral_jupyter.saves import save_files
from kcoral_server import logs, tasks
from kcoral_server.backends.base import Worker
from kcoral_server.ray import folders, messages
from kcoral_server.ray.connection import AgentConnection
from kcoral_server.ray.messages import GetFolder, WorkerExited
from kcoral_server.ray.project_checkout import ProjectCheckout
from kcoral_server.runner.events import WorkerEvents
from kcoral_server.runner.process import check_queue_size
from kcoral_server.session_store import SessionDir

_TIMEOUT = 12
_NOT_COPIED = "the session's folder could not be copied ({})"


class RemoteAllocation:
    """An `Allocation` on another node. Connect its `connection`, and then call `open`."""

    def __init__(
        self, host: str, gpus: list[Gpu], session_dir: SessionDir, on_lost: Callable[[str], None]
    ) -> None:
        self.host = host
        self.gpus = gpus
        self.connection = AgentConnection(_TIMEOUT, self._on_packet, self._on_connection_lost)
        self.readings = messages.Readings([Gauge(g.label, 0, g.memory, None) for g in gpus], 0)
        self._session_dir = session_dir
        self._on_lost = on_lost
        self._copying = asyncio.Lock()
        self._project: ProjectCheckout | None = None
        self._has_been_used = False
        """Whether a worker has run, so that the node's copy of the folder is the newer."""

    def open(self) -> None:
        self.connection.send(messages.Open(self._session_dir.owner, self.gpus))
        folder = self._session_dir.worker_dir
        tasks.spawn(self._copy(lambda: folders.put(self.connection, "session", folder)))

    def gauges(self) -> list[Gauge]:
        return self.readings.gauges

    def start(self, events: WorkerEvents) -> Worker:
        project_dir = self._session_dir.project_dir
        if project_dir and not self._project:
            scratch = self._session_dir.path / "project"
            self._project = ProjectCheckout(project_dir, scratch, self.connection)
            tasks.spawn(self._copy(self._project.send))
        project = self._project.project_dir.project if self._project else None
        return _RemoteWorker(self, messages.StartWorker(project), events)

    def keep_backups(self, then: Callable[[str], None]) -> None:
        async def keep() -> None:
            folder = self._session_dir.worker_dir
            scratch = self._session_dir.path / "backups"
            request = GetFolder("session", save_files.BACKUPS)
            failure = ""
            try:
                async with self._copying:
                    await folders.get(self.connection, request, scratch)
                    await asyncio.to_thread(save_files.replace_backups, folder, scratch)
            except Exception as error:  # Only this save has failed, and the session goes on.
                failure = _NOT_COPIED.format(describe(error))
            then(failure)

        tasks.spawn(keep())

    def release(self, keep: bool, then: Callable[[], None]) -> None:
        async def finish() -> None:
            if keep and self._has_been_used:
                await self._copy(self._bring_back)
            self.connection.close()
            async with self._copying:  # Once this is free, nothing else touches the folder.
                if self._project:
                    await asyncio.to_thread(shutil.rmtree, self._project.scratch, True)
                    self._project.close()
            then()

        if self._project and keep and self._has_been_used:
            self._project.expect_back()
        tasks.spawn(finish())

    def note_use(self) -> None:
        """Take note that a worker is running, and so is changing the node's copy of the folder."""
        if not self._has_been_used:
            self._has_been_used = True
            # Were the node lost now, the server's copy must not pass for the final save.
            save_files.demote(self._session_dir.worker_dir)

    def fail(self, why: str) -> None:
        """Give the node up, unless that has happened already."""
        if not self.connection.is_closed:
            self.connection.close()
            self._report_loss(f"The session failed on the node {self.host}: {why.rstrip('.')}.")

    async def _bring_back(self) -> None:
        folder = self._session_dir.worker_dir
        await folders.get(self.connection, GetFolder("session"), folder)
        await asyncio.to_thread(save_files.flush_all, folder)
        if self._project:
            await self._project.take_back()

    async def _copy(self, copy: Callable[[], Awaitable[None]]) -> None:
        """Do a copying that the session cannot go on without."""
        try:
            async with self._copying:
                await copy()
        except Exception as error:
            self.fail(_NOT_COPIED.format(describe(error)))

    def _on_packet(self, packet: object) -> None:
        if isinstance(packet, messages.Readings):
            self.readings = packet

    def _on_connection_lost(self, why: str) -> None:
        self._report_loss(f"The node {self.host} was lost: {why}.")

    def _report_loss(self, reason: str) -> None:
        logs.event("allocation lost", session=self._session_dir.id, reason=reason)
        self._on_lost(reason)


class _RemoteWorker:
    """A `Worker` that an agent runs, reached through one stream.

    To pause its output is merely to stop reading. The stream's window then fills, and the agent
    stops reading the worker's pipes.
    """

    def __init__(
        self, allocation: RemoteAllocation, request: messages.StartWorker, events: WorkerEvents
    ) -> None:
        self._allocation = allocation
        self._connection = allocation.connection
        self._events = events
        self._stream = self._connection.request(request)
        self._sent_bytes = 0
        self._kill_reason: str | None = None
        self._is_paused = False
        tasks.spawn(self._run())

    def send(self, body: Body, payload: Frames) -> None:
        if not isinstance(body, packets.ShareMemory):
            self._write(body, payload)
            check_queue_size(self._sent_bytes - self._stream.credited)

    def interrupt(self) -> None:
        self._write(packets.Interrupt())

    def kill(self, reason: str) -> None:
        if self._kill_reason is None:
            self._kill_reason = reason
            self._stream.cancel()  # The agent may still be waiting for its folders.
            self._write(packets.Kill(""))
            self._connection.wake()

    def pause_output(self, paused: bool) -> None:
        if paused != self._is_paused:
            self._is_paused = paused
            self._connection.wake()

    def has_lost_its_copy(self) -> bool:
        return False  # The copy is on the node, where the server cannot look.

    def memory(self) -> int:
        return self._allocation.readings.worker_memory

    def _write(self, body: Body, payload: Frames = ()) -> None:
        self._sent_bytes += self._connection.write(self._stream, messages.Forward(body), payload)

    async def _run(self) -> None:
        try:
            exited = await self._relay()
        except Exception as error:
            self._allocation.fail(f"a worker could not run ({describe(error)})")
            exited = WorkerExited(f"was lost with the node {self._allocation.host}")
        self._events.on_exit(self._kill_reason or exited.reason, exited.stack)

    async def _relay(self) -> WorkerExited:
        """Deliver all that the worker says, until it has exited."""
        connection = self._connection
        while True:
            await connection.until(lambda: not self._is_paused or self._kill_reason is not None)
            message, payload = await connection.read(self._stream)
            match message:
                case WorkerExited():
                    self._stream.close()
                    return message
                case messages.WorkerText(name, parent, text):
                    self._events.on_text(name, parent, text)
                case messages.Forward(body):
                    self._allocation.note_use()
                    self._deliver(body, payload)

    def _deliver(self, body: Body, payload: Frames) -> None:
        try:
            self._events.on_message(body, payload)
        except (ProtocolError, ValueError) as error:
            self.kill(f"was stopped, because it sent something unreadable ({error})")
        except Exception:
            logs.internal_error()  # Giving up the node for it would lose the session's values.
