"""Numbering and replay, which make many connections look like one that never drops."""

from collections import deque
from collections.abc import Iterator

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.link.packets import Body, Chunk, Frames, Packet, weight


class ReplayBuffer:
    """One end's view: what it sent that is not yet acknowledged, and how much it has received."""

    def __init__(self) -> None:
        self.received = 0
        self.unacked_bytes = 0
        self._acked = 0
        self._in_flight: deque[tuple[Body, Frames]] = deque()
        self._waiting: deque[tuple[Body, Frames]] = deque()

    def add(self, body: Body, payload: Frames = ()) -> None:
        self._waiting.append((body, payload))
        self.unacked_bytes += _weight(body, payload)

    def due(self) -> Iterator[tuple[int, Body, Frames]]:
        """Each numbered message that this connection has not carried yet."""
        while self._waiting:
            self._in_flight.append(self._waiting.popleft())
            yield self._acked + len(self._in_flight), *self._in_flight[-1]

    def rewind(self) -> None:
        """Start on a new connection: whatever was in flight may have been lost."""
        self._waiting.extendleft(reversed(self._in_flight))
        self._in_flight.clear()

    def unacked(self) -> list[tuple[Body, Frames]]:
        return [*self._in_flight, *self._waiting]

    def accept(self, packet: Packet) -> bool:
        """Take note of a packet. False if it is a repeat, to be ignored."""
        if packet.ack > self._acked + len(self._in_flight) + len(self._waiting):
            raise ProtocolError("A packet acknowledged a message that was never sent.")
        while self._acked < packet.ack:
            self.unacked_bytes -= _weight(*(self._in_flight or self._waiting).popleft())
            self._acked += 1
        if packet.number > self.received + 1:
            raise ProtocolError("A packet arrived out of order.")
        if 0 < packet.number <= self.received:
            return False
        self.received = max(self.received, packet.number)
        return True


def _weight(body: Body, payload: Frames) -> int:
    """Chunks do not count, as they have a window of their own."""
    return 0 if isinstance(body, Chunk) else weight(payload)
