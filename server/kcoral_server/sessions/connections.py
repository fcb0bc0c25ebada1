"""Which client connection belongs to which session, and how to send on it."""

from dataclasses import dataclass, field

from kcoral_jupyter.link import packets
from kcoral_jupyter.link.packets import Ended, Frames, Packet
from kcoral_server.message_socket import MessageSocket
from kcoral_server.scheduling.scheduler import SlotRequest
from kcoral_server.settings import MAX_PACKETS_A_SECOND

_MAX_CLOSED = 1000


@dataclass
class RateLimit:
    """Counts the packets of each whole second, and allows up to `limit`."""

    limit: int = MAX_PACKETS_A_SECOND
    _second: int = 0
    _count: int = 0

    def allows(self, now: float) -> bool:
        self._count = self._count + 1 if int(now) == self._second else 1
        self._second = int(now)
        return self._count <= self.limit


@dataclass
class Connections:
    """The clients on the server's ROUTER socket, which names each by a route.

    A session is known here by its request, and has at most one connection at a time.
    """

    socket: MessageSocket
    bytes_sent: int = 0
    open: dict[bytes, tuple[SlotRequest, RateLimit]] = field(default_factory=dict)
    closed: dict[bytes, None] = field(default_factory=dict)
    """The latest routes to be closed. ROUTER cannot hang up, so their packets are ignored."""
    _routes: dict[SlotRequest, bytes] = field(default_factory=dict)

    def add(self, route: bytes, request: SlotRequest) -> None:
        """Give a session this connection, in place of any that it had."""
        self.disconnect(request)
        self.open[route] = request, RateLimit()
        self._routes[request] = route

    def disconnect(self, request: SlotRequest, end_message: Ended | None = None) -> None:
        """Close a session's connection, if it has one."""
        if route := self._routes.get(request):
            self.close(route)
            if end_message:
                self.send_to(route, Packet(end_message))

    def close(self, route: bytes) -> SlotRequest | None:
        """Ignore a route from now on. Returns the request of its session, if it had one."""
        self.closed[route] = None
        if len(self.closed) > _MAX_CLOSED:
            del self.closed[next(iter(self.closed))]
        if route not in self.open:
            return None
        request, _ = self.open.pop(route)
        del self._routes[request]
        return request

    def send(self, request: SlotRequest, packet: Packet, payload: Frames) -> None:
        """Send to a session's client. With no connection, the packet is dropped."""
        if route := self._routes.get(request):
            self.send_to(route, packet, payload)

    def send_to(self, route: bytes, packet: Packet, payload: Frames = ()) -> None:
        frames = [packets.encode(packet), *payload]
        self.bytes_sent += sum(map(len, frames))
        self.socket.send([route, *frames])
