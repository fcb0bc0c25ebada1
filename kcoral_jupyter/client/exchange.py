"""The notebook's side of the conversation with a worker, with no socket, thread or clock in it.

Give `Exchange` what arrives through `receive`, and send what `outgoing` yields. It returns events
for whatever needs a user's attention, and RPCs through `next_rpc`. Its states are `Phase`.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec

from kcoral_jupyter import formatting
from kcoral_jupyter.client import crash_report
from kcoral_jupyter.client.states import PHASES, Machine, Phase
from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.wire import jupyter, packets, rpc
from kcoral_jupyter.wire.jupyter import Message
from kcoral_jupyter.wire.packets import Body, Frames, JupyterChannel
from kcoral_jupyter.wire.transfer import Incoming, Outgoing, Payload, Transfer


@dataclass(frozen=True)
class CellBegan:
    """The worker has begun the cell with this id."""

    id: str


@dataclass(frozen=True)
class OutputArrived:
    """The running cell has output to show."""

    message: Message


@dataclass(frozen=True)
class InputRequested:
    """The running cell has called `input()`."""

    request: Message


@dataclass(frozen=True)
class WorkerLost:
    """The worker has died, and `report` says how."""

    report: str


Event = CellBegan | OutputArrived | InputRequested | WorkerLost | Body
"""A packet from the server that is not about an exchange, such as `Waiting`, is its own event."""


@dataclass
class _Cell:
    """The cell that the worker has. It is over when its results, reply and `idle` are all in."""

    id: str
    exchange: int
    is_error_raised: bool
    """Whether the notebook shows its error by raising it."""
    reply: Message | None = None
    is_idle: bool = False
    is_dropped: bool = False
    """Whether the worker's kernel went idle without answering it."""


def encode(channel: JupyterChannel, message: Message) -> Outgoing:
    """The packet for a Jupyter message to the worker."""
    frames = message.frames()
    if max(map(len, frames)) > packets.MAX_FRAME:
        limit = formatting.size(packets.MAX_FRAME)
        raise UsageError(f"A cell or a widget's message may not exceed {limit}.")
    return packets.Jupyter(channel), frames


class Exchange:
    """One session's cells and calls, across any number of workers.

    The notebook numbers its exchanges 1, 2, 3…, and the worker its own -1, -2, -3…
    """

    def __init__(self, dedup_from: int) -> None:
        self.ready: packets.Ready | None = None
        self.ended: packets.Ended | None = None
        self.backup_age: float | None = None
        """Once a worker is lost, the age in seconds of the session's last backup."""
        self.cell: _Cell | None = None
        self.transfer = Transfer()
        self._dedup_from = dedup_from
        self._phase = Machine(Phase.STARTING, PHASES)
        self._numbers = itertools.count(1)
        self._call = 0
        self._due: deque[Outgoing] = deque()
        self._startup_output: deque[str] = deque(maxlen=20)

    @property
    def phase(self) -> Phase:
        return self._phase.state

    def outgoing(self) -> Iterator[Outgoing]:
        """The packets to send now. Raises what reading a payload does, after aborting its RPC."""
        while self._due:
            yield self._due.popleft()
        yield from self.transfer.outgoing()

    # What the notebook does

    def start_worker(self) -> None:
        self._phase.fire("start")
        self._due.append((packets.Start(), ()))

    def call(self, message: rpc.Rpc, payloads: Iterable[Payload], receipt: rpc.Receipt) -> None:
        """Open an exchange that runs no code. `next_rpc` will give the answer."""
        self._phase.fire("call")
        self._call = next(self._numbers)
        if self.phase is Phase.CALLING:  # During a cell, the worker is listening already.
            content = {"exchange": self._call, "receipt": msgspec.to_builtins(receipt)}
            self._due.append(encode("shell", Message.new("kcoral_request", content)))
        self.transfer.send(self._call, message, payloads)

    def end_call(self) -> None:
        """Stop waiting for the call's answer, if it has not come. A late one is dropped."""
        if self.phase in (Phase.CALLING, Phase.CALLING_IN_CELL):
            self._phase.fire("call ended")

    def run(
        self,
        request: Message,
        metadata: rpc.CellMetadata,
        message: rpc.Rpc,
        payloads: Iterable[Payload],
    ) -> None:
        """Open a cell's exchange. The request goes ahead, while the payloads are being made."""
        number = next(self._numbers)
        request.metadata["kcoral"] = msgspec.to_builtins(metadata) | {"exchange": number}
        packet = encode("shell", request)
        self._phase.fire("run")
        self.cell = _Cell(request.id, number, metadata.raised_there)
        self._due.append(packet)
        self.transfer.send(number, message, payloads)

    def answer(self, exchange: int, message: rpc.Rpc, payloads: Iterable[Payload]) -> None:
        """Close an exchange that the worker opened."""
        if self.phase is Phase.LISTENED_TO:
            self._phase.fire("listening ended")
        self.transfer.send(exchange, message, payloads)

    def cancel(self, *, interrupt: bool) -> None:
        """Give up what is being sent, and have the worker give up the open exchange."""
        self.transfer.cancelled = self.transfer.sending or self.transfer.cancelled
        number = self.cell.exchange if self.cell else self._call or -1
        if self.ready:  # Or the cell is an earlier client's.
            self._due.append((packets.Cancel(number), ()))
        if interrupt:
            self._due.append((packets.Interrupt(), ()))

    # What arrives

    def receive(self, body: Body, content: Frames | Message) -> Event | None:
        """Take in a packet. That of a Jupyter message comes with the message parsed."""
        if isinstance(content, Message):
            return self._on_message(content)
        match body:
            case packets.Chunk() | packets.Credit() | packets.CachedSegments() | packets.Cancel():
                self.transfer.receive(body, content)
                return None
            case packets.Ready():
                self._phase.fire("ready")
                self.ready = body
                dedup_from = self._dedup_from if body.has_cache else float("inf")
                self.transfer = Transfer(dedup_from=dedup_from)
            case packets.Died(reason, stack):
                said = "" if self.ready else "".join(self._startup_output)
                lines = f"The worker {reason}.", crash_report.users_frames(stack), said
                self.backup_age = body.backup_age
                self._lose_worker("died")
                return WorkerLost("\n".join(filter(None, lines)))
            case packets.Ended():
                self.ended = body
                self.backup_age = body.backup_age
                self._lose_worker("ended")
        return body

    def next_rpc(self) -> Incoming | None:
        """The next RPC that is awaited: a request of the worker's, or the answer to ours."""
        if self.phase is Phase.SENDING_CELL and self.transfer.sending is None:
            self._phase.fire("sent")
        while incoming := self.transfer.next_rpc():
            if self._accept(incoming):
                return incoming
        if self.phase is Phase.RUNNING and self.cell and self.cell.is_dropped:
            self._phase.fire("results")  # None will come.
        return None

    def take_reply(self) -> Message | None:
        """Once the cell is over, its `execute_reply`."""
        cell = self.cell
        if not (cell and cell.is_idle and self.phase is Phase.FINISHING):
            return None
        self._phase.fire("reply")
        self.cell = None
        return cell.reply

    def _accept(self, incoming: Incoming) -> bool:
        """False for an RPC that belongs to an exchange which was given up."""
        if incoming.exchange < 0:
            listens = isinstance(incoming.message, rpc.RunMagic | rpc.Listen)
            if listens and self.phase is Phase.RUNNING:
                self._phase.fire("listening")
            return not incoming.is_aborted
        if self.phase is Phase.RUNNING and self.cell and incoming.exchange == self.cell.exchange:
            self._phase.fire("results")
            return True
        is_calling = self.phase in (Phase.CALLING, Phase.CALLING_IN_CELL)
        return is_calling and incoming.exchange == self._call

    def _on_message(self, message: Message) -> Event | None:
        cell = self.cell
        if message.kind == "input_request":  # It may be an earlier client's cell that asks.
            return InputRequested(message)
        if not cell:
            self._startup_output.append(message.content.get("text", ""))
        elif message.kind == "execute_reply":
            cell.reply = message
        elif message.is_idle:
            cell.is_idle = True
            return None if cell.reply else self._on_dropped(cell)
        elif message.kind == "status":
            return CellBegan(cell.id)
        elif not message.metadata.get("raised_there"):
            return OutputArrived(message)
        return None

    def _on_dropped(self, cell: _Cell) -> Event | None:
        """Make up the error and the reply that the worker did not send."""
        cell.is_dropped = True
        self.transfer.cancelled = cell.exchange  # Nobody is reading what is left to send.
        error = jupyter.error("KeyboardInterrupt", "The worker did not finish the cell.")
        cell.reply = Message.new("execute_reply", {"status": "error", **error.content})
        return None if cell.is_error_raised else OutputArrived(error)

    def _lose_worker(self, trigger: str) -> None:
        self._phase.fire(trigger)
        self.ready = self.cell = None
        self.transfer = Transfer()
        self._startup_output.clear()
