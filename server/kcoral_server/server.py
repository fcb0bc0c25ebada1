"""Put the server's parts together, move the queue along, and stop when told to.

All of this runs on the event loop's thread (see `tasks`), but for the pruning of old folders.
"""

import asyncio
import math
import signal
import threading
import time
from collections.abc import Callable

import zmq

from kcoral_jupyter import formatting
from kcoral_server import logs, pruning, tasks
from kcoral_server.backends.base import Backend
from kcoral_server.backends.local import LocalBackend
from kcoral_server.gateway.admission import Admission, DetachedJobs
from kcoral_server.gateway.listener import Listener
from kcoral_server.kept_sessions import KeptSessions
from kcoral_server.message_socket import MessageSocket
from kcoral_server.scheduling.leases import Leases
from kcoral_server.scheduling.scheduler import Scheduler, SlotRequest
from kcoral_server.session_store import SessionDir
from kcoral_server.sessions import job_files, time_limits
from kcoral_server.sessions.connections import Connections
from kcoral_server.sessions.detached_job import QUEUED, DetachedJob
from kcoral_server.sessions.session import Services, Session
from kcoral_server.sessions.usage import UsageLedger
from kcoral_server.settings import Settings
from kcoral_server.tokens import owner_name

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
_TICK = 0.25
_CLOSE_DELAY = 0.1  # A socket that closes with unread input resets, and takes its output with it.
_LAST_READS = 3
_STOPPED = "The server was stopped."
_GAVE_WAY = "The session was idle, and gave its slot to a request that was waiting."


class Server:
    """Serves sessions at a ZeroMQ endpoint.

    `should_stop` is asked at every tick, and `on_activation` is told of each request that gets its
    slot.
    """

    def __init__(
        self,
        endpoint: str,
        settings: Settings,
        backend: Backend | None = None,
        *,
        should_stop: Callable[["Server"], bool] = lambda server: False,
        on_activation: Callable[[SlotRequest], None] = lambda request: None,
    ) -> None:
        self._settings = settings
        self._should_stop = should_stop
        self._on_activation = on_activation
        self._leases = Leases()
        self._kept = KeptSessions()
        self._usage = UsageLedger(time.monotonic())
        self._starts: tuple[object, dict[SlotRequest, float]] = None, {}
        self._stopped = asyncio.Event()
        self.backend = backend or LocalBackend(settings)
        self.scheduler = Scheduler(
            self.backend.capacity,
            time.monotonic,
            dict(settings.quotas),
            settings.max_queued,
            settings.max_slots or math.inf,
        )
        socket = MessageSocket.open(zmq.ROUTER, lambda frames: self.listener.receive(frames))
        self.connections = Connections(socket)
        self.last_tick = time.monotonic()
        services = Services(
            settings, self.backend, self.scheduler, self._leases, self.connections,
            self._kept, self._usage, on_end=self._forget,
        )  # fmt: skip
        jobs = DetachedJobs(DetachedJob, QUEUED, job_files.read_log, job_files.read_result)
        self.admission = Admission(services, self._advance, jobs)
        self.sessions = self.admission.sessions
        self.listener: Listener = Listener(endpoint, services, self.admission)

    async def run(self) -> None:
        """Serve until a signal or `stop`, and until every session has then ended."""
        loop = asyncio.get_running_loop()
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, self.stop)
        tasks.repeat(_TICK, self._tick)
        if not self._settings.folder:
            tasks.repeat(min(600, max(self._settings.keep_for / 2, 1)), self._prune)
        logs.event("started", quiet=True, endpoint=self.listener.endpoint)
        await self._stopped.wait()
        self._usage.write()
        self.backend.close()
        self.connections.socket.close()
        logs.event("stopped")
        # A closing loop shuts its wake-up pipe first, and a late signal would print a traceback.
        for number in _STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, lambda *_: None)

    def stop(self, *, now: bool = False) -> None:
        """Take no new sessions, and save and end those that there are.

        Running cells may finish first. With `now`, or at the second call, nothing is saved.
        """
        now = now or not self.admission.is_open
        if not now:
            self._advance()  # A job that was just taken, and has a free slot, is not cancelled.
        self.admission.is_open = False
        for session in list(self.sessions.values()):
            if now:
                session.end(_STOPPED)
            elif not session.is_busy:
                session.shut_down(_STOPPED)
            else:
                owner = owner_name(session.request.owner)
                session.log("waiting for a running cell; signal again to stop now", owner=owner)
        self._stop_if_done()

    def _advance(self) -> None:
        """Activate the queued sessions that can start, and tell the others why they wait."""
        scheduler = self.scheduler
        if not (scheduler.queued and self.admission.is_open):
            return
        for request in scheduler.step():
            self._on_activation(request)
            self.sessions[request].activate()
        starts = self._foreseen_starts()
        for request, place in scheduler.places().items():
            if not request.is_ready:
                until = "the session has been saved"
            elif request.is_over_cap:
                until = f"you are under your limit of {self._settings.max_slots} slots"
            elif request.is_over_quota:
                until = f"the workspace {request.workspace} is under its quota"
            else:
                until = "a slot that fits is ready"
            minutes = math.ceil((starts.get(request, 0) - time.monotonic()) / 60)
            wait = f" It may take {formatting.duration(60 * minutes)}." if minutes > 0 else ""
            reason = f"Queued in place {place}, until {until}.{wait} Interrupt to stop waiting."
            self.sessions[request].report_wait(reason)

    def _foreseen_starts(self) -> dict[SlotRequest, float]:
        """`Scheduler.starts`, which is worked out again only when a request has changed."""
        requests = (*self.scheduler.active, *self.scheduler.queued)
        state = [(each, each.status, each.duration, each.is_ready) for each in requests]
        if state != self._starts[0]:
            self._starts = state, self.scheduler.starts()
        return self._starts[1]

    def _evict(self, idle_for: float) -> None:
        """Have the sessions that were idle longest give way, if that lets a waiting one start."""
        idle = {request: each.idle_for for request, each in self.sessions.items()}
        candidates = [request for request, seconds in idle.items() if seconds > idle_for]
        candidates.sort(key=idle.__getitem__, reverse=True)
        if candidates:  # Otherwise spare the scheduler its trial runs.
            for request in self.scheduler.to_evict(candidates):
                time_limits.end_unused(self.sessions[request], _GAVE_WAY)

    def _forget(self, session: Session) -> None:
        """Drop a session that has ended, and let any request that waits for its folder start."""
        del self.sessions[session.request]
        self._count_usage()
        self.scheduler.finish(session.request)
        self.connections.disconnect(session.request, session.end_message)
        if session.request.is_ready:
            for request in self.scheduler.queued:
                request.is_ready |= request.id == session.request.id
        tasks.later(0, self._advance)
        self._stop_if_done()

    def _stop_if_done(self) -> None:
        """Stop once no session is left. Whoever follows a job first gets to hear how it ended."""
        if not (self.admission.is_open or self.sessions):
            is_followed = time.monotonic() - self.listener.admin_requests.followed_at < _LAST_READS
            tasks.later(_LAST_READS if is_followed else _CLOSE_DELAY, self._stopped.set)

    def _tick(self) -> None:
        """Do all that depends on the time, a few times a second."""
        self.last_tick = time.monotonic()
        logs.flush()
        self._leases.step(self.last_tick)
        for session in list(self.sessions.values()):
            time_limits.enforce(session)
            session.outbox.tick()
            if self._settings.is_private and not self._settings.folder:
                session.session_dir.show_presence()  # To other machines that share this home.
            if not self.admission.is_open and session.is_drained:
                session.shut_down(_STOPPED)
        self._count_usage()
        self._advance()
        if self._settings.evict_idle is not None and self.scheduler.queued:
            self._evict(self._settings.evict_idle)
        if self._should_stop(self):
            self.stop(now=True)

    def _count_usage(self) -> None:
        if not self._settings.folder:
            self._usage.count(self.scheduler.active, time.monotonic())

    def _prune(self) -> None:
        """Delete the ended sessions that are past the limits."""
        settings = self._settings

        def is_wanted(session_dir: SessionDir) -> bool:
            return any(request.id == session_dir.id for request in list(self.sessions))

        self._kept.record_pending()
        args = settings.keep_for, settings.keep_bytes, is_wanted
        threading.Thread(target=pruning.prune, args=args, daemon=True).start()  # Measuring is slow.
