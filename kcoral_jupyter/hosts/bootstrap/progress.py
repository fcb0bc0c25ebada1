"""An installer's progress. Without a terminal, a download prints nothing for minutes."""

import contextlib
import os
import re
import selectors
import subprocess
from pathlib import Path
from typing import Callable, Iterator

from kcoral_jupyter.hosts.bootstrap.messages import without_credentials

_SILENCE = 2


def lines_of(process: "subprocess.Popen[bytes]", progress: Callable[[str], None]) -> Iterator[str]:
    """Yield each line of an installer's output, and pass it to `progress`.

    While the installer is silent, `progress` is told how much it has written to disk.
    """
    assert process.stdout
    last_line = "Working"
    reported = 0
    for line in _lines_and_pauses(process.stdout.fileno()):
        if line is None:
            written = _megabytes_written(process.pid)
            if written > reported:
                reported = written
                progress(f"{last_line} ({written:,} MB written so far)")
        elif line.strip():
            last_line = without_credentials(line.strip().decode(errors="replace"))
            progress(last_line)
            yield last_line


def _lines_and_pauses(pipe: int) -> "Iterator[bytes | None]":
    """The lines from a pipe, and None for each stretch of silence."""
    unfinished = b""
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while True:
            if not selector.select(_SILENCE):
                yield None
                continue
            data = os.read(pipe, 1 << 16)
            *lines, unfinished = re.split(b"[\r\n]", unfinished + data)
            yield from lines
            if not data:
                yield unfinished
                return


def _megabytes_written(pid: int) -> int:
    """How much a process has written, or 0 where the system does not say."""
    with contextlib.suppress(OSError):
        found = re.search(r"wchar: (\d+)", Path(f"/proc/{pid}/io").read_text())
        if found:
            return int(found.group(1)) // 10**6
    return 0
