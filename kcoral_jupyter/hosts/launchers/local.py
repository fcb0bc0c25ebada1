"""Start the embedded server, on this machine."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kcoral_jupyter.errors import ConnectError
from kcoral_jupyter.hosts.launchers.address import Address, Scheme
from kcoral_jupyter.hosts.launchers.base import Launcher, NoServer

_NOT_ON_WINDOWS = (
    "No server is named, and Windows cannot run one. Name a Linux machine, which may be WSL: run "
    "`%kcoral_connect ssh://HOST` or `%kcoral_connect tcp://HOST:PORT`, or set KCORAL_URL."
)


class Local(Launcher):
    """A server that is a child of this process, and ends when our end of its input closes."""

    scheme = Scheme("local", is_embedded=True)
    same_folder = True

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        if os.name != "posix":
            raise ConnectError(_NOT_ON_WINDOWS)
        root = tempfile.gettempdir()
        self._folder = tempfile.mkdtemp(prefix="kcoral-", dir=root if len(root) < 60 else "/tmp")
        self._socket = Path(self._folder, "server")
        with open(Path(self._folder, "log"), "w+", errors="replace") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "kcoral_server", "embedded", self._socket, os.getcwd()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._folder,
                start_new_session=True,  # An interrupt of the kernel goes to its whole group.
            )
            try:
                assert self._process.stdout
                if not self._process.stdout.readline():
                    log.seek(0)
                    raise ConnectError(f"The embedded server did not start: {log.read()[-2000:]}")
            except BaseException:
                self.close()
                raise

    def endpoint(self) -> str:
        if self._process.poll() is not None:
            raise NoServer("The embedded server has stopped.")
        return f"ipc://{self._socket}"

    def close(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=3)
        shutil.rmtree(self._folder, ignore_errors=True)
