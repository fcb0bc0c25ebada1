"""The ended sessions that can be attached to."""

import contextlib

from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.link.packets import Frames
from kcoral_server import logs, project_store, session_store
from kcoral_server.session_store import SessionDir


class KeptSessions:
    """Stores the folders of sessions that end, and finds them again.

    If a full disk keeps a session's end from being recorded, the end stays in memory until there is
    room.
    """

    def __init__(self) -> None:
        self._unrecorded: dict[str, tuple[SessionDir, list[Frames]]] = {}
        self._sizes: dict[tuple[str, float], int] = {}

    def store(self, session_dir: SessionDir, missed: list[Frames]) -> None:
        """Keep an ended session's folder, with the output that its client `missed`."""
        missed = self._take_unrecorded(session_dir) + missed
        try:
            session_dir.close(missed)
        except (KCoralError, OSError) as error:
            self._unrecorded[session_dir.id] = session_dir, missed
            logs.event("could not record the end", session=session_dir.id, error=str(error))

    def open(self, session_dir: SessionDir) -> list[Frames]:
        """Take a folder into use, be it new or kept. Returns the output that was missed."""
        session_dir.open()
        return session_dir.take_missed() + self._take_unrecorded(session_dir)

    def record_pending(self) -> None:
        """Try again to record the ends that are only in memory."""
        for session_dir, missed in list(self._unrecorded.values()):
            with contextlib.suppress(KCoralError, OSError):
                session_dir.close(missed)
                del self._unrecorded[session_dir.id]

    def newest_first(self, id: str = "*") -> list[SessionDir]:
        self.record_pending()
        in_memory = [each for each, _ in self._unrecorded.values() if id in (each.id, "*")]
        on_disk = [each for each in session_store.ended(id) if each.id not in self._unrecorded]
        return sorted(in_memory + on_disk, key=lambda each: -each.ended)

    def size(self, session_dir: SessionDir) -> int:
        """A session's bytes on disk. They are remembered, as a large folder is slow to measure."""
        key = session_dir.id, session_dir.ended
        if key not in self._sizes:
            self._sizes[key] = project_store.size(session_dir.path)
        return self._sizes[key]

    def _take_unrecorded(self, session_dir: SessionDir) -> list[Frames]:
        return self._unrecorded.pop(session_dir.id, (session_dir, []))[1]
