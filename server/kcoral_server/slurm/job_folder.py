"""A job's folder under `KCORAL_HOME`, through which the login node and the compute node talk.

slurm/KEY/job.json     Slurm's id for it, and what was asked for
          server.json  where its server listens, and which session it has had
          set-up       its --setup lines, which on a command line every user could see
          log          its output
          installs/    what its worker wants installed (see `private_installs`)
"""

import contextlib
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from kcoral_jupyter import home
from kcoral_jupyter.hosts.batch import BatchRequest

_KEEP_FOR = 30 * 86400


class JobServer(NamedTuple):
    """What a job's server says of itself. `node` is Slurm's name for its machine."""

    node: str
    port: int
    session: str = ""


@dataclass(frozen=True)
class JobFolder:
    """One job's folder. Both machines must see it, as they do a shared home."""

    path: Path

    @property
    def log(self) -> Path:
        return self.path / "log"

    @property
    def set_up(self) -> Path:
        return self.path / "set-up"

    @property
    def installs(self) -> Path:
        return home.make_private(self.path / "installs")

    def job(self) -> str:
        """Slurm's id for the job, or "" before it is submitted."""
        return str((home.load(self.path / "job.json", "id") or {"id": ""})["id"])

    def request(self) -> BatchRequest | None:
        """What the job was submitted with."""
        found = home.load(self.path / "job.json", "request")
        return msgspec.convert(found["request"], BatchRequest) if found else None

    def record_job(self, job: str, request: BatchRequest) -> None:
        home.store(self.path / "job.json", {"id": job, "request": msgspec.to_builtins(request)})

    def server(self) -> JobServer | None:
        os.listdir(self.path)  # NFS may otherwise remember for a minute that the file was missing.
        found = home.load(self.path / "server.json", *JobServer._fields)
        return JobServer(*(found[name] for name in JobServer._fields)) if found else None

    def record_server(self, server: JobServer) -> None:
        home.store(self.path / "server.json", server._asdict())


def named(key: str) -> JobFolder:
    return JobFolder(home.make_private(home.folder("slurm", key)))


def newest_first() -> list[JobFolder]:
    """All the folders, once those that have not changed for a month are deleted."""
    found = []
    for path in home.folder("slurm").glob("*"):
        with contextlib.suppress(OSError):
            if (changed := path.stat().st_mtime) < time.time() - _KEEP_FOR:
                shutil.rmtree(path)
            else:
                found.append((changed, path))
    return [JobFolder(path) for _, path in sorted(found, reverse=True)]
