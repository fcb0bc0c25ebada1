"""The server's one socket: who may connect, and which session each connection speaks for."""

import errno
import time
from typing import Any

import zmq

from kcoral_jupyter.errors import KCoralError, ProtocolError, TokenError, UsageError, describe
from kcoral_jupyter.link import packets
from kcoral_jupyter.link.chunks import sliced
from kcoral_jupyter.link.packets import Frames, Hello, Packet
from kcoral_server import logs
from kcoral_server.gateway.admin_requests import AdminRequests
from kcoral_server.gateway.admission import Admission
from kcoral_server.sessions import time_limits
from kcoral_server.sessions.session import Services, Session
from kcoral_server.settings import MAX_PACKETS_A_SECOND
from kcoral_server.tokens import OPERATOR, Keyring, User, authenticate


class Listener:
    """Listens for clients, checks their tokens, and gives their packets to their sessions.

    An embedded server has no keyring and checks nothing, as its socket is in a private folder.
    """

    def __init__(self, endpoint: str, services: Services, admission: Admission) -> None:
        self.bytes_received = 0
        self._keyring = None if services.settings.folder else Keyring()
        self._connections = services.connections
        self._admission = admission
        self._backend = services.backend
        self.admin_requests = AdminRequests(services, admission)
        socket = services.connections.socket.raw
        # ROUTER drops in silence past its high-water mark. Each session bounds what it sends.
        socket.sndhwm = 0
        socket.rcvhwm = 32
        socket.linger = 500
        socket.maxmsgsize = packets.MAX_FRAME
        socket.tcp_keepalive = 1
        socket.ipv6 = "[" in endpoint
        if self._keyring:
            authenticate(socket, self._keyring.secret_key, self._has_token)
        try:
            socket.bind(endpoint)
        except zmq.ZMQError as error:
            raise _cannot_listen(endpoint, error) from None
        self.endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def _has_token(self, key: str, address: str) -> bool:
        assert self._keyring
        is_known = bool(key and self._keyring.user(key))
        if not is_known:
            logs.event("unknown token", address=address)
        return is_known

    def receive(self, message: list[memoryview]) -> None:
        """Take one message from the socket. Whatever goes wrong ends only its own connection."""
        first, *frames = message
        route = bytes(first)
        self.bytes_received += sum(map(len, frames))
        if route in self._connections.closed:
            return
        try:
            packet, payload = packets.decode(frames)
            if route in self._connections.open:
                self._dispatch(route, packet, payload)
            else:
                self._greet(route, packet, frames[0].obj)
        except packets.OtherProtocol as error:
            self._connections.socket.send([route, error.refusal()])
            self._drop(route, "A client spoke another protocol.")
        except (KCoralError, OSError) as error:
            self._refuse(route, error)
        except Exception as error:
            logs.internal_error()
            self._refuse(route, KCoralError(f"The server failed: {describe(error)}"))

    def _dispatch(self, route: bytes, packet: Packet, payload: Frames) -> None:
        """Give a packet to the session that its connection belongs to."""
        request, rate = self._connections.open[route]
        if not rate.allows(time.monotonic()):
            raise ProtocolError(f"The client sent over {MAX_PACKETS_A_SECOND:,} packets a second.")
        session = self._admission.sessions[request]
        if session.user.is_revoked:
            time_limits.enforce(session)
        session.on_packet(packet, payload)

    def _greet(self, route: bytes, packet: Packet, frame: Any) -> None:
        """Answer a connection's first packet, and join it to a session if it is admitted to one."""
        if not isinstance(packet.body, Hello):
            raise ProtocolError("A connection must begin with Hello.")
        user = self._keyring.user(frame.get("User-Id")) if self._keyring else User(OPERATOR)
        if user is None:
            raise TokenError("The token was revoked.")
        if asked := packet.body.admin_request:
            report, data = self.admin_requests.answer(asked, user)
            for piece in sliced(data):
                self._connections.send_to(route, Packet(packets.Chunk(0, "more")), [piece])
            self._connections.send_to(route, Packet(packets.Welcome(report=report)))
            return
        session = self._admission.admit(packet.body, user)
        if not isinstance(session, Session):
            self._connections.send_to(route, Packet(session))
            return
        self._connections.add(route, session.request)
        session.outbox.resume(packet)
        joined = session.session_dir
        welcome = packets.Welcome(joined.id, joined.name, self._backend.warning, session.is_busy)
        session.outbox.send_now(welcome)
        session.outbox.flush()

    def _refuse(self, route: bytes, error: Exception) -> None:
        """Tell a client why it is refused, and drop it."""
        refused = packets.Refused(str(error), isinstance(error, TokenError))
        self._connections.send_to(route, Packet(refused))
        self._drop(route, str(error))

    def _drop(self, route: bytes, reason: str) -> None:
        """Close a connection, and end its session."""
        logs.event("refused", reason=reason[:300])
        if request := self._connections.close(route):
            self._admission.sessions[request].end(reason, "failed")


def _cannot_listen(endpoint: str, error: zmq.ZMQError) -> UsageError:
    if error.errno == errno.EADDRINUSE:
        advice = "the port is in use. Stop what uses it, or choose another with --port"
    elif error.errno == errno.EACCES:
        advice = "permission was denied. Choose a --port above 1023"
    else:
        advice = "that is not an address of this machine. Check --host"
    return UsageError(f"Cannot listen on {endpoint}: {advice}.")
