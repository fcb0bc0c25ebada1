"""Run the installer of the environment that the worker is in."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kcoral_jupyter.hosts import private_installs
from kcoral_jupyter.hosts.bootstrap.indexes import uv_variables
from kcoral_jupyter.hosts.bootstrap.private_env import remove_loose_bytecode, run_installer


class Installer:
    """The installer of our private environment. `PrivateEnv` describes the methods."""

    def __init__(self, options: list[tuple[str, str]], progress: Callable[[str], None]) -> None:
        self.progress = progress
        self._index_options = options

    def unpack(self, pins: list[str], folder: str, options: list[str]) -> None:
        self._call("unpack", pins, folder, options)

    def resolve(
        self, wanted: list[str], preferred: dict[str, str], options: list[str]
    ) -> list[str]:
        return list(self._call("resolve", wanted, preferred, ["--no-build", *options]))

    def install(
        self, pins: list[str], digests: dict[str, str], stale: list[str], options: list[str]
    ) -> None:
        self._call("install", pins, digests, stale, options)

    def _call(self, method: str, *arguments: Any) -> Any:
        request = private_installs.Request(method, list(arguments), self._index_options)
        return private_installs.call(request, self.progress)


class UsersInstaller(Installer):
    """pip, or else uv, in an environment that someone else has made."""

    def unpack(self, pins: list[str], folder: str, options: list[str]) -> None:
        only_wheels = "--no-deps", "--only-binary=:all:", "--no-compile"
        # Or pip would uninstall the environment's own. uv reads nothing but the prefix.
        untouched = [] if _uses_uv() else ["--ignore-installed", "--no-warn-script-location"]
        self._install([*only_wheels, *untouched, "--prefix", folder, *pins], options)

    def resolve(
        self, wanted: list[str], preferred: dict[str, str], options: list[str]
    ) -> list[str]:
        """pip has no such step, and resolves as it installs."""
        return wanted

    def install(
        self, pins: list[str], digests: dict[str, str], stale: list[str], options: list[str]
    ) -> None:
        matched = [pin for pin in pins if "===" in pin or " @ " in pin]
        if others := [pin for pin in pins if pin not in matched]:
            self._install(["--only-binary=:all:", *others], options)
        if matched:
            self._install(["--no-deps", "--force-reinstall", *matched], options)

    def _install(self, arguments: list[str], options: list[str]) -> None:
        if not _uses_uv():
            flags = [f"--{name}={value}" for name, value in self._index_options]
            torchs_index = "--extra-index-url=https://download.pytorch.org/whl/"
            flags += [each.replace("--torch-backend=", torchs_index) for each in options]
            command = [sys.executable, "-m", "pip", "install", "--no-input", *flags, *arguments]
            run_installer(command, dict(os.environ), self.progress)
        else:
            remove_loose_bytecode(Path(sys.prefix))
            command = ["uv", "pip", "install", "--python", sys.executable, *options, *arguments]
            run_installer(command, uv_variables(self._index_options), self.progress)


def _uses_uv() -> bool:
    return not importlib.util.find_spec("pip") and bool(shutil.which("uv"))
