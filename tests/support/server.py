"""A real server on loopback, started by its command."""

import json
import os
import re
import socket
import subprocess
import time

import psutil

from tests.support.notebook import BIN, PATIENCE


def command(home, *args, cli=BIN / "kcoral-jupyter", **env):
    env = {**os.environ, "KCORAL_HOME": str(home), **env}
    return subprocess.run([cli, *args], env=env, capture_output=True, text=True, timeout=PATIENCE)


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, home, *flags, port=0, cli=BIN / "kcoral-jupyter", **env):
        self.home = home
        home.mkdir(exist_ok=True)
        self._console = home / "console"
        with open(self._console, "w") as console:
            self.process = subprocess.Popen(
                [cli, "server", "--port", str(port), "--spare-workers", "0", *flags],
                env={**os.environ, "KCORAL_HOME": str(home), **env},
                stdout=console,
                stderr=subprocess.STDOUT,
            )
        eventually(lambda: "%kcoral_connect" in self.console or self.process.poll() is not None)
        assert self.process.poll() is None, self.console
        self.url = re.search(r"%kcoral_connect (\S+)", self.console)[1]
        self.port = int(self.url.rpartition(":")[2])

    @property
    def console(self):
        return self._console.read_text()

    def new_token(self, name, *flags):
        made = command(self.home, "token", "create", name, *flags)
        assert made.returncode == 0, made.stderr
        return made.stdout.strip()

    def ask(self, *args, token=""):
        """Run a client's command: as the operator, or with a token."""
        return command(self.home, *args, "--url", self.url, KCORAL_TOKEN=token)

    def statuses(self, token=""):
        listed = json.loads(self.ask("sessions", "--json", token=token).stdout)
        return {each["name"]: each["status"] for each in listed}

    def descendants(self):
        return [each.pid for each in psutil.Process(self.process.pid).children(recursive=True)]

    def close(self):
        while self.process.poll() is None:
            self.process.terminate()
            time.sleep(0.1)
        assert "Traceback" not in self.console, self.console
