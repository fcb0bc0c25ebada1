"""Run uv or pip, show its progress, and say why it has failed."""

import contextlib
import os
import re
import selectors
import signal
import subprocess
import threading
from pathlib import Path
from typing import Callable

from kcoral_jupyter.hosts.bootstrap.get_uv import NO_INDEX
from kcoral_jupyter.hosts.bootstrap.messages import HostError, IndexUnreachable, without_credentials
from kcoral_jupyter.hosts.bootstrap.room import MAKE_ROOM

_SILENCE = 2
_MOST_LINES = 12
# uv and pip give one exit status for every failure, so only their output tells the cause.
_UNREACHABLE = re.compile("Failed to fetch|error sending request")
_NO_ROOM = re.compile("No space left|quota exceeded", re.IGNORECASE)


def run_installer(
    command: "list[str]", variables: "dict[str, str]", progress: Callable[[str], None]
) -> None:
    """Run uv or pip, and pass each line of its output to `progress`."""
    with subprocess.Popen(
        command,
        # With ours, a Python that the installer starts would wait for the worker, which waits here.
        env={name: value for name, value in variables.items() if not name.startswith("KCORAL_")},
        cwd="/",  # A project's own settings for uv do not apply.
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            last_lines = _follow(process, progress)[-_MOST_LINES:]
        except BaseException:
            process.kill()
            raise
    is_main_thread = threading.current_thread() is threading.main_thread()
    if process.returncode == -signal.SIGINT and is_main_thread:
        raise KeyboardInterrupt  # It went to our whole process group, and we may have put ours off.
    if process.returncode < 0:
        raise HostError(f"The installer was ended by {signal.Signals(-process.returncode).name}.")
    if process.returncode:
        output = "\n    ".join(["", *last_lines])
        if _NO_ROOM.search(output):
            raise HostError(f"The host ran out of room:{output}\n{MAKE_ROOM}")
        if _UNREACHABLE.search(output):
            raise IndexUnreachable(f"The host could not reach a package index:{output}\n{NO_INDEX}")
        raise HostError(f"The installer failed:{output}")


def _follow(process: "subprocess.Popen[bytes]", progress: Callable[[str], None]) -> "list[str]":
    """Pass each line of an installer's output to `progress`, and return them all.

    Without a terminal, a download prints nothing for minutes. So while the installer is silent,
    `progress` is told how much it has written to disk.
    """
    assert process.stdout
    lines: list[str] = []
    unfinished = b""
    reported = 0
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while True:
            while not selector.select(_SILENCE):
                written = _megabytes_written(process.pid)
                if written > reported:
                    reported = written
                    progress(f"{lines[-1] if lines else 'Working'} ({written:,} MB written so far)")
            data = os.read(process.stdout.fileno(), 1 << 16)
            *finished, unfinished = re.split(b"[\r\n]", unfinished + (data or b"\n"))
            for line in filter(None, map(bytes.strip, finished)):
                lines.append(without_credentials(line.decode(errors="replace")))
                progress(lines[-1])
            if not data:
                return lines


def _megabytes_written(pid: int) -> int:
    """How much a process has written, or 0 where the system does not say."""
    with contextlib.suppress(OSError):
        found = re.search(r"wchar: (\d+)", Path(f"/proc/{pid}/io").read_text())
        if found:
            return int(found.group(1)) // 10**6
    return 0
