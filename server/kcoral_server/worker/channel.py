"""The worker's side of its exchanges with the notebook."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator

from kcoral_jupyter import interrupts
from kcoral_jupyter.errors import CannotMove, describe
from kcoral_jupyter.wire import packets
from kcoral_jupyter.wire.dedup import Cache
from kcoral_jupyter.wire.rpc import Failed, Rpc
from kcoral_jupyter.wire.transfer import Aborted, Payload, Received, Transfer
from kcoral_server.worker.gpu_check import GpuCheck
from kcoral_server.worker.server_socket import ServerSocket

Handler = Callable[[Received], None]


class Channel:
    """Blocking RPCs with the notebook, and requests to the server for the GPU.

    An interrupt raises nothing in the midst of these. It is noted, and ends the next wait. The
    main thread owns the channel, but while a cell's code runs, any thread may borrow it.
    """

    def __init__(self, socket: ServerSocket, cache: Cache | None) -> None:
        self.has_client = False
        self.serving = 0
        """The notebook's exchange that is under way, if any."""
        self.interrupted = False
        self.gpus = ""
        """The devices that the server has given this worker, as in `CUDA_VISIBLE_DEVICES`."""
        self.gpu_check = GpuCheck()
        self._socket = socket
        self._cache = cache
        self._transfer = Transfer(cache=cache)
        self._exchanges = itertools.count(-1, -1)
        self._pid = os.getpid()
        self._is_abandoned = False
        self._has_lease = True
        self._owner = threading.get_ident()
        self._lock = threading.RLock()
        self._is_lent = False

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Around a cell's code. At its end, another thread's `ask` is aborted."""
        self._is_lent = True
        try:
            yield
        finally:
            self._is_lent = False
            with self._lock:
                pass

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[bool]:
        """Around an `ask` from inside other work, such as an import. Yields whether one can be.

        On the main thread, an interrupt is deferred to the end of the block.
        """
        if os.getpid() != self._pid:
            yield False
            return
        is_main = threading.get_ident() == self._owner
        while not (is_held := self._lock.acquire(timeout=0.05)) and (is_main or self._is_lent):
            pass
        try:
            is_free = self._transfer.sending is None and self._transfer.receiving is None
            is_ours = is_held and (is_main or self._is_lent)
            with interrupts.handled_by(self.interrupt):
                yield is_ours and is_free and self.has_client and bool(self.serving)
            if is_main and self.serving:
                self.check()
        finally:
            if is_held:
                self._lock.release()

    def await_assignment(self) -> packets.Assign:
        """Wait for the first packet, which comes when a session needs this worker."""
        while True:
            for body, _ in self._socket.receive(wait=True):
                assert isinstance(body, packets.Assign)
                self._take_gpus(body.gpus)
                return body

    def interrupt(self) -> None:
        self.interrupted = True

    @contextlib.contextmanager
    def serve(self, exchange: int) -> Iterator[None]:
        """Around all the work for one of the notebook's exchanges."""
        self._read(wait=False)
        self.serving = exchange
        self._is_abandoned = False
        try:
            yield
        finally:
            self.serving = 0

    def check(self) -> None:
        """Raise if the user has asked to stop. The signal may have come before we listened."""
        with self._lock:
            self._read(wait=False)
        if self.interrupted or self._transfer.cancelled == self.serving:
            self._transfer.cancelled = None
            self.interrupted = False
            raise KeyboardInterrupt

    def await_lease(self) -> None:
        """Wait until the cell may use the GPU. The notebook need not be there for this."""
        self.check()
        while not self._has_lease:
            self._read(wait=True)
            self.check()

    def change_lease(self, use: packets.GpuUse) -> None:
        """Change the running cell's lease on the GPU, and wait for it."""
        self._has_lease = use == "none"
        self._socket.send(packets.WantLease(use))
        with self.borrowed():
            self.await_lease()

    def receive(self, exchange: int, meanwhile: Handler | None = None) -> Received:
        """Wait for the RPC of one exchange. Any before it were given up, or are for `meanwhile`."""
        while True:
            incoming = self._transfer.next_rpc()
            if not incoming:
                self._pump(wait=True)
            elif incoming.exchange == exchange:
                if isinstance(incoming.message, Failed):
                    raise (Aborted if incoming.is_aborted else CannotMove)(incoming.message.reason)
                return self._transfer.open(incoming, self._pump)
            elif meanwhile and incoming.exchange > self.serving and not incoming.is_aborted:
                outer = self.serving
                self.serving = incoming.exchange
                try:
                    meanwhile(self._transfer.open(incoming, self._pump))
                finally:
                    self.serving = outer

    def reply(self, message: Rpc, *payloads: Payload) -> None:
        """Close the exchange that is being served."""
        self._read(wait=False)
        self.interrupted = self._is_abandoned = False
        if self.has_client:
            self._send(self.serving, message, payloads)

    @contextlib.contextmanager
    def replying_on_failure(self) -> Iterator[None]:
        """Turn an error into the reply, since the notebook waits until it hears something."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            with contextlib.suppress(Aborted):
                self.reply(Failed(describe(error).encode(errors="replace").decode()))

    def ask(self, message: Rpc, *payloads: Payload, meanwhile: Handler | None = None) -> Received:
        """Open an exchange of our own, and wait for the notebook's answer."""
        self._read(wait=False)
        self._is_abandoned = not self.has_client
        exchange = next(self._exchanges)
        try:
            self._send(exchange, message, payloads)
            return self.receive(exchange, meanwhile)
        except (Aborted, KeyboardInterrupt):  # Or the notebook would wait to send its answer.
            self._socket.send(packets.Cancel(exchange))
            raise

    def _send(self, exchange: int, message: Rpc, payloads: tuple[Payload, ...]) -> None:
        self._transfer.send(exchange, message, payloads)
        self._transfer.finish_sending(self._pump)

    def _take_gpus(self, gpus: str) -> None:
        """With no GPUs, the variable stays as the server set it when it started this process."""
        if gpus and not self.gpus:
            self.gpus = gpus
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus
            self.gpu_check.start()

    def _pump(self, wait: bool) -> None:
        if wait:
            self._pump(wait=False)
            if self._is_abandoned:
                raise Aborted("The notebook has gone away.")
            if threading.get_ident() != self._owner:
                if not self._is_lent:
                    raise Aborted("The cell has ended.")
            elif self.interrupted:
                self.interrupted = False
                raise KeyboardInterrupt
            self._read(wait=True)
        for packet in self._transfer.outgoing():
            self._socket.send(*packet)

    def _read(self, wait: bool) -> None:
        for body, payload in self._socket.receive(wait):
            match body:
                case packets.Start():  # What the old transfer has yet to send is dropped.
                    self._transfer = Transfer(cache=self._cache)
                    self.has_client = False
                    self._is_abandoned = True
                    self._socket.send(body)
                case packets.Lease(granted, gpus):
                    self._has_lease = granted
                    self._take_gpus(gpus)
                case packets.Cancel(0):
                    self._is_abandoned = True
                case (
                    packets.Chunk() | packets.Credit() | packets.CachedSegments() | packets.Cancel()
                ):
                    self._transfer.receive(body, payload)
