"""Decide who answers each request: the proxy, its main thread, or the worker directly.

This does not subclass ipykernel's `Kernel`, which would send status messages of its own.
"""

import contextlib
import dataclasses
import os
import queue
import signal
import threading
import time
from pathlib import Path
from typing import Any

from kcoral_jupyter import formatting, interrupts
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.link import packets
from kcoral_jupyter.link.jupyter import COMMS, Message
from kcoral_jupyter.notebook import lifecycle
from kcoral_jupyter.notebook.proxy.executor import Executor
from kcoral_jupyter.notebook.proxy.frontend import KernelFrontend
from kcoral_jupyter.notebook.proxy.parent import Parent
from kcoral_jupyter.notebook.proxy.sockets import FrontendRequest, Sockets
from kcoral_jupyter.syntax import editor_requests

_IN_TRANSIT = 0.05


class Proxy:
    """The "KCoral GPU" kernel: a process that runs no code, and passes all to a worker."""

    def __init__(self, connection_file: Path, url: str, environment: list[str]) -> None:
        self._sockets = Sockets(connection_file, self._on_request)
        self._frontend = KernelFrontend(self._sockets)
        self._executor = Executor(self._frontend, url, environment)
        self._session = self._executor.session
        self._queue: queue.SimpleQueue[FrontendRequest] = queue.SimpleQueue()
        self._unfinished = 0
        self._lock = threading.Lock()
        self._to_abort = 0
        self._is_unreachable = False

    def run(self) -> None:
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self._exit())
        parent = Parent()
        self._sockets.start()
        self._frontend.status("starting", None)
        while not parent.has_ended:
            with contextlib.suppress(queue.Empty):
                self._serve(self._queue.get(timeout=1))
                with self._lock:
                    self._unfinished -= 1
        lifecycle.close(self._session, "keep")

    # On the sockets' thread

    def _on_request(self, request: FrontendRequest) -> None:
        frontend = self._frontend
        message = request.message
        if message.kind == "kernel_info_request":
            session = self._session
            ready = session.client.ready if session.is_open else None
            frontend.answer(request, frontend.kernel_info(ready.environment if ready else None))
        elif message.kind == "interrupt_request":
            self._interrupt()
            frontend.answer(request, {"status": "ok"})
        elif message.kind == "shutdown_request":
            content = {"status": "ok", "restart": message.content.get("restart", False)}
            frontend.answer(request, content)
            frontend.publish("shutdown_reply", content, request)
            threading.Thread(target=self._exit).start()
        elif request.channel == "stdin" and frontend.is_asking:
            frontend.inputs.put(message.content.get("value", ""))
        elif message.kind in COMMS and frontend.answer_for_orphans(request):
            pass
        elif self._would_wait_for_background(request):
            frontend.answer(request, frontend.unanswerable(message))
        elif not (self._may_overtake(request) and self._forward(request)):
            with self._lock:
                self._unfinished += 1
            self._queue.put(request)

    def _would_wait_for_background(self, request: FrontendRequest) -> bool:
        """Whether it is a question, such as for completions, whose answer would come too late."""
        session = self._session
        message = request.message
        is_question = message.kind.endswith("_request") and not _is_cell(message)
        is_in_line = request.channel == "shell" and not message.header.get("subshell_id")
        return bool(session.running and is_question and is_in_line)

    def _may_overtake(self, request: FrontendRequest) -> bool:
        """Whether passing a request on now keeps the order that a stock kernel would."""
        if request.message.kind == "debug_request" and self._frontend.debugger.is_behind:
            return False
        if request.channel != "shell" or request.message.header.get("subshell_id"):
            return True
        session = self._session
        running = bool(session.is_open and session.client.cell)
        return request.message.kind != "execute_request" and self._unfinished <= running

    def _forward(self, request: FrontendRequest) -> bool:
        """Send a request straight to the worker. False if there is none."""
        session = self._session
        message = request.message
        if not (session.is_open and session.client.is_alive):
            return False
        header = dict(message.header)
        has_subshell = header.get("subshell_id") in self._frontend.subshells
        if message.kind.startswith("comm_") and not has_subshell:
            header.pop("subshell_id", None)  # It was an earlier worker's.
        if (size := max(map(len, message.frames()))) > packets.MAX_FRAME:
            text = f"A message of {formatting.size(size)} is too large to send to the worker.\n"
            self._frontend.publish("stream", {"name": "stderr", "text": text}, request)
            self._frontend.answer(request, self._frontend.unanswerable(message))
            return True
        if request.channel != "stdin":
            self._frontend.expect(request)
        if message.kind == "debug_request":
            content = self._frontend.debugger.for_worker(message.content)
            message = dataclasses.replace(message, content=content)
        elif message.kind == "execute_request":  # An editor's error must not abort the next cell.
            content = message.content | {"stop_on_error": False}
            message = dataclasses.replace(message, content=content)
        channel: Any = request.channel
        session.client.send(channel, dataclasses.replace(message, header=header))
        return True

    def _interrupt(self) -> None:
        session = self._session
        if not self._unfinished and session.is_open:
            if not session.running:  # A widget's callback may be running.
                session.client.connection.send(packets.Interrupt())
        elif hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        else:
            signal.raise_signal(signal.SIGINT)  # Unlike `interrupt_main`, it ends a `time.sleep`.

    def _exit(self) -> None:
        lifecycle.close(self._session)
        self._sockets.close()
        os._exit(0)

    # On the main thread

    def _serve(self, request: FrontendRequest) -> None:
        is_aborted = self._to_abort > 0
        self._to_abort = max(self._to_abort - 1, 0)
        if self._would_wait_for_background(request):  # It was queued behind that cell's start.
            self._frontend.answer(request, self._frontend.unanswerable(request.message))
        elif not _is_cell(request.message):
            self._connect_and_forward(request)
        elif is_aborted:
            self._frontend.answer(request, {"status": "aborted"})
        else:
            self._execute(request)

    def _connect_and_forward(self, request: FrontendRequest) -> None:
        """Forward a request, without queueing for a worker: only a cell can show that wait."""
        session = self._session
        if not (self._is_unreachable or session.running):
            try:
                with interrupts.raising():
                    self._executor.connect(only_if_free=True)
            except (KCoralError, KeyboardInterrupt):
                self._is_unreachable = True
        if not self._forward(request):
            self._frontend.answer(request, self._frontend.unanswerable(request.message))

    def _execute(self, request: FrontendRequest) -> None:
        frontend = self._frontend
        content = request.message.content
        self._is_unreachable = False
        frontend.status("busy", request)
        started = Message.new("", {}).header["date"]
        reply: dict[str, Any] = {"status": "aborted"}
        with contextlib.suppress(KeyboardInterrupt), interrupts.raising():
            reply = self._executor.run(request)
        stops_on_error = content.get("stop_on_error", True) and not content.get("silent")
        if reply["status"] != "ok" and stops_on_error:
            time.sleep(_IN_TRANSIT)  # The rest of a "Run All" may still be on its way.
            self._to_abort = self._queue.qsize()
        frontend.reply(request, reply, {"started": started, "status": reply["status"]})
        frontend.status("idle", request)
        for payload in reply.get("payload", ()):
            if payload.get("source") == "ask_exit" and not payload.get("keepkernel"):
                self._exit()


def _is_cell(message: Message) -> bool:
    """An editor's own code is passed on as a question is: it waits for no GPU and no other cell."""
    is_editors = editor_requests.purpose(message.content) in editor_requests.ONLY_LOOKING
    return message.kind == "execute_request" and not is_editors
