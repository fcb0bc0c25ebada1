"""Pickle the writers of TensorBoard's event files, which each `SummaryWriter` holds.

Such a writer has a thread, a queue and a file. When it first travels, these are shut down, so that
no event is left in them, and a `_Log` takes their place on both sides.

The two sides never write to one file, which could then differ on both. And TensorBoard reads a
folder's files in the order of their names, and drops the steps that seem to have been run again.
So each time that the other side has written, this one begins a file whose name sorts after all
the earlier ones.
"""

import importlib
import os
import struct
import threading
import time
from dataclasses import dataclass
from typing import Any

from kcoral_jupyter.values.codec import Codec, Identity, Immovable, Reduction
from kcoral_jupyter.values.context import Context

_CHECKSUMS = {
    "tensorboard": "tensorboard.summary.writer.record_writer",
    "tensorboardX": "tensorboardX.record_writer",
}
_lock = threading.Lock()


@dataclass
class _Log:
    """Appends each event at once. It has the methods of all the parts that it replaces."""

    library: str
    first_file: str
    part: int = 0
    """What follows `first_file` in the name of the last file: when that was begun."""
    is_ours: bool = True
    """Whether this side has begun the last file."""

    def write(self, record: bytes) -> None:
        checksum = importlib.import_module(_CHECKSUMS[self.library]).masked_crc32c
        pieces = struct.pack("<Q", len(record)), record
        framed = b"".join(each + struct.pack("<I", checksum(each)) for each in pieces)
        with _lock:
            if not self.is_ours:
                os.makedirs(os.path.dirname(self.first_file), exist_ok=True)
                self.part = max(time.time_ns(), self.part + 1)  # The two clocks may differ.
                self.is_ours = True
            with open(self.first_file + (f".{self.part}" if self.part else ""), "ab") as file:
                file.write(framed)

    def put(self, event: Any) -> None:
        self.write(event.SerializeToString())

    def flush(self) -> None:
        """Nothing is ever pending."""

    close = stop = flush


class EventWriterCodec(Codec):
    """Codec for the `EventFileWriter` of tensorboard, which torch uses, and of tensorboardX."""

    identity = Identity.ALWAYS

    def parts(self, obj: Any, context: Context) -> list[Any]:
        return []

    def reduce(self, obj: Any, context: Context) -> Reduction:
        if "://" in str(obj._logdir):
            raise Immovable("a TensorBoard writer to a URL")
        log = vars(obj).get("_log") or _take_over(obj)
        state = log.part, obj._closed
        return Reduction(make, (type(obj), obj._logdir, log.first_file), fill, state)


def _take_over(writer: Any) -> _Log:
    """Write out a writer's pending events, and put a `_Log` in the place of its thread."""
    file = vars(writer).get("_file_name") or writer._ev_writer._file_name
    is_closed = vars(writer).get("_closed", False)
    with _lock:
        writer.close()
        return _install(writer, os.path.abspath(file), is_closed)


def _install(writer: Any, first_file: str, is_closed: bool) -> _Log:
    log = _Log(type(writer).__module__.partition(".")[0], first_file)
    parts = "_log", "_async_writer", "_event_queue", "_ev_writer", "_worker"
    vars(writer).update(dict.fromkeys(parts, log), _closed=is_closed)
    return log


def make(cls: type, folder: str, first_file: str) -> Any:
    """A writer that opens no file until it has an event."""
    writer: Any = object.__new__(cls)
    writer._logdir = folder
    _install(writer, first_file, is_closed=False).is_ours = False
    return writer


def fill(writer: Any, state: tuple[int, bool]) -> None:
    """Take note of the other side's last file."""
    part, writer._closed = state
    if part != writer._log.part:
        writer._log.part = part
        writer._log.is_ours = False
