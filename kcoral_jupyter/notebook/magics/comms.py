"""Traffic with the worker outside any cell: widgets, completion and late output."""

import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from kcoral_jupyter import ipykernel_internals, patches
from kcoral_jupyter.link import widgets
from kcoral_jupyter.link.jupyter import COMMS, Message
from kcoral_jupyter.link.packets import JupyterChannel
from kcoral_jupyter.patches import Patch

_CALLBACK_TIMEOUT = 10


class CommBridge:
    """Joins the worker's comms, which widgets use, to the notebook's front end.

    `send` sends a message to the worker, and says whether an answer can be expected.
    """

    def __init__(self, shell: Any, send: Callable[[JupyterChannel, Message], bool]) -> None:
        self.callbacks_ran = False
        """Whether a widget's callback may have changed the worker's variables."""
        self._send = send
        self._kernel: Any = getattr(shell, "kernel", None)
        self._waiting: dict[str, queue.SimpleQueue[Message | None]] = {}
        self._comms: dict[str, Any] = {}
        self._subshell: str | None = None
        self._widgets = widgets.Widgets()
        self._lock = threading.RLock()
        if self._kernel:
            handlers = self._kernel.shell_handlers
            self._open_comm = handlers["comm_open"]
            handlers["comm_open"] = self._on_comm_open
            patches.of(shell).add(Patch.COMMS, lambda: handlers.update(comm_open=self._open_comm))

    def ask(self, channel: JupyterChannel, request: Message, timeout: float) -> Message | None:
        """The reply, or for a message that has none the `idle` after it. None if it is late."""
        answers = self._waiting[request.id] = queue.SimpleQueue()
        try:
            return answers.get(timeout=timeout) if self._send(channel, request) else None
        except queue.Empty:
            return None
        finally:
            self._waiting.pop(request.id, None)

    def on_message(self, channel: str, message: Message) -> None:
        """Pass a message of the worker's to whoever waits for it, or else to the front end."""
        has_reply = message.parent.get("msg_type", "").endswith("_request")
        if channel != "iopub" or (message.is_idle and not has_reply):
            if answers := self._waiting.get(message.parent_id):
                answers.put(message)
        elif message.kind not in ("status", "execute_input"):
            self.publish(message)

    def worker_lost(self) -> None:
        """Close the worker's comms. Its widgets stay on the page, and we answer for them."""
        self._subshell = None
        for answers in list(self._waiting.values()):
            answers.put(None)
        with self._lock:
            for update in self._widgets.orphan_all():
                self.publish(update)
            for comm_id in [each for each in self._comms if each not in self._widgets]:
                self._comms.pop(comm_id).close()

    def publish(self, message: Message, parent: dict[str, Any] | None = None) -> None:
        """Send a message to the front end, whose ids it has, so that it finds the right cell."""
        kernel = self._kernel
        if kernel is None:
            if message.kind == "stream":
                getattr(sys, message.content["name"]).write(message.content["text"])
            return
        if message.kind in COMMS:
            with self._lock:
                message = self._widgets.for_page(message)
                self._track_comm(message)
        kernel.session.send(
            kernel.iopub_socket,
            message.kind,
            message.content,
            parent=parent or message.parent,
            metadata=message.metadata,
            buffers=list(message.buffers),
        )

    def _track_comm(self, message: Message) -> None:
        """Stand in for each of the worker's comms, so that the front end's messages come to us."""
        from ipykernel.comm.comm import BaseComm

        manager = self._kernel.comm_manager
        comm_id = message.content.get("comm_id", "")
        if message.kind == "comm_open":
            comm = BaseComm(
                target_name=message.content["target_name"], comm_id=comm_id, primary=False
            )
            comm.on_msg(self._forward)
            comm.on_close(self._forward)
            manager.register_comm(comm)
            self._comms[comm_id] = comm
        elif message.kind == "comm_close" and (comm := self._comms.pop(comm_id, None)):
            ipykernel_internals.mark_closed(comm)
            manager.comms.pop(comm_id, None)

    def _on_comm_open(self, stream: Any, ident: Any, received: dict[str, Any]) -> Any:
        if self._widgets and (refusal := widgets.refuse_all_states(_as_message(received))):
            return self.publish(refusal)
        return self._open_comm(stream, ident, received)

    def _forward(self, received: dict[str, Any]) -> None:
        """Pass on a front end's message, and wait: it ignores output that comes after `idle`."""
        request = _as_message(received)
        if (answers := self._widgets.answer(request)) is not None:
            for answer in answers:
                self.publish(answer)
            return
        if request.header.pop("subshell_id", None) and (subshell := self._workers_subshell()):
            request.header["subshell_id"] = subshell  # So that it is served while a cell runs.
        self.callbacks_ran = True
        self.ask("shell", request, _CALLBACK_TIMEOUT)

    def _workers_subshell(self) -> str | None:
        if self._subshell is None:
            reply = self.ask("control", Message.new("create_subshell_request", {}), 2)
            self._subshell = reply.content.get("subshell_id", "") if reply else ""
        return self._subshell


def _as_message(received: dict[str, Any]) -> Message:
    buffers = [bytes(buffer) for buffer in received.get("buffers") or ()]
    return Message(dict(received["header"]), {}, received["metadata"], received["content"], buffers)
