"""Run a tool on a worker, with its output on our own streams."""

import os
import sys
from pathlib import Path

from kcoral_jupyter.errors import CannotMove, ProtocolError, UsageError
from kcoral_jupyter.files import paths
from kcoral_jupyter.files.folder import Folder
from kcoral_jupyter.files.payload import pack_tree, unpack_files
from kcoral_jupyter.hosts.launchers.base import Launcher
from kcoral_jupyter.jobs.instructions import TOOL_TEXT
from kcoral_jupyter.jobs.job import Job, Limits, say
from kcoral_jupyter.link.rpc import RunTool, ToolEnded
from kcoral_jupyter.link.transfer import Payload, Received


def pack_inputs(sent: list[Path]) -> list[Payload]:
    """A payload for each file or folder of `--send`, which keeps only its last name."""
    payloads: dict[str, Payload] = {}
    for path in sent:
        try:
            paths.check_plain(path)
            full = path.resolve()
            if full.name in payloads:
                raise UsageError(f"--send has two things named {full.name}. Rename one.")
            name = paths.normalised(full.name)
            payloads[name] = pack_tree(full.parent, name, skip=paths.BYTECODE)
        except OSError as error:
            raise CannotMove(f"Cannot send {error.filename}: {error.strerror}.") from None
        except ValueError as error:
            raise CannotMove(f"Cannot send {path}: {error}") from None
    return list(payloads.values())


def write_output(name: str, data: bytes) -> None:
    """Write a tool's bytes to our own stream of that name."""
    stream = (sys.stdout if name == "stdout" else sys.stderr).buffer
    try:
        while data:  # Under PYTHONUNBUFFERED, a signal can cut a write short.
            data = data[stream.write(data) :]
        stream.flush()
    except OSError as error:
        # Python would fail to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise CannotMove(f"Cannot write the tool's {name}: {error.strerror}.") from None


class ToolRun(Job):
    """Runs a tool, shows its output, and saves its files to `out`."""

    _encoding = TOOL_TEXT

    def __init__(self, request: RunTool, out: Path | None, limits: Limits) -> None:
        super().__init__("a command" if request.tool == "shell" else request.tool, limits)
        self._request = request
        self._out = out
        self._ended: ToolEnded | None = None

    def run(self, launcher: Launcher, payloads: list[Payload]) -> int:
        """The tool's exit code, as a shell reports it. It is not 0 if a file is missing."""
        self._run(launcher, self._request, payloads)
        if not self._ended:
            raise ProtocolError("The worker did not say how the tool ended.")
        for stream in (name for name, room in self._room.items() if room < 0):
            say(f"The tool's {stream} was truncated at --output-limit-bytes.")
        if self._ended.bundles:
            say(f"Saved to {self._out}.")
        for problem in self._ended.problems:
            say(problem)
        return self._ended.status or int(bool(self._ended.problems))

    def _write(self, stream: str, data: bytes) -> None:
        write_output(stream, data)

    def _receive(self, received: Received) -> None:
        assert isinstance(received.message, ToolEnded)
        self._ended = received.message
        if self._out:
            for _ in range(self._ended.bundles):
                unpack_files(Folder(self._out), received.payload)
