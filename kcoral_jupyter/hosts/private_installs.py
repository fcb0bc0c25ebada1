"""Install into the private environment that we run in: from here, or from a Slurm login node.

Compute nodes often have no route to an index. So a job's worker leaves its request in a folder
that the login node watches, and installs by itself only if nobody takes that up.

    ID.asked  the request, which the login node renames to ID.taken and keeps touching
    ID.log    the installer's output
    ID.done   the outcome
"""

import contextlib
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from kcoral_jupyter import atomic
from kcoral_jupyter.hosts.bootstrap.messages import HostError, IndexUnreachable
from kcoral_jupyter.hosts.bootstrap.private_env import PrivateEnv, is_private

VARIABLE = "KCORAL_INSTALLS"
"""In a Slurm job, the folder for requests."""

_POLL = 0.2
_TAKEN_WITHIN = 5
_ABANDONED_AFTER = 30


class _Request(msgspec.Struct):
    """A call of a method of `PrivateEnv`, and the notebook's index options."""

    method: str
    arguments: list[Any]
    index_options: list[tuple[str, str]]


class _Outcome(msgspec.Struct):
    result: Any = None
    error: str = ""
    is_unreachable: bool = False


class Installer:
    """The installer of our private environment. `PrivateEnv` describes the methods."""

    def __init__(self, options: list[tuple[str, str]], progress: Callable[[str], None]) -> None:
        self.progress = progress
        self._index_options = options

    def unpack(self, pins: list[str], folder: str, options: list[str]) -> None:
        self._call("unpack", pins, folder, options)

    def resolve(
        self, wanted: list[str], preferred: dict[str, str], options: list[str]
    ) -> list[str]:
        return list(self._call("resolve", wanted, preferred, ["--no-build", *options]))

    def install(
        self, pins: list[str], digests: dict[str, str], stale: list[str], options: list[str]
    ) -> None:
        self._call("install", pins, digests, stale, options)

    def _call(self, method: str, *arguments: Any) -> Any:
        """Have a method carried out, by the login node if there is one, and return its result."""
        request = _Request(method, list(arguments), self._index_options)
        folder = os.environ.get(VARIABLE)
        outcome = folder and _delegate(request, Path(folder, uuid.uuid4().hex), self.progress)
        if not outcome:
            return _call_here(request, self.progress)
        if outcome.error:
            raise (IndexUnreachable if outcome.is_unreachable else HostError)(outcome.error)
        return outcome.result


def serve_in_background(folder: Path) -> None:
    """On the login node, take up a job's requests for as long as this process lives."""

    def serve() -> None:
        while True:
            time.sleep(_POLL * 2)
            for asked in folder.glob("*.asked"):
                with contextlib.suppress(FileNotFoundError):
                    _carry_out(asked.rename(asked.with_suffix(".taken")))

    if is_private(sys.prefix):
        threading.Thread(target=serve, daemon=True).start()


def _call_here(request: _Request, progress: Callable[[str], None]) -> Any:
    env = PrivateEnv(Path(sys.prefix), request.index_options, progress)
    with env.locked():
        return getattr(env, request.method)(*request.arguments)


def _delegate(request: _Request, stem: Path, progress: Callable[[str], None]) -> _Outcome | None:
    """Have the login node do the work. Returns None if it is not there, or goes away."""
    asked, taken, log, done = map(stem.with_suffix, (".asked", ".taken", ".log", ".done"))
    _write(asked, msgspec.json.encode(request))
    sign_of_life = 0
    give_up_at = time.monotonic() + _TAKEN_WITHIN
    try:
        while done.name not in os.listdir(stem.parent):  # NFS may cache the answer to `exists`.
            with contextlib.suppress(FileNotFoundError, IndexError), open(taken) as file:
                if (touched := os.fstat(file.fileno()).st_mtime_ns) != sign_of_life:
                    sign_of_life = touched
                    give_up_at = time.monotonic() + _ABANDONED_AFTER
                    progress(log.read_text("utf-8", "replace").splitlines()[-1])
            if time.monotonic() > give_up_at:
                return None
            time.sleep(_POLL)
        return msgspec.json.decode(done.read_bytes(), type=_Outcome)
    finally:
        asked.unlink(missing_ok=True)


def _carry_out(taken: Path) -> None:
    finished = threading.Event()

    def keep_touching() -> None:
        while not finished.wait(0.5):
            taken.touch()

    threading.Thread(target=keep_touching, daemon=True).start()
    try:
        with open(taken.with_suffix(".log"), "w", buffering=1, encoding="utf-8") as log:
            request = msgspec.json.decode(taken.read_bytes(), type=_Request)
            outcome = _Outcome(_call_here(request, lambda line: print(line, file=log)))
    except (HostError, OSError) as error:
        outcome = _Outcome(None, str(error), isinstance(error, IndexUnreachable))
    finally:
        finished.set()
    _write(taken.with_suffix(".done"), msgspec.json.encode(outcome))


def _write(path: Path, content: bytes) -> None:
    with atomic.replacing(path) as file:
        file.write(content)
