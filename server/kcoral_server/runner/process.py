"""A worker process on this machine, and the sockets and pipes that lead to it."""

import asyncio
import codecs
import contextlib
import functools
import os
import shutil
import signal
import socket as sockets
import tempfile
from pathlib import Path
from typing import Any

import psutil
import zmq
from msgspec.structs import replace

from kcoral_jupyter import formatting
from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.link import jupyter, packets, shared_memory
from kcoral_jupyter.link.packets import Body, Frames, Jupyter, Packet
from kcoral_jupyter.worker.ipc import run_marks
from kcoral_jupyter.worker.ipc.launch import CHANNELS, WorkerArgs
from kcoral_jupyter.worker.ipc.output_pipe import PipeReader
from kcoral_server.message_socket import MessageSocket
from kcoral_server.runner.events import WorkerEvents
from kcoral_server.runner.spec import StartKeeper, WorkerSpec, reap, spawn_keeper
from kcoral_server.settings import MAX_QUEUED_FOR_WORKER

MORE_MEMORY = 'Ask for more with `--mem`, as in `%kcoral_connect slurm://… --slurm "--mem 64G"`'

_READ = 1 << 16


class WorkerProcess:
    """Starts one worker under its keeper, sends it packets, and reports to `events`."""

    def __init__(
        self, spec: WorkerSpec, events: WorkerEvents, start_keeper: StartKeeper = spawn_keeper
    ) -> None:
        self.pid = 0
        self.events = events
        """Who hears from the worker. The pool changes this when a session takes a spare."""
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[None] = self._loop.create_future()
        self._record = spec.project_dir.record if spec.project_dir else spec.state_dir
        self._mounted = spec.mounted_folders()
        self._private = Path(tempfile.mkdtemp(prefix="kcoral-", dir=socket_root()))
        self._reader = PipeReader()
        self._paused = False
        self._kill_reason = ""
        self._decoders = {
            name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")
        }
        self._shared = shared_memory.create()
        self._stack = tempfile.TemporaryFile(dir=self._private)  # noqa: SIM115
        self._rings: shared_memory.Rings | None = shared_memory.Rings(self._shared, is_worker=False)
        pipes = {name: os.pipe() for name in ("stdout", "stderr", "records")}
        self._pipes = {name: ends[0] for name, ends in pipes.items()}
        try:
            with contextlib.ExitStack() as inherited:
                write_ends = [ends[1] for ends in pipes.values()]
                for end in write_ends:
                    inherited.callback(os.close, end)
                listeners = {n: inherited.enter_context(self._listen(n)).fileno() for n in CHANNELS}
                self._keeper = start_keeper(spec, *self._arguments(spec, write_ends, listeners))
        except OSError:
            self._close_pipes()
            raise
        self._sockets = {channel: self._connect(channel) for channel in CHANNELS}
        self._loop.add_reader(self._keeper.stdout.fileno(), self._read_keeper)
        for pipe in self._pipes.values():
            os.set_blocking(pipe, False)
        self._watch_pipes()

    @property
    def is_ending(self) -> bool:
        """Whether it has ended, or its keeper has been told to kill it."""
        return self._keeper.stdin.closed

    def send(self, body: Body, payload: Frames) -> None:
        """Send a packet to the worker, or queue it while the worker is not reading."""
        if isinstance(body, packets.ShareMemory):
            self._rings = None
            return
        body, payload = self._rings.put(body, payload) if self._rings else (body, payload)
        if isinstance(body, Jupyter):
            socket = self._sockets[body.channel]
            frames = [jupyter.DELIMITER, b"", *payload]
        else:
            socket = self._sockets["post"]
            frames = [packets.encode(Packet(body)), *payload]
        socket.send(frames)
        if socket.queued_bytes:
            check_queue_size(sum(each.queued_bytes for each in self._sockets.values()))

    def interrupt(self) -> None:
        if self.pid:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGINT)

    def kill(self, reason: str) -> None:
        """Have the keeper kill the worker. The first reason given is the one reported."""
        self._kill_reason = self._kill_reason or reason
        self._keeper.stdin.close()

    def pause_output(self, paused: bool) -> None:
        """Stop or resume reading the worker's pipes. While they are not read, its prints block."""
        if paused != self._paused and self._pipes:
            self._paused = paused
            self._watch_pipes()

    def has_lost_its_copy(self) -> bool:
        """Whether a folder that is mounted in its sandbox has been deleted, which is for good."""
        try:
            return not all(os.path.samestat(was, os.stat(p)) for p, was in self._mounted.items())
        except OSError:
            return True

    def memory(self) -> int:
        try:
            return int(psutil.Process(self.pid).memory_info().rss) if self.pid else 0
        except psutil.Error:
            return 0

    def _listen(self, channel: str) -> sockets.socket:
        socket = sockets.create_server(str(self._private / channel), family=sockets.AF_UNIX)
        socket.setblocking(False)
        return socket

    def _arguments(
        self, spec: WorkerSpec, write_ends: list[int], listeners: dict[str, int]
    ) -> tuple[WorkerArgs, list[int]]:
        """The worker's arguments, and its descriptors, of which output and error come first."""
        raw = [self._pipes["stdout"], self._pipes["stderr"]]
        stack = self._stack.fileno()
        passed = [*write_ends, *raw, self._shared, stack, *listeners.values()]
        args = WorkerArgs(
            listeners, write_ends[2], raw, self._shared, stack, str(spec.folder),
            str(spec.state_dir or ""), str(spec.cache or ""), spec.cache_bytes, spec.warm,
            private=str(self._private),
        )  # fmt: skip
        if project_dir := spec.project_dir:
            copies = list(spec.copies().values())
            record = str(project_dir.record)
            args = replace(args, project=project_dir.project, copies=copies, record=record)
        return args, passed

    def _connect(self, channel: str) -> MessageSocket:
        socket = MessageSocket.open(zmq.DEALER, functools.partial(self._on_frames, channel))
        socket.raw.sndhwm = 8
        socket.raw.linger = 0
        socket.raw.identity = b"server"  # A kernel sends `input_request` to whoever sent the cell.
        socket.raw.connect(f"ipc://{self._private}/{channel}")
        return socket

    def _watch_pipes(self) -> None:
        for name, pipe in self._pipes.items():
            if self._paused:
                self._loop.remove_reader(pipe)
            else:
                self._loop.add_reader(pipe, self._read_pipe, name)

    def _on_frames(self, channel: Any, frames: list[memoryview]) -> None:
        self._read_pipe("records")  # What was printed before the message goes first.
        try:
            if channel == "post":
                packet, payload = packets.decode(frames)
                self._on_packet(packet.body, payload)
            else:
                self.events.on_message(Jupyter(channel), jupyter.strip_routing(frames))
        except (ProtocolError, ValueError) as error:
            self.kill(f"was stopped, because it sent something unreadable ({error})")

    def _on_packet(self, body: Body, payload: Frames) -> None:
        if isinstance(body, packets.Ready):
            body = replace(body, rings=f"/proc/{os.getpid()}/fd/{self._shared}")
        if self._rings:
            body, payload = self._rings.get(body, payload)
        self.events.on_message(body, payload)

    def _read_pipe(self, name: str) -> None:
        """Deliver what is in one pipe. Records are read first, which keeps output in order."""
        try:
            while data := self._read("records"):
                for record in self._reader.decode(data):
                    self._deliver(record)
                if len(data) < _READ or name == "records":
                    break
        except ProtocolError as error:
            self.kill(f"was stopped, because {error}")
        if name != "records" and (text := self._decoders[name].decode(self._read(name))):
            self.events.on_text(name, None, text)

    def _read(self, name: str) -> bytes:
        try:
            data = os.read(self._pipes[name], _READ)
        except BlockingIOError:
            return b""
        if not data:
            self._loop.remove_reader(self._pipes[name])
        return data

    def _deliver(self, record: list[bytes]) -> None:
        """Report one record of the output pipe, which is text or a Jupyter message."""
        if len(record) == 3:
            name, parent, text = record
            self.events.on_text(name.decode(), parent, text.decode(errors="replace"))
        else:
            self.events.on_message(Jupyter("iopub"), record)

    def _read_keeper(self) -> None:
        """Read the keeper's next line: first the worker's process id, then its exit status."""
        line = self._keeper.stdout.readline()
        if line and not self.pid:
            self.pid = int(line)
            return
        if not line and self.pid:  # The keeper itself was killed.
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        for name in ("stdout", "stderr"):
            self._read_pipe(name)
        for socket in self._sockets.values():
            socket.poll()
        stack = os.pread(self._stack.fileno(), 100_000, 0).decode(errors="replace")
        reason = self._kill_reason or _describe_exit(int(line) if line else -signal.SIGKILL)
        self._close()
        if self._record:
            run_marks.note_death(self._record, self.pid)
        self.exited.set_result(None)
        self.events.on_exit(reason, stack)

    def _close(self) -> None:
        self.kill("")
        self._loop.remove_reader(self._keeper.stdout.fileno())
        self._keeper.stdout.close()
        for socket in self._sockets.values():
            socket.close()
        self._close_pipes()
        if self._keeper.process:
            reap(self._keeper.process)

    def _close_pipes(self) -> None:
        for pipe in self._pipes.values():
            self._loop.remove_reader(pipe)
            os.close(pipe)
        self._pipes.clear()
        self._rings = None
        os.close(self._shared)
        self._stack.close()
        shutil.rmtree(self._private, ignore_errors=True)


def check_queue_size(size: int) -> None:
    """Refuse a client that has sent too many bytes which its worker has not read."""
    if size > MAX_QUEUED_FOR_WORKER:
        limit = formatting.size(MAX_QUEUED_FOR_WORKER)
        raise ProtocolError(f"Over {limit} was waiting for the worker.")


def socket_root() -> str:
    """A temporary folder for Unix sockets, whose paths may be only about 100 bytes long."""
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) < 60 else "/tmp"


def _describe_exit(status: int) -> str:
    """Put an exit status into words that complete "The worker ..."."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = f"{signal.Signals(-status).name} ({signal.strsignal(-status)})"
    except ValueError:
        name = f"signal {-status}"
    hint = ", which is what happens when the machine runs out of memory"
    if "SLURM_JOB_ID" in os.environ:
        hint = f", which is what happens when a Slurm job runs out of memory. {MORE_MEMORY}"
    return f"was killed by {name}{hint if -status == signal.SIGKILL else ''}"
