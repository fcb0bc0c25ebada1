"""Open, find and end sessions, and stop when told to."""

import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Callable

from kcoral_jupyter.errors import ConnectError
from kcoral_jupyter.wire import errands, packets
from kcoral_jupyter.wire.environment import Environment
from kcoral_server import archive, devices, logs
from kcoral_server.gate import Gate
from kcoral_server.loop import Loop
from kcoral_server.machine import Machine
from kcoral_server.session import SAVED, Session, State
from kcoral_server.settings import Settings
from kcoral_server.tenancy import Landlord
from kcoral_server.tokens import Holder, Keyring

_TICK = 0.25
_STOPPED = "The server was stopped."


class Server:
    def __init__(self, endpoint: str, settings: Settings) -> None:
        gpus, self.remark = devices.choose(settings.device, settings.gpus)
        self.slots = devices.Slots(gpus, settings.workers_per_gpu, settings.num_workers)
        self.sessions: list[Session] = []
        self.loop = Loop()
        self.machine = Machine(self.loop, settings)
        self.is_unwanted: Callable[[], bool] = lambda: False
        self._landlord, self._started, self._instance = Landlord(), time.time(), uuid.uuid4().hex
        self._settings = settings
        self._stopping = False
        self.gate = Gate(self.loop, endpoint, None if settings.folder else Keyring(), self)

    def run(self) -> None:
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        self.loop.watch(woken, lambda: self.stop(now=len(os.read(woken, 64)) > 1))
        self._tick()
        if not self._settings.folder:
            self._prune()
        logs.event("started", quiet=True, endpoint=self.gate.endpoint)
        self.loop.run()
        self.machine.close()
        self.loop.close()
        logs.flush()
        logs.event("stopped")

    def stop(self, *, now: bool = False) -> None:
        """Let running cells finish, unless this is the second time of asking."""
        now, self._stopping = now or self._stopping, True
        for session in list(self.sessions):
            if now:
                session.end(_STOPPED)
            elif not session.is_busy:
                session.wind_up(_STOPPED, was_busy=False)
            else:
                session.log(
                    "waiting for a running cell; signal again to stop now",
                    owner=session.holder.name,
                )
        self.loop.running = bool(self.sessions)

    def admit(
        self, hello: packets.Hello, holder: Holder
    ) -> Session | packets.Ended | packets.Welcome:
        if hello.errand:
            devices, active = self.slots.describe(), len(self.sessions)
            report = errands.Report(
                self._instance, self._started, Environment.here(), devices, active, 0
            )
            return packets.Welcome(report=report)
        own = [each for each in self.sessions if each.holder.name == holder.name]
        for session in own:
            if session.client == hello.client:
                return session
        if hello.resume:
            return self._what_became_of(hello.attach, holder)
        if self._stopping:
            raise ConnectError("The server is stopping, and takes no new sessions.")
        live = [each for each in own if each.state is not State.ENDING]
        if hello.attach:
            session = self._attach(hello, holder, live)
        elif hello.name and any(each.shelf.answers_to(holder.name, hello.name) for each in live):
            raise ConnectError(
                f"You already have a session named {hello.name!r}. Rejoin it with --attach, or "
                "choose another --name."
            )
        else:
            session = self._open(hello, holder, None)
        session.client = hello.client
        return session

    def welcome(self, session: Session) -> packets.Welcome:
        return packets.Welcome(
            session.shelf.id,
            session.shelf.name,
            socket.gethostname(),
            [str(gpu) for gpu in session.tenant.gpus],
            self.remark,
            session.is_busy,
        )

    def _what_became_of(self, session_id: str, holder: Holder) -> packets.Ended:
        if any(each.shelf.answers_to(holder.name, session_id) for each in self.sessions):
            return packets.Ended("Another notebook has attached to this session.")
        for shelf in archive.ended():
            if shelf.answers_to(holder.name, session_id) and shelf.was_saved:
                return SAVED
        return packets.Ended("The session is gone: the server has ended it, or was restarted.")

    def _attach(self, hello: packets.Hello, holder: Holder, live: list[Session]) -> Session:
        for session in live:
            if not session.shelf.answers_to(holder.name, hello.attach):
                continue
            if session.state is State.SAVING:
                raise ConnectError("That session is being saved. Try again in a moment.")
            self.gate.part(session, packets.Ended("Another notebook has attached to this session."))
            session.change_client()
            session.log("attached")
            return session
        kept = [] if self._settings.folder else archive.ended()
        shelves = [each for each in kept if each.owner == holder.name]
        for shelf in shelves:
            if shelf.answers_to(holder.name, hello.attach):
                session = self._open(hello, holder, shelf)
                session.change_client(shelf.take_missed())
                return session
        known = [each.shelf for each in live] + shelves
        listed = ", ".join(
            f"{each.id} ({each.name})" if each.name else each.id for each in known[:10]
        )
        raise ConnectError(
            f"You have no session {hello.attach!r} on this server. "
            + (f"You have: {listed}." if known else "Connect without --attach to open one.")
        )

    def _open(self, hello: packets.Hello, holder: Holder, shelf: archive.Shelf | None) -> Session:
        gpus = self.slots.for_job(hello.gpus) if hello.job else self.slots.take(hello.gpus)
        try:
            if shelf is None:
                shelf = self.machine.new_shelf(holder.name)
                shelf.name = hello.name
            if hello.job or not self._settings.folder:
                shelf.open()
            session = Session(
                self.loop,
                self._settings,
                holder,
                shelf,
                self.machine,
                self._landlord,
                gpus,
                hello,
                self._forget,
            )
        except BaseException:
            if not hello.job:
                self.slots.give_back(gpus)
            raise
        self.sessions.append(session)
        session.log(
            "session opened", owner=holder.name, name=shelf.name, gpus=[g.index for g in gpus]
        )
        return session

    def _forget(self, session: Session) -> None:
        self.sessions.remove(session)
        if not session.job:
            self.slots.give_back(session.slot)
        self.gate.part(session)
        if self._stopping and not self.sessions:
            self.loop.running = False

    def _tick(self) -> None:
        self.loop.later(_TICK, self._tick)
        logs.flush()
        self._landlord.step()
        for session in list(self.sessions):
            session.tick()
            if self._stopping and session.is_settled:
                session.wind_up(_STOPPED, was_busy=True)
        if self.is_unwanted():
            self.stop(now=True)

    def _prune(self) -> None:
        def prune() -> None:
            for shelf in archive.prune(self._settings.keep_for, self._settings.keep_bytes):
                logs.event("deleted", quiet=True, session=shelf.id)

        self.loop.later(min(600, max(self._settings.keep_for / 2, 1)), self._prune)
        threading.Thread(target=prune, daemon=True).start()  # A large folder takes long.
