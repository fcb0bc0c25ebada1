"""One notebook's hold on a worker. It outlives both the connection and the worker process."""

import enum
import time
from collections.abc import Callable

from kcoral_jupyter.errors import KCoralError, ProtocolError
from kcoral_jupyter.wire import jupyter, packets
from kcoral_jupyter.wire.packets import Body, Frames, Jupyter, Packet
from kcoral_jupyter.wire.sequence import Sequence
from kcoral_server import logs
from kcoral_server.archive import Shelf
from kcoral_server.backlog import Backlog
from kcoral_server.devices import Gpu
from kcoral_server.loop import Loop
from kcoral_server.machine import Machine
from kcoral_server.process import Worker
from kcoral_server.settings import MOST_BACKLOG, Settings
from kcoral_server.tenancy import Landlord, Tenant
from kcoral_server.tokens import Holder

_WINDOW = 2 << 20
_ACK_EVERY = 4 << 20
_AWAY = 5.0
_GATHER = 0.015
_SAVE_LIMIT = 1800
_JOB_GRACE = 60
SAVED = packets.Ended("The session ended while this notebook was away.", saved=True)


class State(enum.Enum):
    OPEN = enum.auto()
    SAVING = enum.auto()
    ENDING = enum.auto()


class Session:
    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        holder: Holder,
        shelf: Shelf,
        machine: Machine,
        landlord: Landlord,
        gpus: list[Gpu],
        hello: packets.Hello,
        on_end: Callable[["Session"], None],
    ) -> None:
        self.holder, self.shelf, self.slot, self.job = holder, shelf, gpus, hello.job
        self._machine, self._whole_kernel = machine, hello.whole_kernel
        count = min(1, len(gpus)) if hello.gpus is None else hello.gpus
        self.tenant = Tenant(landlord, gpus, count, hello.job, self._tell_worker, self._tell_client)
        self.state, self.client = State.OPEN, ""
        self.transmit: Callable[[Packet, Frames], None] = lambda packet, payload: None
        self.farewell = packets.Ended("The session was closed.")
        self._loop, self._settings, self._on_end = loop, settings, on_end
        self._sequence, self._backlog = Sequence(), Backlog(MOST_BACKLOG)
        self._heard = self._said = self._active = time.monotonic()
        self._unacked = 0
        self._cells: dict[str, float] = {}
        self._text_parent, self._leasing = b"{}", ""
        self._ready: packets.Ready | None = None
        self._catching_up = self._awaits_input = self._flush_due = False
        self._worker: Worker | None = self._start_worker()

    @property
    def is_busy(self) -> bool:
        return bool(self._cells)

    @property
    def is_settled(self) -> bool:
        """Whether no cell runs, and the client has had its output or a fair chance at it."""
        delivered = not self._backlog and not self._sequence.unacked()
        return not self.is_busy and (delivered or time.monotonic() - self._active > _AWAY)

    def log(self, name: str, /, *, quiet: bool = False, **fields: object) -> None:
        logs.event(name, quiet=quiet, session=self.shelf.id, **fields)

    def _log_soon(self, name: str, request: str, **fields: object) -> None:
        logs.later(name, session=self.shelf.id, request=request[:100], **fields)

    # The client's side

    def resume(self, hello: Packet) -> None:
        self._sequence.rewind()
        self._sequence.accept(hello)
        self._heard = time.monotonic()

    def change_client(self, missed: list[Frames] | None = None) -> None:
        """Give the session to a new client, with the output that the old one did not get."""
        missed = missed or self.missed()
        self._sequence = Sequence()
        for payload in missed:
            self._backlog.add(packets.Missed(), payload, is_output=True)
        self._catching_up = self.is_busy
        if self._worker is None:
            self._worker = self._start_worker()
            return
        self._worker.send(packets.Start(), ())
        if self._awaits_input:
            self._worker.interrupt()
        if self._ready and not self.is_busy:
            self._backlog.add(self._ready, ())

    def missed(self) -> list[Frames]:
        messages = self._sequence.unacked()
        while self._backlog:
            messages.append(self._backlog.pop())
        return [payload for body, payload in messages if _kind(body, payload) in jupyter.OUTPUTS]

    def on_packet(self, packet: Packet, payload: Frames) -> None:
        self._heard = time.monotonic()
        if self._sequence.accept(packet) and self.state is State.OPEN:
            self._obey(packet.body, payload)
        self._unacked += packets.weight(payload) if packet.number else 0
        if self._unacked > _ACK_EVERY:
            self.say(packets.Ping())
        self.flush()

    def say(self, body: Body, number: int = 0, payload: Frames = ()) -> None:
        self._unacked, self._said = 0, time.monotonic()
        self.transmit(Packet(body, number, self._sequence.received), payload)

    def flush(self) -> None:
        self._flush_due = False
        while self._backlog and self._sequence.unacked_bytes < _WINDOW:
            self._sequence.add(*self._backlog.pop())
        for number, body, payload in self._sequence.due():
            self.say(body, number, payload)
        if (
            self._worker
        ):  # A slow reader slows the cell, as a terminal would. An absent one must not.
            is_present = time.monotonic() - self._heard < _AWAY
            self._worker.pause_output(is_present and self._backlog.size > _WINDOW // 2)

    def _obey(self, body: Body, payload: Frames) -> None:
        worker = self._worker
        match body:
            case packets.Ping(stamp):
                if stamp:
                    self.say(body)
            case packets.Close():
                self.end("The session was closed.")
            case packets.Inspect():
                gauges = [gpu.gauge() for gpu in self.tenant.gpus]
                self._backlog.add(packets.Load(gauges, worker.memory() if worker else 0), ())
            case packets.Start():
                self._worker = worker or self._start_worker()
            case packets.Interrupt():
                self.log("interrupt", quiet=True)
                self.say(packets.Ping())
                if worker:
                    worker.interrupt()
            case packets.Kill(reason):
                if worker:
                    worker.kill(reason)
            case Jupyter("iopub"):
                raise ProtocolError("A client may not publish.")
            case _ if isinstance(body, Jupyter | packets.Postal | packets.Share):
                if worker:
                    worker.send(body, payload)
                    self._note_request(body, payload)
            case _:
                raise ProtocolError(f"A client may not send {type(body).__name__}.")

    def _note_request(self, body: Body, payload: Frames) -> None:
        header = jupyter.parse_part(payload[0]) if isinstance(body, Jupyter) else {}
        if header.get("msg_type") == "execute_request":
            self._cells[str(header.get("msg_id"))] = time.monotonic()
            label = jupyter.parse_part(payload[2]).get("kcoral")
            if isinstance(label, dict):
                self._leasing = str(header.get("msg_id"))
                self.tenant.want(label.get("use", "shared"))
            self._log_soon("cell started", str(header.get("msg_id")))
        elif header.get("msg_type") == "input_reply":
            self._awaits_input = False

    # The worker's side

    def _start_worker(self) -> Worker:
        worker = self._machine.start(self.shelf, self)
        worker.send(packets.Assign(self.tenant.visible, self._whole_kernel), ())
        return worker

    def _tell_worker(self, body: Body) -> None:
        if self._worker:
            self._worker.send(body, ())

    def _tell_client(self, body: Body) -> None:
        self._backlog.add(body, ())
        self.flush()

    def on_text(self, name: str, parent: bytes | None, text: str) -> None:
        self._backlog.add_text(name, parent or self._text_parent, text, self._catching_up)
        self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.later(_GATHER, self.flush)

    def on_message(self, body: Body, payload: Frames) -> None:
        if isinstance(body, packets.Want):
            self.tenant.want(body.use, worker_waits=body.use != "none")
            return
        kind = _kind(body, payload)
        if isinstance(body, packets.Ready):
            self._ready = body
        if not self._catching_up:
            body = Jupyter("shell") if kind == "execute_reply" else body
            self._backlog.add(body, payload, kind in jupyter.OUTPUTS or kind == "comm_msg")
        elif kind in jupyter.OUTPUTS:
            self._backlog.add(packets.Missed(), payload, is_output=True)
        self._awaits_input |= kind == "input_request"
        if kind == "status" and b'"busy"' in bytes(payload[3]):
            self._flush_soon()  # A short cell's messages then wake the client only once.
        else:
            self.flush()
        if kind == "status":
            self._note_status(jupyter.Message.parse(payload), bytes(payload[1]))

    def _note_status(self, status: jupyter.Message, parent: bytes) -> None:
        if status.parent.get("msg_type") != "execute_request":
            return
        if not status.is_idle:
            self._text_parent = parent
        elif began := self._cells.pop(status.parent_id, None):
            self._active, self._awaits_input = time.monotonic(), False
            if status.parent_id == self._leasing:
                self.tenant.want("none")
            seconds = round(self._active - began, 3)
            self._log_soon("cell ended", status.parent_id, seconds=seconds)
            if self._catching_up and self._ready and not self._cells:
                self._catching_up = False
                self._backlog.add(self._ready, ())
                self.flush()

    def on_exit(self, reason: str, stack: str) -> None:
        self._worker = self._ready = None
        self._cells.clear()
        self.tenant.want("none")
        self._active, self._catching_up, self._awaits_input = time.monotonic(), False, False
        if self.state is State.OPEN:
            self.log("worker ended", reason=reason)
            died = jupyter.error("WorkerDied", f"The worker {reason}.")
            died.parent, died.metadata = (
                jupyter.parse_part(self._text_parent),
                {"raised_there": True},
            )
            self._backlog.add(Jupyter("iopub"), died.frames(), is_output=True)
            self._backlog.add(packets.Died(reason, stack), ())
            self.flush()
        else:
            self._finish()

    # Time, and the end

    def tick(self) -> None:
        now, grace = time.monotonic(), self._settings.grace
        if self.holder.is_revoked:
            self.end("The token for this session was revoked.")
        elif self.state is State.SAVING and now - self._active > _SAVE_LIMIT and self._worker:
            self._worker.kill("took too long to save")
        elif self.job and now - self._heard > min(max(grace, 2), _JOB_GRACE):
            self.end("The job's client went away.")
        elif self.state is State.OPEN and now - max(self._heard, self._active) > max(grace, 2):
            self._give_up_on_client()
        elif now - self._said > 0.7 and now - self._heard < 60:
            self.say(packets.Ping())  # The client's own pings may be stuck behind a slow upload.
        self.flush()

    def _give_up_on_client(self) -> None:
        self._active = time.monotonic()
        if self._worker:
            self._worker.send(packets.Cancel(0), ())
        if self._worker and self.is_busy:  # It runs on, unless it waits for the client.
            if self._awaits_input:
                self._worker.interrupt()
            return
        self._save(SAVED)

    def wind_up(self, reason: str, was_busy: bool) -> None:
        """End for a stopping server. Work that a notebook has had no chance to fetch is saved."""
        if self.state is not State.OPEN:
            return
        if not self.job and (was_busy or time.monotonic() - self._heard > _AWAY):
            rejoin = f"The session was saved: when it is back, use `--attach {self.shelf.id}`."
            self._save(packets.Ended(f"{reason} {rejoin}"))
        else:
            self.end(reason)

    def _save(self, farewell: packets.Ended) -> None:
        self.log("saving")
        self.state, self.farewell, self._active = State.SAVING, farewell, time.monotonic()
        if self._worker:
            request = jupyter.Message.new("kcoral_save", {"path": str(self.shelf.values)})
            self._worker.send(Jupyter("shell"), request.frames())
        else:
            self._finish()

    def end(self, reason: str) -> None:
        if self.state is State.ENDING:
            return
        self.state, self.farewell = State.ENDING, packets.Ended(reason)
        if self._worker:
            self._worker.kill("was stopped")
        else:
            self._finish()

    def _finish(self) -> None:
        missed = self.missed() if self.state is State.SAVING else []
        self.state = State.ENDING
        self.log("session ended", reason=self.farewell.reason)
        try:
            if self.job:
                self.shelf.discard()
            elif self._settings.folder is None:
                self.shelf.close(missed)
        except KCoralError as error:
            self.log("could not keep the session's folder", error=str(error))
        self.say(self.farewell)
        self._on_end(self)


def _kind(body: Body, payload: Frames) -> str:
    is_jupyter = isinstance(body, Jupyter | packets.Missed)
    return str(jupyter.parse_part(payload[0]).get("msg_type")) if is_jupyter else ""
