"""Run one job: open a session for it, send its one RPC, and close the session again."""

import contextlib
import sys
import time
import uuid
from typing import NamedTuple

from kcoral_jupyter.client.cancellation import Cancellation
from kcoral_jupyter.client.frontend import Terminal
from kcoral_jupyter.client.worker_client import Answer, WorkerClient
from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.errors import RequestError, WorkerDied
from kcoral_jupyter.hosts.launchers.base import Launcher
from kcoral_jupyter.jobs import instructions
from kcoral_jupyter.link import rpc
from kcoral_jupyter.link.admin import Resources
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.link.packets import Hello
from kcoral_jupyter.link.rpc import CellMetadata, Rpc
from kcoral_jupyter.link.transfer import Aborted, Payload, Received

DEFAULT_TIMEOUT = 300.0


def say(text: str) -> None:
    print(f"kcoral-jupyter: {text}", file=sys.stderr, flush=True)


class Limits(NamedTuple):
    """What a job may use: GPUs, seconds, and bytes of each output stream."""

    gpus: int | None
    timeout: float
    output: int


class Job(Terminal):
    """One program or tool, and the `Frontend` of its session.

    A subclass takes the output in `_write`, and the worker's RPCs in `_receive`. The timeout covers
    the work alone, and not waiting for a turn, moving data or a slow reader.
    """

    _encoding = "utf-8"

    def __init__(self, what: str, limits: Limits, id: str = "") -> None:
        self.id = id or str(uuid.uuid4())
        self.step: int | None = None
        """The last instruction that the worker began."""
        self.has_worker = False
        self.queued = self.began = 0.0
        self.limits = limits
        self._hello = Hello(job=what, terms=Resources(limits.gpus))
        self._room = {"stdout": limits.output, "stderr": limits.output}
        """How many more bytes of each stream are wanted. It is negative once some were cut."""
        self._is_abandoned = False
        self._cancellation = Cancellation()
        self._failure = ""
        self._said: set[str] = set()

    def _run(self, launcher: Launcher, message: Rpc, payloads: list[Payload]) -> None:
        """Run the job to its end, and close its session."""
        opened = time.monotonic()

        def serve(received: Received, answer: Answer) -> None:
            self._take(received)
            answer(rpc.Done())
            self._cancellation.set_waiting(False, time.monotonic())

        client = WorkerClient(launcher, self._hello, self, serve)
        with contextlib.closing(client), client.deferring_interrupts():
            self._cancellation = client.cancellation
            if self._is_abandoned:
                raise KeyboardInterrupt
            client.await_worker()
            self.has_worker = True
            self.queued = time.monotonic() - opened
            request = Message.new("execute_request", {"code": "", "silent": True})
            request.header["msg_id"] = self.id
            # It asks for the GPU once its upload is in.
            client.start_cell(request, CellMetadata(0, 0, use="none", job=True), message, payloads)
            try:
                client.finish_cell(self._take)
            except (WorkerDied, Aborted):
                self._raise_if_stopped()
                raise
        self._raise_if_stopped()
        if self._failure:
            raise RequestError(self._failure, request_id=self.id)

    def abandon(self) -> None:
        """From another thread, have `_run` end the job at once and raise KeyboardInterrupt."""
        self._is_abandoned = True
        self._cancellation.give_up()

    def _write(self, stream: str, data: bytes) -> None:
        raise NotImplementedError

    def _receive(self, received: Received) -> None:
        raise NotImplementedError

    def _take(self, received: Received) -> None:
        self._cancellation.set_waiting(True, time.monotonic())
        if isinstance(received.message, rpc.Failed):
            self._failure = received.message.reason
        else:
            self._receive(received)

    def _raise_if_stopped(self) -> None:
        if self._cancellation.was_pressed:
            raise KeyboardInterrupt from None
        if self._cancellation.timed_out:
            seconds = self.limits.timeout
            message = f"The job timed out: it was stopped at its timeout of {seconds:g} s."
            raise RequestError(message, 504, "timeout", self.id) from None

    # As a frontend

    def show(self, message: Message) -> None:
        if message.kind == "stream":
            began = time.monotonic()
            stream = message.content["name"]
            data = message.content["text"].encode(self._encoding, "replace")
            self._write(stream, data[: max(self._room[stream], 0)])
            self._room[stream] -= len(data)
            self._cancellation.postpone(time.monotonic() - began)
        elif message.kind == instructions.STEP:
            if self.step is None:
                self.began = time.monotonic()
                self._cancellation.set_timeout(self.limits.timeout, self.began)
            self.step = message.content["index"]

    def forward(self, channel: str, message: Message) -> None:
        """A job has nothing but its cell."""

    def worker_lost(self) -> None:
        """`_run` hears of it from the session."""

    def notify(self, notice: Notice, display_id: str | None = None, update: bool = False) -> None:
        """Print each notice once, without its updates, as a terminal cannot take a line back."""
        gist = notice.text.partition(" [")[0]
        if gist and gist not in self._said:
            self._said.add(gist)
            say(notice.text)
