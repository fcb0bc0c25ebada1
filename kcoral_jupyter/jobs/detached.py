"""Hand a tool to the server to run with no client, and later read its output and its files."""

import contextlib
import itertools
import queue
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from kcoral_jupyter import formatting, interrupts
from kcoral_jupyter.client import connect
from kcoral_jupyter.client.frontend import Terminal
from kcoral_jupyter.errors import ConnectError, TokenError, UsageError
from kcoral_jupyter.files.folder import Folder
from kcoral_jupyter.files.payload import unpack_files
from kcoral_jupyter.hosts.launchers.base import Launcher
from kcoral_jupyter.jobs.job import say
from kcoral_jupyter.jobs.job_folder import StoredJob, take_records
from kcoral_jupyter.link import packets
from kcoral_jupyter.link.admin import JobOutcome, ReadJob, Resources, SessionInfo, Validate
from kcoral_jupyter.link.blocking import Link, Waiter
from kcoral_jupyter.link.chunks import Reader, framed
from kcoral_jupyter.link.packets import Hello
from kcoral_jupyter.link.transfer import Aborted, Payload

_POLL = 0.5
_PATIENCE = 120
"""How long a server may be out of reach, as when it restarts, before a wait is given up."""


def check(launcher: Launcher, terms: Resources) -> None:
    """Raise if the server could never give a job this."""
    connect.send_admin_request(launcher, Validate(terms), Terminal())


def submit(
    launcher: Launcher, job: StoredJob, inputs: list[Payload], terms: Resources, name: str
) -> str:
    """Upload a job, and return its id once it is in the queue."""
    if launcher.same_folder:
        raise UsageError("A detached job needs a server. Name it with --url, or in KCORAL_URL.")
    hello = Hello(terms=terms, name=name, detached=True)
    ended: queue.SimpleQueue[packets.Ended] = queue.SimpleQueue()
    link = Link(lambda *packet: connection.send(*packet), lambda _: None, is_client=True)

    def on_packet(body: packets.Body, frames: packets.Frames) -> None:
        if isinstance(body, packets.Credit):
            link.receive(body, frames)
        elif isinstance(body, packets.Ended):
            ended.put(body)
            link.close()

    connection, welcome = connect.open_connection(launcher, hello, Terminal(), on_packet)
    pieces = itertools.chain([framed(job)], *(each.pieces() for each in inputs))
    try:
        with contextlib.suppress(Aborted):  # The server says why.
            link.open("upload").write(pieces, Waiter())
        if not (end := interrupts.take(ended)).saved:
            raise ConnectError(f"Job {welcome.session} was not queued. {end.reason}")
    except BaseException:
        connection.send(packets.Close("release"))
        raise
    finally:
        connection.close(2)
    return welcome.session


class JobReader:
    """Reads one detached job. `info` is what the server last said of it."""

    def __init__(self, launcher: Launcher, id_or_name: str) -> None:
        self._launcher = launcher
        request = ReadJob(id_or_name, "log", 1 << 60)
        answer = connect.send_admin_request(launcher, request, Terminal())
        self.info: SessionInfo = answer.requests[0]

    @property
    def has_ended(self) -> bool:
        """Whether the job has ended, and the server has stored all of its result."""
        return self.info.kept_until is not None

    @property
    def outcome(self) -> JobOutcome:
        return self.info.job or JobOutcome()

    def show_log(self, write: Callable[[str, bytes], None], follow: bool) -> None:
        """Pass on each piece of output with its stream: all so far, or with `follow` to the end."""
        log = bytearray()
        for data in self._pieces("log", follow):
            log += data
            for stream, piece in take_records(log):
                write(stream, piece)

    def fetch(self, out: Path) -> int:
        """Write the files of a job that has ended into a folder. Returns how many entries."""
        reader = Reader(self._pieces("result", follow=False))
        count = 0
        while reader.has_more():  # The outcome of a job that was killed has no count of payloads.
            count += len(unpack_files(Folder(out), reader))
        return count

    def _pieces(self, part: Literal["log", "result"], follow: bool) -> Iterator[bytearray]:
        offset = 0
        while (data := self._read(ReadJob(self.info.id, part, offset))) or (
            follow and not self.has_ended
        ):
            offset += len(data)
            if data:
                yield data
            else:
                time.sleep(_POLL)

    def _read(self, request: ReadJob) -> bytearray:
        give_up_at = time.monotonic() + _PATIENCE
        has_said = False
        while True:
            data = bytearray()
            try:
                answer = connect.send_admin_request(self._launcher, request, Terminal(), data)
            except ConnectError as error:
                if isinstance(error, TokenError) or time.monotonic() > give_up_at:
                    raise
                if not has_said:
                    has_said = True
                    say(f"{error} Trying again for {formatting.duration(_PATIENCE)}.")
                time.sleep(4 * _POLL)
            else:
                (self.info,) = answer.requests
                return data
