"""A private server at the far end of the user's own `ssh`, and a tunnel to it."""

import contextlib
import math
import re
import shlex
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from typing import Any

from kcoral_jupyter.client.frontend import Asker, Console, LiveLine
from kcoral_jupyter.client.launchers import release
from kcoral_jupyter.client.launchers.askpass import Askpass
from kcoral_jupyter.client.launchers.base import Launcher
from kcoral_jupyter.client.launchers.host_program import LOADER, HostProgram, StartRequest
from kcoral_jupyter.client.launchers.url import Address
from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import ConnectError
from kcoral_jupyter.syntax import options
from kcoral_jupyter.wire.tokens import Token

LONGEST_PAUSE = 15.0
_LOGIN_TIMEOUT = 90
_SSH_FAILED = 255
_LOGIN_REFUSED = re.compile(
    r"Permission denied \(|Too many authentication failures|Host key verification failed"
)
_OPTIONS = {
    "ExitOnForwardFailure": "yes",
    "ServerAliveInterval": "5",
    "ServerAliveCountMax": "3",
    "ConnectTimeout": "15",
    "RemoteCommand": "none",
    "ControlMaster": "no",
    "EscapeChar": "none",
}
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
    """One `ssh` both starts the server and forwards a port, so there is one login.

    Without a `console`, nothing is asked and nothing is installed.
    """

    def __init__(self, address: Address, console: Console | None) -> None:
        super().__init__(address)
        self._console = console
        self._program: HostProgram | None = None
        self._endpoint = ""
        self._is_open = False
        self._closed = False
        self._token: Token | None = None
        self._pause = 0.0
        self._next_attempt = 0.0
        try:
            self._token = self._open_first()
        except BaseException as error:
            self.close()
            if isinstance(error, LoginRefused | LinkFailed):
                raise ConnectError(str(error)) from None
            raise

    def endpoint(self) -> str:
        if not (self._is_open and self._program and self._program.is_running):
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
        return ConnectError(
            f"ssh reached {self.address.host}, but its tunnel leads nowhere. The host's sshd must "
            "allow forwarding (AllowTcpForwarding and AllowStreamLocalForwarding)."
        )

    def close(self) -> None:
        self._closed = True
        if self._program:
            self._program.end()

    # Logging in

    def _open_first(self) -> Token:
        return self._open(self._console)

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
        self._is_open = False
        if self._program:
            self._program.end()
        if self._closed:
            raise ConnectError("The tunnel was closed.")
        address = self.address
        link = f"/tmp/kcoral-{uuid.uuid4().hex}"
        request = StartRequest(
            scheme=address.scheme,
            arguments=[link],
            python=self._python(),
            set_up=list(address.setup),
            index_options=options.index_options(address),
            may_wait=bool(console),
            is_reconnect=self._token is not None,
        )
        command = self._command(link, can_ask=bool(console and console.can_ask))
        with contextlib.closing(Askpass(lambda *asked: self._answer(console, *asked))) as askpass:
            variables = askpass.variables() if address.host else {}
            self._program = HostProgram(command, request, variables)
            token = self._await_token(self._program, askpass, console)
        self._is_open = True
        return token

    def _python(self) -> str:
        return self.address.python

    def _command(self, link: str, can_ask: bool) -> list[str]:
        """The command that starts the host's Python, and leads our endpoint to `link` there."""
        address = self.address
        if not (ssh := shutil.which("ssh")):
            raise ConnectError("There is no `ssh` on the PATH. Install an OpenSSH client.")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._endpoint = f"tcp://127.0.0.1:{port}"
        # A terminal makes ssh send small packets at once; without one, each reply stalls 40 ms.
        command = [ssh, "-tt", "-L", f"127.0.0.1:{port}:{link}"]
        command += [f"-o{name}={value}" for name, value in _OPTIONS.items()]
        command += [] if can_ask else ["-oBatchMode=yes"]
        command += ["-p", str(address.port)] if address.port else []
        command += ["-l", address.user] if address.user else []
        remote = shlex.join(["sh", "-c", _SCRIPT, "sh", address.python, LOADER])
        return [*command, "--", address.host, remote]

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
        try:
            while True:
                kind, value = program.receive(0.05)
                if isinstance(value, Token):
                    return value
                if kind == "progress" and line:
                    line.set(notices.quiet(f"{self.address.host or 'Slurm'}: {value}"))
                elif kind == "note" and console:
                    console.notify(notices.quiet(value))
                elif askpass.poll():
                    asked_at = time.monotonic()
                elif not program.has_begun and time.monotonic() - asked_at > _LOGIN_TIMEOUT:
                    program.end()
                    raise LinkFailed(f"ssh to {self.address.host} took over {_LOGIN_TIMEOUT} s.")
                self._on_message(kind, value, program)
        finally:
            if line:
                line.finish()

    def _on_message(self, kind: str, value: Any, program: HostProgram) -> None:
        """Raise, if the message says that no server will come."""
        address = self.address
        host = f"{address.user}@{address.host}" if address.user else address.host
        login = f"ssh -p {address.port} {host}" if address.port else f"ssh {host}"
        output = "\n    ".join(["", *program.output])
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
            case "exit" if not (program.has_begun and 0 <= value < _SSH_FAILED):
                raise (LoginRefused if _LOGIN_REFUSED.search(output) else LinkFailed)(
                    f"ssh to {address.host} failed:{output}\n"
                    f"Check that `{login}` works in a terminal."
                )
            case "exit":
                raise ConnectError(f"kcoral-jupyter did not start for {address}:{output}")
