"""Sessions' folders on disk, which outlast the sessions.

sessions/ID/session.json          who owns it, and when it ended
            host                  the machine of a private server that has it open
            output.json           what the notebook missed
            log                   a detached job's output (see `wire.detached`)
            worker/files/         the worker's working folder, if the session has no project
                   copy.sqlite    the record of those (see `worker.file_record`)
                   values*        what the worker saved (see `save_files`)
                   request        a detached job's inputs, until it starts
                   inputs         which of its files those are
                   result.*       the files that it has left
"""

import contextlib
import os
import secrets
import shutil
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from kcoral_jupyter import atomic, home
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.wire import detached
from kcoral_jupyter.wire.admin import JobOutcome, Resources, Status
from kcoral_jupyter.wire.packets import Frames
from kcoral_jupyter.wire.project import Project
from kcoral_server import project_store, save_files
from kcoral_server.project_store import ProjectDir

# The keys of `session.json`, and the fields of `SessionDir` that they hold.
_RECORD = {
    "owner": "owner",
    "name": "name",
    "server": "server_pid",
    "ended": "ended",
    "terms": "resources",
    "workspace": "workspace",
    "reserved": "is_reserved",
    "project": "project",
    "status": "status",
    "problem": "problem",
    "job": "job",
    "gpus": "gpus",
}

_PRESENCE_EVERY = 20
_PRESENCE_LASTS = 120


@dataclass
class SessionDir:
    """One session's folder, and what `session.json` records about it."""

    path: Path
    owner: str
    name: str
    server_pid: int = 0
    """The process that uses it, or 0 once the session has ended."""
    ended: float = 0
    """When the session ended, or while it is in use, when it was opened."""
    resources: Resources = field(default_factory=Resources)
    """What it asked for, which it asks for again when it is restored."""
    workspace: str = ""
    is_reserved: bool = False
    """Whether it was requested ahead of time, and so holds its slot with no client."""
    project: Project | None = None
    """The notebook's folders, which its workers have copies of."""
    status: Status = "released"
    """How it ended. While it is in use, how it will have ended if the server is killed."""
    problem: str = ""
    """As in `Ended`, for a notebook that was away."""
    job: JobOutcome | None = None
    """For a detached job, how it has gone."""
    gpus: int = 0
    """How many it was to have, once the defaults were filled in."""
    _shown_at: float = field(default=0, init=False, compare=False)

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def worker_dir(self) -> Path:
        """The part that workers write, which is all that a sandboxed one sees."""
        return self.path / "worker"

    @property
    def files(self) -> Path:
        return self.worker_dir / "files"

    @property
    def has_values(self) -> bool:
        """Whether it has a final save."""
        return os.path.lexists(self.worker_dir / save_files.FINAL)

    @property
    def backup_age(self) -> float | None:
        """The age in seconds of its newest backup, if it has one."""
        with contextlib.suppress(OSError, IndexError):
            return save_files.age(save_files.backups(self.worker_dir)[0])
        return None

    @property
    def has_content(self) -> bool:
        """Whether it has a save of any kind, or files of its own."""
        return self.has_values or self.backup_age is not None or _has_content(self.files)

    @property
    def was_saved(self) -> bool:
        return self.has_values or (self.path / "output.json").exists()

    @property
    def is_in_use(self) -> bool:
        """Whether the server that opened it is still running.

        A container's server has the same process id at every start, so its age counts too.
        """
        with contextlib.suppress(OSError):
            if (host := self.path / "host").read_text() not in ("", socket.gethostname()):
                is_recent = time.time() - host.stat().st_mtime < _PRESENCE_LASTS
                return bool(self.server_pid) and is_recent
        try:
            pid = self.server_pid
            return bool(pid) and psutil.Process(pid).create_time() < self.ended + 1
        except psutil.Error:
            return False

    def show_presence(self) -> None:
        """Say, every so often, that it is in use here. A process id means nothing elsewhere."""
        if self.server_pid == os.getpid() and time.time() - self._shown_at > _PRESENCE_EVERY:
            self._shown_at = time.time()
            with contextlib.suppress(OSError), atomic.replacing(self.path / "host") as file:
                file.write(socket.gethostname().encode())

    def forget_presence(self) -> None:
        """Take note that the server that had it, on whichever machine, is known to have ended."""
        with contextlib.suppress(OSError):
            os.utime(self.path / "host", (0, 0))

    @property
    def project_dir(self) -> ProjectDir | None:
        return project_store.of(self.owner, self.project) if self.project else None

    def adopt(self, project: Project | None) -> None:
        """Take a notebook's project, unless the session has another, or files of its own."""
        if self.project:
            if project and project.key == self.project.key and len(project.folders) > 1:
                self.project = replace(self.project, folders=project.folders)
        elif project and not self.has_content:
            self.project = project_store.with_existing_copy(self.owner, project)

    def matches(self, owner: str, word: str) -> bool:
        """Whether it is `owner`'s, and `word` is its id or its name."""
        return owner == self.owner and word.casefold() in (self.id, self.name.casefold())

    def open(self) -> None:
        """Create the folder, and mark it as in use by this process."""
        self.status = "failed"
        self.problem = ""
        self._shown_at = 0
        (self.path / "host").unlink(missing_ok=True)
        self._record(os.getpid())
        home.make_private(self.files)

    def close(self, missed: list[Frames]) -> None:
        """Mark it as ended, and store the `missed` output. With nothing to keep, delete it."""
        if (project_dir := self.project_dir) and project_dir.path.exists():
            project_dir.path.touch()
        atomic.remove_drafts(self.worker_dir)
        if self.job:
            with contextlib.suppress(OSError):  # It may hold secrets.
                (self.worker_dir / detached.REQUEST).unlink()
        if not (missed or self.was_saved or self.has_content or self.job):
            self.discard()
            return
        self._record(0)
        messages = [[str(part, "utf-8", "replace") for part in each[:4]] for each in missed]
        if messages:
            home.store(self.path / "output.json", {"messages": messages})

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def take_missed(self) -> list[Frames]:
        """Read and delete the output that `close` stored."""
        fields = home.load(self.path / "output.json", "messages") or {"messages": []}
        (self.path / "output.json").unlink(missing_ok=True)
        return [[part.encode() for part in each] for each in fields["messages"]]

    def _record(self, server_pid: int) -> None:
        """Write `session.json`."""
        self.server_pid = server_pid
        self.ended = time.time()
        fields = {key: getattr(self, name) for key, name in _RECORD.items()}
        home.store(self.path / "session.json", msgspec.to_builtins(fields))


def new(owner: str) -> SessionDir:
    """A folder for a new session, which is not on disk until it is opened."""
    return SessionDir(home.folder("sessions", secrets.token_hex(4)), owner, "")


def ended(session_id: str = "*") -> list[SessionDir]:
    """The ended sessions, newest first. Those of a server that was killed have ended too."""
    found = (each for each in every(session_id) if not each.is_in_use)
    return sorted(found, key=lambda each: -each.ended)


def every(session_id: str = "*") -> list[SessionDir]:
    """The sessions that have a folder, whether or not they have ended."""
    session_dirs = []
    for path in home.folder("sessions").glob(f"{session_id}/session.json"):
        with contextlib.suppress(KCoralError):
            if record := home.load(path, "owner", "name", "server", "ended"):
                record["terms"] = msgspec.convert(record.get("terms", {}), Resources)
                record["project"] = msgspec.convert(record.get("project"), Project | None)
                record["job"] = msgspec.convert(record.get("job"), JobOutcome | None)
                fields = {name: record[key] for key, name in _RECORD.items() if key in record}
                session_dirs.append(SessionDir(path.parent, **fields))
    return session_dirs


def _has_content(folder: Path) -> bool:
    try:
        return not folder.is_symlink() and bool(os.listdir(folder))
    except OSError:
        return False


def other_home_hint() -> str:
    """The advice for a session that a private server does not find."""
    return (
        f"It was looked for in {home.folder()}. If it was opened with another `--home PATH`, "
        "attach with that too."
    )
