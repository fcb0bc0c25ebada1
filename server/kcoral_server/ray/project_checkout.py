"""Send a project's copy to a node for one session, and take it back."""

import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from kcoral_server import project_store, tasks
from kcoral_server.ipc import run_marks
from kcoral_server.project_store import ProjectDir
from kcoral_server.ray import messages
from kcoral_server.ray.connection import AgentConnection
from kcoral_server.ray.folder_transfer import FolderTransfer

_returning: "set[ProjectCheckout]" = set()
_lock = threading.Lock()


class ProjectCheckout:
    """One session's use of a project's copy on a node. What travels is a snapshot, in `scratch`."""

    def __init__(
        self,
        project_dir: ProjectDir,
        scratch: Path,
        connection: AgentConnection,
        on_failure: Callable[[str], None],
    ) -> None:
        self.transfer = FolderTransfer(scratch, connection, on_failure, messages.PROJECT)
        self._project_dir = project_dir
        self._scratch = scratch
        self._connection = connection
        self._sent: project_store.Listing = {}

    def send(self) -> None:
        """Have the agent fetch the copy, once an earlier session's is back."""
        if any(each._project_dir.path == self._project_dir.path for each in _returning):
            tasks.later(0.1, self.send)
        else:
            opening = messages.OpenProject(self._project_dir.project)
            self.transfer.do(self._snapshot, lambda: self._connection.send(opening))

    def expect_back(self) -> None:
        _returning.add(self)

    def take_back(self, then: Callable[[], None]) -> None:
        self.transfer.pull(lambda: self.transfer.do(self._merge, then))

    def close(self, then: Callable[[], None]) -> None:
        _returning.discard(self)
        self.transfer.do(lambda: shutil.rmtree(self._scratch, ignore_errors=True))
        self.transfer.close(then)

    def _snapshot(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        with _lock:
            self._project_dir.open()
            path = self._project_dir.path
            shutil.copytree(path, self._scratch, symlinks=True, copy_function=os.link)
        self._sent = project_store.listing(self._scratch)

    def _merge(self) -> None:
        project_dir = self._project_dir
        with _lock:
            has_kept = project_store.merge(self._scratch, project_dir.path, self._sent)
            # The record knows nothing of other sessions' files. And the times by which a dead
            # worker's last writes are told from damage do not survive the journey.
            if has_kept or run_marks.running_in(project_dir.record):
                run_marks.vouch(project_dir.record, project_dir.project.prefixes)
