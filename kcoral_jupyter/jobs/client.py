"""`Client`, with the names, arguments and errors of stock KCoral's."""

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from kcoral_jupyter import errors, formatting
from kcoral_jupyter.client import connect
from kcoral_jupyter.client.frontend import Terminal
from kcoral_jupyter.errors import ConnectError, RequestError, SessionEnded, TokenError
from kcoral_jupyter.hosts.launchers import url
from kcoral_jupyter.hosts.launchers.base import Launcher
from kcoral_jupyter.hosts.launchers.schemes import launcher_for
from kcoral_jupyter.jobs.execution import Execution
from kcoral_jupyter.jobs.functions import P, R, RemoteFunction
from kcoral_jupyter.jobs.health import as_health
from kcoral_jupyter.jobs.job import DEFAULT_TIMEOUT, Limits
from kcoral_jupyter.jobs.program import Program
from kcoral_jupyter.jobs.result import ProgramResult
from kcoral_jupyter.link.admin import Describe

_DEFAULT_OUTPUT_LIMIT = 1 << 20
_MOST_GPUS = 8


class TransportError(Exception):
    """The server cannot be reached, or was lost. As in stock KCoral, it is no `KCoralError`."""


class ProtocolError(Exception):
    """The server's answer cannot be used. As in stock KCoral, it is no `KCoralError`."""


class Client:
    """Runs programs on the server at `base_url`: by default `KCORAL_URL`, else `local`.

    It connects when it is first used, and threads may share it. `headers` and
    `connect_timeout_seconds` are accepted for the sake of scripts for stock KCoral, and unused.
    """

    def __init__(
        self,
        base_url: str | None = None,
        *,
        headers: dict[str, str] | None = None,
        connect_timeout_seconds: float = 10.0,
    ) -> None:
        self._address = url.default() if base_url is None else url.parse(base_url)
        self._launcher: Launcher | None = None
        self._lock = threading.Lock()
        self._owned = contextlib.ExitStack()
        self._release = weakref.finalize(self, self._owned.close)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def close(self) -> None:
        """End the embedded server or the ssh tunnel, if there is one."""
        with self._lock:
            self._release()

    def execute(
        self,
        program: Program,
        *,
        timeout_seconds: float | None = None,
        output_limit_bytes: int | None = None,
        gpu_count: int | None = None,
    ) -> ProgramResult:
        """Run a program in a fresh process and folder. A failed instruction does not raise.

        By default it has one GPU if the server has any, 300 s, and 1 MiB for each output stream.
        """
        if not isinstance(program, Program):
            raise TypeError(f"`execute` takes a Program, not {type(program).__name__}.")
        if gpu_count is not None and not (
            _is_number(gpu_count, int) and 1 <= gpu_count <= _MOST_GPUS
        ):
            raise ValueError(f"`gpu_count` must be an integer between 1 and {_MOST_GPUS}.")
        timeout = DEFAULT_TIMEOUT if timeout_seconds is None else timeout_seconds
        if not (_is_number(timeout, int | float) and 0 < timeout < math.inf):
            raise RequestError("`timeout_seconds` must be a finite positive number.", 400, "parse")
        limit = _DEFAULT_OUTPUT_LIMIT if output_limit_bytes is None else output_limit_bytes
        if not (_is_number(limit, int) and limit >= 0):
            raise RequestError("`output_limit_bytes` must be a non-negative integer.", 400, "parse")
        limits = Limits(gpu_count, timeout, limit)
        execution = Execution(program.instructions, program._encode(), limits)
        with self._connected() as launcher:
            try:
                return execution.run(launcher)
            except TokenError:
                raise
            except ConnectError:
                self._check_gpu_count(gpu_count)
                raise

    def function(
        self,
        *,
        timeout: float | None = None,
        output_limit_bytes: int | None = None,
        cpu_only: bool = False,
    ) -> Callable[[Callable[P, R]], RemoteFunction[P, R]]:
        """A decorator for a function that imports what it needs, and uses no globals."""
        execute = functools.partial(
            self.execute, timeout_seconds=timeout, output_limit_bytes=output_limit_bytes
        )
        return lambda function: RemoteFunction(function, execute, cpu_only)

    def health(self) -> dict[str, Any]:
        """The server's load, GPUs and library versions. Asking starts no worker."""
        with self._connected() as launcher:
            return as_health(connect.send_admin_request(launcher, Describe(), Terminal()))

    def target(self) -> dict[str, str]:
        """What to compile for, such as `{"arch": "sm_90a"}`. A server with no GPU has none."""
        target: dict[str, str] = self.health()["target"]
        if not target:
            raise ProtocolError(f"The server at {self._address} has no GPU, and so no target.")
        return target

    def _check_gpu_count(self, count: int | None) -> None:
        """Tell a request that the server refuses from a server that cannot be reached."""
        if count and count > (offered := self.health()["gpu_count"]):
            gpus = formatting.counted(offered, "GPU")
            problem = f"`gpu_count` is {count}, but the server has {gpus}."
            raise RequestError(problem, 400, "parse") from None

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Launcher]:
        """Yield the launcher, made at first use, and turn our errors into stock KCoral's."""
        try:
            with self._lock:
                if not self._release.alive:
                    raise RuntimeError("This Client is closed. Make a new one.")
                if not self._launcher:
                    self._launcher = launcher_for(self._address, Terminal())
                    self._owned.callback(self._launcher.close)
            yield self._launcher
        except TokenError:
            raise
        except (ConnectError, SessionEnded) as error:
            raise TransportError(str(error)) from None
        except errors.ProtocolError as error:
            raise ProtocolError(str(error)) from None


def _is_number(value: object, kind: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
