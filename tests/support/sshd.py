"""A real sshd on loopback, with an account whose home is an empty folder."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support import programs
from tests.support.server import closed_port, eventually

WHEELHOUSE = Path(__file__).parents[2] / "build" / "wheelhouse"


def wheelhouse():
    """The variables by which pip finds our dependencies, pandas and scikit-learn, in a folder."""
    if not (WHEELHOUSE / "made").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs `make build/wheelhouse/made`")
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": WHEELHOUSE, "PIP_CONFIG_FILE": os.devnull}


class Host:
    """What `ssh GpuBox` reaches, in the environment `env`. `ssh Inner` jumps through it."""

    def __init__(self, folder, **variables):
        self.folder = folder
        self.home = folder / "home é"
        self.home.mkdir()
        self.port = closed_port()
        self.env = {"PATH": f"{folder}:{os.environ['PATH']}"}
        self.daemon = [programs.require("/usr/sbin/sshd"), "-f", str(folder / "sshd_config")]
        for name in ("host", "user"):
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
            subprocess.run(keygen, check=True)
        variables = {"HOME": self.home, "PATH": "/usr/bin:/bin", **variables}
        settings = " ".join(f'"{name}={value}"' for name, value in variables.items())
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nPidFile none\n"
            f"StrictModes no\nAuthorizedKeysFile {folder}/user.pub\nSetEnv {settings}\n"
        )
        (folder / "known").write_text(f"known {(folder / 'host.pub').read_text()}")
        (folder / "config").write_text(
            "Host Inner\nProxyJump GpuBox\nHost GpuBox Inner\nHostKeyAlias known\n"
            f"Host *\nHostName 127.0.0.1\nPort {self.port}\nIdentitiesOnly yes\n"
            f"IdentityFile {folder}/user\nUserKnownHostsFile {folder}/known\n"
        )
        ssh = programs.require("ssh")
        (folder / "ssh").write_text(
            f'#!/bin/sh\ncase "$*" in -G*) ;; *BatchMode=yes*) echo batch;; *) echo asking;; '
            f'esac >>{folder}/logins\nexec {ssh} -F {folder}/config "$@"\n'
        )
        (folder / "ssh").chmod(0o755)
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)

    def logins(self):
        return (self.folder / "logins").read_text().split()

    def configure(self, lines):
        """Add to ssh's configuration, for every host."""
        with open(self.folder / "config", "a") as config:
            config.write(f"{lines}\n")

    def restrict(self, lines):
        """Add to sshd's configuration, before it runs."""
        with open(self.folder / "sshd_config", "a") as config:
            config.write(f"{lines}\n")

    @contextlib.contextmanager
    def running(self):
        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        with subprocess.Popen([*self.daemon, "-D"]) as daemon:
            try:
                eventually(is_listening)
                yield self
            finally:
                daemon.terminate()
