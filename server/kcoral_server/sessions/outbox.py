"""Reliable, ordered delivery to a session's client, across any number of connections."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kcoral_jupyter.link import jupyter, packets
from kcoral_jupyter.link.packets import Body, Frames, Packet
from kcoral_jupyter.link.replay import ReplayBuffer
from kcoral_server import tasks
from kcoral_server.sessions.output_buffer import OutputBuffer

AWAY = 5.0
"""A client that has been silent for this many seconds is taken to be absent."""
_WINDOW = 2 << 20
_ACK_EVERY = 4 << 20
_FLUSH_DELAY = 0.015


@dataclass
class Outbox:
    """Numbers a session's packets, and keeps each until the client has acknowledged it.

    Only a window of packets is sent at a time. The rest wait in `buffer`, and `_pause_output` slows
    the worker while that is large.
    """

    _transmit: Callable[[Packet, Frames], None]
    _pause_output: Callable[[bool], None]
    _is_job: bool
    buffer: OutputBuffer = field(default_factory=OutputBuffer)
    _replay: ReplayBuffer = field(default_factory=ReplayBuffer)
    _last_received: float = field(default_factory=time.monotonic)
    _last_sent: float = field(default_factory=time.monotonic)
    _unacked: int = 0
    _flush_due: bool = False

    @property
    def silence(self) -> float:
        """The seconds since the client's last packet."""
        return time.monotonic() - self._last_received

    @property
    def is_delivered(self) -> bool:
        return not self.buffer and not self._replay.unacked()

    def resume(self, hello: Packet) -> None:
        """Go on over a new connection, from the first packet that was not acknowledged."""
        self._replay.rewind()
        self.accept(hello, ())

    def restart(self) -> list[Frames]:
        """Start again for a new client. Returns the output that the last one did not get."""
        missed = self.take_missed()
        self._replay = ReplayBuffer()
        return missed

    def add_missed(self, missed: list[Frames]) -> None:
        """Queue output that was meant for an earlier client."""
        for payload in missed:
            self.buffer.add(packets.MissedOutput(), payload, is_output=True)

    def take_missed(self) -> list[Frames]:
        """Empty the buffer, and return all output that the client has not acknowledged."""
        messages = self._replay.unacked()
        while self.buffer:
            messages.append(self.buffer.pop())
        return [
            payload for body, payload in messages if message_type(body, payload) in jupyter.OUTPUTS
        ]

    def accept(self, packet: Packet, payload: Frames) -> bool:
        """Note a packet from the client, and what it acknowledges. Returns False for a repeat."""
        self._last_received = time.monotonic()
        is_new = self._replay.accept(packet)
        if packet.number:
            self._unacked += packets.weight(payload)
        if self._unacked > _ACK_EVERY:  # The client holds each packet until it is acknowledged.
            self.send_now(packets.Ping())
        return is_new

    def send_now(self, body: Body, number: int = 0, payload: Frames = ()) -> None:
        """Send ahead of the buffer. A packet with no number is never sent again."""
        self._unacked = 0
        self._last_sent = time.monotonic()
        self._transmit(Packet(body, number, self._replay.received), payload)

    def send(self, body: Body, payload: Frames = ()) -> None:
        """Send in order, and again after a reconnect if it was lost."""
        self.buffer.add(body, payload)
        self.flush()

    def flush(self) -> None:
        """Send as much as the window allows, and pause or resume the worker's output."""
        while self.buffer and self._replay.unacked_bytes < _WINDOW:
            self._replay.add(*self.buffer.pop())
        for number, body, payload in self._replay.due():
            self.send_now(body, number, payload)
        # A slow reader slows the cell, as a terminal would. An absent one must not, except for a
        # job, whose output may be its result, and which ends if its client stays away.
        has_reader = self._is_job or self.silence < AWAY
        self._pause_output(has_reader and self.buffer.size > _WINDOW // 2)

    def flush_soon(self) -> None:
        """Flush after a short delay, so that output which comes in a burst goes together."""

        def flush() -> None:
            self._flush_due = False
            self.flush()

        if not self._flush_due:
            self._flush_due = True
            tasks.later(_FLUSH_DELAY, flush)

    def tick(self) -> None:
        """Flush, and ping a client that has been sent nothing for a while."""
        if time.monotonic() - self._last_sent > 0.7 and self.silence < 60:
            # The client's own pings may be stuck behind a slow upload.
            self.send_now(packets.Ping())
        self.flush()


def message_type(body: Body, payload: Frames) -> str:
    """The type of the Jupyter message in a packet, or "" for any other packet."""
    is_jupyter = isinstance(body, packets.Jupyter | packets.MissedOutput)
    return str(jupyter.parse_part(payload[0]).get("msg_type")) if is_jupyter else ""
