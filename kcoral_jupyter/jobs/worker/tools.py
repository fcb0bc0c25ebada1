"""Run a tool as a child of the worker, pass its output on, and gather what it made."""

import contextlib
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from kcoral_jupyter import cuda_toolkit
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.files import paths
from kcoral_jupyter.files.folder import Folder
from kcoral_jupyter.files.payload import FilePayload, pack_tree, unpack_files
from kcoral_jupyter.jobs.instructions import TOOL_TEXT
from kcoral_jupyter.jobs.job_folder import REPORTS, WORK
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.link.rpc import RunTool, ToolEnded
from kcoral_jupyter.worker.channel import Channel

PROFILERS = ("ncu", "run-iket")
_KILL_DELAY = 1.5
_PIPE_CAPACITY = 1 << 20


def invoke(
    channel: Channel, message: RunTool, payload: Reader, announce: Callable[[int], None]
) -> None:
    """Unpack a tool's inputs, run it with the GPU to itself, and reply with its files."""
    work, reports = unpack(message, payload)
    channel.change_lease("exclusive")
    announce(0)
    status, _ = run(channel, message, work, reports, math.inf)
    outputs, problems = pack_outputs(message, work, reports)
    channel.reply(ToolEnded(status, len(outputs), problems), *outputs)


def unpack(message: RunTool, payload: Reader) -> tuple[Path, Path]:
    """Returns the tool's folder, and the one for a profiler's reports."""
    work = Path(WORK).resolve()
    reports = Path(REPORTS).resolve()
    work.mkdir()
    for _ in range(message.bundles):
        unpack_files(Folder(work), payload)
    if message.tool == "ncu":  # run-iket makes its own, and would ask about one that exists.
        reports.mkdir()
    return work, reports


def run(
    channel: Channel, message: RunTool, work: Path, reports: Path, deadline: float
) -> tuple[int, bool]:
    """Run the tool, and give the GPU up. Returns its exit status, and whether it was stopped."""
    command = _command(message.tool, list(map(os.fsdecode, message.arguments)), reports)
    env = _environment(message, work)
    if command[0] in cuda_toolkit.PROGRAMS:
        command[0] = cuda_toolkit.find(command[0], env) or command[0]
    with _start(command, work, env) as process:
        status = _forward_output(process, channel, deadline)
    was_stopped = channel.interrupted
    with contextlib.suppress(KeyboardInterrupt):  # What it made before a timeout is still wanted.
        channel.change_lease("none")
    return status, was_stopped


def _command(tool: str, words: list[str], reports: Path) -> list[str]:
    """The command line for a tool. A profiler is told to write into `reports`."""
    match tool:
        case "python":
            return [sys.executable, *words]
        case "shell":
            return words
        case "ncu":
            words.remove("--")
            report = str(reports / "capture.ncu-rep")
            return [tool, "--config-file", "0", "--export", report, *words]
        case "run-iket":
            return [tool, "--output-dir", str(reports), *words]
    return [tool, *words]


def _environment(message: RunTool, work: Path) -> dict[str, str]:
    usual = {"PYTHONUNBUFFERED": "1"}
    if message.tool == "ncu":
        usual["NCU_PROFILE"] = "1"
    asked = {name: os.fsdecode(value) for name, value in message.environment.items()}
    if "PATH" in asked:  # So that `python` still means the worker's.
        asked["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), asked["PATH"]])
    return {**usual, **os.environ, **asked, "KCORAL_DIR": str(work), "PWD": str(work)}


def _start(command: list[str], work: Path, env: dict[str, str]) -> "subprocess.Popen[bytes]":
    """Start the tool in our own process group, to which the server sends interrupts."""
    name = command[0]
    pipe = subprocess.PIPE
    try:
        return subprocess.Popen(
            command, cwd=work, env=env, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
        )
    except FileNotFoundError:
        if "/" not in name:
            why = f"it is not installed on {socket.gethostname()}, or not on the server's PATH"
            why += " or in its CUDA_HOME." if name in cuda_toolkit.PROGRAMS else "."
        elif (work / name).exists():
            why = "the interpreter on its first line is missing, or that line ends in CRLF."
        else:
            why = "there is no such file there. Did you --send it?"
    except OSError as error:
        why = f"{error.strerror}. It must be executable, and a script must begin with #!"
    raise KCoralError(f"The worker cannot run `{name}`: {why}")


def _forward_output(process: "subprocess.Popen[bytes]", channel: Channel, deadline: float) -> int:
    """Pass output on until the tool ends, even if a child of its own keeps the pipes open."""
    assert process.stdout and process.stderr
    streams = {process.stdout.fileno(): sys.stdout, process.stderr.fileno(): sys.stderr}
    kill_at = math.inf
    while True:
        status = process.poll()
        timeout = 0.05 if streams else 0.002  # With its pipes closed, the tool is about to end.
        if status is not None:
            timeout = 0
        for pipe in select.select(list(streams), [], [], timeout)[0]:
            if data := os.read(pipe, _PIPE_CAPACITY):
                streams[pipe].write(data.decode(TOOL_TEXT))
            else:
                del streams[pipe]
        if status is not None:
            return status if status >= 0 else 128 - status  # As a shell reports a signal.
        if time.monotonic() > deadline:
            deadline = math.inf
            process.send_signal(signal.SIGINT)
            channel.interrupt()
        if channel.interrupted:
            kill_at = min(kill_at, time.monotonic() + _KILL_DELAY)
        if time.monotonic() >= kill_at:
            process.kill()


def pack_outputs(
    message: RunTool, work: Path, reports: Path
) -> tuple[list[FilePayload], list[str]]:
    """A payload for each path of `--fetch` and for the reports, and why any is missing."""
    outputs, problems = [], []
    wanted = [(work, paths.normalised(path)) for path in message.fetch]
    if message.tool in PROFILERS:
        if any(each.is_file() for each in reports.rglob("*")):
            wanted.append((reports, ""))
        else:
            problems.append(f"The report is missing: {message.tool} wrote none.")
    for root, path in wanted:
        left_out: list[str] = []
        try:
            outputs.append(pack_tree(root, path, left_out=left_out))
        except FileNotFoundError:
            problems.append(f"Cannot fetch {path}: it is missing on the worker.")
        except (OSError, ValueError) as error:
            problems.append(f"Cannot fetch {path or 'the reports'}: {error}")
        problems += (f"Not fetched: {why.removeprefix(f'{root}/')}" for why in sorted(left_out))
    return outputs, [each.encode(errors="replace").decode() for each in problems]
