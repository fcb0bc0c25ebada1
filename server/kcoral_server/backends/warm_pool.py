"""Workers started ahead, with torch imported: one each for the users who connected last."""

import contextlib
import sys

from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.wire.project import Project
from kcoral_server import logs, session_store, tasks
from kcoral_server.backends.job_forks import JobForks
from kcoral_server.backends.unclaimed import UnclaimedEvents
from kcoral_server.runner.events import WorkerEvents
from kcoral_server.runner.launcher import WorkerSpawner, packages_stamp
from kcoral_server.runner.process import WorkerProcess
from kcoral_server.session_store import SessionDir

_LIFETIME = 4 * 3600
_HEAD_START = 0.5  # For the session that has just opened, before its successor takes a core.


class _WarmWorker(UnclaimedEvents):
    """A worker that is started before its session.

    A sandbox is fixed at its start, so this already has the folder of the session to come, and the
    project of the last one.
    """

    def __init__(self, spawner: WorkerSpawner, owner: str, project: Project | None) -> None:
        super().__init__()
        self.project = project
        self.session_dir = session_store.new(owner)
        self.session_dir.project = project
        self.session_dir.open()
        self.worker = spawner.start(self.session_dir, self.session_dir.project_dir, self, warm=True)
        self.session_dir.project = None
        self.packages = packages_stamp(owner)

    def claim(self, session: WorkerEvents) -> WorkerProcess:
        """Give the worker to a session, which gets its events from now on."""
        self.session = session
        return self.worker


class WarmPool:
    """Starts sessions' workers, and keeps up to `limit` more started ahead.

    As many owners may have a fork server, which starts their jobs' workers.
    """

    def __init__(self, spawner: WorkerSpawner, limit: int) -> None:
        self._spawner = spawner
        self._limit = limit
        self._idle: dict[str, _WarmWorker] = {}
        """By owner."""
        self._promised: dict[str, _WarmWorker] = {}
        """By the id of the session that has its folder, and has not started it yet."""
        self._last_projects: dict[str, Project | None] = {}
        self._forks: dict[str, JobForks] = {}

    def new_session_dir(self, owner: str, is_job: bool) -> SessionDir:
        """A new folder, or that of `owner`'s warm worker, which is then kept for the session."""
        if is_job and owner in self._forks and self._forks[owner].is_free:
            return session_store.new(owner)
        if warm := self._idle.pop(owner, None):
            self._promised[warm.session_dir.id] = warm
        return warm.session_dir if warm else session_store.new(owner)

    def start(self, session_dir: SessionDir, events: WorkerEvents, is_job: bool) -> WorkerProcess:
        """Give a session its warm worker if that is still good, and otherwise a new one."""
        if (
            is_job
            and session_dir.id not in self._promised
            and (forked := self._fork(session_dir, events))
        ):
            return forked
        if is_job and self._limit and sys.platform == "linux":  # macOS cannot fork after torch.
            tasks.later(_HEAD_START, lambda: self._prepare_forks(session_dir.owner))
        if not is_job:
            self._last_projects[session_dir.owner] = session_dir.project
        if self._limit:
            tasks.later(_HEAD_START, lambda: self._prepare(session_dir.owner))
        warm = self._promised.get(session_dir.id)
        is_current = warm and warm.is_alive and warm.packages == packages_stamp(session_dir.owner)
        has_project = warm and warm.project == session_dir.project
        if (
            warm
            and is_current
            and (is_job or (has_project and not warm.worker.has_lost_its_copy()))
        ):
            return self._promised.pop(session_dir.id).claim(events)
        self.forget(session_dir)  # After `%pip`, it may hold outdated modules.
        return self._spawner.start(session_dir, session_dir.project_dir, events)

    def forget(self, session_dir: SessionDir) -> None:
        """Kill any warm worker that was kept for this session."""
        if warm := self._promised.pop(session_dir.id, None):
            warm.worker.kill("")

    def close(self) -> None:
        self._limit = 0
        for warm in list(self._idle.values()):
            self._drop(warm)
        for forks in list(self._forks.values()):
            self._drop_forks(forks)

    def _fork(self, session_dir: SessionDir, events: WorkerEvents) -> WorkerProcess | None:
        """A job's worker from its owner's fork server, if that is free and still good."""
        forks = self._forks.get(session_dir.owner)
        if not (forks and forks.is_free):
            return None
        with contextlib.suppress(OSError):
            if forks.suits(self._spawner.spec(session_dir, None)):
                return forks.take(events)
        self._drop_forks(forks)
        return None

    def _prepare_forks(self, owner: str) -> None:
        """Start a fork server for `owner`. If there are too many, the oldest makes way."""
        if not self._limit or (owner in self._forks and self._forks[owner].is_alive):
            return
        if owner in self._forks or len(self._forks) >= self._limit:
            self._drop_forks(self._forks.get(owner) or next(iter(self._forks.values())))
        try:
            forks = self._forks[owner] = JobForks(self._spawner, owner)
        except (KCoralError, OSError) as error:
            logs.event("could not start a fork server", error=str(error))
        else:
            tasks.later(_LIFETIME, lambda: self._drop_forks(forks))

    def _drop_forks(self, forks: JobForks) -> None:
        if self._forks.get(forks.owner) is forks:
            del self._forks[forks.owner]
            forks.close()

    def _prepare(self, owner: str) -> None:
        """Start a warm worker for `owner`. If the pool is full, the oldest idle one makes way."""
        if owner in self._idle or len(self._promised) >= self._limit:
            return
        if len(self._idle) + len(self._promised) >= self._limit:
            self._drop(next(iter(self._idle.values())))
        try:
            warm = self._idle[owner] = _WarmWorker(
                self._spawner, owner, self._last_projects.get(owner)
            )
        except (KCoralError, OSError) as error:
            logs.event("could not start a worker ahead", error=str(error))
        else:
            tasks.later(_LIFETIME, lambda: self._drop(warm))

    def _drop(self, warm: _WarmWorker) -> None:
        """Kill a warm worker and delete its folder, unless a session has been given them."""
        if self._idle.get(warm.session_dir.owner) is warm:
            del self._idle[warm.session_dir.owner]
            warm.worker.kill("")
            warm.session_dir.discard()
