"""Sessions' folders on disk, which outlast the sessions.

sessions/ID/session.json          who owns it, and when it ended
            host                  the machine of a private server that has it open
            output.json           what the notebook missed
            log                   a detached job's output (see `jobs.job_folder`)
            worker/files/         the worker's working folder, if the session has no project
                   copy.sqlite    the record of those (see `files.worker.record`)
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
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct, field
from msgspec.structs import replace

from kcoral_jupyter import atomic, home
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.link.admin import JobOutcome, Resources, Status
from kcoral_jupyter.link.packets import Frames
from kcoral_jupyter.link.project import Project
from kcoral_jupyter.saves import save_files
from kcoral_jupyter.worker.ipc import JOB_REQUEST
from kcoral_server import project_store
from kcoral_server.project_store import ProjectDir

_PRESENCE_EVERY = 20
_PRESENCE_LASTS = 120


class SessionDir(Struct):
    """One session's folder, and its `session.json`.

    That file has every field but `path` and `shown_at`, so the fields' encoded names are a format.
    """

    path: Path
    owner: str
    name: str
    server_pid: int = field(default=0, name="server")
    """The process that uses the folder, or 0 once the session has ended."""
    ended: float = 0
    """When the session ended, or while it is in use, when it was opened."""
    resources: Resources = field(default_factory=Resources, name="terms")
    """What the session asked for, which it asks for again when it is restored."""
    workspace: str = ""
    is_reserved: bool = field(default=False, name="reserved")
    """Whether the session was requested ahead of time, and so holds its slot with no client."""
    project: Project | None = None
    """The notebook's folders, which the workers have copies of."""
    status: Status = "released"
    """How the session ended. While it is in use, how it will have ended if the server is killed."""
    problem: str = ""
    """As in `Ended`, for a notebook that was away."""
    job: JobOutcome | None = None
    """For a detached job, how it has gone."""
    gpus: int = 0
    """How many GPUs the session was to have, once the defaults were filled in."""
    shown_at: float = 0
    """When `show_presence` last wrote."""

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
        """Whether the folder has a final save."""
        return os.path.lexists(self.worker_dir / save_files.FINAL)

    @property
    def backup_age(self) -> float | None:
        """The age in seconds of the newest backup, if there is one."""
        with contextlib.suppress(OSError, IndexError):
            return save_files.age(save_files.backups(self.worker_dir)[0])
        return None

    @property
    def has_content(self) -> bool:
        """Whether the session has a save of any kind, or files of its own."""
        return self.has_values or self.backup_age is not None or _has_content(self.files)

    @property
    def was_saved(self) -> bool:
        return self.has_values or (self.path / "output.json").exists()

    @property
    def is_in_use(self) -> bool:
        """Whether the server that opened the folder is still running.

        A container's server has the same process id at every start, so its start time counts too.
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
        """Write this machine's name in the folder, every so often, while the session is open.

        Machines may share a home, and a process id means nothing on another machine.
        """
        if self.server_pid == os.getpid() and time.time() - self.shown_at > _PRESENCE_EVERY:
            self.shown_at = time.time()
            with contextlib.suppress(OSError), atomic.replacing(self.path / "host") as file:
                file.write(socket.gethostname().encode())

    def forget_presence(self) -> None:
        """Record that the session's server, on whichever machine, is known to have ended."""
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
        """Whether the session is `owner`'s, and `word` is its id or its name."""
        return owner == self.owner and word.casefold() in (self.id, self.name.casefold())

    def open(self) -> None:
        """Create the folder, and mark it as in use by this process."""
        self.status = "failed"
        self.problem = ""
        self.shown_at = 0
        (self.path / "host").unlink(missing_ok=True)
        self._record(os.getpid())
        home.make_private(self.files)

    def close(self, missed: list[Frames]) -> None:
        """Record the end, and store the `missed` output. Delete a folder with nothing to keep."""
        if (project_dir := self.project_dir) and project_dir.path.exists():
            project_dir.path.touch()
        atomic.remove_drafts(self.worker_dir)
        if self.job:
            with contextlib.suppress(OSError):  # The request may hold secrets.
                (self.worker_dir / JOB_REQUEST).unlink()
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
        record = msgspec.to_builtins(self, enc_hook=str)
        del record["path"], record["shown_at"]
        home.store(self.path / "session.json", record)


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
        # A record that cannot be read is passed over, so that the others can still be found.
        with contextlib.suppress(KCoralError, msgspec.ValidationError):
            if record := home.load(path, "owner", "name", "server", "ended"):
                session_dirs.append(msgspec.convert(record | {"path": path.parent}, SessionDir))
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
