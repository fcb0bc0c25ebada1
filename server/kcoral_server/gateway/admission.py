"""Answer a `Hello`: who gets which session, with what resources."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from kcoral_jupyter.errors import ConnectError
from kcoral_jupyter.link.admin import DEFAULT_PRIORITY, Resources
from kcoral_jupyter.link.packets import Ended, Hello
from kcoral_server.scheduling.scheduler import SlotRequest
from kcoral_server.session_store import SessionDir, other_home_hint
from kcoral_server.sessions.session import Services, Session, State
from kcoral_server.sessions.time_limits import WAS_AWAY
from kcoral_server.tokens import User

_TAKEN = Ended("Another notebook has attached to this session.")


class DetachedJobs(NamedTuple):
    """What the gateway needs for detached jobs. They are an optional part, which it is handed."""

    session_type: type[Session]
    queued: Ended
    """What a client is told once the server has all of a job's inputs."""
    read_log: Callable[[SessionDir, int], bytes]
    read_result: Callable[[SessionDir, int], bytes]


class Admission:
    """Opens, finds and restores sessions for clients.

    `advance` is called to move the queue along once a request has joined it.
    """

    def __init__(self, services: Services, advance: Callable[[], None], jobs: DetachedJobs) -> None:
        self.jobs = jobs
        self.sessions: dict[SlotRequest, Session] = {}
        self.is_open = True
        self._services = services
        self._advance = advance

    def admit(self, hello: Hello, user: User) -> Session | Ended:
        """The session that `hello` is to join, or else the one packet that answers it."""
        for session in self.sessions.values():  # A client that reconnects still has its session.
            is_theirs = session.hello and session.hello.client == hello.client
            if is_theirs and user.may_use(session.request.owner):
                return session
        if hello.resume:
            return self._explain_loss(hello.attach, user)
        if hello.attach:
            session = self._find_or_restore(hello.attach, hello.terms, user)
        else:
            session = self._open(hello, user)
        if user.owner == session.request.owner:  # The operator may have restored it.
            session.user = user
        self._services.connections.disconnect(session.request, _TAKEN)
        session.attach(hello)
        self._advance()
        if hello.only_if_free and session.state is State.QUEUED:
            session.end("The server has no free slot.")
        if session.state is State.ENDING:
            raise ConnectError(session.end_message.reason)
        return session

    def reserve(self, resources: Resources, user: User, name: str) -> Session:
        """Queue a session that holds its slots with no client."""
        session = self._open(Hello(name=name, terms=resources), user)
        session.session_dir.is_reserved = True
        self._advance()
        return session

    def _open(self, hello: Hello, user: User, session_dir: SessionDir | None = None) -> Session:
        """Queue what `hello` asks for: a new session, or the one that is saved in `session_dir`."""
        if not self.is_open:
            raise ConnectError("The server is stopping, and takes no new sessions.")
        is_taken = hello.name and any(each.matches(user.owner, hello.name) for each in self._live())
        if is_taken and not hello.detached:  # Jobs may share a name.
            raise ConnectError(
                f"You already have a session named {hello.name!r}. Rejoin it with --attach, or "
                "choose another --name."
            )
        request = self.make_request(hello.terms, user, session_dir, hello.job)
        if session_dir is None:
            session_dir = self._services.backend.new_session_dir(user.owner, bool(hello.job))
            session_dir.name = hello.name
        request.id = session_dir.id
        request.name = session_dir.name or hello.job
        session_dir.resources = hello.terms
        session_dir.workspace = request.workspace
        session_dir.gpus = request.gpus
        # The last session in this folder may still be saving. `Server._forget` ends the wait.
        request.is_ready = all(each.id != session_dir.id for each in self.sessions)
        self._services.scheduler.submit(request)
        kind = self.jobs.session_type if hello.detached else Session
        self.sessions[request] = kind(self._services, user, session_dir, request)
        return self.sessions[request]

    def make_request(
        self, resources: Resources, user: User, session_dir: SessionDir | None = None, job: str = ""
    ) -> SlotRequest:
        """Fill in a request's defaults, and refuse it if it could never be granted."""
        if (resources.priority or 0) > user.max_priority:
            raise ConnectError(
                f"Priority {resources.priority} is above your token's cap of {user.max_priority}."
            )
        if resources.describes_gpu and resources.gpus == 0:
            raise ConnectError(
                "--gpus 0 makes no sense with --gpu-shape, --gpu-memory or --min-capability."
            )
        # A session that the operator restores stays its owner's.
        others = session_dir if session_dir and session_dir.owner != user.owner else None
        request = SlotRequest(
            others.owner if others else user.owner,
            others.workspace if others else user.workspace,
            1 if resources.gpus is None else resources.gpus,
            resources.shape,
            resources.priority or min(DEFAULT_PRIORITY, user.max_priority),
            resources.duration,
            job,
            memory=resources.memory,
            capability=resources.capability,
        )
        backend = self._services.backend
        settings = self._services.settings
        if settings.is_batch_job:
            request.gpus = sum(device.index is not None for device in backend.devices())
            request.shape = ""
            request.duration = settings.ends_at and max(settings.ends_at - time.time(), 1)
            request.can_extend = False
        elif resources.gpus is None and not resources.describes_gpu:
            backend.check_sandbox(request)  # Or GPUs with no sandbox would pass for no GPUs.
            request.gpus = int(bool(backend.capacity.choices(request)))
        backend.check_sandbox(request)
        self._services.scheduler.check(request)
        return request

    def _find_or_restore(self, id_or_name: str, resources: Resources, user: User) -> Session:
        """The session that `--attach` names. A session that has ended is queued again.

        The request is then for what it had before, except where `resources` says otherwise.
        """
        if session_dir := find(self._live(), id_or_name, user):
            session = self._session_in(session_dir)
            session.log("attached")
            if resources.priority:
                self.make_request(Resources(priority=resources.priority), user)
                session.set_priority(resources.priority)
            if resources.duration:
                self._services.scheduler.extend(session.request, resources.duration)
            return session
        ending = [each.session_dir for each in self.sessions.values() if not each.request.job]
        session_dirs = ending + self.kept()
        if session_dir := find(session_dirs, id_or_name, user):
            if session_dir.job:
                raise ConnectError(f"That is a job. See `kcoral-jupyter logs {session_dir.id}`.")
            priority = min(session_dir.resources.priority or 0, user.max_priority) or None
            before = replace(session_dir.resources, priority=priority)
            return self._open(Hello(terms=before.overridden_by(resources)), user, session_dir)
        own = {each.id: each.name for each in session_dirs if each.owner == user.owner}
        listed = ", ".join([f"{id} ({name})" if name else id for id, name in own.items()][:10])
        advice = f"You have: {listed}." if own else "Connect without --attach to open one."
        settings = self._services.settings
        if settings.is_private and not settings.folder:  # It is at the far end of an ssh.
            advice = f"{other_home_hint()} {advice}"
        raise ConnectError(f"You have no session {id_or_name!r} on this server. {advice}")

    def _live(self) -> list[SessionDir]:
        """The folders of the sessions that can be attached to."""
        live = (each for each in self.sessions.values() if each.state < State.STOPPING)
        return [each.session_dir for each in live if not (each.request.job or each.session_dir.job)]

    def kept(self, id: str = "*") -> list[SessionDir]:
        """The ended sessions, or only the one with this id."""
        return [] if self._services.settings.folder else self._services.kept.newest_first(id)

    def _session_in(self, session_dir: SessionDir) -> Session:
        """The newest session with this folder. The session before may still be being saved."""
        return [each for each in self.sessions.values() if each.session_dir is session_dir][-1]

    def _explain_loss(self, session_id: str, user: User) -> Ended:
        """Tell a client that has reconnected why its session is no longer there for it."""
        if find(self._live(), session_id, user):
            return _TAKEN
        ready = [each.session_dir for each in self.sessions.values() if each.request.is_ready]
        job = find([each for each in ready + self.kept() if each.job], session_id, user)
        return self.jobs.queued if job else explain_end(find(self.kept(), session_id, user))


def explain_end(session_dir: SessionDir | None) -> Ended:
    """For a notebook that was away, how its session ended, from any folder that it has left."""
    gone = "The session is gone: the server has ended it, or was restarted."
    if not session_dir:
        return Ended(gone)
    was_saved = session_dir.was_saved
    reason = WAS_AWAY if was_saved else gone
    return Ended(reason, was_saved, session_dir.problem, session_dir.backup_age)


def find(session_dirs: Iterable[SessionDir], id_or_name: str, user: User) -> SessionDir | None:
    """Find a user's own session by id or by name. The operator also finds anyone's by id."""
    for session_dir in session_dirs:
        is_its_id = user.may_use(session_dir.owner) and id_or_name.casefold() == session_dir.id
        if is_its_id or session_dir.matches(user.owner, id_or_name):
            return session_dir
    return None
