"""One session's connection to a server. It has its own thread, and reconnects until closed."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from kcoral_jupyter import interrupts
from kcoral_jupyter.errors import ConnectError, KCoralError, ProtocolError, TokenError, describe
from kcoral_jupyter.hosts.launchers.base import Launcher, NoServer, SessionOver
from kcoral_jupyter.link import packets, zmq_io
from kcoral_jupyter.link.blocking import BlockingStream
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.link.packets import Body, Frames, Hello, Packet, Ping, Welcome
from kcoral_jupyter.link.replay import ReplayBuffer
from kcoral_jupyter.link.tokens import Token

_log = logging.getLogger(__name__)
_MOST_WAITING = 200
_FIRST_HANDSHAKE = 20.0  # It takes five round trips.
_SILENCE = 8.0
_ABSENCE = 5.0
_STARVED = 2.0
_ACK_EVERY = 256 << 10
_FAILURES = (
    zmq.EVENT_DISCONNECTED
    | zmq.EVENT_CLOSED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class HandshakeFailed(ConnectError):
    """The handshake failed, as it does for a wrong token and for a port that is not ours."""


Arrival = tuple[Body, Frames | Message] | BlockingStream
"""A packet, or a stream on which a message has begun."""
Sorter = Callable[[Body, Frames], Arrival | None]
Watcher = Callable[[bool], None]


class Connection:
    """Delivers each packet once and in order, however often the socket under it drops.

    `sort` sees each packet first, on the connection's thread. What it returns waits for `receive`.
    While much is waiting nothing is acknowledged, which makes the server hold back output. Once
    it is open, that thread also tells `watch` whether the link is up, a few times a second.
    """

    def __init__(
        self, launcher: Launcher, token: Token | None, hello: Hello, sort: Sorter, watch: Watcher
    ) -> None:
        self.round_trip = 0.0
        self.gave_up = False
        """Whether it ended with no word from the server, so that the session may be alive."""
        self._launcher = launcher
        self._token = token
        self._hello = hello
        self._sort = sort
        self._watch = watch
        self._replay = ReplayBuffer()
        self._outgoing: queue.SimpleQueue[tuple[Body, Frames]] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[Arrival | None] = queue.SimpleQueue()
        self._opened: queue.SimpleQueue[Welcome | KCoralError] = queue.SimpleQueue()
        self._waker = zmq_io.Waker()
        self._last_heard = time.monotonic()
        self._last_pinged = 0.0
        self._last_listened: float | None = None
        self._acked = self._unacked_bytes = 0
        self._timeout = _SILENCE
        self._is_welcomed = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kcoral connection", daemon=True)

    def open(self) -> Welcome:
        """Connect, and wait for the server's answer to `hello`."""
        self._thread.start()
        try:
            outcome = interrupts.take(self._opened)
            if isinstance(outcome, KCoralError):
                raise outcome
        except BaseException:
            self.close(0)
            raise
        return outcome

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    @property
    def silence(self) -> float:
        """Seconds since the server was heard, less any that our thread was starved of the GIL."""
        return max((self._last_listened or time.monotonic()) - self._last_heard, 0)

    def send(self, body: Body, payload: Frames = ()) -> None:
        """Queue a packet, from any thread."""
        self._outgoing.put((body, payload))
        self._waker.wake()

    def close(self, timeout: float) -> None:
        """Wait this long for the server to end the session, and then stop regardless."""
        self._thread.join(timeout)
        self._closed.set()
        self._waker.wake()

    def receive(self, timeout: float) -> Arrival | None:
        """The next packet, or None after `timeout` seconds or a `wake`."""
        with contextlib.suppress(queue.Empty):
            # On Python 3.10, a blocking `get` with a timeout of 0 may wait for ever.
            while not (arrival := self._inbox.get(bool(timeout), timeout)) and not timeout:
                pass
            return arrival
        return None

    def post(self, arrival: Arrival) -> None:
        """Queue something for `receive`, in order with the packets."""
        self._inbox.put(arrival)

    def wake(self) -> None:
        """End a wait in `receive`. It is safe in a signal handler."""
        self._inbox.put(None)

    def _run(self) -> None:
        try:
            with zmq.Context() as context, contextlib.closing(self._waker):
                self._reconnect_until_closed(context)
        except Exception as error:  # Without this thread, the notebook would wait for ever.
            _log.exception("The connection to %s failed", self._launcher.address)
            reason = f"The connection to {self._launcher.address} failed: {describe(error)}"
            self.gave_up = not self._launcher.same_folder
            self._opened.put(ConnectError(reason))
            self._inbox.put((packets.Ended(reason), ()))
            self._closed.set()

    def _reconnect_until_closed(self, context: "zmq.Context[Any]") -> None:
        last_present = time.monotonic()
        while not self._closed.is_set():
            try:
                self._connect(context, self._launcher.endpoint())
            except KCoralError as error:
                _log.info("No connection to %s: %s", self._launcher.address, error)
                if not self._hello.resume:
                    self._opened.put(error)
                    return
                if isinstance(error, SessionOver):
                    self._end(error.ended)
                elif isinstance(error, TokenError | ProtocolError):
                    self._end(packets.Ended(str(error)))
                elif not isinstance(error, NoServer):
                    last_present = time.monotonic()
                elif time.monotonic() - last_present > _ABSENCE:
                    self.gave_up = not self._launcher.same_folder
                    self._end(packets.Ended(self._launcher.stopped(self._hello.attach)))
                if not self._closed.wait(0.3):
                    self._watch(False)

    def _deliver(self, body: Body, frames: Frames) -> None:
        if arrival := self._sort(body, frames):
            self._inbox.put(arrival)

    def _is_congested(self) -> bool:
        return self._inbox.qsize() > _MOST_WAITING

    def _end(self, ended: packets.Ended) -> None:
        self._deliver(ended, ())
        self._closed.set()

    def _connect(self, context: "zmq.Context[Any]", endpoint: str) -> None:
        """Use one connection until it fails. Each has a new socket, so nothing stale is queued."""
        with context.socket(zmq.DEALER) as dealer, dealer.get_monitor_socket(_FAILURES) as monitor:
            dealer.hwm = dealer.linger = 0
            dealer.reconnect_ivl = -1
            dealer.ipv6 = "[" in endpoint
            if self._token:
                dealer.curve_serverkey = self._token.server_key
                dealer.curve_publickey = self._token.public_key
                dealer.curve_secretkey = self._token.secret_key
            try:
                dealer.connect(endpoint)
                self._serve(dealer, monitor)
            finally:
                self._last_listened = None
                dealer.disable_monitor()

    def _serve(self, dealer: "zmq.Socket[Any]", monitor: "zmq.Socket[Any]") -> None:
        poller = zmq.Poller()
        began = time.monotonic()
        for source in (dealer, monitor, self._waker):
            poller.register(source, zmq.POLLIN)
        self._is_welcomed = False
        self._replay.rewind()
        self._transmit(dealer, self._hello)
        while not self._closed.is_set():
            ready = dict(poller.poll(20 if self._acked != self._replay.received else 250))
            self._waker.clear(ready)
            for frames in zmq_io.waiting(dealer, most=100_000):
                if self._closed.is_set():
                    return
                self._on_packet(frames)
                self._send_due(dealer)
            if monitor in ready and not self._closed.is_set():
                event = recv_monitor_message(monitor)["event"]
                if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH and self._hello.resume:
                    raise TokenError("The token for this session was revoked.")
                raise HandshakeFailed("The connection was closed.")
            now = time.monotonic()
            if now - (self._last_listened or now) > _STARVED:  # So was the thread that reads ssh.
                began = now
            self._last_listened = now
            quiet = min(self.silence, self._last_listened - began)
            if quiet > (self._timeout if self._hello.resume else _FIRST_HANDSHAKE):
                # On a very slow link one chunk can take this long, so each time we wait longer.
                if self._is_welcomed:
                    self._timeout *= 2
                raise HandshakeFailed("The server did not answer.")
            if self._is_welcomed and not self._closed.is_set():
                self._watch(quiet < _ABSENCE)
            self._send_due(dealer)

    def _on_packet(self, frames: Frames) -> None:
        try:
            packet, payload = packets.decode(frames)
        except packets.OtherProtocol as error:
            raise (ProtocolError if self._hello.resume else ConnectError)(str(error)) from None
        body = packet.body
        self._last_heard = time.monotonic()
        match body:
            case packets.Refused(reason, token_at_fault):
                if token_at_fault or self._hello.resume:
                    raise (TokenError if token_at_fault else ProtocolError)(reason)
                raise ConnectError(reason)
            case packets.Ended():
                self._end(body)
            case _ if not self._replay.accept(packet):
                pass
            case Welcome() if body.report:
                self._closed.set()
                self._opened.put(body)
            case Welcome():
                self._is_welcomed = True
                self._hello = msgspec.structs.replace(self._hello, resume=True, attach=body.session)
                self._opened.put(body)
            case Ping(stamp):
                self.round_trip = time.monotonic() - stamp if stamp else self.round_trip
            case _:
                self._unacked_bytes += packets.weight(payload)
                self._deliver(body, payload)

    def _send_due(self, dealer: "zmq.Socket[Any]") -> None:
        while not self._outgoing.empty():
            self._replay.add(*self._outgoing.get())
        if not self._is_welcomed:
            return
        for number, body, payload in self._replay.due():
            self._transmit(dealer, body, number, payload)
        now = time.monotonic()
        is_behind = self._acked != self._replay.received and now - self._last_heard > 0.015
        if now - self._last_pinged > 0.5:
            self._last_pinged = now
            self._transmit(dealer, Ping(now))
        elif (is_behind or self._unacked_bytes > _ACK_EVERY) and not self._is_congested():
            self._transmit(dealer, Ping())

    def _transmit(
        self, dealer: "zmq.Socket[Any]", body: Body, number: int = 0, payload: Frames = ()
    ) -> None:
        if not self._is_congested():
            self._acked = self._replay.received
            self._unacked_bytes = 0
        frames = [packets.encode(Packet(body, number, self._acked)), *payload]
        try:
            zmq_io.send(dealer, frames)
        except zmq.Again:
            raise HandshakeFailed("The connection was closed.") from None
