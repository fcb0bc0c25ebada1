"""Keep the front end's debugger working when the worker behind the proxy kernel is replaced."""

import copy
import queue
from collections.abc import Callable
from typing import Any

from kcoral_jupyter import interrupts
from kcoral_jupyter.link.jupyter import Message

_STEPS = (
    "initialize", "attach", "dumpCell", "setBreakpoints", "setExceptionBreakpoints",
    "configurationDone",
)  # fmt: skip
"""The requests that set a debugger up, in the order in which a new one must get them."""
_PATH_KEYS = ("path", "source", "sourcePath", "tmpFilePrefix")
_TIMEOUT = 30


class Debugger:
    """Records how the front end has set its debugger up, and repeats that on each new worker.

    A cell's file is in a folder that is named after the worker's process. The front end knows only
    the first such folder, so paths are translated both ways.
    """

    def __init__(self) -> None:
        self._set_up: dict[tuple[str, str], dict[str, Any]] = {}
        self._front_ends_folder = self._workers_folder = ""
        self._is_behind = False
        self._info: dict[str, Any] = {}
        """A worker's last answer to `debugInfo`."""
        self._replies: dict[str, queue.SimpleQueue[dict[str, Any] | None]] = {}

    def for_worker(self, request: dict[str, Any]) -> dict[str, Any]:
        """Record the content of a front end's `debug_request`, and return what to send on."""
        command = request.get("command")
        arguments = request.get("arguments") or {}
        if command == "disconnect":
            self._set_up.clear()
        elif command in _STEPS:
            subject = arguments.get("code") or arguments.get("source", {}).get("path", "")
            self._set_up[command, subject] = request
        self._is_behind = False
        return _translated(request, self._front_ends_folder, self._workers_folder)

    def take(self, message: Message) -> bool:
        """Translate a message of the worker's in place. True if it only answers `catch_up`."""
        if message.kind == "debug_reply":
            body = message.content.get("body") or {}
            if cell_file := body.get("tmpFilePrefix") or body.get("sourcePath"):
                self._workers_folder = cell_file.rpartition("/")[0] + "/"
                self._front_ends_folder = self._front_ends_folder or self._workers_folder
            if message.content.get("command") == "debugInfo":
                self._info = body
            if replies := self._replies.get(message.parent_id):
                replies.put(body)
                return True
        if message.kind in ("debug_reply", "debug_event"):
            folders = self._workers_folder, self._front_ends_folder
            message.content = _translated(message.content, *folders)
        return False

    def info(self) -> dict[str, Any]:
        """The answer to `debugInfo` that the next worker will give, if any worker has given one."""
        if not self._info:
            return {}
        breakpoints = [
            {"source": path, "breakpoints": request["arguments"]["breakpoints"]}
            for (command, path), request in self._set_up.items()
            if command == "setBreakpoints"
        ]
        return self._info | {
            "isStarted": ("initialize", "") in self._set_up,
            "tmpFilePrefix": self._front_ends_folder,
            "breakpoints": breakpoints,
            "stoppedThreads": [],
        }

    def worker_lost(self) -> None:
        self._is_behind = True
        for replies in list(self._replies.values()):
            replies.put(None)

    @property
    def is_behind(self) -> bool:
        """Whether the worker is new, and must `catch_up` before it gets a cell or a request."""
        return self._is_behind and bool(self._front_ends_folder or self._set_up)

    def catch_up(self, send: Callable[[Message], None]) -> None:
        """Set a new worker's debugger up as the front end believes it to be.

        Raises `queue.Empty` if the worker does not answer.
        """

        def ask(content: dict[str, Any]) -> dict[str, Any]:
            request = Message.new("debug_request", content)
            replies = self._replies[request.id] = queue.SimpleQueue()
            send(request)
            try:
                if (body := interrupts.take(replies, _TIMEOUT)) is None:
                    raise queue.Empty
                return body
            finally:
                del self._replies[request.id]

        try:
            if self.is_behind:
                info = ask({"type": "request", "seq": 1, "command": "debugInfo"})
                steps = _STEPS[2 if info.get("isStarted") else 0 :]
                recorded = [each for each in self._set_up.values() if each["command"] in steps]
                for request in sorted(recorded, key=lambda each: steps.index(each["command"])):
                    ask(_translated(request, self._front_ends_folder, self._workers_folder))
        finally:
            self._is_behind = False


def _translated(content: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    """A copy in which each path under the folder `old` is under `new`."""
    content = copy.deepcopy(content)
    pending: list[Any] = [content] if old and new else []
    while pending:
        if isinstance(each := pending.pop(), list):
            pending += each
        elif isinstance(each, dict):
            pending += each.values()
            for key in _PATH_KEYS:
                if isinstance(path := each.get(key), str) and path.startswith(old):
                    each[key] = new + path.removeprefix(old)
    return content
