"""Workers for one owner's jobs, forked from a process that has imported torch already.

A fork cannot be given a sandbox of its own. So jobs take turns in the fork server's, each in a new
folder, and only for as long as none has left anything behind that the next could find.
"""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from kcoral_server import session_store
from kcoral_server.backends.unclaimed import UnclaimedEvents
from kcoral_server.runner.events import WorkerEvents
from kcoral_server.runner.fork_client import ForkClient
from kcoral_server.runner.launcher import WorkerSpawner, packages_stamp
from kcoral_server.runner.process import WorkerProcess
from kcoral_server.runner.spec import WorkerSpec


class _ForkedWorker(UnclaimedEvents):
    """A worker that is forked before its job. Its folder goes when it does."""

    def __init__(
        self, spec: WorkerSpec, client: ForkClient, after_exit: Callable[[], None]
    ) -> None:
        super().__init__()
        self._after_exit = after_exit
        self.folder = Path(tempfile.mkdtemp(dir=spec.folder))
        own = dataclasses.replace(spec, folder=self.folder, state_dir=None)
        self.worker = WorkerProcess(own, self, client.start_keeper)

    def on_exit(self, reason: str, stack: str) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        super().on_exit(reason, stack)
        self._after_exit()


class JobForks:
    """An owner's fork server, and the worker that it has forked for the next job."""

    def __init__(self, spawner: WorkerSpawner, owner: str) -> None:
        self.owner = owner
        self._session_dir = session_store.new(owner)
        self._session_dir.open()
        # A job may write in this folder, but cannot put a link for the server in its place.
        self._spec = dataclasses.replace(
            spawner.spec(self._session_dir, None), state_dir=self._session_dir.files
        )
        self._client = ForkClient(self._spec)
        self._packages = packages_stamp(owner)
        self._is_closed = False
        self._last: _ForkedWorker | None = None
        self._next = self._fork()

    @property
    def is_alive(self) -> bool:
        return self._next.is_alive

    @property
    def is_free(self) -> bool:
        """Whether the imports are done, and no job is running."""
        return self._client.is_ready and (not self._last or self._last.worker.is_ending)

    def suits(self, spec: WorkerSpec) -> bool:
        """Whether the next worker is as good as a new one that is started with `spec`."""
        is_current = self._packages == packages_stamp(self.owner) and self._client.is_as_new
        own = {each.folder for each in (self._last, self._next) if each}
        is_current &= own.issuperset(self._spec.folder.iterdir())
        return self.is_alive and is_current and spec.hides_devices == self._spec.hides_devices

    def take(self, job: WorkerEvents) -> WorkerProcess:
        """Give the next worker to a job, and fork its successor."""
        self._last, self._next = self._next, self._fork()
        self._last.session = job
        return self._last.worker

    def close(self) -> None:
        """End the fork server. A job that is running goes on."""
        self._is_closed = True
        self._next.worker.kill("")
        self._client.close()
        self._clean_up()

    def _fork(self) -> _ForkedWorker:
        return _ForkedWorker(self._spec, self._client, self._clean_up)

    def _clean_up(self) -> None:
        if self._is_closed and (not self._last or self._last.worker.is_ending):
            self._session_dir.discard()
