"""A real server on loopback, started by its command."""

import contextlib
import functools
import json
import os
import re
import resource
import socket
import subprocess
import time

import psutil
import zmq

from tests.support.notebook import BIN, PATIENCE

# Below the ephemeral range, with a share for each of pytest's processes.
_FIRST_PORT = 20_000 + 300 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 40)
_PORTS = iter(range(_FIRST_PORT, _FIRST_PORT + 300))


def command(home, *args, cli=BIN / "kcoral-jupyter", **env):
    env = {**os.environ, "KCORAL_HOME": str(home), **env}
    return subprocess.run([cli, *args], env=env, capture_output=True, text=True, timeout=PATIENCE)


def closed_port():
    """A port that stays free: the system gives it to no other socket, and we to no other test."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is left")


def eventually(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while True:
        # `Path.glob` raises if the server deletes a folder that it is walking.
        with contextlib.suppress(FileNotFoundError):
            if found := condition():
                return found
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def limit_files(pid, size=resource.RLIM_INFINITY):
    """Have a process's writes fail past this size of file, as they do on a full disk."""
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@contextlib.contextmanager
def raw_client(server, token):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.hwm, dealer.reconnect_ivl = 0, 0, -1
        if token:
            dealer.curve_serverkey, dealer.curve_secretkey = token.server_key, token.secret_key
            dealer.curve_publickey = token.public_key
        with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            dealer.connect(server.url)
            yield dealer, monitor


@functools.cache
def _has_sandbox():
    trial = "bwrap --unshare-user --ro-bind / / true"
    return subprocess.run(trial, shell=True, capture_output=True).returncode == 0


def broken_bubblewrap(folder):
    """A `PATH` whose bubblewrap fails, as it does where user namespaces are not allowed."""
    (folder / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
    (folder / "bwrap").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


class Server:
    """Unless the flags say otherwise, it has a sandbox if this machine can make one."""

    def __init__(self, home, *flags, port=0, cli=BIN / "kcoral-jupyter", **env):
        if not _has_sandbox():
            flags = "--sandbox", "none", *flags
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

    def save(self, name):
        """Have a session of the token's saved and ended, and wait for that."""
        ended = self.console.count("session ended")
        assert self.ask("release", name, token=self.token).returncode == 0
        eventually(lambda: self.console.count("session ended") > ended)

    def descendants(self):
        return [each.pid for each in psutil.Process(self.process.pid).children(recursive=True)]

    def stop(self):
        """Stop it as an upgrade does, with one signal."""
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0 and "Traceback" not in self.console, self.console

    def close(self):
        while self.process.poll() is None:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.1)
        assert "Traceback" not in self.console, self.console
