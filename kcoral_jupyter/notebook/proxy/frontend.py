"""The front end, as a session sees it, and the requests that the worker has yet to answer."""

import functools
import platform
import queue
import threading
from typing import Any

from kcoral_jupyter import interrupts, ipykernel_internals
from kcoral_jupyter.client.frontend import Sink
from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.link import widgets
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.jupyter import COMMS, Message
from kcoral_jupyter.notebook.proxy.debugger import Debugger
from kcoral_jupyter.notebook.proxy.sockets import FrontendRequest, Sockets
from kcoral_jupyter.syntax import editor_requests
from kcoral_jupyter.version import __version__

# What to answer, with no worker, so that a front end carries on.
_EMPTY_REPLIES: dict[str, dict[str, Any]] = {
    "complete_request": {"matches": [], "cursor_start": 0, "cursor_end": 0, "metadata": {}},
    "inspect_request": {"found": False, "data": {}, "metadata": {}},
    "history_request": {"history": []},
    "comm_info_request": {"comms": {}},
    "is_complete_request": {"status": "unknown"},
    "list_subshell_request": {"subshell_id": []},
    "delete_subshell_request": {},
}


class KernelFrontend:
    """The `Frontend` of the proxy kernel, which speaks Jupyter's protocol itself."""

    has_page = True

    def __init__(self, sockets: Sockets) -> None:
        self.cell: FrontendRequest | None = None
        self.subshells: set[str] = set()
        self.inputs: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.is_asking = False
        self.holds_notices = False
        self.debugger = Debugger()
        self._sockets = sockets
        self._widgets = widgets.Widgets()
        self._held: list[Notice] = []
        self._in_flight: dict[str, tuple[FrontendRequest, set[str]]] = {}
        self._comms: set[str] = set()
        self._lock = threading.RLock()

    # Answers of our own

    def publish(self, kind: str, content: dict[str, Any], request: FrontendRequest | None) -> None:
        self._sockets.publish(
            Message.new(kind, content, request.message.header if request else None)
        )

    def status(self, state: str, request: FrontendRequest | None) -> None:
        self.publish("status", {"execution_state": state}, request)

    def reply(
        self, request: FrontendRequest, content: dict[str, Any], metadata: Any = None
    ) -> None:
        header = request.message.header
        self._add_orphans(request.message, content)
        reply = Message.new(request.message.kind.replace("_request", "_reply"), content, header)
        reply.metadata = metadata or {}
        self._sockets.send(request.channel, request.route, reply)

    def answer(self, request: FrontendRequest, content: dict[str, Any]) -> None:
        """Answer a request whole: `busy`, the reply if it takes one, and `idle`."""
        self.status("busy", request)
        if request.message.kind.endswith("_request"):
            self.reply(request, content)
        self.status("idle", request)

    def answer_for_orphans(self, request: FrontendRequest) -> bool:
        """Answer a message about the widgets of a worker that has ended. False for any other."""
        with self._lock:
            refusal = self._widgets.orphans() and widgets.refuse_all_states(request.message)
            answers = [refusal] if refusal else self._widgets.answer(request.message)
        if answers is None:
            return False
        self.status("busy", request)
        for answer in answers:
            self._sockets.publish(answer)
        self.status("idle", request)
        return True

    def _add_orphans(self, request: Message, reply: dict[str, Any]) -> None:
        if request.kind == "comm_info_request":
            orphans = self._widgets.orphans(request.content.get("target_name"))
            reply["comms"] = reply.get("comms", {}) | orphans

    def kernel_info(self, worker: Environment | None) -> dict[str, Any]:
        """The `kernel_info_reply` for a worker, or for this machine before there is one."""
        features = ["debugger"]
        version = (
            worker.packages["ipykernel"] if worker else ipykernel_internals.installed_version()
        )
        if ipykernel_internals.has_subshells(version):
            features.insert(0, "kernel subshells")
        return {
            "status": "ok",
            "protocol_version": "5.5",
            "implementation": "kcoral-jupyter",
            "implementation_version": __version__,
            "language_info": {
                "name": "python",
                "version": worker.python if worker else platform.python_version(),
                "mimetype": "text/x-python",
                "codemirror_mode": {"name": "ipython", "version": 3},
                "pygments_lexer": "ipython3",
                "nbconvert_exporter": "python",
                "file_extension": ".py",
            },
            "banner": "KCoral GPU: every cell runs on the worker. See %kcoral_status.\n",
            "help_links": [],
            "debugger": True,
            "supported_features": features,
        }

    def unanswerable(self, request: Message) -> dict[str, Any]:
        """The content of the reply to a request that has no worker to go to."""
        if request.kind in _EMPTY_REPLIES:
            return {"status": "ok"} | _EMPTY_REPLIES[request.kind]
        if editor_requests.purpose(request.content):
            return {"status": "aborted"}
        why = "There is no worker. Run a cell to see why."
        if request.kind == "debug_request":
            asked = {
                "request_seq": request.content.get("seq"),
                "command": request.content.get("command"),
            }
            # JupyterLab takes a failed `debugInfo` to mean that the debugger is off.
            body = self.debugger.info() if asked["command"] == "debugInfo" else {}
            outcome = {"success": True} if body else {"success": False, "message": why}
            return {"type": "response", "seq": 0, "body": body} | outcome | asked
        return {"status": "error", "ename": "WorkerDied", "evalue": why, "traceback": [why]}

    # Requests that pass through

    def expect(self, request: FrontendRequest) -> None:
        """Remember a request that goes to the worker, until its reply and `idle` are back."""
        awaited = {"idle", "reply"} if request.message.kind.endswith("_request") else {"idle"}
        with self._lock:
            self._in_flight[request.message.id] = request, awaited

    def forward(self, channel: str, message: Message) -> None:
        if self.debugger.take(message):
            return
        with self._lock:
            request, awaited = self._in_flight.get(message.parent_id, (None, set()))
            if channel == "iopub":
                if request or message.kind != "status":
                    self._publish_workers(message)
            elif request:
                self._add_orphans(request.message, message.content)
                self._sockets.send(channel, request.route, message)
            if message.kind == "create_subshell_reply":
                self.subshells.add(message.content.get("subshell_id", ""))
            if message.is_idle:
                awaited.discard("idle")
            elif channel in ("shell", "control"):
                awaited.discard("reply")
            if not awaited:
                self._in_flight.pop(message.parent_id, None)

    def worker_lost(self) -> None:
        """Answer every request in flight, or the front end would wait for ever."""
        with self._lock:
            for request, awaited in self._in_flight.values():
                if "reply" in awaited:
                    self.reply(request, self.unanswerable(request.message))
                if "idle" in awaited:
                    self.status("idle", request)
            for update in self._widgets.orphan_all():
                self._sockets.publish(update)
            for comm_id in self._comms:
                if comm_id not in self._widgets:
                    self.publish("comm_close", {"comm_id": comm_id, "data": {}}, None)
            for each in (self._in_flight, self._comms, self.subshells):
                each.clear()
        self.debugger.worker_lost()
        if self.is_asking:
            self.inputs.put(None)

    def _publish_workers(self, message: Message) -> None:
        if message.kind == "comm_open":
            self._comms.add(message.content["comm_id"])
        elif message.kind == "comm_close":
            self._comms.discard(message.content["comm_id"])
        self._sockets.publish(self._widgets.for_page(message) if message.kind in COMMS else message)

    # The running cell

    def show(self, message: Message) -> None:
        self._show_under(self.cell, message)

    def pin(self) -> Sink:
        return functools.partial(self._show_under, self.cell)

    def _show_under(self, cell: FrontendRequest | None, message: Message) -> None:
        self.debugger.take(message)
        if cell:
            message.parent = cell.message.header
        with self._lock:
            self._publish_workers(message)

    def notify(self, notice: Notice, display_id: str | None = None, update: bool = False) -> None:
        """Show a notice under the running cell, or hold it until there is a visible one."""
        self._held = [each for each in self._held if not (each.banner_id and notice.banner_id)]
        is_held = self.holds_notices and not display_id
        if self.cell and not (is_held or self.cell.message.content.get("silent")):
            kind = "update_display_data" if update else "display_data"
            self.publish(kind, notice.content(display_id), self.cell)
        elif not display_id:
            self._held.append(notice)

    def release_notices(self) -> None:
        held, self._held = self._held, []
        for notice in held:
            self.notify(notice)

    @property
    def can_ask(self) -> bool:
        return bool(self.cell and self.cell.message.content.get("allow_stdin"))

    def ask(self, prompt: str, password: bool) -> str:
        assert self.cell
        self.inputs = queue.SimpleQueue()
        self.is_asking = True
        try:
            content = {"prompt": prompt, "password": password}
            request = Message.new("input_request", content, self.cell.message.header)
            self._sockets.send("stdin", self.cell.route, request)
            if (typed := interrupts.take(self.inputs)) is None:
                raise EOFError
            return typed
        finally:
            self.is_asking = False
            self._sockets.withdraw_prompt()
