"""A private server at the far end of the user's own `ssh`, and a tunnel through its streams."""

import contextlib
import math
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator
from typing import Any

from kcoral_jupyter.client.frontend import Asker, Console, LiveLine
from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import ConnectError
from kcoral_jupyter.hosts.launchers import release, ssh_options
from kcoral_jupyter.hosts.launchers.address import Address, Scheme
from kcoral_jupyter.hosts.launchers.askpass import Askpass
from kcoral_jupyter.hosts.launchers.base import Launcher
from kcoral_jupyter.hosts.launchers.host_program import LOADER, HostProgram
from kcoral_jupyter.link.packets import Hello
from kcoral_jupyter.link.tokens import Token
from kcoral_jupyter.syntax import options
from kcoral_jupyter.version import __version__

LONGEST_PAUSE = 15.0
_LOGIN_TIMEOUT = 90
_SHOW_OUTPUT_AFTER = 3
_PROBE_AFTER = 10
_PROBE_RAN = 42
_SSH_FAILED = 255
_ANSWERS = "#\n" * 20
# ssh exits with 255 for every failure of its own, so only its output tells a refused login.
_LOGIN_REFUSED = re.compile(
    r"Permission denied \(|Too many authentication failures|Host key verification failed"
)
_RENEW_LOGIN = (
    "ssh was refused, and does not try again by itself. Renew your key or agent if that is the "
    "cause. Then interrupt this cell and run it again."
)
# Any Python will do to begin with. This is one line, since the user's shell may be csh.
_SCRIPT = (
    'find="command -v python3"; '
    'python=$($find || command -v "$1" || "${SHELL:-sh}" -lic "$find" </dev/null 2>/dev/null); '
    'python=$(echo "$python" | tail -n 1); '
    '[ -x "$python" ] && exec "$python" -Ic "$2"; '
    "echo kcoral-no-python null"
)


class LoginRefused(ConnectError):
    """ssh could not log in. Repeating that can lock an account."""


class LinkFailed(ConnectError):
    """ssh could not reach the host, or lost it."""


class Ssh(Launcher):
    """One `ssh` both starts the server and carries the link, so there is one login.

    If `hello` attaches to a session that is running, its server is the one to reach. Nobody is
    waiting for a session that is opened only if a slot is free, so nothing is asked or installed.
    """

    scheme = Scheme(
        "ssh://[user@]host[:port]", ("python", "home", *options.INDEX_OPTIONS), logs_in=True
    )
    _server_mode = "ssh"
    """Which of `kcoral_server`'s entry points the host runs."""

    @classmethod
    def start(cls, address: Address, console: Console, hello: Hello | None) -> Launcher:
        return cls(address, console, hello)

    def __init__(self, address: Address, console: Console, hello: Hello | None) -> None:
        super().__init__(address)
        self._console = None if hello and hello.only_if_free else console
        self._attach = hello.attach if hello else ""
        self._environment = ""
        self._program: HostProgram | None = None
        self._endpoint = ""
        self._closed = False
        self._token: Token | None = None
        self._pause = 0.0
        self._next_attempt = 0.0
        try:
            self._token = self._open(self._console)
        except BaseException as error:
            self.close()
            if isinstance(error, LoginRefused | LinkFailed):
                raise ConnectError(str(error)) from None
            raise

    def endpoint(self) -> str:
        if not (self._endpoint and self._program and self._program.is_running):
            if time.monotonic() < self._next_attempt:
                raise ConnectError("It is too soon to try ssh again.")
            self._reopen(None)
        return self._endpoint

    def try_again(self) -> None:
        if not self.obstacle:
            self._next_attempt = 0.0
            return
        with contextlib.suppress(ConnectError):  # The connection's thread stands still meanwhile.
            self._reopen(self._console)

    def tokens(self, asker: Asker) -> Iterator[Token | None]:
        yield self._token

    def diagnose(self) -> ConnectError:
        return ConnectError(f"The server at {self.address} did not answer.{self._said()}")

    def close(self) -> None:
        self._closed = True
        if self._program:
            self._program.end()

    # Logging in

    def _reopen(self, console: Console | None) -> None:
        """Open the tunnel again, ever less often. A refused login is repeated only for the user."""
        try:
            self._open(console)
        except LoginRefused:
            self._next_attempt = math.inf
            self.obstacle = _RENEW_LOGIN
            raise
        except ConnectError:
            self._pause = min(2 * self._pause or 0.5, LONGEST_PAUSE)
            self._next_attempt = time.monotonic() + self._pause
            self.obstacle = ""
            raise
        self._pause = self._next_attempt = 0.0
        self.obstacle = ""

    def _open(self, console: Console | None) -> Token:
        self._endpoint = ""
        if self._program:
            self._program.end()
        if self._closed:
            raise ConnectError("The tunnel was closed.")
        address = self.address
        request = {
            "scheme": self._server_mode,
            "version": __version__,
            "python": self._python(),
            "home": address.home,
            "attach": self._attach,
            "environment": self._environment,
            "set_up": list(address.setup),
            "index_options": options.index_options(address),
            "may_wait": bool(console),
        }
        command = self._command(can_ask=bool(console and console.can_ask))
        with contextlib.closing(Askpass(lambda *asked: self._answer(console, *asked))) as askpass:
            variables = askpass.variables() if address.host else {}
            self._program = HostProgram(command, request, variables)
            # A start-up file may ask questions. Some hosts ignore the command and start a shell,
            # as does a file that always execs one. `LOADER` skips what neither of those has read.
            self._program.send_line(f"{_ANSWERS}exec {self._remote_command()}")
            token = self._await_token(self._program, askpass, console)
        self._endpoint = self._program.open_port()
        return token

    def _python(self) -> str:
        return self.address.python

    def _remote_command(self) -> str:
        return shlex.join(["sh", "-c", _SCRIPT, "sh", self.address.python, LOADER])

    def _command(self, can_ask: bool) -> list[str]:
        """The command that starts the host's Python. It needs no more than `ssh HOST true` does."""
        address = self.address
        if not (ssh := shutil.which("ssh")):
            raise ConnectError("There is no `ssh` on the PATH. Install an OpenSSH client.")
        destination = ["--", address.host]
        if address.user:
            destination = ["-l", address.user, *destination]
        if address.port:
            destination = ["-p", str(address.port), *destination]
        command = [ssh, *ssh_options.for_host(ssh, destination)]
        if not can_ask:
            command.append("-oBatchMode=yes")
        return [*command, *destination, self._remote_command()]

    def _answer(self, console: Console | None, question: str, is_notice: bool) -> str:
        """Put one of ssh's questions to the user. Given no answer, ssh would try an empty one."""
        assert self._program
        try:
            if is_notice:
                if console:
                    console.notify(notices.quiet(question))
                return ""
            if console and console.can_ask:
                return console.ask(question, password="(yes/no" not in question)
            raise LoginRefused(f"ssh asks a question that cannot be answered here: {question}")
        except BaseException:
            self._program.end()
            raise

    # Listening to the host

    def _await_token(
        self, program: HostProgram, askpass: Askpass, console: Console | None
    ) -> Token:
        line = LiveLine(console) if console else None
        asked_at = time.monotonic()
        shown = None
        may_probe = bool(console and self.address.host)
        probe = None
        try:
            while True:
                kind, value = program.receive(0.05)
                if isinstance(value, Token):
                    return value
                if kind == "progress" and line:
                    line.set(notices.installing(f"{self.address.host or 'Slurm'}: {value}"))
                elif kind == "note" and console:
                    console.notify(notices.quiet(value))
                elif kind == "environment":
                    self._environment = value
                elif askpass.poll():
                    asked_at = time.monotonic()
                    may_probe = False  # A second login would ask again.
                elif not program.has_begun:
                    waited = time.monotonic() - asked_at
                    if may_probe and not probe and waited > _PROBE_AFTER:
                        probe = self._probe(askpass)
                    is_ignored = probe and probe.poll() not in (None, _PROBE_RAN, _SSH_FAILED)
                    if is_ignored or waited > _LOGIN_TIMEOUT:
                        program.end()
                        raise LinkFailed(self._not_run(f"in {waited:.0f} s"))
                    # A banner may have a URL to visit, before which the login does not go on.
                    if line and waited > _SHOW_OUTPUT_AFTER and shown != self._said():
                        shown = self._said()
                        line.set(notices.quiet(f"Waiting for `{self._login()} true`.{shown}"))
                self._on_message(kind, value, program)
        finally:
            if probe:
                probe.kill()
                probe.wait()
            if line:
                line.finish()

    def _probe(self, askpass: Askpass) -> "subprocess.Popen[bytes]":
        """A second login, whose status tells a slow host from one that ignores commands.

        What runs in their place, such as a menu, waits for our input to end. The probe's does.
        """
        return subprocess.Popen(
            [*self._command(can_ask=False)[:-1], f"exit {_PROBE_RAN}"],
            env={**os.environ, **askpass.variables()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def _on_message(self, kind: str, value: Any, program: HostProgram) -> None:
        """Raise, if the message says that no server will come."""
        address = self.address
        login = self._login()
        output = self._said()
        match kind:
            case "error":
                raise ConnectError(f"Cannot connect to {address}. {value}")
            case "no-python":
                raise ConnectError(
                    f"There is no {address.python or 'python3'} on {address.host}. Name a Python "
                    "there with `--python /path/to/python`."
                )
            case "not-installed":
                wanted = release.requirement()
                copy = f"Copy {wanted[2:].partition('[')[0]} to your home there, and install it"
                raise ConnectError(
                    f"kcoral-jupyter is not installed for {address.python} on {address.host}. "
                    "Leave out --python to get an environment that is set up for you. Or: "
                    f"{copy if wanted.startswith('./') else 'Install it there'}:\n"
                    f"    {login} {address.python} -m pip install \"'{wanted}'\""
                )
            case "exit" if not 0 <= value < _SSH_FAILED:
                failure = LoginRefused if _LOGIN_REFUSED.search(output) else LinkFailed
                raise failure(
                    f"ssh to {address.host} failed:{output}\n"
                    f"Check that `{login}` works in a terminal."
                )
            case "exit" if not program.has_begun:
                raise LinkFailed(self._not_run("before it hung up"))
            case "exit":
                raise ConnectError(
                    f"kcoral-jupyter did not start for {address}:{output}\n"
                    f"If you have installed it there yourself, it must be release {__version__}."
                )

    def _not_run(self, how: str) -> str:
        return (
            f"{self.address.host} did not run our command {how}.{self._said()}\n"
            f"`{self._login()} echo ok` must print ok. It does not where a host gives only a "
            "terminal or a menu, or a start-up file runs tmux or fish even for a command. On "
            'RunPod, use the address under "SSH over exposed TCP", and not ssh.runpod.io.'
        )

    def _login(self) -> str:
        """The command by which the user would log in."""
        address = self.address
        host = f"{address.user}@{address.host}" if address.user else address.host
        return f"ssh -p {address.port} {host}" if address.port else f"ssh {host}"

    def _said(self) -> str:
        """The last lines from ssh and the host, each indented on a new line."""
        return "\n    ".join(["", *self._program.output]) if self._program else ""
