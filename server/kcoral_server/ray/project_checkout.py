"""Send a project's copy to a node for one session, and take it back."""

import asyncio
import os
import shutil
import threading
from pathlib import Path

from kcoral_jupyter.worker.ipc import run_marks
from kcoral_server import project_store
from kcoral_server.project_store import ProjectDir
from kcoral_server.ray import folders
from kcoral_server.ray.connection import AgentConnection
from kcoral_server.ray.messages import GetFolder

_returning: "set[ProjectCheckout]" = set()
"""Those whose sessions have ended, and whose results are not in the server's copy yet."""
_lock = threading.Lock()
"""Keeps a snapshot from seeing half of a merge. Both run on threads."""


class ProjectCheckout:
    """One session's use of a project's copy on a node. What travels is a snapshot, in `scratch`."""

    def __init__(self, project_dir: ProjectDir, scratch: Path, connection: AgentConnection) -> None:
        self.project_dir = project_dir
        self.scratch = scratch
        self._connection = connection
        self._sent: project_store.Listing | None = None

    async def send(self) -> None:
        """Put the copy on the node, once it has the results of the sessions that have ended."""
        path = self.project_dir.path
        while any(each.project_dir.path == path for each in _returning):
            await asyncio.sleep(0.1)
        listing = await asyncio.to_thread(self._snapshot)
        await folders.put(self._connection, "project", self.scratch)
        self._sent = listing

    def expect_back(self) -> None:
        """Have later sessions wait until `close`. A copy that never arrived has no results."""
        if self._sent is not None:
            _returning.add(self)

    async def take_back(self) -> None:
        if self in _returning:
            await folders.get(self._connection, GetFolder("project"), self.scratch)
            await asyncio.to_thread(self._merge)

    def close(self) -> None:
        _returning.discard(self)

    def _snapshot(self) -> project_store.Listing:
        shutil.rmtree(self.scratch, ignore_errors=True)
        with _lock:
            self.project_dir.open()
            path = self.project_dir.path
            shutil.copytree(path, self.scratch, symlinks=True, copy_function=os.link)
        return project_store.listing(self.scratch)

    def _merge(self) -> None:
        project_dir = self.project_dir
        with _lock:
            has_kept = project_store.merge(self.scratch, project_dir.path, self._sent or {})
            # The record knows nothing of other sessions' files. And the times by which a dead
            # worker's last writes are told from damage do not survive the journey.
            if has_kept or run_marks.running_in(project_dir.record):
                run_marks.vouch(project_dir.record, project_dir.project.prefixes)
