"""Tell the other side which modules have been imported, so that it can recognise a repeat."""

import contextlib
import sys
import threading
import uuid
import zlib
from collections.abc import Iterator
from typing import Any

_PREFIX = "imports "


class ImportRecord:
    """The modules that any process of this notebook has imported, but for the standard library.

    There are thousands, so they are kept as batches that never change, and each travels once. The
    other side's batches are kept too, for the next worker.
    """

    def __init__(self) -> None:
        self.only_there: set[str] = set()
        """The modules that another process has imported, and this one has not."""
        self._batches: dict[str, bytes] = {}
        self._recorded: set[str] = set()
        self._count = 0

    def read(self) -> dict[str, bytes]:
        """All batches, with a new one if modules have been imported since the last call."""
        if self._count != len(sys.modules):
            self._count = len(sys.modules)
            new = sys.modules.keys() - self._recorded
            self._recorded |= new
            if batch := [n for n in new if n.partition(".")[0] not in sys.stdlib_module_names]:
                text = " ".join(sorted(batch)).encode(errors="replace")
                self._batches[_PREFIX + uuid.uuid4().hex] = zlib.compress(text)
        return self._batches

    def write(self, values: dict[str, Any]) -> None:
        """Take the batches from among the other side's values."""
        for key, batch in values.items():
            if key.startswith(_PREFIX):
                self._batches[key] = batch
                names = set(zlib.decompress(batch).decode().split())
                self.only_there |= names - sys.modules.keys()
                self._recorded |= names

    def leave_out_new(self) -> None:
        """Never report the imports since the last `read`, whose effects have been undone."""
        self._recorded.update(sys.modules)


@contextlib.contextmanager
def without_printing() -> Iterator[None]:
    """Drop what this thread prints. `sys.stdout` is not replaced, since a module may keep it."""
    own = getattr(sys.stdout, "__dict__", {})
    earlier = own.get("write")  # IPython has its own there, to record the output.
    write = getattr(sys.stdout, "write", len)
    muted = threading.get_ident()
    own["write"] = lambda text: len(text) if threading.get_ident() == muted else write(text)
    try:
        yield
    finally:
        muted = 0  # A module may have kept this function too.
        own["write"] = earlier
        if not earlier:
            del own["write"]
