"""Carry messages between a session's client and its worker, and know whether a cell is running."""

import time
from collections.abc import Callable

from kcoral_jupyter.display import notices
from kcoral_jupyter.link import jupyter, packets, rpc
from kcoral_jupyter.link.packets import Body, Frames, Jupyter
from kcoral_server import logs
from kcoral_server.backends.base import Allocation, Worker
from kcoral_server.scheduling.leases import Leases
from kcoral_server.scheduling.scheduler import SlotRequest
from kcoral_server.sessions.gpu_lease import SessionLease
from kcoral_server.sessions.outbox import Outbox, message_type
from kcoral_server.sessions.saver import Saver
from kcoral_server.sessions.widget_record import WidgetRecord


class WorkerRelay:
    """Forwards messages between a session's client and its current worker.

    One relay lasts across worker restarts, from when the session's request becomes active.
    """

    def __init__(
        self,
        request: SlotRequest,
        allocation: Allocation,
        outbox: Outbox,
        leases: Leases,
        on_exit: Callable[[str, str], None],
    ) -> None:
        self.allocation = allocation
        self.worker: Worker | None = None
        self.last_used = time.monotonic()
        self.saver = Saver(request.id, self.send, allocation, lambda: self.last_used)
        self.widgets = WidgetRecord()
        self._prompt: Frames = ()
        """The `input_request` that the running cell awaits an answer to."""
        self._id = request.id
        self._outbox = outbox
        self._on_exit = on_exit
        self._lease = SessionLease(
            allocation.gpus, allocation.host, request, leases, self.send, outbox.send
        )
        self._cells: dict[str, float] = {}
        self._parent = b"{}"
        self._leasing_cell = ""
        self._ready: packets.Ready | None = None
        self._catching_up = False
        """Whether the running cell is an earlier client's, so that its output is missed output."""
        self._is_serving_rpc = False
        self._unechoed_starts = 0
        """How many changes of client the worker has yet to echo."""

    @property
    def is_busy(self) -> bool:
        return bool(self._cells)

    @property
    def awaits_input(self) -> bool:
        return bool(self._prompt)

    @property
    def idle_for(self) -> float:
        """The seconds for which the worker has had nothing to do.

        A worker that is starting, or is restoring or moving values, is not idle either.
        """
        is_occupied = self.is_busy or (self.worker and (self._is_serving_rpc or not self._ready))
        return 0 if is_occupied else time.monotonic() - self.last_used

    def start_worker(self, is_proxy_kernel: bool) -> None:
        """Start a worker if there is none."""
        if not self.worker:
            self.worker = self.allocation.start(self)
            self.send(packets.Assign(self._lease.visible_devices, is_proxy_kernel))

    def change_client(self, missed: list[Frames]) -> None:
        """Prepare for a new client, which is sent `Ready` once any running cell has ended."""
        self._outbox.add_missed(self.widgets.before(missed) + missed)
        self._catching_up = self.is_busy
        self.last_used = time.monotonic()
        self.send(packets.Start())
        if self.worker:
            self._unechoed_starts += 1
        if self._prompt:  # The new client answers the `input()` that the earlier one left open.
            self._outbox.buffer.add(Jupyter("stdin"), self._prompt)
        if self._ready and not self.is_busy:
            self._outbox.buffer.add(self._ready, ())

    def interrupt(self) -> None:
        if self.worker:
            self.worker.interrupt()

    def send(self, body: Body, payload: Frames = ()) -> None:
        if self.worker:
            self.worker.send(body, payload)

    def warn(self, text: str) -> None:
        """Show a warning under the running cell.

        With none, it is shown under the last one now, and again under the next.
        """
        self._outbox.send(packets.Warn(text))
        if not self.is_busy and self._parent != b"{}":
            self._show(jupyter.Message.new("display_data", notices.warning(text).content()))

    def report_death(self, death: packets.Died) -> None:
        """Tell the client that the worker died, and show that as the last cell's error."""
        died = jupyter.error("WorkerDied", f"The worker {death.reason}.")
        died.metadata = {"raised_there": True}
        self._show(died)
        self._outbox.send(death)

    def _show(self, message: jupyter.Message) -> None:
        """Send a message of the server's own as output of the latest cell."""
        message.parent = jupyter.parse_part(self._parent)
        self._outbox.buffer.add(Jupyter("iopub"), message.frames(), is_output=True)
        self._outbox.flush()

    # From the client

    def forward(self, body: Body, payload: Frames) -> None:
        """Send a client's packet to the worker. For a cell, note its start and ask for the GPU."""
        if not self.worker:
            return
        self.worker.send(body, payload)
        header = jupyter.parse_part(payload[0]) if isinstance(body, Jupyter) else {}
        kind = header.get("msg_type")
        request = str(header.get("msg_id"))
        # A forwarded port is no use of the session: a forgotten browser tab would keep its GPU.
        is_call = isinstance(body, packets.Chunk) and body.opens == rpc.CALL
        if is_call or kind in ("comm_msg", "execute_request"):
            self.last_used = time.monotonic()
        if kind == "input_reply":
            self._prompt = ()
        elif kind == "execute_request":
            self._cells[request] = self.last_used
            if isinstance(metadata := jupyter.parse_part(payload[2]).get("kcoral"), dict):
                self._leasing_cell = request
                self._lease.request_use(metadata.get("use", "shared"))
            logs.later("cell started", session=self._id, request=request[:100])

    # From the worker

    def on_text(self, name: str, parent: bytes | None, text: str) -> None:
        self._outbox.buffer.add_text(name, parent or self._parent, text, self._catching_up)
        self._outbox.flush_soon()

    def on_message(self, body: Body, payload: Frames) -> None:
        """Act on a worker's packet if it is for the server, or else queue it for the client."""
        if isinstance(body, packets.WantLease):
            self._lease.request_use(body.use, worker_waits=body.use != "none")
            return
        if isinstance(body, packets.Start):
            self._unechoed_starts = max(self._unechoed_starts - 1, 0)
            return
        if isinstance(body, packets.Saved):
            self.saver.on_report(body)
            return
        if self._unechoed_starts and isinstance(body, packets.StreamPacket):
            return  # It was meant for the last client.
        outbox = self._outbox
        kind = message_type(body, payload)
        if isinstance(body, packets.Ready):
            self._ready = body
            self._is_serving_rpc = False
            self.last_used = time.monotonic()
        self.widgets.note(kind, payload)
        self._prompt = payload if kind == "input_request" else self._prompt
        if not self._catching_up:
            body = Jupyter("shell") if kind == "execute_reply" else body
            outbox.buffer.add(body, payload, kind in jupyter.OUTPUTS or kind == "comm_msg")
        elif kind in jupyter.OUTPUTS or kind in jupyter.COMMS:
            outbox.add_missed([payload])
        elif kind == "input_request":
            outbox.buffer.add(Jupyter("stdin"), payload)
        if kind == "status" and b'"busy"' in bytes(payload[3]):
            outbox.flush_soon()  # A short cell's messages then wake the client only once.
        else:
            outbox.flush()
        if kind == "status":
            self._note_status(jupyter.Message.parse(payload), bytes(payload[1]))

    def _note_status(self, status: jupyter.Message, parent: bytes) -> None:
        """Follow the kernel's busy and idle messages, which mark a cell's start and end."""
        if status.parent.get("msg_type") == jupyter.SERVING:
            self._is_serving_rpc = not status.is_idle
            self.last_used = time.monotonic()
        if status.parent.get("msg_type") != "execute_request":
            return
        if not status.is_idle:
            self._parent = parent
        elif began := self._cells.pop(request := status.parent_id, None):
            self.last_used = time.monotonic()
            self._prompt = ()
            self.widgets.end_cell()
            if request == self._leasing_cell:
                self._lease.request_use("none")
            seconds = round(self.last_used - began, 3)
            logs.later("cell ended", session=self._id, request=request[:100], seconds=seconds)
            if self._catching_up and self._ready and not self._cells:
                self._catching_up = False
                self._outbox.send(self._ready)

    def on_exit(self, reason: str, stack: str) -> None:
        self.worker = self._ready = None
        self._cells.clear()
        self._unechoed_starts = 0
        self._lease.request_use("none")
        self.last_used = time.monotonic()
        self._catching_up = False
        self._prompt = ()
        self.saver.on_exit()
        self.widgets.end_worker()
        self._on_exit(reason, stack)
