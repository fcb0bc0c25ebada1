"""The encrypted connection between a server and one agent.

Each end makes its own key pair, and accepts only the other's public key. A connection that breaks
is never made again, so no message can go missing in silence.
"""

from collections.abc import Callable

import msgspec
import zmq

from kcoral_jupyter.wire import packets
from kcoral_jupyter.wire.packets import Frames
from kcoral_jupyter.wire.tokens import fingerprint
from kcoral_server import tasks
from kcoral_server.message_socket import MessageSocket
from kcoral_server.ray.messages import Heartbeat, Message
from kcoral_server.tokens import authenticate

_ACK_EVERY = 256 << 10
_BROKE = "the connection to it broke"
_decoder = msgspec.msgpack.Decoder(Message)


class AgentConnection:
    """One end of the connection, with a heartbeat each second.

    It is lost after `timeout` of its own heartbeats with nothing heard. They are counted and not
    timed, so that an end which was itself stalled blames no one.
    """

    def __init__(
        self,
        timeout: int,
        on_message: Callable[[Message, Frames], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self.unacked = 0
        """Bytes on their way. It is for the sender to bound them."""
        self._timeout = timeout
        self._on_message = on_message
        self._on_lost = on_lost
        self._sent = self._received = self._acked = self._silence = 0
        self._messages = MessageSocket.open(zmq.DEALER, self._receive)
        self._socket = self._messages.raw
        self._socket.sndhwm = 0
        self._socket.rcvhwm = 32
        self._socket.linger = 0
        self._sockets = [self._messages]
        tasks.later(1, self._heartbeat)

    @property
    def has_met_peer(self) -> bool:
        """Whether the other end has ever been heard from."""
        return self._received > 0

    def listen(self, address: str, secret_key: bytes, peer: bytes) -> str:
        """Listen for the server, whose public key is `peer`. Returns the endpoint."""
        socket = self._socket
        zap = authenticate(socket, secret_key, lambda key, _: key == fingerprint(peer))
        self._sockets.append(zap)
        socket.ipv6 = ":" in address
        socket.bind(f"tcp://[{address}]:*" if ":" in address else f"tcp://{address}:*")
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def connect(self, endpoint: str, secret_key: bytes, peer: bytes) -> None:
        """Connect to an agent, whose public key is `peer`."""
        socket = self._socket
        socket.curve_secretkey = secret_key
        socket.curve_publickey = zmq.curve_public(secret_key)
        socket.curve_serverkey = peer
        socket.reconnect_ivl = -1
        socket.ipv6 = "[" in endpoint
        monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._sockets.append(MessageSocket(monitor, lambda _: self.lose(_BROKE)))
        socket.connect(endpoint)

    def send(self, message: Message, payload: Frames = ()) -> None:
        """Send a message without waiting.

        With no connection, it goes nowhere, and `on_lost` has been or will be called.
        """
        if self._socket.closed:
            return
        frames = [msgspec.msgpack.encode(message), *payload]
        self._messages.send(frames)
        self._sent += (weight := packets.weight(frames))
        self.unacked += weight

    def lose(self, reason: str) -> None:
        """Close the connection and report that to `on_lost`, unless it is closed already."""
        if not self._socket.closed:
            self.close()
            self._on_lost(reason)

    def close(self) -> None:
        if not self._socket.closed:
            self._socket.monitor(None, 0)
        while self._sockets:
            socket = self._sockets.pop()
            socket.raw.linger = 0
            socket.close()

    def _receive(self, frames: list[memoryview]) -> None:
        self._silence = 0
        self._received += packets.weight(frames)
        try:
            message = _decoder.decode(frames[0])
        except msgspec.DecodeError as error:
            self.lose(f"it sent something unreadable ({error})")
            return
        if isinstance(message, Heartbeat):
            self.unacked = self._sent - message.received
        if self._received - self._acked > _ACK_EVERY:
            self._acknowledge()
        self._on_message(message, frames[1:])

    def _acknowledge(self) -> None:
        self._acked = self._received
        self.send(Heartbeat(self._received))

    def _heartbeat(self) -> None:
        if self._socket.closed:
            return
        self._silence += 1
        if self._silence > self._timeout:
            self.lose(f"it has not answered for {self._timeout} s")
        elif self.has_met_peer and not self._messages.can_send:
            # The end that listens cannot use a monitor, which also reports refused strangers.
            self.lose(_BROKE)
        else:
            tasks.later(1, self._heartbeat)
            self._acknowledge()
