"""Answer the requests that open no session: what there is, who may see it, and who may end it."""

import math
import time
import uuid

from kcoral_jupyter.errors import ConnectError
from kcoral_jupyter.link import admin
from kcoral_jupyter.link.admin import DEFAULT_PRIORITY
from kcoral_jupyter.link.environment import Environment
from kcoral_server.gateway.admission import Admission, find
from kcoral_server.scheduling.scheduler import SlotRequest
from kcoral_server.session_store import SessionDir
from kcoral_server.sessions.session import Services, Session, State
from kcoral_server.tokens import User, local_time, owner_name


class AdminRequests:
    """Carries out what `kcoral-jupyter sessions`, `release`, `logs` and the like ask."""

    def __init__(self, services: Services, admission: Admission) -> None:
        self._services = services
        self._admission = admission
        self._environment = Environment.here()
        self._instance = uuid.uuid4().hex
        self._started = time.time()
        self.followed_at = -math.inf
        """When someone last read of a job, and had reason to ask again."""

    def answer(
        self, admin_request: admin.AdminRequest, user: User
    ) -> tuple[admin.ServerInfo, bytes]:
        """Carry out a request. Returns the answer, and any bytes of a job's log or result."""
        scheduler = self._services.scheduler
        requests = []
        kept = {}
        usage = []
        data = b""
        match admin_request:
            case admin.Reserve(name, resources):
                requests = [self._admission.reserve(resources, user, name).request]
            case admin.Validate(resources):
                self._admission.make_request(resources, user)
            case admin.Release(id_or_name):
                requests = [self._release(id_or_name, user)]
            case admin.Prioritise(id_or_name, priority):
                session = self._own(id_or_name, user)
                self._admission.make_request(admin.Resources(priority=priority), user)
                session.set_priority(priority)
                requests = [session.request]
            case admin.ListUsage():
                usage = [
                    row for row in self._services.usage.totals() if user.may_see(row.workspace)
                ]
            case admin.ReadJob(id_or_name):
                folder, request = self._job(id_or_name, user)
                requests = [request]
                kept = {folder.id: folder}
                is_live = request in self._admission.sessions
                if admin_request.part == "log":
                    data = self._admission.jobs.read_log(folder, admin_request.offset)
                elif not is_live:
                    data = self._admission.jobs.read_result(folder, admin_request.offset)
                if data or is_live:
                    self.followed_at = time.monotonic()
            case admin.ListSessions():
                kept = {
                    each.id: each for each in self._admission.kept() if user.may_see(each.workspace)
                }
                requests = self._visible_to(user)
                listed = {request.id for request in requests}
                requests += [_as_request(each) for each in kept.values() if each.id not in listed]
        places = scheduler.places()
        starts = scheduler.starts() if places.keys() & requests else {}
        described = [
            self._session_info(each, places.get(each), starts.get(each), kept.get(each.id))
            for each in requests
        ]
        info = admin.ServerInfo(
            self._instance,
            self._started,
            self._environment,
            self._services.backend.devices(),
            len(scheduler.active),
            len(scheduler.queued),
            described,
            usage,
        )
        return info, data

    def _job(self, id_or_name: str, user: User) -> tuple[SessionDir, SlotRequest]:
        """A user's detached job, running or kept. Of several with one name, the newest."""
        live = {each.session_dir.id: each for each in self._admission.sessions.values()}
        folders = [each.session_dir for each in reversed(live.values())]
        folder = find((each for each in folders if each.job), id_or_name, user)
        if not folder:  # A fetch asks many times, by id, so that is tried without reading all.
            is_id = id_or_name.isalnum()
            stored = self._admission.kept(id_or_name) if is_id else []
            folder = find((e for e in stored or self._admission.kept() if e.job), id_or_name, user)
        if not folder:
            raise ConnectError(f"You have no job {id_or_name!r}. See `kcoral-jupyter sessions`.")
        return folder, live[folder.id].request if folder.id in live else _as_request(folder)

    def _release(self, id_or_name: str, user: User) -> SlotRequest:
        """Save and end a session, for `kcoral-jupyter release`."""
        session = self._own(id_or_name, user)
        who = "its owner" if user.owner == session.request.owner else "the operator"
        session.session_dir.is_reserved = False
        session.stop_and_save(f"The session was released by {who}.", "released")
        return session.request

    def _own(self, id_or_name: str, user: User) -> Session:
        """A session that is queued or open, and that the user may change."""
        live = (each for each in self._admission.sessions.values() if each.state < State.STOPPING)
        found = [each for each in live if find([each.session_dir], id_or_name, user)]
        if len(found) > 1:
            ids = ", ".join(each.session_dir.id for each in found)
            raise ConnectError(f"Several are named {id_or_name!r}. Give one of their ids: {ids}.")
        if found:
            return found[0]
        for request in self._visible_to(user):
            name = request.name.casefold() if request.owner == user.owner else None
            if id_or_name.casefold() in (request.id, name):
                if user.may_use(request.owner):
                    raise ConnectError(
                        f"Session {request.id} has ended already: it was {request.status}."
                    )
                owner = owner_name(request.owner)
                raise ConnectError(f"Session {request.id} is {owner}'s, and not yours.")
        raise ConnectError(f"You have no session {id_or_name!r}. See `kcoral-jupyter sessions`.")

    def _visible_to(self, user: User) -> list[SlotRequest]:
        return [r for r in self._services.scheduler.all_requests() if user.may_see(r.workspace)]

    def _session_info(
        self, request: SlotRequest, place: int | None, start: float | None, kept: SessionDir | None
    ) -> admin.SessionInfo:
        session = self._admission.sessions.get(request)
        allocation = session.relay.allocation if session and session.relay else None
        since = local_time(time.time() - time.monotonic() + request.submitted)
        folder = session.session_dir if session else kept
        kept = None if session else kept
        left = self._services.scheduler.time_left(request) if request.status == "active" else None
        return admin.SessionInfo(
            request.id, request.name, owner_name(request.owner), request.workspace,
            request.priority, request.status, request.gpus, request.shape, since,
            place, left, allocation.host if allocation else None,
            [gpu.index for gpu in allocation.gpus] if allocation else [],
            self._services.kept.size(kept) if kept else None,
            local_time(kept.ended + self._services.settings.keep_for) if kept else None,
            None if start is None else max(start - time.monotonic(), 0),
            folder.job if folder else None,
        )  # fmt: skip


def _as_request(kept: SessionDir) -> SlotRequest:
    """A stand-in for the request of a session that the scheduler does not remember."""
    terms = kept.resources
    return SlotRequest(
        kept.owner, kept.workspace, kept.gpus or terms.gpus or 0, terms.shape,
        terms.priority or DEFAULT_PRIORITY, id=kept.id, name=kept.name, status=kept.status,
        submitted=time.monotonic() - time.time() + kept.ended,
    )  # fmt: skip
