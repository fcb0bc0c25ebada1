"""The worker's end of the link: its RPCs with the notebook, and its lease on the GPU.

Which thread owns what
----------------------
- The I/O thread takes in packets, and hands each new stream to `on_request`.
- The main thread serves cells, and calls between cells. One of those is open at a time.
- While the user's code runs, any thread may call the notebook, inside `calling`. At the end of that
  code, such calls are aborted, since the notebook listens only while it waits for a cell.
- File sync goes in turns, so the thread that takes part holds a lock.

An interrupt raises nothing in the midst of a call. It is noted, and ends the next wait.
"""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator

from kcoral_jupyter import interrupts
from kcoral_jupyter.errors import CannotMove, describe_for_peer
from kcoral_jupyter.link import packets, rpc, transfer
from kcoral_jupyter.link.blocking import BlockingStream, Link, Waiter
from kcoral_jupyter.link.dedup import Cache
from kcoral_jupyter.link.packets import Body, Frames
from kcoral_jupyter.link.shared_memory import Rings
from kcoral_jupyter.link.streams import Aborted, Priority
from kcoral_jupyter.link.transfer import Payload, Received
from kcoral_jupyter.worker.gpu_check import GpuCheck
from kcoral_jupyter.worker.server_socket import ServerSocket

Handler = Callable[[Received], None]


class _Caller(Waiter):
    """One thread's part in the link."""

    def __init__(self, channel: "Channel") -> None:
        super().__init__()
        self.is_main = threading.get_ident() == channel.main_thread
        self.serving: BlockingStream | None = None
        """The stream of the request that this thread is to answer."""
        self.is_sending = False
        self._channel = channel
        self.begin()

    def begin(self) -> None:
        """Begin a new wait for the notebook, which has its chance even if it was away before."""
        self._absences = self._channel.absences

    def check(self, link: Link) -> None:
        channel = self._channel
        super().check(link)
        if self._absences != channel.absences:
            raise Aborted("The notebook has gone away.")
        if not (self.is_main or channel.is_running_code):
            raise Aborted("The cell has ended.")
        if self.is_main and channel.interrupted:
            channel.interrupted = False
            raise KeyboardInterrupt


class Channel:
    """Blocking RPCs with the notebook, and requests to the server for the GPU."""

    def __init__(
        self,
        socket: ServerSocket,
        on_request: Callable[[BlockingStream | packets.Save], None],
        rings: Rings | None = None,
        open_cache: Callable[[], Cache] | None = None,
    ) -> None:
        self.has_client = False
        self.interrupted = False
        self.is_running_code = False
        self.absences = 0
        """How often the server has said that the notebook is long gone."""
        self.gpus = ""
        """The devices that the server has given this worker, as in `CUDA_VISIBLE_DEVICES`."""
        self.gpu_check = GpuCheck()
        self.main_thread = threading.get_ident()
        self._socket = socket
        self._on_request = on_request
        self._rings = rings
        self._open_cache = open_cache
        self._link = self._new_link()
        self._pid = os.getpid()
        self._threads = threading.local()
        self._main = self._caller()
        self._file_turn = threading.RLock()
        self._calls_in_turn: deque[BlockingStream] | None = None
        """The calls that await an answer, while the notebook has a turn during a cell."""
        self._assignment: packets.Assign | None = None
        self._lease = packets.Lease(True, "")
        socket.start(self._on_packet)

    # Serving the notebook

    @contextlib.contextmanager
    def serving_cell(self, stream: int) -> Iterator[None]:
        """Around all the work for a cell, whose inputs come on the stream with this number."""
        self._socket.poll()
        # The cell may have waited while its client was replaced. Its number is then an old link's.
        link = self._link if self.has_client else Link.closed()
        with self._serving(link.accept(stream, rpc.CELL)):
            yield

    def receive_cell(self) -> Received:
        assert self._main.serving
        return transfer.receive(self._main.serving, self._main, self._open_cache)

    def serve(self, stream: BlockingStream, handler: Handler) -> None:
        """Have `handler` reply to a call, unless the notebook has given that up already."""
        self._socket.poll()
        with self._serving(stream), self.replying_on_failure():
            if not (stream.state.is_cancelled or stream.link.is_closed):
                handler(transfer.receive(stream, self._caller(), self._open_cache))

    def serve_until_written(
        self, stream: BlockingStream, begin: Callable[[], None], handler: Handler
    ) -> bool:
        """Lend the notebook the turn, by `begin`, until it writes on `stream` again.

        Returns whether it has made any call.
        """
        caller = self._caller()
        calls = self._calls_in_turn = deque()
        has_served = False
        try:
            begin()
            while True:
                caller.begin()
                stream.link.wait(lambda: calls or stream.state.next_chunk, caller)
                if not calls:
                    return has_served
                has_served = True
                self.serve(calls.popleft(), handler)
        finally:
            with self._socket.lock:
                self._calls_in_turn = None
            for unanswered in calls:
                unanswered.close()

    def reply(self, message: rpc.Rpc, *payloads: Payload) -> None:
        """Answer the request that this thread is serving."""
        caller = self._caller()
        assert caller.serving
        caller.serving.stop_reading()
        if caller.is_main:
            self.interrupted = False
        self._send(caller.serving, message, payloads)

    @contextlib.contextmanager
    def replying_on_failure(self) -> Iterator[None]:
        """Turn an error into the reply, since the notebook waits until it hears something."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            with contextlib.suppress(Aborted):  # A reply that had begun has told of it.
                self.reply(rpc.Failed(describe_for_peer(error)))

    @contextlib.contextmanager
    def _serving(self, stream: BlockingStream) -> Iterator[None]:
        caller = self._caller()
        outer = caller.serving
        caller.serving = stream
        caller.begin()
        try:
            yield
        finally:
            caller.serving = outer
            stream.close()

    # Calling the notebook

    @contextlib.contextmanager
    def running_code(self) -> Iterator[None]:
        """Around the user's code. At its end, other threads' calls are aborted."""
        self.is_running_code = True
        try:
            yield
        finally:
            self.is_running_code = False
            self._link.wake()
            with self._file_turn:  # The cell's own report of files must be the last.
                pass

    @contextlib.contextmanager
    def calling(self, with_files: bool = False) -> Iterator[bool]:
        """Around calls from inside other work, such as an import. Yields whether any can be made.

        On the main thread, an interrupt is deferred to the end of the block.
        """
        if os.getpid() != self._pid or not self._socket.may_wait:
            yield False
            return
        caller = self._caller()
        with contextlib.ExitStack() as stack:
            if with_files:
                stack.enter_context(self._file_turn)
            is_heard = self.has_client and self._main.serving is not None
            with interrupts.handled_by(self.interrupt):
                yield (
                    is_heard and not caller.is_sending and (caller.is_main or self.is_running_code)
                )
        if caller.is_main and caller.serving:
            self.check()

    @contextlib.contextmanager
    def asking(
        self, message: rpc.Rpc, *payloads: Payload, priority: Priority = Priority.URGENT
    ) -> Iterator[Received]:
        """Call the notebook. Yields the answer, whose payload can be read until the block ends."""
        with contextlib.closing(self._open_call()) as stream:
            stream.state.priority = priority
            self._send(stream, message, payloads)
            yield self._answer_on(stream)

    def ask(self, message: rpc.Rpc, *payloads: Payload) -> Received:
        """Call the notebook, for an answer that has no payload."""
        with self.asking(message, *payloads) as answer:
            return answer

    def ask_and_serve(self, message: rpc.Rpc, handler: Handler) -> None:
        """Call the notebook, which may make calls of its own before it answers."""
        with contextlib.closing(self._open_call()) as stream:
            self.serve_until_written(stream, lambda: self._send(stream, message, ()), handler)
            self._answer_on(stream)

    def _open_call(self) -> BlockingStream:
        with self._socket.lock:
            if not self.has_client:
                raise Aborted("The notebook has gone away.")
            return self._link.open(rpc.CALL)

    def _answer_on(self, stream: BlockingStream) -> Received:
        answer = transfer.receive(stream, self._caller(), self._open_cache)
        if isinstance(answer.message, rpc.Failed):
            raise CannotMove(answer.message.reason)
        return answer

    def _send(
        self, stream: BlockingStream, message: rpc.Rpc, payloads: tuple[Payload, ...]
    ) -> None:
        caller = self._caller()
        caller.begin()
        caller.is_sending = True  # A value that reads a file as it is pickled must not call.
        try:
            transfer.send(stream, caller, message, payloads)
        finally:
            caller.is_sending = False

    def _caller(self) -> _Caller:
        if not hasattr(self._threads, "caller"):
            self._threads.caller = _Caller(self)
        caller: _Caller = self._threads.caller
        return caller

    # Interrupts, and the GPU

    def interrupt(self) -> None:
        self.interrupted = True
        self._main.wake()

    def check(self) -> None:
        """Raise if the user has asked to stop. The signal may have come before we listened."""
        self._socket.poll()
        serving = self._main.serving
        if self.interrupted or (serving and serving.state.is_cancelled):
            self.interrupted = False
            if serving:
                serving.state.is_cancelled = False
            raise KeyboardInterrupt

    def await_assignment(self) -> packets.Assign:
        """Wait for the first packet, which comes when a session needs this worker."""
        while not self._assignment:
            self._main.pause()
        self._take_gpus(self._assignment.gpus)
        return self._assignment

    def await_lease(self) -> None:
        """Wait until the cell may use the GPU. The notebook need not be there for this."""
        self.check()
        while not self._lease.granted:
            self._main.pause()
            self.check()
        self._take_gpus(self._lease.gpus)

    def change_lease(self, use: packets.GpuUse) -> None:
        """Change the running cell's lease on the GPU, and wait for it."""
        self._lease = packets.Lease(use == "none", "")
        self._socket.send(packets.WantLease(use))
        with interrupts.handled_by(self.interrupt):
            self.await_lease()

    def _take_gpus(self, gpus: str) -> None:
        """With no GPUs, the variable stays as the server set it when it started this process."""
        if gpus and not self.gpus:
            self.gpus = gpus
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus
            self.gpu_check.start()

    # On the I/O thread

    def _new_link(self) -> Link:
        send, lock = self._socket.send, self._socket.lock
        return Link(send, self._on_message, is_client=False, rings=self._rings, lock=lock)

    def _on_packet(self, body: Body, payload: Frames) -> None:
        if isinstance(body, packets.StreamPacket):
            self._link.receive(body, payload)
            return
        match body:
            case packets.Start():  # The client has changed, and the echo marks the new link.
                self.has_client = False
                self._link.close()
                self._link = self._new_link()
                self._socket.send(body)
            case packets.Assign():
                self._assignment = body
            case packets.Lease():
                self._lease = body
            case packets.ClientAway():
                self.absences += 1
                self._link.wake()
            case packets.Save():
                self._on_request(body)
        self._main.wake()

    def _on_message(self, stream: BlockingStream) -> None:
        service = stream.state.service
        if stream.number < 0 or service == rpc.CELL:
            return  # An answer has its reader already, and a cell comes with a Jupyter request.
        if service != rpc.CALL_IN_TURN:
            self._on_request(stream)
        elif self._calls_in_turn is None:
            stream.close()
        else:
            self._calls_in_turn.append(stream)
