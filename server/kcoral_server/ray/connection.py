"""The encrypted connection between a server and one agent, and the streams on it.

Each end makes its own key pair, and accepts only the other's public key. A connection that breaks
is never made again, so no message can go missing in silence, and the streams need no replay.

Nothing is ever cancelled here. Once the connection has closed, every wait raises `Aborted`, and so
each coroutine that uses a stream unwinds by itself and tidies up on its way out.
"""

import asyncio
import time
from collections.abc import Callable

import msgspec
import zmq

from kcoral_jupyter.link.packets import Frames, StreamPacket
from kcoral_jupyter.link.streams import Aborted, Priority, Stream, Streams
from kcoral_jupyter.link.tokens import fingerprint
from kcoral_server import tasks
from kcoral_server.message_socket import MessageSocket
from kcoral_server.ray.messages import Heartbeat, Message
from kcoral_server.tokens import authenticate

_BROKE = "the connection to it broke"
_decode = msgspec.msgpack.Decoder(Message | StreamPacket).decode


class AgentConnection:
    """One end of the connection, with a heartbeat each second.

    The connection is lost after `timeout` of its own heartbeats with nothing heard. They are
    counted and not timed, so that an end which was itself stalled blames no one. `on_packet` gets
    each message that is in no stream, and each stream's packet after `streams` has taken it in.
    """

    def __init__(
        self,
        timeout: int,
        on_packet: Callable[[Message | StreamPacket], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self.streams = Streams(self.send, is_client=True)  # Only the server's end opens any.
        self.has_met_peer = False
        self._on_packet = on_packet
        self._on_lost = on_lost
        self._silence = 0
        self._changed = asyncio.Event()
        self._socket = MessageSocket.open(zmq.DEALER, self._receive)
        self._socket.raw.sndhwm = 0
        self._socket.raw.rcvhwm = 32
        self._socket.raw.linger = 0
        self._helper: MessageSocket | None = None
        """The socket that admits the peer, or that reports a disconnect."""
        tasks.spawn(self._beat(timeout))

    @property
    def is_closed(self) -> bool:
        return self._socket.raw.closed

    def listen(self, address: str, secret_key: bytes, peer: bytes) -> str:
        """Listen for the server, whose public key is `peer`. Returns the endpoint."""
        socket = self._socket.raw
        self._helper = authenticate(socket, secret_key, lambda key, _: key == fingerprint(peer))
        socket.ipv6 = ":" in address
        socket.bind(f"tcp://[{address}]:*" if ":" in address else f"tcp://{address}:*")
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def connect(self, endpoint: str, secret_key: bytes, peer: bytes) -> None:
        """Connect to an agent, whose public key is `peer`."""
        socket = self._socket.raw
        socket.curve_secretkey = secret_key
        socket.curve_publickey = zmq.curve_public(secret_key)
        socket.curve_serverkey = peer
        socket.reconnect_ivl = -1
        socket.ipv6 = "[" in endpoint
        monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._helper = MessageSocket(monitor, lambda _: self.lose(_BROKE))
        socket.connect(endpoint)

    def send(self, packet: msgspec.Struct, frames: Frames = ()) -> None:
        """Send without waiting. If the connection is broken, `on_lost` has told or will tell."""
        self._socket.send([msgspec.msgpack.encode(packet), *frames])

    def request(self, message: Message) -> Stream:
        """Open a stream, whose first message says what it is for."""
        stream = self.streams.open("agent")
        self.write(stream, message)
        return stream

    def write(
        self, stream: Stream, message: Message, payload: Frames = (), is_last: bool = False
    ) -> int:
        """Send a message in a stream, and return its size. The caller heeds `stream.has_room`."""
        # With the bulk window, an interrupt's traceback does not queue behind megabytes of output.
        stream.priority = Priority.BULK
        frames = [msgspec.msgpack.encode(message), *payload]
        if not stream.has_sent_all:
            stream.write(frames, time.monotonic(), is_last)
        return sum(map(len, frames))

    async def read(self, stream: Stream) -> tuple[Message, Frames]:
        """A stream's next message and its payload. Raises `Aborted` if there will be none."""
        await self.until(lambda: stream.next_chunk)
        head, *payload = stream.read()
        return _decode(head), payload

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition, which is tested after each packet and each `wake`."""
        while not condition():
            if self.is_closed:
                raise Aborted(_BROKE)
            self._changed.clear()
            await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()

    def lose(self, reason: str) -> None:
        """Close the connection and report that to `on_lost`, unless it is closed already."""
        if not self.is_closed:
            self.close()
            self._on_lost(reason)

    def close(self) -> None:
        if not self.is_closed:
            self._socket.raw.monitor(None, 0)
            self._socket.close()
            if self._helper:
                self._helper.close()
            self.wake()

    def _receive(self, frames: list[memoryview]) -> None:
        self.has_met_peer = True
        self._silence = 0
        try:
            packet = _decode(frames[0])
        except msgspec.DecodeError as error:
            self.lose(f"it sent something unreadable ({error})")
            return
        if isinstance(packet, StreamPacket):
            self.streams.receive(packet, frames[1:], time.monotonic())
            self.wake()
        self._on_packet(packet)

    async def _beat(self, timeout: int) -> None:
        while not self.is_closed:
            await asyncio.sleep(1)
            self._silence += 1
            if self._silence > timeout:
                self.lose(f"it has not answered for {timeout} s")
            elif self.has_met_peer and not self._socket.can_send:
                # The end that listens cannot use a monitor, which also reports refused strangers.
                self.lose(_BROKE)
            else:
                self.send(Heartbeat())
