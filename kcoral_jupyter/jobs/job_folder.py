"""What is stored for a job that runs with no client: its request, its log and its result.

request   a framed `StoredJob`, and then its payloads of files
log       records: one byte for the stream, four for the length, and the bytes
inputs    the `Versions` of what it was sent
result.N  payloads of files, from byte N on. A large file is a piece of its own, so that it need
          not be copied

The tool's folder, `WORK`, goes only once the result is whole. So while that is there, it is what
counts: the job was killed before it could store all of its result.
"""

import struct
from collections.abc import Iterator

from msgspec import Struct

from kcoral_jupyter.link.rpc import RunTool

INPUTS, RESULT, LOG = "inputs", "result", "log"
WORK, REPORTS = "work", "reports"
"""The folders of a tool and of a profiler's reports, in the worker's own."""
Versions = dict[str, tuple[int, int]]
"""By path, each file's `st_ctime_ns` and its size."""
_STREAMS = ("stdout", "stderr")
_HEAD = struct.Struct(">BI")


class StoredJob(Struct, frozen=True):
    """A tool to run, and for how many seconds at most."""

    tool: RunTool
    timeout: float | None


def log_record(stream: str, data: bytes) -> bytes:
    return _HEAD.pack(_STREAMS.index(stream), len(data)) + data


def take_records(log: bytearray) -> Iterator[tuple[str, bytes]]:
    """Remove the whole records from the start of `log`. Yields each one's stream and bytes."""
    while len(log) >= _HEAD.size:
        stream, size = _HEAD.unpack_from(log)
        if len(log) < (end := _HEAD.size + size):
            return
        yield _STREAMS[stream], bytes(log[_HEAD.size : end])
        del log[:end]
