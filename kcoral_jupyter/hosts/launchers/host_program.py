"""The notebook's end of the program that runs on an ssh host or a login node.

That begins as `hosts.bootstrap`, which is sent to it, and becomes `python -m kcoral_server`.
"""

import contextlib
import itertools
import json
import os
import queue
import re
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import IO, Any

import psutil

from kcoral_jupyter.hosts import bootstrap
from kcoral_jupyter.hosts.launchers import release
from kcoral_jupyter.hosts.multiplexer import Multiplexer
from kcoral_jupyter.link.tokens import Token

LOADER = (
    "import json, os, sys, tty; os.isatty(0) and tty.setraw(0); "
    'print("\\nkcoral-send-program null", flush=True); '
    "exec(json.loads(next(line for line in sys.stdin if line[0] == chr(34))))"
)
"""What the host's Python is started with. It runs the first line that is a string in JSON.

We ask for no terminal, but a host that records its sessions has one, which would cut long lines.
"""

_MESSAGE = re.compile(r"kcoral-([a-z-]+) (.+)")
_MOST_LINES = 20


class HostProgram:
    """A running program, as a source of messages. Its requests for our code are answered here.

    `request` is for `bootstrap.start.main`.
    """

    def __init__(
        self, command: Sequence[str], request: dict[str, Any], variables: Mapping[str, str]
    ) -> None:
        self.output: list[str] = []
        """The last lines that were not messages."""
        self.has_begun = False
        """Whether the host's Python is running, so that the login is over."""
        self._request = request
        self._messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._endpoint = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._process = subprocess.Popen(
            command,
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # An interrupt of the kernel goes to its whole group.
        )
        assert self._process.stdout and self._process.stdin
        self._streams = Multiplexer(self._process.stdout, self._process.stdin)
        _start_thread(self._listen, self._process.stdout)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def receive(self, timeout: float) -> tuple[str, Any]:
        """The next message's kind and value. The kind is "" after `timeout`. The last is "exit"."""
        try:
            kind, value = self._messages.get(timeout=timeout)
        except queue.Empty:
            return "", None
        match kind:
            case "send-program":
                self.has_begun = True
                self.send(_source(self._request))
            case "send-laptop":
                self.send(release.describe_laptop())
            case "send-wheel":
                self.send(release.wheel())
        return kind, value

    def send(self, value: object) -> None:
        self.send_line(json.dumps(value))

    def send_line(self, line: str) -> None:
        self._streams.write(f"\n{line}\n".encode())

    def open_port(self) -> str:
        """Lead a port on loopback to the server, once that is ready. Returns the endpoint.

        Anyone on this machine can connect to it, and the server admits only its own token.
        """
        _start_thread(self._accept)
        return self._endpoint

    def end(self, patience: float = 0) -> None:
        """Wait this long for it to exit, and then kill it, with any ssh to a jump host."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        if self.is_running:
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(self._process.pid).children(recursive=True)
                self._process.kill()
                for child in children:
                    with contextlib.suppress(psutil.Error):
                        child.kill()
        self._process.wait()
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Linux needs this to end an `accept`.
        self._streams.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            for number in itertools.count():
                self._streams.add(number, self._listener.accept()[0])

    def _listen(self, stdout: IO[bytes]) -> None:
        errors = _start_thread(self._read_errors, self._process.stderr)
        try:
            for line in self._streams.lines():
                if found := _MESSAGE.fullmatch(line.strip()):
                    with contextlib.suppress(ValueError):
                        self._messages.put((found[1], _decode(*found.groups())))
                        continue
                self._note_output(line)
        finally:
            stdout.close()
            self.end(patience=5)
            errors.join(1)  # A jump host's ControlMaster may hold that pipe open.
            self._messages.put(("exit", self._process.wait()))

    def _read_errors(self, stderr: IO[bytes]) -> None:
        with stderr:
            for line in stderr:
                self._note_output(line.decode(errors="replace"))

    def _note_output(self, line: str) -> None:
        if line.strip():
            self.output = [*self.output, line.strip()][-_MOST_LINES:]


def _start_thread(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="kcoral ssh", daemon=True)
    thread.start()
    return thread


def _decode(kind: str, text: str) -> Any:
    """All values are JSON but the token, which is one word."""
    return Token.parse(text, "What the server printed") if kind == "ready" else json.loads(text)


def _source(request: dict[str, Any]) -> str:
    """A program that makes the modules of `hosts.bootstrap` in memory, and starts."""
    lines = []
    for module in bootstrap.MODULES:
        name = f"{bootstrap.__name__}.{module}"
        text = resources.files(bootstrap).joinpath(f"{module}.py").read_text("utf-8")
        lines.append(f"module = sys.modules[{name!r}] = type(sys)({name!r})")
        lines.append(f"exec(compile({text!r}, {name!r}, 'exec'), vars(module))")
    return "\n".join([*lines, f"module.main({request!r})"])
