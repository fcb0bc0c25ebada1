"""Read a detached job's log and result from its folder, which `jobs.job_folder` describes.

A job that was killed has stored no result. Its files are then served from where it wrote them, as
if they had been stored. Nothing is copied, so that works on a full disk, and after any crash.

The job's tool could put anything in that folder, so no link in it is followed.
"""

import bisect
import contextlib
import functools
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import msgspec

from kcoral_jupyter.files import paths
from kcoral_jupyter.files.messages import FileEntry
from kcoral_jupyter.jobs import job_folder
from kcoral_jupyter.link.chunks import framed
from kcoral_server.session_store import SessionDir

_MOST_READ = 8 << 20
_LARGEST_INPUTS_RECORD = 64 << 20
_WORK = f"files/{job_folder.WORK}"
_REPORTS = f"files/{job_folder.REPORTS}"


def read_log(job: SessionDir, offset: int) -> bytes:
    """Some of a job's log, or nothing at its end."""
    return _read(job.path, job_folder.LOG, offset, _MOST_READ)


def read_result(job: SessionDir, offset: int) -> bytes:
    """Some of the result of a job that has ended, or nothing at its end."""
    root = job.worker_dir
    if not (job.job and job.job.bundles) and os.path.lexists(root / _WORK):
        return _unstored_result(root, job.ended).read(offset)
    pieces = root.glob(f"{job_folder.RESULT}.*")
    starts = [int(each.suffix[1:]) for each in pieces if each.suffix[1:].isdecimal()]
    start = max((each for each in starts if each <= offset), default=0)
    most = min([_MOST_READ, *(each - offset for each in starts if each > offset)])
    return _read(root, f"{job_folder.RESULT}.{start}", offset - start, most)


class _UnstoredResult:
    """One payload of the files that a job has written or changed, read from its folders."""

    def __init__(self, root: Path) -> None:
        self._root = root
        inputs = _inputs(root)
        self._sources: list[str] = []
        entries = []
        for folder in (_WORK, _REPORTS):
            for path, status in _walk(root, folder):
                size = status.st_size
                if inputs.get(path) != (status.st_ctime_ns, size):
                    executable = bool(status.st_mode & stat.S_IXUSR)
                    modified = status.st_mtime_ns
                    entries.append(
                        FileEntry(path, size, executable=executable, modified_ns=modified)
                    )
                    self._sources.append(f"{folder}/{path}")
        self._head = framed(entries)
        sizes = (entry.size or 0 for entry in entries)
        self._starts = list(itertools.accumulate(sizes, initial=len(self._head)))
        """Where each file's content begins in the payload, and lastly where that ends."""

    def read(self, offset: int) -> bytes:
        end = min(offset + _MOST_READ, self._starts[-1])
        data = bytearray(self._head[offset:end])
        while (at := offset + len(data)) < end:
            index = bisect.bisect_right(self._starts, at) - 1
            count = min(end, self._starts[index + 1]) - at
            piece = _read(self._root, self._sources[index], at - self._starts[index], count)
            if not piece:  # The file has been deleted or cut since, and the client will say so.
                break
            data += piece
        return bytes(data)


@functools.lru_cache(maxsize=8)
def _unstored_result(root: Path, ended: float) -> _UnstoredResult:
    """A fetch reads many times, and the folder is listed once for them all."""
    return _UnstoredResult(root)


def _inputs(root: Path) -> job_folder.Versions:
    """The files that the job was sent. With no record of those, every file counts as written."""
    try:
        record = _read(root, job_folder.INPUTS, 0, _LARGEST_INPUTS_RECORD)
        return msgspec.msgpack.decode(record, type=job_folder.Versions)
    except (OSError, ValueError, msgspec.DecodeError):
        return {}


def _walk(root: Path, top: str) -> Iterator[tuple[str, os.stat_result]]:
    """The plain files below `top` that can be read, and whose names can travel."""
    folders = [""]
    for folder in folders:
        with contextlib.suppress(OSError), _opened(root, f"{top}/{folder}") as handle:
            for name in sorted(set(os.listdir(handle)) - {"__pycache__"}):
                with contextlib.suppress(OSError, ValueError):
                    path = paths.normalised(paths.join(folder, name))
                    status = os.lstat(name, dir_fd=handle)
                    if stat.S_ISDIR(status.st_mode):
                        folders.append(path)
                    elif stat.S_ISREG(status.st_mode) and os.access(name, os.R_OK, dir_fd=handle):
                        yield path, status


def _read(root: Path, path: str, offset: int, most: int) -> bytes:
    """Part of a plain file, or nothing if there is none."""
    with contextlib.suppress(FileNotFoundError), _opened(root, path) as handle:
        if stat.S_ISREG(os.fstat(handle).st_mode):
            return os.pread(handle, most, offset)
    return b""


@contextlib.contextmanager
def _opened(root: Path, path: str) -> Iterator[int]:
    """A descriptor of what is at `path`. Raises `OSError` if any step on the way is a link."""
    handle = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in Path(path).parts:
            inner = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=handle)
            os.close(handle)
            handle = inner
        yield handle
    finally:
        os.close(handle)
