"""The one place where this machine's sessions get their workers."""

import sys
from collections.abc import Callable
from typing import TypeVar

from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.link.project import Project
from kcoral_server import logs, session_store, tasks
from kcoral_server.runner.events import WorkerEvents
from kcoral_server.runner.process import WorkerProcess
from kcoral_server.runner.spares import ForkServer, Spare, WarmWorker
from kcoral_server.runner.spec_factory import SpecFactory
from kcoral_server.session_store import SessionDir

_S = TypeVar("_S", bound=Spare)
_LIFETIME = 4 * 3600
_HEAD_START = 0.5  # For the session that has just opened, before its successor takes a core.


class WorkerPool:
    """Gives a session a spare worker if its owner has one that fits, and otherwise a new one.

    The `limit` owners who connected last each have a warm worker. As many may have a fork server.
    """

    def __init__(self, specs: SpecFactory, limit: int) -> None:
        self._specs = specs
        self._limit = limit
        # These two are by owner, oldest first.
        self._warm: dict[str, WarmWorker] = {}
        self._fork_servers: dict[str, ForkServer] = {}
        self._promised: dict[str, WarmWorker] = {}
        """By the id of the session that has taken the folder, and has not asked for a worker."""
        self._last_projects: dict[str, Project | None] = {}

    def new_session_dir(self, owner: str, is_job: bool) -> SessionDir:
        """A new folder, or that of `owner`'s warm worker, which is then kept for the session."""
        if owner not in self._warm or (is_job and self._can_fork(owner)):
            return session_store.new(owner)
        warm = self._warm.pop(owner)
        self._promised[warm.session_dir.id] = warm
        return warm.session_dir

    def start(self, session_dir: SessionDir, events: WorkerEvents, is_job: bool) -> WorkerProcess:
        owner = session_dir.owner
        worker = None
        if not is_job:
            self._last_projects[owner] = session_dir.project
        elif session_dir.id not in self._promised and self._can_fork(owner):
            worker = self._fork_servers[owner].take(self._specs.spec(session_dir, None))
            if not worker:
                self._fork_servers.pop(owner).close()
        if not worker:
            tasks.later(_HEAD_START, self._replenish, owner, is_job)
            worker = self._take_promised(session_dir, is_job)
        if not worker:
            return WorkerProcess(self._specs.spec(session_dir, session_dir.project_dir), events)
        worker.events = events
        return worker

    def forget(self, session_dir: SessionDir) -> None:
        """Kill any warm worker that was kept for this session. The folder is the session's."""
        if warm := self._promised.pop(session_dir.id, None):
            warm.worker.kill("")

    def close(self) -> None:
        self._limit = 0
        for spares in (self._warm, self._fork_servers):
            while spares:
                spares.popitem()[1].close()

    def _can_fork(self, owner: str) -> bool:
        return owner in self._fork_servers and self._fork_servers[owner].is_free

    def _take_promised(self, session_dir: SessionDir, is_job: bool) -> WorkerProcess | None:
        if (warm := self._promised.get(session_dir.id)) and warm.is_current:
            has_copy = warm.project == session_dir.project and not warm.worker.has_lost_its_copy()
            if is_job or has_copy:
                return self._promised.pop(session_dir.id).worker
        self.forget(session_dir)
        return None

    def _replenish(self, owner: str, is_job: bool) -> None:
        """Start the spares for `owner`'s next session."""
        specs = self._specs
        project = self._last_projects.get(owner)
        if is_job and sys.platform == "linux":  # macOS cannot fork after torch is imported.
            _add(self._fork_servers, self._limit, owner, lambda: ForkServer(specs, owner))
        room = self._limit - len(self._promised)
        _add(self._warm, room, owner, lambda: WarmWorker(specs, owner, project))


def _add(spares: dict[str, _S], room: int, owner: str, start: Callable[[], _S]) -> None:
    """See that `owner` has one of the `spares`. Beyond `room` of them, the oldest makes way."""

    def expire() -> None:
        if spares.get(owner) is spare:
            spares.pop(owner).close()

    if owner in spares and spares[owner].worker.is_ending:
        spares.pop(owner).close()
    if owner in spares or room <= 0:
        return
    if len(spares) >= room:
        spares.pop(next(iter(spares))).close()
    try:
        spare = start()
    except (KCoralError, OSError) as error:
        logs.event("could not start a worker ahead", error=str(error))
    else:
        spares[owner] = spare
        tasks.later(_LIFETIME, expire)
