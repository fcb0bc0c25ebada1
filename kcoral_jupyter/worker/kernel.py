"""ipykernel, with variables and files synced before and after each cell that a notebook sends."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from signal import SIGINT, signal
from typing import Any

import msgspec
from ipykernel.ipkernel import IPythonKernel
from IPython.core.debugger import Pdb

from kcoral_jupyter import accelerator, interrupts, ipykernel_internals, ipython_internals
from kcoral_jupyter.errors import headline
from kcoral_jupyter.hosts.bootstrap.private_env import is_private
from kcoral_jupyter.interrupt_guard import InterruptGuard
from kcoral_jupyter.link.blocking import BlockingStream
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.jupyter import SAVING, SERVING
from kcoral_jupyter.link.packets import Ready, Save
from kcoral_jupyter.link.rpc import CALL, TURN, CellMetadata
from kcoral_jupyter.link.shared_memory import Rings
from kcoral_jupyter.link.transfer import Aborted
from kcoral_jupyter.link.upload_cache import DiskCache
from kcoral_jupyter.ports import tunnel
from kcoral_jupyter.syntax.registry import KCoral
from kcoral_jupyter.worker import gpu_state, proxy_magics
from kcoral_jupyter.worker.cell import Cell
from kcoral_jupyter.worker.channel import Channel
from kcoral_jupyter.worker.environment import WorkerEnvironment
from kcoral_jupyter.worker.ipc.launch import WorkerArgs
from kcoral_jupyter.worker.main_thread import MainThread
from kcoral_jupyter.worker.notebook import NotebookService
from kcoral_jupyter.worker.server_socket import ServerSocket

Reply = dict[str, Any]
_NO_METADATA = CellMetadata(0, 0)


class WorkerKernel(IPythonKernel):  # type: ignore[misc]
    """The worker's kernel. A request with `kcoral` in its metadata comes with an RPC.

    Any other is served as usual.
    """

    is_kcoral_worker = True
    shell: Any
    _service: NotebookService
    _metadata = _NO_METADATA
    _config: KCoral | None = None
    _is_running_cell = False

    def prepare(self, args: WorkerArgs, context: Any) -> None:
        """Finish setting up, wait to be given to a session, and report as ready."""
        rings = Rings(args.rings, is_worker=True)
        os.close(args.rings)
        cache = functools.partial(DiskCache, Path(args.cache), args.cache_bytes)
        self._socket = ServerSocket(context, args.listeners["post"])
        self._main_thread = MainThread(self, context, args.listeners["shell"])
        self._channel = Channel(self._socket, self._on_request, rings, cache)
        self._saves_folder = Path(args.saves_folder)
        self._debuggers_hook = sys.breakpointhook
        sys.breakpointhook = self._breakpoint
        self._format = self.shell.displayhook.compute_format_data
        self.shell.displayhook.compute_format_data = self._format_with_card
        self._show_error = ipython_internals.traceback_display(self.shell)
        ipython_internals.patch_traceback_display(self.shell, self._on_error)
        # A notebook with the magics shows its own input.
        ipykernel_internals.echo_input_only_if(self, lambda sent: "kcoral" not in sent["metadata"])
        self._service = NotebookService(self.shell, args, self._channel)
        self._guard = InterruptGuard(self.shell)
        self.shell.input_transformers_post.append(self._transform)
        self.shell_handlers["comm_msg"] = self._on_comm_message
        for verb in ("create", "list", "delete"):
            self.control_handlers.setdefault(f"{verb}_subshell_request", self._refuse_subshell)
        environment = Environment.here()
        environment.packages["ipykernel"] = ipykernel_internals.installed_version()
        environment = msgspec.structs.replace(environment, follows_packages=is_private(sys.prefix))
        ready = Ready(
            environment,
            os.getpid(),
            args.folder,
            bool(args.cache_bytes),
            "",
            args.project,
            args.copies,
        )
        assigned = self._channel.await_assignment()
        self.shell.history_manager.enabled = assigned.is_proxy_kernel
        if assigned.is_proxy_kernel:
            self._config = proxy_magics.install(self._service.sync, self._service.run_magic)
        self._service.environment = WorkerEnvironment()
        self._socket.send(ready)

    def _on_request(self, request: BlockingStream | Save) -> None:
        """On the I/O thread: give each request to the thread that serves it."""
        if isinstance(request, Save):
            self._main_thread.submit(SAVING, lambda: self._socket.send(self._service.save(request)))
        elif request.state.service == CALL:
            self._main_thread.submit(SERVING, lambda: self._service.serve_call(request))
        elif request.state.service == TURN:
            self._service.background.lend_turn(request)
        else:
            tunnel.serve(request)

    def pre_handler_hook(self) -> None:
        """Have an interrupt be noted from the first moment of one of our requests.

        ipykernel's own handler raises, and a request that is hit so early is never answered.
        """
        request = self.get_parent("shell")
        if "kcoral" in request["metadata"] or request["header"]["msg_type"].startswith("kcoral_"):
            self._channel.interrupted = False
            self.saved_sigint_handler = signal(SIGINT, lambda *_: self._channel.interrupt())
        else:
            super().pre_handler_hook()

    async def execute_request(self, stream: Any, ident: Any, parent: Any) -> None:
        ours = parent["metadata"].get("kcoral")
        if not ours:
            await super().execute_request(stream, ident, parent)
            return
        metadata = self._metadata = msgspec.convert(ours, CellMetadata)
        self.shell.execution_count = metadata.count
        history = self.shell.history_manager
        for inputs in (history.input_hist_raw, history.input_hist_parsed):  # So that `In[n]` fits.
            inputs += [""] * (metadata.count - len(inputs))
        self._channel.has_client |= metadata.job  # A job begins with no `Join`.
        try:
            with self._channel.serving_cell(metadata.stream):
                # The reply takes the pipe, which spares it a trip through ipykernel's threads.
                await super().execute_request(self.iopub_socket, ident, parent)
        finally:
            self._metadata = _NO_METADATA

    async def do_execute(self, code: str, *args: Any, **kwargs: Any) -> Reply:
        if "kcoral" not in self.get_parent("shell")["metadata"]:
            had_debugpy = "debugpy" in self.shell.user_ns
            reply: Reply = await super().do_execute(code, *args, **kwargs)
            if not had_debugpy and ipykernel_internals.starts_debugger(code):
                self.shell.user_ns.pop("debugpy", None)
            return reply
        if self._metadata.job:
            from kcoral_jupyter.jobs.worker import dispatch

            stored_in = self._saves_folder if self._metadata.is_stored else None
            dispatch.serve(self._channel, self._publish, stored_in)
            return {"status": "ok", "execution_count": 0, "user_expressions": {}, "payload": []}
        cell_id = self.get_parent("shell")["header"]["msg_id"]
        cell = Cell(self._service, cell_id, code)
        try:
            cell.prepare(self._metadata.receipt)
            with cell.running():
                reply = await self._run(code, *args, **kwargs)
            reply = self._with_late_error(cell.record_set_up(reply))
        except (KeyboardInterrupt, Aborted):
            reply = self._fail(KeyboardInterrupt())
        except Exception as error:
            reply = self._fail(error)
        return cell.finish(reply)

    def _publish(self, kind: str, content: dict[str, Any]) -> None:
        self.session.send(self.iopub_socket, kind, content, self.get_parent("shell"))

    async def _run(self, code: str, *args: Any, **kwargs: Any) -> Reply:
        try:
            self._guard.begin_request()
            with interrupts.installed(self._guard.on_signal):
                with interrupts.handled_by(self._channel.interrupt):  # It reads packets.
                    self._channel.check()
                self._is_running_cell = True
                reply: Reply = await super().do_execute(code, *args, **kwargs)
        finally:
            self._is_running_cell = False
        return reply

    def _with_late_error(self, reply: Reply) -> Reply:
        """A GPU reports an error only after the code that caused it has moved on."""
        late = None if self._service.is_gpu_broken else accelerator.late_error()
        if late and reply["status"] == "ok":
            return self._fail(late, "The GPU reported this when the cell's work had finished.")
        if late:
            self._service.is_gpu_broken = bool(accelerator.late_error())
            then = gpu_state.POISONED if self._service.is_gpu_broken else ""
            self._service.sync.context.warnings.append(
                f"The GPU also reported: {late}\n{then}".strip()
            )
        return reply

    def _fail(self, error: BaseException, *notes: str) -> Reply:
        """Fail a cell with an error that has no frame of the user's."""
        render = getattr(error, "_render_traceback_", None)
        lines = [*(render() if render else [headline(type(error).__name__, str(error))]), *notes]
        self._on_error(type(error), error, lines)
        return {
            "status": "error",
            "ename": type(error).__name__,
            "evalue": str(error),
            "traceback": ipykernel_internals.last_traceback(self.shell),
            "execution_count": self._metadata.count,
            "user_expressions": {},
            "payload": [],
        }

    def _on_error(self, kind: type, error: BaseException, lines: list[str]) -> None:
        service = self._service
        if gpu_state.is_out_of_memory(error):
            lines = [*lines, gpu_state.largest(service.sync.variables())]
        elif isinstance(error, RuntimeError) and accelerator.late_error():
            service.is_gpu_broken = True  # Only a sticky error shows a second time.
            lines = [*lines, gpu_state.POISONED]
        running = self.shell.displayhook.exec_result
        is_fatal = running is None or error in (running.error_in_exec, running.error_before_exec)
        if is_fatal and self._metadata.raised_there and self._is_outermost():
            # The notebook shows it by raising it. This is for one that attaches later.
            content = {"ename": kind.__name__, "evalue": str(error), "traceback": lines}
            parent = self.get_parent("shell")
            metadata = {"raised_there": True}
            self.session.send(self.iopub_socket, "error", content, parent, metadata=metadata)
            ipykernel_internals.set_last_traceback(self.shell, lines)
        else:
            self._show_error(kind, error, lines)

    def _is_outermost(self) -> bool:
        """Whether the failing cell is the notebook's, and not one that `%%capture` runs."""
        frame: Any = sys._getframe()
        depth = 0
        while frame := frame.f_back:
            depth += frame.f_code.co_name == "run_cell_async"
        return depth <= 1

    def _breakpoint(self, *args: Any, **kwargs: Any) -> None:
        """Start pdb at `breakpoint()`, unless the visual debugger is on."""
        if getattr(getattr(self, "debugger", None), "is_started", False):
            self._debuggers_hook(*args, **kwargs)
        elif not ipykernel_internals.allows_input(self):
            self.raw_input()  # Raises, and says why.
        else:
            Pdb().set_trace(sys._getframe(1))

    def _format_with_card(self, result: Any) -> Any:
        data, metadata = self._format(result)
        is_wanted = self._service.options.cards and (not self._config or self._config.cards)
        if is_wanted and list(data or ()) == ["text/plain"] and hasattr(type(result), "shape"):
            from kcoral_jupyter.display import cards

            with contextlib.suppress(Exception):  # A card is never worth failing a cell for.
                if html := cards.card(result, data["text/plain"]):
                    data["text/html"] = html
        return data, metadata

    def _transform(self, lines: list[str]) -> list[str]:
        """Add a blank line where the notebook has `%%kcoral`, so that tracebacks match.

        A cell that has ranks becomes the call that starts them.
        """
        if not self._metadata.below_magic or self.shell.displayhook.exec_result:
            return lines
        if self._service.options.ranks is None or not self._is_running_cell:
            return ["\n", *lines]
        return [f"get_ipython().kernel.run_in_ranks({''.join(lines)!r})\n"]

    def run_in_ranks(self, code: str) -> Any:
        return self._service.ranks.run(code, self._service.options.ranks or 0, self._metadata.count)

    def _refuse_subshell(self, stream: Any, ident: Any, message: Any) -> None:
        """Refuse a request that ipykernel 6, which has no subshells, would leave unanswered."""
        why = "Subshells need ipykernel 7 or later on the worker."
        content = {"status": "error", "ename": "Unsupported", "evalue": why, "traceback": [why]}
        kind = message["header"]["msg_type"].replace("_request", "_reply")
        self.session.send(stream, kind, content, message, ident)

    def _on_comm_message(self, stream: Any, ident: Any, message: Any) -> None:
        manager: Any = self.comm_manager
        comm = manager.comms.get(message["content"].get("comm_id"))
        callback = ipykernel_internals.message_callback(comm)
        if callback and callback not in self._service.ran_callbacks:
            self._service.ran_callbacks.append(callback)
        with self._service.running():
            manager.comm_msg(stream, ident, message)
