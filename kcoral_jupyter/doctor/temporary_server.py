"""A server on loopback that lasts for one run of the checks."""

import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from kcoral_jupyter.errors import ConnectError

COMMAND = [sys.executable, "-c", "from kcoral_jupyter.cli import main; raise SystemExit(main())"]
"""`kcoral-jupyter`, in this Python, whether or not it is on the PATH."""
_START_LIMIT = 90


@contextlib.contextmanager
def serve(folder: Path, env: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Start a server, and yield its URL and what it printed as it started."""
    console = folder / "console"
    with open(console, "wb") as output:
        process = subprocess.Popen(
            [*COMMAND, "server", "--port", "0", "--spare-workers", "0"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=env,
            start_new_session=True,  # Ctrl+C must not stop it before the notebook has left.
        )
    try:
        deadline = time.monotonic() + _START_LIMIT
        while True:
            is_over = process.poll() is not None or time.monotonic() > deadline
            printed = console.read_text(errors="replace")
            if found := re.search(r"%kcoral_connect (\S+)\n", printed):
                break
            if is_over:
                last_line = printed.strip().rpartition("\n")[2] or "it printed nothing"
                raise ConnectError(f"The temporary server did not start: {last_line}")
            time.sleep(0.05)
        yield found[1], printed
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()
