"""A session that runs one tool with no client, and whose output is kept.

It takes its inputs while it is queued. From then on the server itself stands in for the client.
"""

import msgspec
from msgspec.structs import replace

from kcoral_jupyter import formatting
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.jobs import job_folder
from kcoral_jupyter.jobs.instructions import OUTCOME, TOOL_TEXT
from kcoral_jupyter.link import compression, packets, rpc
from kcoral_jupyter.link.admin import JobOutcome, Status
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.link.packets import Body, Ended, Frames, Packet
from kcoral_jupyter.worker.ipc import JOB_REQUEST
from kcoral_server import tasks
from kcoral_server.scheduling.scheduler import SlotRequest
from kcoral_server.session_store import SessionDir
from kcoral_server.sessions.session import Services, Session, State
from kcoral_server.settings import MAX_JOB_LOG
from kcoral_server.tokens import User

QUEUED = Ended("It is queued.", saved=True)


class DetachedJob(Session):
    """It queues, holds slots and counts against quotas as a notebook's session does."""

    def __init__(
        self, services: Services, user: User, session_dir: SessionDir, request: SlotRequest
    ) -> None:
        super().__init__(services, user, session_dir, request)
        request.is_ready = False
        session_dir.job = JobOutcome()
        self._outcome: JobOutcome | None = None
        self._unread: list[tuple[Packet, Frames]] = []
        self._uploaded = self._logged = 0
        self._has_finished = False

    @property
    def is_busy(self) -> bool:
        """Also while its worker starts, so that a stopping server lets it run."""
        return self.state is State.OPEN or super().is_busy

    # Its inputs

    def report_wait(self, reason: str) -> None:
        """Nobody is waiting with it."""

    def _handle(self, body: Body, payload: Frames) -> None:
        if not isinstance(body, packets.Chunk) or self.request.is_ready:
            super()._handle(body, payload)
        else:
            self._take_input(body, payload)

    def _take_input(self, chunk: packets.Chunk, payload: Frames) -> None:
        if chunk.then == "abort":  # `Close` follows.
            return
        if chunk.compressed:
            payload = [compression.expanded(payload[0])]
        if not self._uploaded:
            self.session_dir.open()
        self._uploaded += sum(map(len, payload))
        if self._uploaded > (most := self.services.settings.keep_bytes):
            raise KCoralError(f"A job's inputs may not exceed {formatting.size(most)} here.")
        with open(self.session_dir.worker_dir / JOB_REQUEST, "ab") as file:
            file.writelines(payload)
        if chunk.then == "more":
            self.outbox.send(packets.Credit(chunk.stream, chunk.size))
            return
        self.services.connections.disconnect(self.request, QUEUED)
        self.outbox.restart()
        self.hello = None
        self.request.is_ready = self.session_dir.is_reserved = True

    # As its own client

    def activate(self) -> None:
        super().activate()
        if self.relay and self.state is State.OPEN:
            self.relay.start_worker(is_proxy_kernel=False)

    def _transmit(self, packet: Packet, payload: Frames) -> None:
        if self.hello:
            super()._transmit(packet, payload)
            return
        if not self._unread:
            tasks.later(0, self._read)
        self._unread.append((packet, payload))

    def _read(self) -> None:
        """Take in what a client would have been sent, and acknowledge it."""
        unread, self._unread = self._unread, []
        if self.state is State.ENDING:  # `_finish` logs what is left.
            return
        for packet, payload in unread:
            self.outbox.accept(Packet(packets.Ping(), 0, packet.number), ())
            self._on_worker_packet(packet.body, payload)
        self.outbox.flush()

    def _on_worker_packet(self, body: Body, payload: Frames) -> None:
        match body:
            case packets.Ready() if self.relay:
                cell = Message.new("execute_request", {"code": "", "silent": True})
                metadata = rpc.CellMetadata(1, 0, use="none", job=True, is_stored=True)
                cell.metadata["kcoral"] = msgspec.to_builtins(metadata)
                self.relay.forward(packets.Jupyter("shell"), cell.frames())
            case packets.Jupyter():
                self._on_message(Message.parse(payload))
            case packets.Died(reason):
                self.end(f"The worker {reason}.", "failed")

    def _on_message(self, message: Message) -> None:
        self._log_output(message)
        if message.kind == OUTCOME:
            self._outcome = msgspec.convert(message.content, JobOutcome)
        elif message.is_idle and self._outcome and self.state is State.OPEN:
            self._has_finished = True
            status: Status = "failed" if self._outcome.exit_code is None else "released"
            self.end("The job has finished.", status)

    def _log_output(self, message: Message) -> None:
        if message.kind != "stream" or self._logged > MAX_JOB_LOG:
            return
        data = message.content["text"].encode(TOOL_TEXT, "replace")
        record = job_folder.log_record(message.content["name"], data)
        self._logged += len(record)
        try:
            with open(self.session_dir.path / job_folder.LOG, "ab") as file:
                file.write(record)
        except OSError:
            self._logged = MAX_JOB_LOG + 1

    # Ending

    def save_and_end(self, reason: str, status: Status = "released") -> None:
        """It has no values."""
        self.end(reason, status)

    def _finish(self) -> None:
        for frames in self.outbox.take_missed():
            self._log_output(Message.parse(frames))
        outcome = self._outcome or JobOutcome()
        problems = list(outcome.problems)
        if self._logged > MAX_JOB_LOG:
            problems.append(
                f"Its log was cut at {formatting.size(MAX_JOB_LOG)}, or by a full disk."
            )
        if not self._has_finished:
            problems.append(self.end_message.reason)
        self.session_dir.job = replace(outcome, problems=problems)
        if not self.request.is_ready:
            self.session_dir.discard()
        super()._finish()
