"""Install into an environment that is not one of our private ones."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

from kcoral_jupyter.hosts.bootstrap.indexes import uv_variables
from kcoral_jupyter.hosts.bootstrap.installer import run_installer
from kcoral_jupyter.hosts.bootstrap.private_env import remove_loose_bytecode
from kcoral_jupyter.hosts.private_installs import Installer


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
