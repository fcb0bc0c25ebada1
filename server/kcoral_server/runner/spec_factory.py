"""Choose what a worker on this machine gets: its folders, its owner's cache, and a sandbox."""

import contextlib
import os
from pathlib import Path

from kcoral_jupyter import home
from kcoral_jupyter.errors import ConnectError
from kcoral_server.project_store import ProjectDir
from kcoral_server.runner.process import socket_root
from kcoral_server.runner.sandbox import Sandbox, SandboxUnavailable, user_env
from kcoral_server.runner.spec import WorkerSpec
from kcoral_server.session_store import SessionDir
from kcoral_server.settings import Settings
from kcoral_server.tokens import OPERATOR

_REMEDY = (
    "make bubblewrap work, or start the server with `--sandbox none`, which lets every token's "
    "holder read its keys and all users' files"
)


class NoSandbox(ConnectError):
    """A token's code would run outside the sandbox, where it could read the server's keys."""

    def __init__(self, why: str) -> None:
        super().__init__(
            f"With no sandbox, this server runs only its operator's code. They can {_REMEDY}. "
            f"The cause: {why}."
        )


class SpecFactory:
    """Makes workers' specs, with the folders and the sandbox that the settings call for.

    Without `hides_devices`, a worker inherits `CUDA_VISIBLE_DEVICES`, unless it has --gpus 0.
    """

    def __init__(self, settings: Settings, *, hides_devices: bool = True) -> None:
        self._hides_devices = hides_devices
        self._settings = settings
        self._cache = settings.cache_dir or home.folder("cache")
        self._sandbox = None
        self.summary = "Sandbox: none"
        self.sandbox_problem = ""
        """Why there is no sandbox, though the settings call for one."""
        if settings.sandbox:
            own = [home.folder(), Path(socket_root()), settings.log_dir or home.folder()]
            if settings.cache_bytes:
                own.append(self._cache)
            hidden = list(map(home.make_private, own))
            try:
                self._sandbox = Sandbox(settings.sandbox_paths, hidden, settings.sandbox_env)
                self.summary = "Sandbox: bubblewrap"
            except SandboxUnavailable as why:
                self.sandbox_problem = str(why)
                self.summary = (
                    f"Warning: there is no sandbox, as {why}. So only you can run code here. To "
                    f"serve tokens and HTTP keys too, {_REMEDY}."
                )

    def check_sandbox(self, owner: str) -> None:
        """Raise `NoSandbox` if the sandbox is missing, and `owner` is not the operator."""
        if self.sandbox_problem and owner != OPERATOR:
            raise NoSandbox(self.sandbox_problem)

    def spec(self, session_dir: SessionDir, project_dir: ProjectDir | None) -> WorkerSpec:
        """What a worker of this session is started with."""
        # The server has asked already, but a node's sandbox can break after the node was probed.
        self.check_sandbox(session_dir.owner)
        hides_devices = self._hides_devices or session_dir.resources.gpus == 0
        if self._settings.folder and not session_dir.server_pid:  # An embedded server's notebook.
            return WorkerSpec(self._settings.folder, hides_devices)
        if project_dir:
            project_dir.open()
        user = _user_folder(session_dir.owner)
        cache = self._cache / user.name if self._settings.cache_bytes else None
        return WorkerSpec(
            session_dir.files, hides_devices, session_dir.worker_dir,
            cache, self._settings.cache_bytes, user, self._sandbox, project_dir,
        )  # fmt: skip


def packages_stamp(owner: str) -> list[int]:
    """A value that changes whenever pip changes the packages that `owner`'s workers see."""
    stamps = []
    for folder in user_env.package_folders(_user_folder(owner)):
        with contextlib.suppress(OSError):
            stamps.append(os.stat(folder).st_mtime_ns)
    return stamps


def _user_folder(owner: str) -> Path:
    return home.folder("users", home.user_name(owner))
