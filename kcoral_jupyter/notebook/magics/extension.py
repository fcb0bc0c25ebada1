"""`%%kcoral`, `%kcoral` and the other magics, as the notebook's own shell has them."""

import atexit
from typing import Any

from msgspec.structs import replace

from kcoral_jupyter import formatting, ipykernel_internals, patches
from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import UsageError, describe, imitation
from kcoral_jupyter.files.notebook import hints as file_hints
from kcoral_jupyter.interrupt_guard import InterruptGuard
from kcoral_jupyter.ipython_internals import prompt
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.link.packets import JupyterChannel
from kcoral_jupyter.link.rpc import RunCell
from kcoral_jupyter.namespace import results, set_up
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.notebook import cell as remote_cell
from kcoral_jupyter.notebook import commands, lifecycle
from kcoral_jupyter.notebook.magics import completion, set_up_hints
from kcoral_jupyter.notebook.magics.automagic import AbsentNameChecker
from kcoral_jupyter.notebook.magics.comms import CommBridge
from kcoral_jupyter.notebook.magics.frontend import ShellFrontend
from kcoral_jupyter.notebook.magics.local_cells import LocalCells
from kcoral_jupyter.notebook.magics.variables import NamespaceSync
from kcoral_jupyter.notebook.session import Session
from kcoral_jupyter.notebook.target import Destination, Target
from kcoral_jupyter.patches import Patch
from kcoral_jupyter.syntax import cuda, magics, registry

_loaded: "dict[Any, Extension]" = {}
_last_targets: dict[Any, Target | None] = {}
"""By shell, where an unloaded extension was connected, for after `%reload_ext`."""


class Extension:
    """The magics in one shell, and all that they need."""

    _is_built = False

    def __init__(self, shell: Any, target: Target | None) -> None:
        self._shell = shell
        comms = CommBridge(shell, self._send)
        self._frontend = ShellFrontend(shell, comms)
        sync = ShellSync(
            shell,
            is_worker=False,
            before_import=self._before_import,
            explain_error=self._explain_error,
        )
        self._variables = NamespaceSync(sync, self._frontend.notify)
        destination = Destination(target)
        self._session = Session(self._frontend, self._variables, commands.run_magic, destination)
        atexit.register(lifecycle.close, self._session)
        self._local = LocalCells(
            self._session, self._variables, self._frontend, self._show_remotely
        )
        self._config = registry.register(shell, self._cell, self._line, self._peek, self._command)
        registry.register_cuda(shell, self._cuda)
        patches.of(shell).add(Patch.MAGICS, lambda: registry.unregister(shell, self._config))
        completion.Introspection(sync, comms, self._local.views)
        AbsentNameChecker(sync)
        guard = InterruptGuard(shell)
        if self._frontend.kernel:
            ipykernel_internals.guard_cells(self._frontend.kernel, guard)
        self._is_built = True

    def close(self) -> Target | None:
        """Disconnect, and undo the shell's patches. Returns where the user last connected."""
        if self._session.is_open:
            commands.run_magic(self._session, "kcoral_disconnect", "")
        patches.of(self._shell).undo()
        return self._session.destination.target

    def _send(self, channel: JupyterChannel, message: Message) -> bool:
        session = self._session
        if not (session.is_open and session.client.is_alive):
            return False
        must_queue = session.running and channel == "shell" and "subshell_id" not in message.header
        if not (must_queue and message.kind.endswith("_request")):  # Nobody would read the reply.
            session.client.send(channel, message)
        return not (session.client.is_quiet or must_queue)

    def _before_import(self, module: str) -> None:
        if self._is_built:
            self._local.files.before_import(module)

    def _explain_error(self, error: BaseException) -> str:
        session = self._session
        if session.is_open and session.files and isinstance(error, FileNotFoundError):
            return file_hints.explain_missing_file(session.files.state, error)
        return self._set_up_hint(describe(error), is_remote=False) if session.is_open else ""

    def _set_up_hint(self, error: str, is_remote: bool) -> str:
        return set_up_hints.explain(error, self._shell.history_manager.input_hist_raw, is_remote)

    def _command(self, name: str, line: str) -> None:
        commands.run_magic(self._session, name, line)
        self._local.resume()

    def _peek(self, line: str) -> Any:
        value = self._local.background.peek(line)
        if not self._session.running:
            self._local.resume()
        return value

    def _cell(self, line: str, cell: str) -> Any:
        args = magics.read_cell(line)
        session = self._session
        if session.running:
            session.running.wait()
        lifecycle.connect(session)
        self._variables.check_defined(args.input, "-i")
        if args.both:  # What the worker's run changes is replaced by the notebook's copy.
            session.start_worker()
            self._variables.before_cell(session, self._variables.sync.read(cell))
        options = RunCell(count=prompt(self._shell), below_magic=True, inputs=args.input)
        self._run(cell, options.with_flags(args))
        result = self._set_up_here(cell) if args.both else None
        if args.output:
            self._variables.check_defined(args.output, "-o")
            self._fetch(args.output)
        return result

    def _set_up_here(self, cell: str) -> Any:
        with self._variables.sync.setting_up(cell) as kept:
            result = set_up.execute(self._shell, cell)
        if kept:
            names = formatting.names(map(results.spelling, kept))
            self._frontend.notify(notices.quiet(f"Each side has its own {names}."))
        return result

    def _cuda(self, line: str, cell: str) -> None:
        """Send `%%kcoral_cuda` to the worker, which has this magic too."""
        cuda.CUDA.read(line)
        lifecycle.connect(self._session)
        self._run(f"%%{cuda.NAME} {line}\n{cell}", RunCell(count=prompt(self._shell)))

    def _line(self, line: str, local_ns: dict[str, Any]) -> Any:
        if not line.strip():
            raise UsageError("%kcoral needs a statement to run. For a whole cell, use %%kcoral.")
        if local_ns is not self._shell.user_ns and (
            own := self._variables.sync.read(line).needs & set(local_ns)
        ):
            raise UsageError(
                "%kcoral sees the notebook's variables, and not a function's "
                f"{formatting.names(own)}. "
                "Call the function in a %%kcoral cell instead."
            )
        options = RunCell(count=prompt(self._shell))
        if not any(line in each.remote_values for each in self._local.running()):
            self._run(line, options)
            return None
        self._run(f"_kcoral_value = {line}", options)
        self._fetch(["_kcoral_value"])
        return self._shell.user_ns.pop("_kcoral_value")

    def _show_remotely(self, statement: str) -> None:
        """Have the worker show a value as a local cell would, and wait for no GPU."""
        count = prompt(self._shell)
        self._variables.sync.results.shown_for_notebook.add(f"_{count}")
        self._run(statement, RunCell(count=count, cards=False, use="none", is_partial_fetch=True))

    def _fetch(self, names: list[str]) -> None:
        lifecycle.connect(self._session)
        self._variables.before_cell(self._session, CellUsage(names=set(names), needs=set(names)))
        self._variables.report()

    def _run(self, code: str, options: RunCell) -> None:
        if self._variables.doubts:
            self._variables.doubts.check(self._variables.sync.read(code))
        may_ask = self._frontend.can_ask and not options.background
        content = {"code": code, "allow_stdin": may_ask, "stop_on_error": False}
        request = Message.new("execute_request", content)
        request.content["silent"] = options.both  # The result that is shown is the notebook's.
        if self._frontend.kernel:  # Late output and `Output` widgets go by the front end's id.
            header = self._shell.get_parent()["header"]
            request.header |= {key: header[key] for key in ("msg_id", "session") if key in header}
        cards = options.cards and self._config.cards
        reply = remote_cell.run(self._session, request, replace(options, cards=cards))
        self._variables.report()
        self._pass_on(reply.get("payload", ()))
        self._local.resume()
        if reply["status"] != "ok":
            if hint := self._set_up_hint(f"{reply['ename']}: {reply['evalue']}", is_remote=True):
                self._frontend.notify(notices.warning(hint))
            raise imitation(reply)

    def _pass_on(self, payloads: list[dict[str, Any]]) -> None:
        """Hand a reply's payloads, such as the pager's text, to the front end."""
        for payload in payloads:
            if payload["source"] == "page" and not self._frontend.kernel:
                print(payload["data"]["text/plain"])
            elif payload["source"] != "ask_exit":
                self._shell.payload_manager.write_payload(payload)


def load(shell: Any) -> None:
    """Add the magics to a shell. A worker's has no use for them: its cells are remote already."""
    is_worker = getattr(getattr(shell, "kernel", None), "is_kcoral_worker", False)
    if shell not in _loaded and not is_worker:
        _loaded[shell] = Extension(shell, _last_targets.pop(shell, None))


def unload(shell: Any) -> None:
    if shell in _loaded:
        _last_targets[shell] = _loaded[shell].close()
        del _loaded[shell]
        if not _loaded:
            patches.of_process.undo()
