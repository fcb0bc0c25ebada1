"""What a worker is started with, and how its keeper is spawned."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
import psutil

from kcoral_jupyter import home
from kcoral_jupyter.link.project import skeleton_place
from kcoral_jupyter.worker.ipc.launch import WorkerArgs
from kcoral_server import keeper
from kcoral_server.project_store import ProjectDir
from kcoral_server.runner.sandbox import Sandbox

_NOT_INHERITED = ("KCORAL_TOKEN", "KCORAL_URL", "JPY_PARENT_PID", "JPY_INTERRUPT_EVENT")
_KEEPER = (sys.executable, "-I", keeper.__file__, os.path.dirname(psutil.__path__[0]))


@dataclass(frozen=True)
class WorkerSpec:
    """How to start a worker: its folders, and what it may see."""

    folder: Path
    hides_devices: bool
    state_dir: Path | None = None
    """Where the session keeps what outlives a worker."""
    cache: Path | None = None
    cache_bytes: int = 0
    user: Path | None = None
    """Where the owner's home and packages are, in a sandbox."""
    sandbox: Sandbox | None = None
    project_dir: ProjectDir | None = None
    warm: bool = False
    """Whether nobody is waiting for the worker yet, so that it has time to import torch."""

    def copies(self) -> dict[Path, str]:
        """Where the worker finds each folder's copy. A sandbox can show it at the laptop's path."""
        if not (project_dir := self.project_dir):
            return {}
        places = {}
        for copy, on_laptop in zip(project_dir.copies, project_dir.project.folders, strict=True):
            has_room = self.sandbox and self.sandbox.has_room_for(on_laptop)
            places[copy] = on_laptop if has_room else str(copy)
        return places

    def mounted_folders(self) -> dict[Path, os.stat_result]:
        """The folders of the project's copy that a sandbox has mounted, as they are now."""
        if not (self.sandbox and self.project_dir):
            return {}
        return {each: each.stat() for each in (self.project_dir.record, *self.project_dir.copies)}

    def _links(self) -> dict[str, Path]:
        """The `.git` of a repository that begins above the project, where the notebook has it."""
        if self.sandbox and self.project_dir and (top := self.project_dir.project.repository):
            root = Path(self.copies()[self.project_dir.copies[0]])
            if Path(top) in root.parents and self.sandbox.has_room_for(f"{top}/.git"):
                return {f"{top}/.git": skeleton_place(self.project_dir.record, "")}
        return {}

    def command(self) -> tuple[list[str], str, dict[str, str]]:
        """What goes before the worker's command if it is sandboxed, its Python, its environment."""
        if self.sandbox and self.user:
            record = self.project_dir.record if self.project_dir else None
            own = filter(None, (self.state_dir, self.cache, record))
            writable = {home.make_private(path): str(path) for path in own} | self.copies()
            prefix, python, env = self.sandbox.wrap(self.user, writable, self._links())
        else:
            prefix = []
            python = sys.executable
            env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
            env["PATH"] = os.pathsep.join([os.path.dirname(python), env.get("PATH", os.defpath)])
        if self.hides_devices:  # Until an `Assign` or a `Lease` names the worker's own.
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # As NVML counts them.
            env["CUDA_VISIBLE_DEVICES"] = ""
        return prefix, python, env


class Keeper(NamedTuple):
    """The pipes to a running keeper, and its process if that is the server's child."""

    stdin: IO[bytes]
    stdout: IO[bytes]
    process: "subprocess.Popen[bytes] | None" = None


StartKeeper = Callable[[WorkerSpec, WorkerArgs, list[int]], Keeper]
"""Starts a keeper, which starts a worker with these arguments and descriptors."""


def spawn_keeper(spec: WorkerSpec, args: WorkerArgs, passed: list[int]) -> Keeper:
    """The `StartKeeper` that runs new programs."""
    prefix, python, env = spec.command()
    keeper_args = ["confined" if prefix else "", ",".join(map(str, passed))]
    worker = [python, "-u", "-m", "kcoral_jupyter.worker", msgspec.json.encode(args).decode()]
    process = subprocess.Popen(
        [*prefix, *_KEEPER, *keeper_args, *worker],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        pass_fds=passed,
        cwd="/",  # So that a `random.py` beside the notebook cannot break its start.
        env=env,
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    return Keeper(process.stdin, process.stdout, process)


def reap(process: "subprocess.Popen[bytes]") -> None:
    """Collect a process that is about to exit, without holding up the loop."""
    threading.Thread(target=process.wait, daemon=True).start()
