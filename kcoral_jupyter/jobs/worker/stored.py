"""Run a detached job from the files that `jobs.job_folder` describes, and store its result."""

import math
import os
import shutil
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from stat import S_ISREG

import msgspec

from kcoral_jupyter import errors, formatting
from kcoral_jupyter.files import paths
from kcoral_jupyter.files.folder import Folder
from kcoral_jupyter.files.payload import FilePayload
from kcoral_jupyter.jobs import job_folder
from kcoral_jupyter.jobs.instructions import TOOL_TEXT
from kcoral_jupyter.jobs.worker import tools
from kcoral_jupyter.link.admin import JobOutcome
from kcoral_jupyter.link.chunks import Reader, of_file
from kcoral_jupyter.worker.channel import Channel
from kcoral_jupyter.worker.ipc import JOB_REQUEST

_MOST_PROBLEMS = 100
_NOT_COPIED_FROM = 64 << 20


def invoke(channel: Channel, folder: Path) -> JobOutcome:
    """Run the job in `folder`. It may take hours, so only a profiler has the GPU to itself."""
    try:
        return _run(channel, folder)
    except (Exception, KeyboardInterrupt) as error:
        return JobOutcome(problems=[errors.describe_for_peer(error)])


def _run(channel: Channel, folder: Path) -> JobOutcome:
    with open(folder / JOB_REQUEST, "rb") as file:
        os.unlink(file.name)
        request = Reader(of_file(file))
        job = request.value(job_folder.StoredJob)
        work, reports = tools.unpack(job.tool, request)
    inputs = _versions(work, [])
    (folder / job_folder.INPUTS).write_bytes(msgspec.msgpack.encode(inputs))
    channel.change_lease("exclusive" if job.tool.tool in tools.PROFILERS else "shared")
    deadline = time.monotonic() + (job.timeout or math.inf)
    status, was_stopped = tools.run(channel, job.tool, work, reports, deadline)
    is_late = time.monotonic() > deadline
    outputs, problems = tools.pack_outputs(job.tool, work, reports)
    if job.tool.fetch and problems:  # A mistyped path must not cost hours of work.
        problems.insert(0, "Since a file is missing, all that the job wrote is kept.")
    # What a job needs to be resumed, such as a checkpoint, is seldom what --fetch names.
    if problems or status or was_stopped or not job.tool.fetch:
        packed = {entry.path for each in outputs for entry in each.entries}
        outputs.append(_pack_written(work, inputs, packed))
    if is_late:
        problems.insert(0, f"It was stopped at its timeout of {job.timeout or 0:g} s.")
    _store(outputs, folder)
    # The server would take a half-deleted folder for all that a killed job had written.
    stored = work.rename(work.with_name("stored"))
    for each in (stored, reports):
        shutil.rmtree(each, ignore_errors=True)
    return JobOutcome(status, len(outputs), problems[:_MOST_PROBLEMS])


def _versions(folder: Path, left_out: list[str]) -> job_folder.Versions:
    """Each file below a folder, with when it was changed and its size."""
    found = {path: (folder / path).stat() for path in paths.walk(folder, paths.BYTECODE, left_out)}
    return {path: (s.st_ctime_ns, s.st_size) for path, s in found.items() if S_ISREG(s.st_mode)}


def _pack_written(work: Path, inputs: job_folder.Versions, packed: set[str]) -> FilePayload:
    """The files that are new or changed, and not `packed`. The job's log says what cannot go."""
    left_out: list[str] = []
    now = _versions(work, left_out)
    folder = Folder(work)
    written = (path for path in sorted(now.keys() - packed) if now[path] != inputs.get(path))
    unreadable: dict[str, str] = {}
    payload = FilePayload(folder, [folder.entry(p, with_digest=False) for p in written], unreadable)
    reasons = [each.removeprefix(f"{work}/").rstrip(".") for each in left_out]
    if reasons := reasons + [f"{path}: {why}" for path, why in unreadable.items()]:
        said = f"kcoral-jupyter: Not kept: {formatting.listed(reasons)}."
        print(said.encode(errors="replace").decode(TOOL_TEXT), file=sys.stderr)
    return payload


def _store(outputs: Iterable[FilePayload], folder: Path) -> None:
    """Write the result's pieces. Large files are linked, which takes neither time nor disk."""
    start = end = 0
    for payload in outputs:
        for piece in payload.pieces_or_files(_NOT_COPIED_FROM):
            if isinstance(piece, tuple):
                path, size = piece
                os.link(path, folder / f"{job_folder.RESULT}.{end}")
                start = end = end + size
            else:
                with open(folder / f"{job_folder.RESULT}.{start}", "ab") as file:
                    end += file.write(piece)
