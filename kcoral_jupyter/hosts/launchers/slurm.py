"""A server in a Slurm job, which a program on the login node submits and relays to."""

import sys
import time
import uuid
from typing import Any

import msgspec

from kcoral_jupyter.client.frontend import Console
from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.hosts.batch import BatchRequest
from kcoral_jupyter.hosts.launchers.address import Address, Scheme
from kcoral_jupyter.hosts.launchers.base import SessionOver
from kcoral_jupyter.hosts.launchers.host_program import LOADER, HostProgram
from kcoral_jupyter.hosts.launchers.ssh import LONGEST_PAUSE, LinkFailed, Ssh
from kcoral_jupyter.link.packets import Ended, Hello
from kcoral_jupyter.link.tokens import Token
from kcoral_jupyter.syntax import options


class Slurm(Ssh):
    """One job, for one session. With no host in the address, this machine is the login node."""

    scheme = Scheme(
        "slurm://[user@]login-node",
        (*Ssh.scheme.options, "slurm", "setup", "idle"),
        needs_host=False,
        logs_in=True,
        is_batch=True,
    )
    _server_mode = "slurm"

    def __init__(self, address: Address, console: Console, hello: Hello | None) -> None:
        if hello is None or hello.only_if_free:
            raise UsageError(
                "A slurm:// URL submits a job for a notebook's cells, and serves only those."
            )
        self._job = ""
        self._ended: Ended | None = None
        self._request = BatchRequest(
            uuid.uuid4().hex,
            hello.terms,
            hello.attach,
            address.slurm,
            list(address.setup),
            options.positive_duration(address.idle) if address.idle else None,
        )
        super().__init__(address, console, None)  # The login node finds a session by itself.

    def endpoint(self) -> str:
        if self._ended:
            raise SessionOver(self._ended)
        return super().endpoint()

    def close(self) -> None:
        """The job is cancelled if it has had no session. Otherwise it ends with that."""
        self._closed = True
        if self._program:
            if self._program.has_begun and self._job:
                self._program.send("leave")
            self._program.end(patience=5 if self._job else 0)

    def _open(self, console: Console | None) -> Token:
        """The job keeps its place in the queue while the laptop is out of reach."""
        pause = 0.5
        while True:
            try:
                return super()._open(console)
            except LinkFailed:
                if self._token or not self._job:  # Once it has started, the connection retries.
                    raise
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _command(self, can_ask: bool) -> list[str]:
        if self.address.host:
            return super()._command(can_ask)
        return [sys.executable, "-Ic", LOADER]

    def _python(self) -> str:
        return self.address.python or ("" if self.address.host else sys.executable)

    def _on_message(self, kind: str, value: Any, program: HostProgram) -> None:
        if kind == "send-request":
            program.send(msgspec.to_builtins(msgspec.structs.replace(self._request, job=self._job)))
        elif kind == "job":
            self._job = value
        elif kind == "ended":
            self._ended = msgspec.convert(value, Ended)
            raise SessionOver(self._ended)
        super()._on_message(kind, value, program)
