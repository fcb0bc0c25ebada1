"""Run the front end's cells, one at a time, on the main thread."""

import ast
import atexit
import functools
import queue
import re
from typing import Any

from kcoral_jupyter.background.messages import Peek, Peeked
from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import CannotMove, KCoralError, UsageError, as_content
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.link.rpc import RunCell
from kcoral_jupyter.notebook import cell as remote_cell
from kcoral_jupyter.notebook import commands, lifecycle
from kcoral_jupyter.notebook.proxy.frontend import KernelFrontend
from kcoral_jupyter.notebook.proxy.sockets import FrontendRequest
from kcoral_jupyter.notebook.session import Session
from kcoral_jupyter.notebook.target import Destination
from kcoral_jupyter.saves.carry_over import CarryOver
from kcoral_jupyter.syntax import magics, split

_OK: dict[str, Any] = {"status": "ok", "payload": [], "user_expressions": {}}
_NO_DEBUGGER = "The new worker's debugger did not start. Switch the debugger off and on again."


class Executor:
    """Runs each `execute_request`: its `%kcoral_*` magics here, and its code on the worker."""

    def __init__(self, frontend: KernelFrontend, url: str, environment: list[str]) -> None:
        destination = Destination(default_url=url)
        self.session = Session(frontend, CarryOver(), commands.run_magic, destination, environment)
        atexit.register(lifecycle.close, self.session)
        self._frontend = frontend
        self._count = 0

    def connect(self, only_if_free: bool = False) -> None:
        """Have a worker. If a session is opened here, its banner waits for a visible cell."""
        session = self.session
        if not only_if_free:
            if session.running:
                session.running.wait()
            lifecycle.resume(session)
        self._frontend.holds_notices = not session.is_open
        try:
            lifecycle.connect(session, only_if_free)
        finally:
            self._frontend.holds_notices = False
        session.start_worker()
        try:
            self._frontend.debugger.catch_up(functools.partial(session.client.send, "control"))
        except queue.Empty:
            self._frontend.notify(notices.warning(_NO_DEBUGGER))

    def run(self, request: FrontendRequest) -> dict[str, Any]:
        """Run a cell, and return the content of its reply."""
        content = request.message.content
        code = content["code"]
        silent = content.get("silent", False)
        count = self._count + 1
        if not silent:
            self._frontend.publish(
                "execute_input", {"code": code, "execution_count": count}, request
            )
            if content.get("store_history", True) and code.strip():
                self._count = count
        self._frontend.cell = request
        try:
            reply = self._run_steps(request.message, count)
            if reply["status"] == "ok":
                self._frontend.release_notices()
        except (Exception, KeyboardInterrupt) as error:
            reply = self._fail(request, error)
        finally:
            self._frontend.cell = None
        return reply | {"execution_count": self._count}

    def _run_steps(self, message: Message, count: int) -> dict[str, Any]:
        reply = _OK
        found = split.split(message.content["code"])
        for index, step in enumerate(found, 1):
            if isinstance(step, split.MagicCall):
                commands.run_magic(self.session, step.name, self._expanded(step.line, count))
            elif isinstance(step, split.PeekCall):
                lifecycle.retry_if_saved(self.session, functools.partial(self._peek, step))
            else:
                changes = {} if index == len(found) else {"silent": True}
                reply = self._run_code(message, count, code=step, **changes)
                if reply["status"] != "ok":
                    break
        return reply

    def _run_code(self, message: Message, count: int, **changes: Any) -> dict[str, Any]:
        content: dict[str, Any] = message.content | changes | {"stop_on_error": False}
        line = split.magic_line(content["code"])
        options = RunCell(count=count, below_magic=line is not None)
        if line is not None:
            options = options.with_flags(magics.read_cell(self._expanded(line, count)))
        if options.background:
            content["allow_stdin"] = False
        request = Message(message.header, {}, dict(message.metadata), content, message.buffers)
        self.connect()
        return remote_cell.run(self.session, request, options)

    def _peek(self, call: split.PeekCall) -> None:
        """Show a value, or have the worker give a name its copy once any background cell ends."""
        expression = magics.read_expression(call.expression)
        session = self.session
        lifecycle.connect(session)
        try:
            with session.turn_beside_background():
                if session.running:
                    session.running.explain_peek(expression)
                answer = session.call(Peek(expression, bind=call.name)).message
        except CannotMove as error:
            raise KCoralError(f"Cannot peek at `{expression}`: {error}") from None
        if isinstance(answer, Peeked) and answer.shown:
            content = answer.shown | {"execution_count": self._count}
            self._frontend.show(Message.new("execute_result", content))

    def _expanded(self, line: str, count: int) -> str:
        """A magic's line, with `{name}` and `$name` filled in from the worker's variables."""
        if not self.session.is_open or not re.search(r"[{$]", line):
            return line
        asked = {"line": f"get_ipython().var_expand({line!r})"}
        message = Message.new("execute_request", {"silent": True, "user_expressions": asked})
        found = self._run_code(message, count, code="")["user_expressions"]["line"]
        if found["status"] != "ok":
            raise UsageError(f"Cannot fill in {line!r}: {found['evalue']}")
        return str(ast.literal_eval(found["data"]["text/plain"]))

    def _fail(self, request: FrontendRequest, error: BaseException) -> dict[str, Any]:
        content = as_content(error)
        self._frontend.publish("error", content, request)
        return _OK | content | {"status": "error"}
