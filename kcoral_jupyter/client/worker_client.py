"""Blocking calls to a session's worker: a thin layer that does the I/O for an `Exchange`."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from kcoral_jupyter import interrupts, tunnel
from kcoral_jupyter.client import connect, exchange
from kcoral_jupyter.client.banner import LiveBanner
from kcoral_jupyter.client.cancellation import SILENT_FOR, Action, Cancellation
from kcoral_jupyter.client.connection import Arrival
from kcoral_jupyter.client.frontend import Frontend, LiveLine, Pacer, ProgressBar
from kcoral_jupyter.client.launchers.base import Launcher
from kcoral_jupyter.client.ports import Ports
from kcoral_jupyter.client.resume import ResumeState
from kcoral_jupyter.client.states import Phase
from kcoral_jupyter.display import notices
from kcoral_jupyter.display.status import Link
from kcoral_jupyter.errors import CannotMove, SessionEnded, WorkerDied
from kcoral_jupyter.wire import packets, rpc
from kcoral_jupyter.wire.jupyter import Message
from kcoral_jupyter.wire.packets import Body, Frames, Hello, JupyterChannel
from kcoral_jupyter.wire.shared_memory import Rings
from kcoral_jupyter.wire.transfer import Aborted, Payload, Received

Handler = Callable[[Received], None]
_DOWN_AFTER = 5.0
_DEDUP_FROM = 1 << 20
_JOB_DEDUP_FROM = 64 << 10
_OFFER_KILL = (
    "The cell has not stopped: its code is busy outside Python, or ignores the interrupt. "
    "Interrupt again to kill the worker, and lose what only it holds."
)
_CANNOT_ASK = "The cell waits for input, which cannot be given from here. Interrupt to stop it."


class LinkQuiet(Exception):
    """A call that need not be made was given up, as the server does not answer."""


class WorkerClient:
    """Opens a session, and runs cells and calls on its worker from one thread.

    Whatever blocks belongs inside `deferring_interrupts`, and an interrupt can then always end it.
    """

    def __init__(
        self,
        launcher: Launcher,
        hello: Hello,
        frontend: Frontend,
        resume: ResumeState,
        banner: LiveBanner | None = None,
    ) -> None:
        self.banner = banner or LiveBanner()
        self.ports = Ports(self._send_for_port)
        self.in_background = False
        """Whether the running cell is a background one, which only its own thread interrupts."""
        self.launcher = launcher
        self.resume = resume
        self.exchange = exchange.Exchange(_JOB_DEDUP_FROM if hello.job else _DEDUP_FROM)
        self.cancellation = Cancellation()
        """For the cell that runs, or that is next."""
        self.is_alive = False
        """Whether there is a worker. The connection's thread sets it, ahead of `exchange`."""
        self._frontend = frontend
        self._pacer = None if hello.job else Pacer()
        self._progress = ProgressBar(frontend)
        self._link_line = LiveLine(frontend)
        self._link_text = ""
        self._tried_despite: str | None = None
        """The obstacle at this wait's last attempt to reconnect, if there has been one."""
        self._waiting_line = LiveLine(frontend)
        self._rings: Rings | None = None
        self._usage: packets.Usage | None = None
        self._saved = packets.Saved()
        self._saves_awaited = 0
        self._is_closed = False
        self._needs_link = False
        self._is_loss_on_its_way = False
        """Whether `is_alive` shows a worker's end whose packet has not been handled yet."""
        self.connection, self.welcome = connect.open_connection(
            launcher, hello, frontend, self._sort, self._watch
        )
        self._earlier_cell_runs = self.welcome.busy

    @property
    def is_down(self) -> bool:
        return self.connection.silence > _DOWN_AFTER

    @property
    def is_quiet(self) -> bool:
        """Whether the connection may be down. That is enough not to start waiting on it."""
        return self.connection.silence > SILENT_FOR

    def close(self, how: packets.CloseMode = "leave") -> None:
        self.connection.send(packets.Close(how))
        self.connection.close(0 if self.is_down or self.exchange.ended else 2)
        self._is_closed = True
        self.ports.close()
        if not (self.exchange.ended and self.exchange.ended.saved):
            self.banner.set_link(Link.LEFT if how == "keep" else Link.ENDED)
        self._frontend.worker_lost()

    def send(self, channel: JupyterChannel, message: Message) -> None:
        """Send a Jupyter message to the worker, from any thread."""
        self.connection.send(*exchange.encode(channel, message))

    # Blocking calls

    @contextlib.contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Make an interrupt an event among the others, so that no packet is ever half handled."""
        cells_own = self.cancellation if self.in_background else None
        self.cancellation = Cancellation()
        self._tried_despite = None
        try:
            with interrupts.handled_by(self.press):
                yield
        finally:
            self.cancellation = cells_own or self.cancellation
            self._progress.finish()
            self._waiting_line.finish()

    @contextlib.contextmanager
    def unless_quiet(self) -> Iterator[None]:
        """Have a wait raise `LinkQuiet`, and not go on until the link is back."""
        self._needs_link = True
        try:
            yield
        finally:
            self._needs_link = False

    def poll(self) -> None:
        """Take in what has happened meanwhile. Raises if the worker or the session has ended."""
        while arrival := self.connection.receive(1 if self._is_loss_on_its_way else 0):
            self._handle(arrival)
        for text in self.ports.take_warnings():
            self._frontend.notify(notices.warning(text))
        self._check_open()

    def await_connection(self) -> None:
        while self.is_quiet:
            self._pump()

    def await_worker(self) -> packets.Ready:
        if self.exchange.phase is Phase.DEAD:
            self.exchange.start_worker()
        while not self.exchange.ready:
            self._pump()
        return self.exchange.ready

    def kill_worker(self) -> None:
        self.connection.send(packets.Kill("was restarted"))
        while self.exchange.phase is not Phase.DEAD:
            try:
                self._pump()
            except WorkerDied:
                self._check_open()

    def usage(self) -> packets.Usage:
        """What the session uses of its machine."""
        self._usage = None
        self.connection.send(packets.GetUsage())
        while not self._usage:
            if self.in_background:  # The cell's thread handles the packets.
                time.sleep(0.01)
            else:
                self._pump()
        return self._usage

    def keep_backups(self) -> None:
        """Wait until the server itself has the worker's backups."""
        self.connection.send(packets.KeepBackups())
        self._saves_awaited += 1  # The wait for an earlier one may have been interrupted.
        while self._saves_awaited > 0:
            self._pump()
        if self._saved.failure:
            raise CannotMove(self._saved.failure)

    def call(
        self, message: rpc.Rpc, payloads: Iterable[Payload], receipt: rpc.Receipt, serve: Handler
    ) -> Received:
        """Send an RPC, and return the answer. `serve` gets what the worker asks meanwhile."""
        self._check_open()
        self.exchange.call(message, payloads, receipt)
        try:
            self._finish_sending()
            while not (received := self._next_rpc()) or received.exchange < 0:
                if received:
                    serve(received)
                else:
                    self._pump()
        finally:
            self.exchange.end_call()
        if isinstance(received.message, rpc.Failed):
            if self.cancellation.was_pressed:
                raise KeyboardInterrupt
            raise CannotMove(received.message.reason)
        return received

    def start_cell(
        self,
        request: Message,
        metadata: rpc.CellMetadata,
        message: rpc.Rpc,
        payloads: Iterable[Payload],
    ) -> None:
        self._check_open()
        self.exchange.run(request, metadata, message, payloads)
        self._finish_sending()

    def finish_cell(self, serve: Handler, until: Callable[[], object] = bool) -> Message:
        """Wait for the cell's reply. `serve` gets the worker's requests, and then its results.

        If `until` is true after one of those, the cell is left running, and counts as a success.
        """
        while True:
            if received := self._next_rpc():
                serve(received)
                self._progress.finish()
                if until():
                    return Message.new("execute_reply", {"status": "ok"})
            elif reply := self.exchange.take_reply():
                self.resume.answered_cell = self.resume.cell
                self.resume.forget_cell()
                return reply
            else:
                self._pump()

    def answer(self, number: int, message: rpc.Rpc, *payloads: Payload) -> None:
        """Answer the request that the worker made in exchange `number`."""
        self.exchange.answer(number, message, payloads)
        self._finish_sending()

    def _finish_sending(self) -> None:
        with contextlib.suppress(Aborted):  # The worker's answer says why.
            self.exchange.transfer.finish_sending(self._pump)

    def _next_rpc(self) -> Received | None:
        incoming = self.exchange.next_rpc()
        return self.exchange.transfer.open(incoming, self._pump) if incoming else None

    def _check_open(self) -> None:
        if self.exchange.ended:
            raise SessionEnded(self.exchange.ended.reason)
        if self._is_closed:
            raise SessionEnded("The session was closed.")

    # I/O

    def _pump(self, wait: bool = True) -> None:
        """Send what is due. If told to `wait`, then handle one packet, or the lack of any."""
        if wait:
            self._check_open()
            if self._needs_link and self.is_quiet:
                self.exchange.cancel(interrupt=False)
                raise LinkQuiet
            self._report_link()
            self._act_on_interrupts()
            self._pump(wait=False)
            if arrival := self.connection.receive(0.1):
                self._handle(arrival)
        for packet in self.exchange.outgoing():
            self.connection.send(*self._rings.put(*packet) if self._rings else packet)
        self._progress.update(self.exchange.transfer.progress)

    def _sort(self, body: Body, frames: Frames) -> Arrival | None:
        """On the connection's thread: deal with what should not wait, and return the rest."""
        if isinstance(body, packets.Ready | packets.Died | packets.Ended):
            self._is_loss_on_its_way = not isinstance(body, packets.Ready)
            self.is_alive = isinstance(body, packets.Ready)
            if not self.is_alive:
                self._frontend.worker_lost()
                self.ports.worker_lost()
        if isinstance(body, packets.Ended):
            self.ports.close()
            self.banner.set_link(Link.SAVED if body.saved else Link.ENDED)
        elif isinstance(body, packets.Usage):
            self._usage = body
            self.banner.set_usage(body)
            self.connection.wake()
            return None
        if not isinstance(body, packets.Jupyter | packets.MissedOutput):
            return body, frames
        message = Message.parse(frames)
        if isinstance(body, packets.MissedOutput):
            return body, message
        if message.kind == tunnel.KIND:
            self.ports.receive(message)
            return None
        if message.parent.get("msg_type", "").startswith("kcoral_"):
            return None
        self.resume.seen.append(message.id)
        cell = self.exchange.cell
        is_early = not self.exchange.ready and (not message.parent or body.channel == "stdin")
        if is_early or (cell and message.parent_id == cell.id):
            return body, message
        if not message.metadata.get("raised_there"):
            self._frontend.forward(body.channel, message)
        return None

    def _watch(self, is_up: bool) -> None:
        """On the connection's thread: keep the banner current."""
        self.banner.set_link(Link.CONNECTED if is_up else Link.RECONNECTING)
        if is_up and self.banner.wants_usage(bool(self.exchange.cell), time.monotonic()):
            self.connection.send(packets.GetUsage())

    def _send_for_port(self, message: Message) -> bool:
        self.send("control", message)
        return self.is_alive

    def _handle(self, arrival: Arrival) -> None:
        body, content = arrival
        if isinstance(body, packets.Died | packets.Ended):
            self._is_loss_on_its_way = False
        if isinstance(content, Message):
            if isinstance(body, packets.MissedOutput):
                if self.resume.should_show(content):
                    self._show(content)
                return
        elif self._rings:
            body, content = self._rings.get(body, content)
        match self.exchange.receive(body, content):
            case exchange.CellBegan(cell):
                self.resume.cell = cell
            case exchange.OutputArrived(message):
                self.cancellation.note_output(message.content, time.monotonic())
                self._show(message)
            case exchange.InputRequested(request):
                self._answer_input(request)
            case exchange.WorkerLost(report):
                self._rings = None
                self._saves_awaited = 0
                self.resume.answered_cell = ""
                raise WorkerDied(report)
            case packets.Ended():
                self._link_line.finish()
                self._check_open()
            case packets.Ready() as ready:
                if self._earlier_cell_runs:  # Any press of Stop was meant for that.
                    self.cancellation = Cancellation()
                self._earlier_cell_runs = False
                self._share_memory(ready.rings)
            case packets.Waiting(reason):
                self.cancellation.set_waiting(bool(reason), time.monotonic())
                if reason:
                    self._waiting_line.set(notices.quiet(reason))
                else:
                    self._waiting_line.finish()
            case packets.Warn(text):
                self._frontend.notify(notices.warning(text))
            case packets.Saved() as saved:
                self._saved = saved
                self._saves_awaited -= 1

    def _share_memory(self, path: str) -> None:
        """On the worker's own machine, large chunks bypass the server."""
        if path and self.launcher.same_folder:
            with contextlib.suppress(OSError), open(path, "r+b") as file:
                self._rings = Rings(file.fileno(), is_worker=False)
                self.connection.send(packets.ShareMemory())

    def press(self) -> None:
        """Act as Stop does, from any thread or a signal handler."""
        self.cancellation.press()
        self.connection.wake()

    def _act_on_interrupts(self) -> None:
        is_running = bool(self.exchange.cell) or self._earlier_cell_runs
        if self.in_background and threading.current_thread() is threading.main_thread():
            if self.cancellation.was_pressed:
                raise KeyboardInterrupt
            return
        match self.cancellation.step(time.monotonic(), self.connection.silence, is_running):
            case Action.INTERRUPT:
                self.exchange.cancel(interrupt=is_running)
            case Action.OFFER_KILL:
                self._frontend.notify(notices.warning(_OFFER_KILL))
            case Action.KILL:
                why = "its --timeout" if self.cancellation.timed_out else "two interrupts"
                reason = f"was killed, as the cell had not stopped after {why}"
                self.connection.send(packets.Kill(reason))
            case Action.GIVE_UP:
                raise KeyboardInterrupt

    def _report_link(self) -> None:
        if self.connection.is_closed:
            return
        text = ""
        if self.is_down:
            may_ask = threading.current_thread() is threading.main_thread()
            if self._tried_despite != self.launcher.obstacle and (
                may_ask or not self.in_background
            ):
                with interrupts.raising():
                    self.launcher.try_again()
                self._tried_despite = self.launcher.obstacle
            then = self.launcher.obstacle or "Reconnecting…"
            text = f"The link to {self.launcher.address} is down. {then}"
            if self.exchange.cell:
                text += " The cell runs on, and its output will follow."
        if text and text != self._link_text:
            self._link_line.set(notices.warning(text))
        elif not text and self._link_line.is_shown:
            self._link_line.finish(notices.quiet("The link was down, and is back."))
        self._link_text = text

    def _show(self, message: Message) -> None:
        until = time.monotonic() + self._pacer.delay(message) if self._pacer else 0
        while time.monotonic() < until and not self.cancellation.was_pressed:
            time.sleep(0.02)
        self._frontend.show(message)

    def _answer_input(self, request: Message) -> None:
        if self._earlier_cell_runs and not self._frontend.can_ask:
            self._frontend.notify(notices.warning(_CANNOT_ASK))
            return
        try:
            with interrupts.raising():
                value = self._frontend.ask(request.content["prompt"], request.content["password"])
        except KeyboardInterrupt:
            self.cancellation.press()
            return
        except EOFError:
            value = "\x04"
        self.send("stdin", Message.new("input_reply", {"value": value}, request.header))
