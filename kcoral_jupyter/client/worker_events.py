"""What a client hears from the server and the worker, and the one wait in which it acts on that.

Which thread owns what
----------------------
- The connection's thread gives each stream's packets to the link at once, and passes on Jupyter
  messages that belong to no cell. It queues all else as events.
- One thread at a time, the *follower*, handles those events, in order, whenever it waits. That is
  the thread that runs the cell, or a background cell's own thread. So a cell's output, the worker's
  requests, the results and the worker's death reach the user in the order in which they happened.

While the follower waits, Stop is only noted, and `check` acts on it between events. So even if the
wait then ends in KeyboardInterrupt, no event is left half handled.
"""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from kcoral_jupyter import formatting, interrupts
from kcoral_jupyter.client import connect, crash_report
from kcoral_jupyter.client.banner import LiveBanner
from kcoral_jupyter.client.cancellation import SILENT_FOR, Action, Cancellation
from kcoral_jupyter.client.connection import Arrival
from kcoral_jupyter.client.frontend import Frontend, LiveLine, Pacer, ProgressBar
from kcoral_jupyter.client.outage import OutageNotice
from kcoral_jupyter.client.resume import ResumeState
from kcoral_jupyter.client.running_cell import RunningCell
from kcoral_jupyter.display import notices, status
from kcoral_jupyter.errors import SessionEnded, UsageError, WorkerDied
from kcoral_jupyter.hosts.launchers.base import Launcher
from kcoral_jupyter.link import jupyter, packets, rpc
from kcoral_jupyter.link.blocking import BlockingStream, Link, Waiter
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.link.packets import Body, Frames, Hello, JupyterChannel
from kcoral_jupyter.link.shared_memory import Rings
from kcoral_jupyter.ports.listeners import Ports

_DOWN_AFTER = 5.0
_OFFER_KILL = (
    "The cell has not stopped: its code is busy outside Python, or ignores the interrupt. "
    "Interrupt again to kill the worker, and lose what only it holds."
)
_CANNOT_ASK = "The cell waits for input, which cannot be given from here. Interrupt to stop it."


class LinkQuiet(Exception):
    """A call that need not be made was given up, as the server does not answer."""


class WorkerEvents(Waiter):
    """A connection to a session, the state of its worker, and the follower's way to wait."""

    def __init__(
        self,
        launcher: Launcher,
        hello: Hello,
        frontend: Frontend,
        resume: ResumeState,
        banner: LiveBanner | None,
    ) -> None:
        super().__init__()
        self.launcher = launcher
        self.resume = resume
        self.banner = banner or LiveBanner()
        self.link = Link.closed()
        """The link to the present worker. Each worker gets a new link."""
        self.ports = Ports(lambda: self.link)
        self.ready: packets.Ready | None = None
        self.death = ""
        """How the last worker ended, until another is asked for."""
        self.ended: packets.Ended | None = None
        self.backup_age: float | None = None
        """Once a worker is lost, the age in seconds of the session's last backup."""
        self.is_alive = False
        """Whether there is a worker. The connection's thread sets it, ahead of `ready`."""
        self.cell: RunningCell | None = None
        self.cancellation = Cancellation()
        """For the cell that runs, or that is next."""
        self.background_thread: threading.Thread | None = None
        """The follower, while that is a background cell's thread."""
        self._frontend = frontend
        self._pacer = None if hello.job else Pacer()
        self._progress_bar = ProgressBar(frontend)
        self._outage = OutageNotice(launcher, frontend)
        self._waiting_line = LiveLine(frontend)
        self._requests: deque[BlockingStream] = deque()
        """The worker's calls, until they are served."""
        self._answered: weakref.WeakSet[BlockingStream] = weakref.WeakSet()
        """Our streams whose answers have had their turn among the events."""
        self._cancellable: list[BlockingStream] = []
        """The streams of the calls that the follower is making or serving."""
        self._usage: packets.Usage | None = None
        self._save_reports: list[packets.Saved] = []
        self._saves_requested = 0
        self._startup_output: deque[str] = deque(maxlen=20)
        self._is_closed = False
        self._needs_link = False
        self._is_loss_on_its_way = False
        """Whether `is_alive` shows a worker's end whose event has not been handled yet."""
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

    @property
    def was_saved(self) -> bool:
        """Whether the session has ended, and the server keeps its values."""
        return bool(self.ended and self.ended.saved)

    @property
    def ended_quietly(self) -> bool:
        """Whether the server has saved it in a way that the user need not hear of."""
        return bool(self.ended and self.ended.is_routine)

    def send(self, channel: JupyterChannel, message: Message) -> None:
        """Send a Jupyter message to the worker, from any thread."""
        frames = message.frames()
        if max(map(len, frames)) > packets.MAX_FRAME:
            limit = formatting.size(packets.MAX_FRAME)
            raise UsageError(f"A cell or a widget's message may not exceed {limit}.")
        self.connection.send(packets.Jupyter(channel), frames)

    def close(self, how: packets.CloseMode = "leave") -> None:
        self.connection.send(packets.Close(how))
        self.connection.close(0 if self.is_down or self.ended else 2)
        self._is_closed = True
        self.link.close()
        self.ports.close()
        if not self.was_saved:
            self.banner.set_link(status.Link.LEFT if how == "keep" else status.Link.ENDED)
        self._frontend.worker_lost()

    # The follower's wait

    def press(self) -> None:
        """Act as Stop does, from any thread or a signal handler."""
        self.cancellation.press()
        self.wake()

    def wake(self) -> None:
        self.connection.wake()

    def check(self, link: Link) -> None:
        self.check_open()
        if self._needs_link and self.is_quiet:
            raise LinkQuiet
        if not self.is_down:
            self._outage.link_is_up()
        elif not self.connection.is_closed:
            self._outage.link_is_down(bool(self.cell), may_ask=not self.background_thread)
        self._act_on_interrupts()
        self._progress_bar.update(self.progress())

    def pause(self) -> None:
        if arrival := self.connection.receive(0.1):
            self._handle(arrival)

    def poll(self) -> None:
        """Take in what has happened meanwhile. Raises if the worker or the session has ended."""
        while arrival := self.connection.receive(1 if self._is_loss_on_its_way else 0):
            self._handle(arrival)
        for text in self.ports.take_warnings():
            self._frontend.notify(notices.warning(text))
        self.check_open()

    def check_open(self) -> None:
        if self.ended:
            raise SessionEnded(self.ended.reason)
        if self._is_closed:
            raise SessionEnded("The session was closed.")

    def check_worker(self) -> None:
        self.check_open()
        if self.death:
            raise WorkerDied(self.death)

    def _wait_for_event(self, is_over: Callable[[], object]) -> None:
        """Handle events until `is_over`, and leave the worker's calls for later."""
        while not is_over():
            self.check(self.link)
            WorkerEvents.pause(self)

    def _act_on_interrupts(self) -> None:
        is_running = bool(self.cell) or self._earlier_cell_runs
        match self.cancellation.step(time.monotonic(), self.connection.silence, is_running):
            case Action.INTERRUPT:
                for stream in self._cancellable:
                    stream.cancel()
                if self.cell:  # The worker sees this even if the signal comes before it listens.
                    self.cell.stream.cancel()
                if is_running:
                    self.connection.send(packets.Interrupt())
            case Action.OFFER_KILL:
                self._frontend.notify(notices.warning(_OFFER_KILL))
            case Action.KILL:
                why = "its --timeout" if self.cancellation.timed_out else "two interrupts"
                reason = f"was killed, as the cell had not stopped after {why}"
                self.connection.send(packets.Kill(reason))
            case Action.GIVE_UP:
                raise KeyboardInterrupt

    # Events, on the follower's thread

    def _handle(self, arrival: Arrival) -> None:
        match arrival:
            case BlockingStream() as stream if stream.number < 0:
                self._requests.append(stream)
            case BlockingStream() as stream:
                self._answered.add(stream)
            case packets.MissedOutput(), Message() as message:
                if self.resume.should_show(message):
                    self._show(message)
            case _, Message() as message:
                self._on_message(message)
            case packets.Ready() as ready, _:
                self._on_ready(ready)
            case packets.Died() as died, _:
                said = "" if self.ready else "".join(self._startup_output)
                lines = f"The worker {died.reason}.", crash_report.users_frames(died.stack), said
                self._lose_worker(died.backup_age)
                self.resume.answered_cell = ""
                self.death = "\n".join(filter(None, lines))
                raise WorkerDied(self.death)
            case packets.Ended() as ended, _:
                self._lose_worker(ended.backup_age)
                self.ended = ended
                self._outage.remove()
                self.check_open()
            case packets.Waiting(reason), _:
                self.cancellation.set_waiting(bool(reason), time.monotonic())
                if reason:
                    self._waiting_line.set(notices.quiet(reason))
                else:
                    self._waiting_line.finish()
            case packets.Warn(text), _:
                self._frontend.notify(notices.warning(text))
            case packets.Saved() as saved, _:
                self._save_reports.append(saved)

    def _on_ready(self, ready: packets.Ready) -> None:
        if self._earlier_cell_runs:  # Any press of Stop was meant for that.
            self.cancellation = Cancellation()
        self._earlier_cell_runs = False
        rings = None
        if ready.rings and self.launcher.same_folder:  # Large chunks then bypass the server.
            with contextlib.suppress(OSError), open(ready.rings, "r+b") as file:
                rings = Rings(file.fileno(), is_worker=False)
                self.connection.send(packets.ShareMemory())
        self.link = Link(self.connection.send, self._on_message_begun, is_client=True, rings=rings)
        self.ready = ready

    def _lose_worker(self, backup_age: float | None) -> None:
        self.backup_age = backup_age
        self.ready = self.cell = None
        self.link.close()
        self._is_loss_on_its_way = False
        self._saves_requested = 0
        for each in (self._requests, self._save_reports, self._startup_output):
            each.clear()

    def _on_message(self, message: Message) -> None:
        if message.kind == "input_request":  # It may be an earlier client's cell that asks.
            self._answer_input(message)
        elif not self.cell:
            self._startup_output.append(message.content.get("text", ""))
        elif output := self.cell.receive(message):
            self.cancellation.note_output(output.content, time.monotonic())
            self._show(output)
        elif self.cell.has_begun:
            self.resume.cell = self.cell.id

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

    # On the connection's thread

    def _sort(self, body: Body, frames: Frames) -> Arrival | None:
        """Deal with what should not wait for the follower, and return the rest."""
        if isinstance(body, packets.StreamPacket):
            self.link.receive(body, frames)
            return None
        match body:
            case packets.Jupyter():
                return self._sort_message(body, Message.parse(frames))
            case packets.MissedOutput():
                return body, Message.parse(frames)
            case packets.Usage():
                self._usage = body
                self.banner.set_usage(body)
                self.wake()
                return None
            case packets.Ready():
                self.is_alive = True
            case packets.Died() | packets.Ended():
                self._is_loss_on_its_way = True
                self.is_alive = False
                self.link.close()
                self._frontend.worker_lost()
        if isinstance(body, packets.Ended):
            self.ports.close()
            self.banner.set_link(status.Link.SAVED if body.saved else status.Link.ENDED)
        return body, frames

    def _on_message_begun(self, stream: BlockingStream) -> None:
        # A port has its own threads. An idle notebook would let its events pile up.
        if stream.state.service in (rpc.CELL, rpc.CALL, rpc.CALL_IN_TURN):
            self.connection.post(stream)

    def _sort_message(self, body: packets.Jupyter, message: Message) -> Arrival | None:
        if message.parent.get("msg_type") in (jupyter.SERVING, jupyter.SAVING):
            return None
        self.resume.seen.append(message.id)
        cell = self.cell
        is_early = not self.ready and (not message.parent or body.channel == "stdin")
        if is_early or (cell and message.parent_id == cell.id):
            return body, message
        if not message.metadata.get("raised_there"):
            self._frontend.forward(body.channel, message)
        return None

    def _watch(self, is_up: bool) -> None:
        """Keep the banner current."""
        self.banner.set_link(status.Link.CONNECTED if is_up else status.Link.RECONNECTING)
        if is_up and self.banner.wants_usage(bool(self.cell), time.monotonic()):
            self.connection.send(packets.GetUsage())
