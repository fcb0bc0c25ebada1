"""Blocking cells and calls on a session's worker. `worker_events` says which thread does what."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator

import msgspec

from kcoral_jupyter import interrupts
from kcoral_jupyter.client.banner import LiveBanner
from kcoral_jupyter.client.cancellation import Cancellation
from kcoral_jupyter.client.frontend import Console, Frontend, ProgressBar
from kcoral_jupyter.client.resume import ResumeState
from kcoral_jupyter.client.running_cell import RunningCell
from kcoral_jupyter.client.worker_events import WorkerEvents
from kcoral_jupyter.errors import CannotMove, UsageError, WorkerDied
from kcoral_jupyter.hosts.launchers.base import Launcher
from kcoral_jupyter.link import packets, rpc, transfer
from kcoral_jupyter.link.blocking import BlockingStream, Link, Volume, Waiter
from kcoral_jupyter.link.chunks import Reader, framed
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.link.packets import Hello
from kcoral_jupyter.link.transfer import Aborted, Payload, Received

Answer = Callable[..., None]
"""Sends the answer to one of the worker's calls: an RPC, and any payloads."""
_DEDUP_FROM = 1 << 20
_JOB_DEDUP_FROM = 64 << 10


class LinkLost(BaseException):
    """The worker ended during a call beside a background cell, whose thread is yet to learn how.

    That thread may be waiting for a lock of the caller's, so nothing on the way out may catch this.
    """


class _BesideCell(Waiter):
    """The wait of a thread that calls while a background cell's thread handles the events."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self.was_pressed = False
        self.progress_bar = ProgressBar(console)

    def press(self) -> None:
        self.was_pressed = True
        self.wake()

    def check(self, link: Link) -> None:
        if self.was_pressed:
            raise KeyboardInterrupt
        if link.is_closed:
            raise LinkLost
        self.progress_bar.update(self.progress())


class _ThreadState(threading.local):
    """How a thread makes its calls."""

    service = rpc.CALL
    beside: _BesideCell | None = None
    last_call: BlockingStream | None = None


class WorkerClient(WorkerEvents):
    """Opens a session, and runs cells and calls on its worker. `serve` answers the worker's calls.

    Whatever blocks belongs inside `deferring_interrupts` or `turn_beside_cell`, and Stop can then
    always end it.
    """

    def __init__(
        self,
        launcher: Launcher,
        hello: Hello,
        frontend: Frontend,
        serve: Callable[[Received, Answer], None],
        resume: ResumeState | None = None,
        banner: LiveBanner | None = None,
    ) -> None:
        super().__init__(launcher, hello, frontend, resume or ResumeState(), banner)
        self._serve = serve
        self._dedup_from = _JOB_DEDUP_FROM if hello.job else _DEDUP_FROM
        self._thread = _ThreadState()

    @property
    def is_idle(self) -> bool:
        """Whether a worker is there, and is neither running a cell nor answering a call."""
        last_call = self._thread.last_call
        is_answered = not last_call or last_call.state.has_received_all
        return bool(self.ready and not self.cell and is_answered)

    @property
    def is_in_cell(self) -> bool:
        """Whether this thread's calls are answered in the midst of the running cell."""
        return self._thread.service == rpc.CALL_IN_TURN

    @contextlib.contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Have Stop be noted, and not raise, so that no message is ever half handled."""
        self.cancellation = Cancellation()
        self._outage.begin_wait()
        try:
            with interrupts.handled_by(self.press):
                yield
        finally:
            self._end_last_call()
            self._progress_bar.finish()
            self._waiting_line.finish()

    @contextlib.contextmanager
    def following_in_background(self) -> Iterator[None]:
        """Around all the work of the `background_thread`."""
        try:
            yield
        finally:
            self._end_last_call()
            self.background_thread = None

    @contextlib.contextmanager
    def unless_quiet(self) -> Iterator[None]:
        """Have a wait raise `LinkQuiet`, and not go on until the link is back."""
        self._needs_link = True
        try:
            yield
        finally:
            self._needs_link = False

    # Requests to the server

    def await_connection(self) -> None:
        self._wait_for_event(lambda: not self.is_quiet)

    def await_worker(self) -> packets.Ready:
        if self.death and not self.ended:
            self.death = ""
            self.connection.send(packets.Start())
        self._wait_for_event(lambda: self.ready)
        assert self.ready
        return self.ready

    def kill_worker(self) -> None:
        self.connection.send(packets.Kill("was restarted"))
        try:
            self._wait_for_event(lambda: self.death)
        except WorkerDied:
            self.check_open()

    def usage(self) -> packets.Usage:
        """What the session uses of its machine."""
        self._usage = None
        self.connection.send(packets.GetUsage())
        while self.background_thread and not self._usage:  # That thread handles the events.
            time.sleep(0.01)
        self._wait_for_event(lambda: self._usage)
        assert self._usage
        return self._usage

    def keep_backups(self) -> None:
        """Wait until the server itself has the worker's backups."""
        self.connection.send(packets.KeepBackups())
        self._saves_requested += 1  # The wait for an earlier one may have been interrupted.
        self._wait_for_event(lambda: len(self._save_reports) >= self._saves_requested)
        if failure := self._save_reports[-1].failure:
            raise CannotMove(failure)

    # Calls

    def call(self, message: rpc.Rpc, payloads: Iterable[Payload]) -> Received:
        """Send an RPC, and return the answer. Its payload can be read until the next call."""
        self.check_worker()
        self._end_last_call()
        beside = self._thread.beside
        stream = self._thread.last_call = self.link.open(self._thread.service)
        self._send(stream, message, payloads)
        if not beside:
            with self._cancelling(stream):
                self.link.wait(lambda: stream in self._answered and not self._requests, self)
        received = self._receive(stream)
        if isinstance(received.message, rpc.Failed):
            if (beside or self.cancellation).was_pressed:
                raise KeyboardInterrupt
            raise CannotMove(received.message.reason)
        return received

    @contextlib.contextmanager
    def calling_in_cell(self) -> Iterator[None]:
        """Around work that the worker waits for in a cell, and answers calls for meanwhile."""
        self._thread.service = rpc.CALL_IN_TURN
        try:
            yield
        finally:
            self._thread.service = rpc.CALL
            self._end_last_call()

    @contextlib.contextmanager
    def turn_beside_cell(
        self, with_files: bool, receipt: Callable[[], rpc.Receipt]
    ) -> Iterator[bool]:
        """Borrow a turn from the background cell. Yields False if that has ended instead.

        The worker's `background` module has the protocol.
        """
        beside = self._thread.beside = _BesideCell(self._frontend)
        stream = self.link.open(rpc.TURN)
        with interrupts.handled_by(beside.press):
            try:
                stream.write([framed(with_files)], beside, is_last=False)
                is_granted = Reader(stream.read(beside)).value(bool)
                with self.calling_in_cell():
                    yield is_granted
            finally:
                self._thread.beside = None
                beside.progress_bar.finish()
                stream.write([framed(receipt())], beside)

    def _end_last_call(self) -> None:
        """Give up what has not arrived of the last answer, so that the worker does not wait."""
        if stream := self._thread.last_call:
            self._thread.last_call = None
            stream.close()

    # Cells

    def start_cell(
        self,
        request: Message,
        metadata: rpc.CellMetadata,
        message: rpc.Rpc,
        payloads: Iterable[Payload],
    ) -> None:
        """Send a cell. The request goes ahead, while the payloads are being made."""
        self.check_worker()
        self._end_last_call()
        stream = self.link.open(rpc.CELL)
        request.metadata["kcoral"] = msgspec.to_builtins(metadata) | {"stream": stream.number}
        self.cell = RunningCell(request.id, stream, metadata.raised_there)
        try:
            self.send("shell", request)
        except UsageError:
            self.cell = None
            raise
        self._send(stream, message, payloads)

    def finish_cell(
        self, take_results: Callable[[Received], None], until: Callable[[], object] = bool
    ) -> Message:
        """Wait for the cell's reply. Once `until` is true, it is left running, as a success."""
        cell = self.cell
        assert cell
        while not until():
            if self._requests:
                self.pause()
            elif cell.awaits_results and cell.stream in self._answered:
                cell.awaits_results = False
                with contextlib.closing(cell.stream):
                    take_results(self._receive(cell.stream))
                self._progress_bar.finish()
            elif cell.is_over and cell.reply:
                self.cell = None
                self.resume.answered_cell = self.resume.cell
                self.resume.forget_cell()
                return cell.reply
            else:
                self.check(self.link)
                self.pause()
        return Message.new("execute_reply", {"status": "ok"})

    # Messages

    def pause(self) -> None:
        """Serve a call of the worker's, or else handle one event.

        So the worker can ask for a module while it is still reading the values that need it.
        """
        if not self._requests:
            super().pause()
            return
        outer_progress = self.progress
        with contextlib.closing(self._requests.popleft()) as stream, contextlib.suppress(Aborted):
            self._serve(transfer.receive(stream, self), functools.partial(self._answer, stream))
        self._progress_bar.finish()
        self.progress = outer_progress

    def _answer(self, stream: BlockingStream, message: rpc.Rpc, *payloads: Payload) -> None:
        stream.stop_reading()
        self._send(stream, message, payloads)

    def _send(self, stream: BlockingStream, message: rpc.Rpc, payloads: Iterable[Payload]) -> None:
        dedup_from = self._dedup_from if self.ready and self.ready.has_cache else float("inf")
        # If the transfer is aborted, the worker's next message says why.
        with contextlib.suppress(Aborted), self._cancelling(stream):
            transfer.send(stream, self._thread.beside or self, message, payloads, dedup_from)

    def _receive(self, stream: BlockingStream) -> Received:
        """The answer on a stream. One that was aborted before its header is `Failed`."""
        try:
            return transfer.receive(stream, self._thread.beside or self)
        except Aborted as error:
            return Received(rpc.Failed(str(error)), Reader(()), Volume())

    @contextlib.contextmanager
    def _cancelling(self, stream: BlockingStream) -> Iterator[None]:
        """Have Stop cancel a stream of the follower's while the block lasts."""
        streams = [] if self._thread.beside else self._cancellable
        streams.append(stream)
        try:
            yield
        finally:
            streams.remove(stream)
