"""Copy a folder between server and agent. Either end can pull it from the other."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from kcoral_jupyter.errors import describe
from kcoral_server import tasks
from kcoral_server.ray import folder_format
from kcoral_server.ray.connection import AgentConnection
from kcoral_server.ray.messages import Batch, GetBatch

_T = TypeVar("_T")
_IN_FLIGHT = 4


class FolderTransfer:
    """One end of the copying of a folder.

    A thread of its own does the reading and writing, so a slow disk holds up no one else. Both
    ends know it by the same `name`. Only what matches `pattern` is sent.
    """

    def __init__(
        self,
        folder: Path,
        connection: AgentConnection,
        on_failure: Callable[[str], None],
        name: str,
        pattern: str = "*",
    ) -> None:
        self.name = name
        self._connection = connection
        self._on_failure = on_failure
        self._outgoing = folder_format.pack(folder, pattern)
        self._incoming = folder_format.Unpacker(folder)
        self._disk = ThreadPoolExecutor(1)
        self._on_arrival: Callable[[], None] | None = None
        self._is_closed = False

    def pull(self, then: Callable[[], None]) -> None:
        """Replace the folder with the other end's, and call `then`."""
        self._on_arrival = then
        for _ in range(_IN_FLIGHT):
            self._request_batch()

    def on_message(self, message: GetBatch | Batch) -> None:
        """Take a message from the other end, and ignore it if it is for another transfer."""
        if message.transfer != self.name:
            return
        if isinstance(message, GetBatch):
            self._on_disk(lambda: next(self._outgoing, None), self._send_batch)
        elif self._on_arrival:
            then = self._on_arrival if message.is_last else self._request_batch
            self._on_disk(functools.partial(self._incoming.add, message), lambda _: then())

    def do(self, work: Callable[[], object], then: Callable[[], None] = lambda: None) -> None:
        """Do other work on disk, in order with the copying."""
        self._on_disk(work, lambda _: then())

    def close(self, then: Callable[[], None]) -> None:
        """Stop copying, and call `then` once nothing touches the folder any more."""
        self._is_closed = True
        tasks.when_done(self._disk.submit(self._incoming.discard), lambda _: then())
        self._disk.shutdown(wait=False)

    def _request_batch(self) -> None:
        self._connection.send(GetBatch(self.name))

    def _send_batch(self, batch: Batch | None) -> None:
        if batch:
            self._connection.send(replace(batch, transfer=self.name))

    def _on_disk(self, work: Callable[[], _T], then: Callable[[_T], None]) -> None:
        """Do `work` on the disk's thread, and give its result to `then` on the loop's."""

        def finish(done: Future[_T]) -> None:
            if self._is_closed:
                return
            if error := done.exception():
                self._on_failure(f"the session's folder could not be copied ({describe(error)})")
            else:
                then(done.result())

        if not self._is_closed:
            tasks.when_done(self._disk.submit(work), finish)
