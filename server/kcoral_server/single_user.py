"""Servers for one user: inside a notebook's lifetime, or at the far end of their ssh."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import psutil

from kcoral_jupyter import home
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.hosts.multiplexer import Multiplexer
from kcoral_server import logs, tasks
from kcoral_server.runner.process import socket_root
from kcoral_server.server import Server
from kcoral_server.settings import Settings
from kcoral_server.tokens import Keyring

_MANY_SLOTS = 64


@tasks.entry_point
async def embedded(path: str, folder: str) -> None:
    """Serve on a Unix socket, until standard input closes or the parent is gone."""
    settings = Settings(
        workers_per_gpu=_MANY_SLOTS, grace=float("inf"), is_private=True, folder=Path(folder)
    )
    parent = os.getppid()  # Watched too, as a forked child may hold the pipe open.
    server = Server(f"ipc://{path}", settings, should_stop=lambda _: os.getppid() != parent)
    loop = asyncio.get_running_loop()

    def stop() -> None:
        loop.remove_reader(0)
        server.stop(now=True)

    loop.add_reader(0, stop)
    print("ready", flush=True)
    try:
        await server.run()
    finally:
        shutil.rmtree(Path(path).parent, ignore_errors=True)


def for_ssh() -> None:
    """Relay between our standard streams and the user's detached server, until ssh ends.

    The server is detached so that it outlives a dropped tunnel.
    """
    runtime_dir = _running_server_dir()

    def connect() -> socket.socket:
        _ensure_server(runtime_dir)
        connection = socket.socket(socket.AF_UNIX)
        connection.connect_ex(str(runtime_dir / "socket"))
        return connection

    with open(runtime_dir / "users", "w") as users:
        fcntl.flock(users, fcntl.LOCK_SH)
        _ensure_server(runtime_dir)
        for _ in relay(connect):
            pass


def relay(connect: Callable[[], socket.socket]) -> Iterator[str]:
    """Give the notebook the token, and then carry its connections. Yields its lines of text."""
    streams = Multiplexer(sys.stdin.buffer, open(1, "wb", closefd=False))  # noqa: SIM115
    streams.write(f"\nkcoral-ready {Keyring().operator.reveal()}\n".encode())
    return streams.lines(connect)


@tasks.entry_point
async def detached() -> None:
    """Serve in the working directory, until there is neither a session nor a tunnel."""
    runtime_dir = Path.cwd()
    with open(runtime_dir / "server", "w") as lock, open(runtime_dir / "users", "w") as users:
        if not _try_lock(lock):
            return
        logs.start(home.folder("logs", "ssh"), console=False)
        settings = Settings(workers_per_gpu=_MANY_SLOTS, num_workers=_MANY_SLOTS, is_private=True)

        def should_stop(server: Server) -> bool:
            return not server.sessions and _try_lock(users)

        await Server(f"ipc://{runtime_dir / 'socket'}", settings, should_stop=should_stop).run()
        lock.close()  # Before `users`, so that whoever waits for that can start the next server.


def _runtime_dir() -> Path:
    """A private folder with a short path, one for each Python and each home."""
    which = hashlib.sha256(os.fsencode(f"{sys.prefix} {home.folder()}")).hexdigest()[:12]
    # TMPDIR may differ at each login, or be on a network disk that has no locks.
    root = "/tmp" if os.access("/tmp", os.W_OK) else socket_root()
    runtime_dir = Path(root, f"kcoral-{os.getuid()}-{which}")
    runtime_dir.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(runtime_dir):
        raise KCoralError(f"{runtime_dir} is not yours alone. Remove it, or use another --home.")
    return runtime_dir


def _running_server_dir() -> Path:
    """The folder of our server. If each login has its own /tmp, only /proc leads to that."""
    usual = _runtime_dir()
    if not _is_listening(usual / "socket"):
        for process in psutil.process_iter(["cwd"]):
            if os.path.basename(process.info["cwd"] or "") == usual.name:
                other = Path(f"/proc/{process.pid}/root{process.info['cwd']}")
                with contextlib.suppress(OSError):
                    if _is_private(other) and _is_listening(other / "socket"):
                        return other
    return usual


def _is_private(folder: Path) -> bool:
    found = folder.lstat()
    return found.st_uid == os.getuid() and not found.st_mode & 0o077


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def _ensure_server(runtime_dir: Path) -> None:
    """Start the detached server unless it is running, and wait until it listens."""
    if _is_listening(runtime_dir / "socket"):
        return
    with open(runtime_dir / "errors", "w") as errors:
        server = subprocess.Popen(
            [sys.executable, "-m", "kcoral_server", "detached"],
            stdin=subprocess.DEVNULL,
            stdout=errors,
            stderr=errors,
            cwd=runtime_dir,
            start_new_session=True,
        )
    deadline = time.monotonic() + 60
    while not _is_listening(runtime_dir / "socket"):
        if server.poll() or time.monotonic() > deadline:
            raise KCoralError(f"The server did not start: {(runtime_dir / 'errors').read_text()}")
        time.sleep(0.02)
