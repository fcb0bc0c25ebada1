"""One request's life on the server. It outlives both connections and worker processes.

    QUEUED ──▶ OPEN ──▶ STOPPING ──▶ SAVING ──▶ ENDING
                        (its cell is being stopped)

Any of them can also go straight to ENDING, and OPEN to SAVING. `time_limits` decides when a session
that nobody has closed must end.
"""

import enum
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from kcoral_jupyter import atomic
from kcoral_jupyter.errors import KCoralError, ProtocolError, describe
from kcoral_jupyter.link import jupyter, packets, rpc
from kcoral_jupyter.link.admin import Status
from kcoral_jupyter.link.packets import Body, Ended, Frames, Jupyter, Packet
from kcoral_server import logs
from kcoral_server.backends.base import Backend
from kcoral_server.kept_sessions import KeptSessions
from kcoral_server.scheduling.leases import Leases
from kcoral_server.scheduling.scheduler import Scheduler, SlotRequest
from kcoral_server.session_store import SessionDir
from kcoral_server.sessions.connections import Connections
from kcoral_server.sessions.outbox import AWAY, Outbox
from kcoral_server.sessions.saver import Kind
from kcoral_server.sessions.usage import UsageLedger
from kcoral_server.sessions.worker_relay import WorkerRelay
from kcoral_server.settings import Settings
from kcoral_server.tokens import User, owner_name

_COPY_WAS_DELETED = (
    "The server's copy of the project has been deleted, so the session needs a new worker. Nothing "
    "was changed here."
)
_STOP_TIMEOUT = 30


class State(enum.IntEnum):
    """Where a session is in its life. It only moves forward, so states can be compared."""

    QUEUED = enum.auto()
    OPEN = enum.auto()
    STOPPING = enum.auto()
    SAVING = enum.auto()
    ENDING = enum.auto()


@dataclass
class Services:
    """What all of a server's sessions share."""

    settings: Settings
    backend: Backend
    scheduler: Scheduler
    leases: Leases
    connections: Connections
    kept: KeptSessions
    usage: UsageLedger
    on_end: Callable[["Session"], None]


class Session:
    """What the server holds for a user: a place in the queue, then a worker, and its output."""

    def __init__(
        self, services: Services, user: User, session_dir: SessionDir, request: SlotRequest
    ) -> None:
        self.user = user
        self.session_dir = session_dir
        self.request = request
        self.state = State.QUEUED
        self.end_message = Ended("The session was closed.")
        self.outbox = Outbox(self._transmit, self._pause_output, bool(request.job))
        self.hello: packets.Hello | None = None
        """Of the client that has the session, if any."""
        self.relay: WorkerRelay | None = None
        self.services = services
        self._was_saving = self._is_shutting_down = self._has_new_files = False
        self._save_failure = ""
        """What cut the session short, which is told if its values turn out not to be saved."""
        self._left_out = ""
        """What the final save had no room for."""
        self._ending_since = self._interrupted_at = -math.inf
        self._held_back: list[tuple[Body, Frames]] = []
        """Requests that wait until it is known whether the worker can be replaced."""
        self._waiting_for = ""
        self.warned_of = request.deadline
        """The deadline that the client has been warned of."""

    @property
    def is_busy(self) -> bool:
        """Whether a cell is running."""
        return bool(self.relay and self.relay.is_busy)

    @property
    def unused_for(self) -> float:
        return time.monotonic() - self.relay.last_used if self.relay else math.inf

    @property
    def is_drained(self) -> bool:
        """Whether no cell runs, and the client has had its output or a fair chance at it."""
        return not self.is_busy and (self.outbox.is_delivered or self.unused_for > AWAY)

    @property
    def idle_for(self) -> float:
        """The seconds for which it has held its slots with nothing to do, if it could be saved."""
        if self.state is not State.OPEN or self.request.job or not self.relay:
            return 0
        return 0 if self.relay.saver.failures else self.relay.idle_for

    def log(self, name: str, /, *, quiet: bool = False, **fields: object) -> None:
        logs.event(name, quiet=quiet, session=self.session_dir.id, **fields)

    # Starting

    def attach(self, hello: packets.Hello) -> None:
        """Give the session to a new client."""
        self.hello = hello
        self._waiting_for = ""
        self.warned_of = None
        missed = self.outbox.restart()
        if not (self.relay and self.relay.worker) and not self.services.settings.folder:
            self.session_dir.adopt(hello.project)
            if self.relay:
                self.session_dir.open()
        if self.relay:
            self.relay.change_client(missed)
            self.relay.start_worker(hello.is_proxy_kernel)

    def report_wait(self, reason: str) -> None:
        """Tell the client why it must wait, if that has changed. An empty reason ends the wait."""
        if self.hello and reason != self._waiting_for:
            self._waiting_for = reason
            self.outbox.send(packets.Waiting(reason))

    def activate(self) -> None:
        """Take up the slot that the scheduler has granted, and start a worker for any client."""
        services = self.services
        request = self.request
        self.state = State.OPEN
        self.report_wait("")
        try:
            if request.job or not services.settings.folder:
                self.outbox.add_missed(services.kept.open(self.session_dir))
            allocation = services.backend.allocate(request, self.session_dir, self._fail)
            self.relay = WorkerRelay(
                request, allocation, self.outbox, services.leases, self._on_exit
            )
            if self.hello:
                self.relay.start_worker(self.hello.is_proxy_kernel)
        except Exception as error:
            if not isinstance(error, KCoralError | OSError):
                logs.internal_error()
            self._fail(f"The session could not start: {describe(error)}")
        else:
            gpus = [gpu.index for gpu in allocation.gpus]
            owner = owner_name(request.owner)
            self.log("session opened", owner=owner, name=request.name, gpus=gpus)

    # The client

    def on_packet(self, packet: Packet, payload: Frames) -> None:
        """Take a packet from the client. Repeats are dropped, and so is all once saving begins."""
        is_new = self.outbox.accept(packet, payload)
        if is_new and self.state < State.SAVING:
            self._handle(packet.body, payload)
        elif is_new and isinstance(packet.body, Jupyter):
            self.report_wait("The session is being saved.")
        self.outbox.flush()

    def _transmit(self, packet: Packet, payload: Frames) -> None:
        self.services.connections.send(self.request, packet, payload)

    def _handle(self, body: Body, payload: Frames) -> None:
        relay = self.relay
        scheduler = self.services.scheduler
        match body:
            case packets.Ping(stamp):
                if stamp:
                    self.outbox.send_now(body)
            case packets.Close(how):
                if (how == "keep" and relay) or (how != "release" and self.session_dir.is_reserved):
                    self.hello = None
                    detached = Ended("The session goes on without this notebook.")
                    self.services.connections.disconnect(self.request, detached)
                else:
                    self.end("The session was closed.")
            case packets.Extend(seconds):
                scheduler.extend(self.request, seconds)
            case packets.SetPriority(priority):
                self.set_priority(priority)
            case _ if relay is None:
                pass
            case packets.GetUsage():
                allocation = relay.allocation
                memory = relay.worker.memory() if relay.worker else 0
                left = scheduler.time_left(self.request)
                self.outbox.send(packets.Usage(allocation.gauges(), memory, allocation.host, left))
            case packets.KeepBackups():
                relay.saver.save(Kind.WRITTEN, self.outbox.send)
            case packets.Start():
                relay.start_worker(bool(self.hello and self.hello.is_proxy_kernel))
            case packets.Interrupt():
                self.log("interrupt", quiet=True)
                self.outbox.send_now(packets.Ping())
                relay.interrupt()
            case packets.Kill(reason):
                self.kill_worker(reason)
            case Jupyter("iopub"):
                raise ProtocolError("A client may not publish.")
            case _ if self._must_hold_back(body):
                self._replace_worker(relay, body, payload)
            case _ if isinstance(body, Jupyter | packets.StreamPacket | packets.ShareMemory):
                relay.forward(body, payload)
            case _:
                raise ProtocolError(f"A client may not send {type(body).__name__}.")

    def set_priority(self, priority: int) -> None:
        """Change its priority, both now and for when it is restored."""
        priority = min(priority, self.user.max_priority)
        self.session_dir.resources = replace(self.session_dir.resources, priority=priority)
        self.services.scheduler.set_priority(self.request, priority)

    # The worker

    def _must_hold_back(self, body: Body) -> bool:
        """Whether a packet is part of a request that must first wait for `_replace_worker`."""
        is_call = isinstance(body, packets.Chunk) and body.opens == rpc.CALL
        if is_call or body == Jupyter("shell"):
            return bool(self._held_back) or self._needs_new_worker()
        held = (each.stream for each, _ in self._held_back if isinstance(each, packets.Chunk))
        return isinstance(body, packets.StreamPacket) and body.stream in held

    def _needs_new_worker(self) -> bool:
        """Whether an idle worker has lost its copy, and saving it has not failed."""
        relay = self.relay
        if not (relay and relay.worker) or relay.saver.failures:
            return False
        is_idle = self.state is State.OPEN and not (self.is_busy or self.request.job)
        return is_idle and relay.worker.has_lost_its_copy()

    def _replace_worker(self, relay: WorkerRelay, body: Body, payload: Frames) -> None:
        """Save the session, which its notebook then rejoins. If that fails, the worker goes on."""

        def on_report(report: packets.Saved) -> None:
            requests = self._held_back
            self._held_back = []
            if report.failure:
                relay.warn(f"{_COPY_WAS_DELETED} Run `%kcoral_restart`. {report.failure}")
                for request in requests:
                    relay.forward(*request)
            elif self.state is State.OPEN:
                self.save_and_end(_COPY_WAS_DELETED)

        self._held_back.append((body, payload))
        if len(self._held_back) == 1:
            relay.saver.save(Kind.BACKUP, on_report)

    def _pause_output(self, paused: bool) -> None:
        if self.relay and self.relay.worker:
            self.relay.worker.pause_output(paused)

    def kill_worker(self, reason: str) -> bool:
        """Kill the worker. Returns whether there was one, in which case `_on_exit` follows."""
        if worker := self.relay and self.relay.worker:
            worker.kill(reason)
        return bool(worker)

    def _on_exit(self, reason: str, stack: str) -> None:
        """Report a worker's death, or go on with the ending that was waiting for it."""
        assert self.relay
        self._held_back = []
        if self.state < State.SAVING:
            self.log("worker ended", reason=reason)
            self._save_failure = f"The worker {reason}."
            atomic.remove_drafts(self.session_dir.worker_dir)
            self.relay.report_death(packets.Died(reason, stack, self.session_dir.backup_age))
        else:
            self._save_failure = self._save_failure or f"The worker {reason}."
            self._release()

    # Ending

    def stop_cell(self) -> None:
        """Take the next step of STOPPING: interrupt the cell, in time kill it, and then save."""
        assert self.relay
        now = time.monotonic()
        if self.is_drained:
            self.save_and_end(self.end_message.reason)
        elif now - self._ending_since > _STOP_TIMEOUT:
            self.kill_worker("was killed, as its cell ignored the end of the session")
        elif self.is_busy and now - self._interrupted_at > 10:
            self._interrupted_at = now
            self.relay.warn(f"{self.end_message.reason} The running cell is being interrupted.")
            if self.outbox.silence > AWAY:
                self.relay.send(packets.ClientAway())
            self.relay.interrupt()

    def stop_and_save(self, reason: str, status: Status) -> None:
        """Stop any cell, save, and end."""
        if self.state is State.QUEUED or self.request.job:
            self.end(reason)
        elif self.state is State.OPEN:
            self._begin_ending(State.STOPPING, reason, status)
            self.stop_cell()

    def shut_down(self, reason: str) -> None:
        """Save and end for a stopping server. No cell may be running."""
        if self.state > State.OPEN:
            return
        if self.relay and not (self.request.job or self.services.settings.folder):
            self._is_shutting_down = True
            self.save_and_end(reason)
        else:
            self.end(reason)

    def end(self, reason: str, status: Status = "released") -> None:
        """End without saving the values. Any worker is killed."""
        self._save_failure = reason
        if self.state is not State.ENDING:
            was_served = self.relay or status == "failed"
            self._begin_ending(State.ENDING, reason, status if was_served else "cancelled")
            if not self.kill_worker("was stopped"):
                self._release()

    def _fail(self, reason: str) -> None:
        self.end(reason, "failed")

    def _begin_ending(self, state: State, reason: str, status: Status) -> None:
        """Enter one of the last three states. The first status that it is given stays."""
        self.state = state
        self.end_message = Ended(reason)
        self._ending_since = time.monotonic()
        if self.request.status in ("queued", "active"):
            self.request.status = status

    def save_and_end(self, reason: str, status: Status = "released") -> None:
        """Have the worker save what it can, and end it. The client hears when that is over."""
        assert self.relay

        def on_report(report: packets.Saved) -> None:
            self._left_out = self._save_failure = report.failure
            self._has_new_files = report.has_new_files
            self.kill_worker("has saved")

        self.log("saving")
        self._was_saving = True
        self._begin_ending(State.SAVING, reason, status)
        if self.relay.worker:
            self._save_failure = ""
            self.relay.send(packets.ClientAway())
            self.relay.saver.save(Kind.FINAL, on_report)
        else:
            self._release()

    def _release(self) -> None:
        """With no worker left, give up the allocation, store the folder and tell the server."""
        self.state = State.ENDING
        if self.relay:
            self.relay.allocation.release(not self.request.job, self._finish)
        else:
            self._finish()

    def _finish(self) -> None:
        """Now that the folder is complete, say what was saved, and keep or delete it."""
        services = self.services
        session_dir = self.session_dir
        is_saved = self._was_saving and session_dir.has_values
        missed = []
        problem = ""
        if self._was_saving and self.relay:
            missed = self.outbox.take_missed()
            missed = self.relay.widgets.before(missed, only_if_shown=True) + missed
            problem = self._left_out
        if self._was_saving and not is_saved and self._save_failure:
            problem = f"The session's values were not saved. {self._save_failure}"
            stream = jupyter.Message.new("stream", {"name": "stderr", "text": f"{problem}\n"})
            missed.append(stream.frames())
        reason = self.end_message.reason
        is_routine = self._is_shutting_down and is_saved and not problem
        about_save = is_saved, problem, session_dir.backup_age, is_routine, self._has_new_files
        self.end_message = Ended(reason, *about_save)
        services.backend.forget(session_dir)
        if self.request.job:
            session_dir.discard()
        elif session_dir.server_pid and self.request.is_ready:
            session_dir.status = self.request.status
            session_dir.problem = problem
            services.kept.store(session_dir, missed)
        self.log("session ended", reason=reason, problem=problem)
        services.on_end(self)
