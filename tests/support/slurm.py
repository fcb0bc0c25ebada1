"""A real Slurm with one node and two made-up GPUs, in a network namespace of its own."""

import contextlib
import os
import platform
import secrets
import shlex
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support import programs
from tests.support.server import eventually
from tests.support.sshd import WHEELHOUSE

_ROOT = Path(__file__).parents[2] / "build" / "slurm"
_LIBRARIES = _ROOT / "usr" / "lib" / f"{platform.machine()}-linux-gnu"


class Cluster:
    """`variables` are what its commands need, and `enter` runs one in its namespace."""

    def __init__(self, folder, **settings):
        programs.require("unshare")
        if os.geteuid() or not (_ROOT / "made").exists():
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root and build/slurm")
        self._folder = folder
        self._settings = settings
        self.enter = []
        self.variables = {
            "PATH": f"{_ROOT}/usr/bin:{_ROOT}/usr/sbin:/usr/bin:/bin",
            "LD_LIBRARY_PATH": f"{_LIBRARIES}:{_LIBRARIES}/slurm-wlm",
            "SLURM_CONF": str(folder / "slurm.conf"),
        }

    def run(self, command):
        words = [*self.enter, *shlex.split(command)]
        done = subprocess.run(
            words, env=self.variables, capture_output=True, text=True, cwd=self._folder
        )
        return done.stdout.strip()

    def jobs(self, columns="%i"):
        return self.run(f"squeue -h -o '{columns}'").splitlines()

    def clear(self):
        self.run("scancel --me")
        eventually(lambda: not self.jobs())

    @contextlib.contextmanager
    def running(self):
        folder = self._folder
        self._write_configuration()
        with contextlib.ExitStack() as stack:

            def start(*command):
                log = stack.enter_context(open(folder / "output", "a"))
                words = [*self.enter, *map(str, command)]
                process = subprocess.Popen(words, env=self.variables, stdout=log, stderr=log)
                stack.enter_context(process)
                stack.callback(process.terminate)
                return process

            # Slurm cannot look an address up if 127.0.0.1 is the only one.
            network = "ip link set lo up && ip address add 127.0.0.2/8 dev lo"
            ready = folder / "network"
            holder = start(
                "unshare", "--net", "sh", "-c", f"{network} && >{ready} && exec sleep 1d"
            )
            eventually(ready.exists)
            self.enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
            files = (
                f"--{each}-file={folder}/munge.{each}" for each in ("key", "pid", "log", "seed")
            )
            start("munged", "-F", "-f", f"--socket={folder}/munge.socket", *files)
            eventually((folder / "munge.socket").exists)
            start("slurmctld", "-D")
            # As on many clusters, only the login node can get packages.
            node = f"exec slurmd -D -N node1 -d {_ROOT}/usr/sbin/slurmstepd"
            start("unshare", "--mount", "sh", "-c", f"mount -t tmpfs none {WHEELHOUSE} && {node}")
            eventually(lambda: self.run("sinfo -h -o %t") == "idle")
            stack.callback(self.clear)
            yield self

    def _write_configuration(self):
        folder = self._folder
        host = socket.gethostname().partition(".")[0]
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (folder / "plugstack.conf").touch()
        for number, device in enumerate(("null", "zero")):
            (folder / f"gpu{number}").symlink_to(f"/dev/{device}")
        (folder / "gres.conf").write_text(
            f"Name=gpu Type=h100 File={folder}/gpu[0-1] Flags=nvidia_gpu_env\n"
        )
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmUser": "root",
            "AuthInfo": f"socket={folder}/munge.socket",
            "PluginDir": _LIBRARIES / "slurm-wlm",
            "PlugStackConfig": folder / "plugstack.conf",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool",
            "SlurmctldPidFile": folder / "controller.pid",
            "SlurmdPidFile": folder / "node.pid",
            "ProctrackType": "proctrack/linuxproc",
            "MailProg": "/bin/true",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "ReturnToService": 2,
            "KillWait": 20,
            "GresTypes": "gpu",
            "NodeName": f"node1 NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:h100:2",
            "PartitionName": "gpu Nodes=node1 Default=YES MaxTime=INFINITE State=UP",
        } | self._settings
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (folder / "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
