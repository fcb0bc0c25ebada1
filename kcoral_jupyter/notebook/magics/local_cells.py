"""Bring what a local cell reads up to date before it runs."""

import ast
from collections.abc import Callable
from typing import Any

from IPython.core.error import InputRejected

from kcoral_jupyter import patches
from kcoral_jupyter.background.local_cells import BesideBackground
from kcoral_jupyter.client.states import Replication
from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import KCoralError, WorkerDied, as_content, imitation
from kcoral_jupyter.files.notebook.local_cells import LocalFiles
from kcoral_jupyter.namespace.analysis import cells
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.notebook import lifecycle
from kcoral_jupyter.notebook.magics.frontend import ShellFrontend
from kcoral_jupyter.notebook.magics.partial_fetch_runner import PartialFetchRunner
from kcoral_jupyter.notebook.magics.variable_views import VariableViews
from kcoral_jupyter.notebook.magics.variables import NamespaceSync
from kcoral_jupyter.notebook.session import Session
from kcoral_jupyter.patches import Patch
from kcoral_jupyter.syntax import marker
from kcoral_jupyter.syntax.editor_requests import ONLY_LOOKING, Purpose


class LocalCells:
    """Hooks that sync variables and files before and after each local cell.

    It is an AST transformer, as IPython swallows an event handler's errors. `run_remotely` runs a
    statement that only shows a value of the worker's.
    """

    def __init__(
        self,
        session: Session,
        variables: NamespaceSync,
        frontend: ShellFrontend,
        run_remotely: Callable[[str], None],
    ) -> None:
        self._shell = shell = variables.sync.shell
        self._session = session
        self._variables = variables
        self._frontend = frontend
        self.files = LocalFiles(session)
        self.background = BesideBackground(session, variables)
        self.views = VariableViews(session, variables)
        self._partial_fetches = PartialFetchRunner(
            session, variables, self._prepare_again, run_remotely
        )
        self._trees: list[ast.AST] = []
        self._depth = 0
        self._evaluate = shell.user_expressions
        made = patches.of(shell)
        made.add(Patch.LOCAL_CELLS, self.files.close)
        made.insert(Patch.LOCAL_CELLS, shell, "ast_transformers", self, first=False)
        made.replace(Patch.LOCAL_CELLS, shell, "user_expressions", self._user_expressions)
        made.listen(Patch.LOCAL_CELLS, shell.events, "pre_run_cell", self._enter)
        made.listen(Patch.LOCAL_CELLS, shell.events, "post_run_cell", self._leave)
        made.listen(Patch.LOCAL_CELLS, shell.events, "post_execute", self._note_callback)

    def visit(self, tree: ast.Module) -> ast.Module:
        purpose = self._frontend.editors_purpose
        if purpose is Purpose.OVERVIEW:
            self.views.begin()
        if purpose in ONLY_LOOKING:
            return tree
        is_outermost = self._depth == 1 and not self._trees
        if self._depth:
            self._trees.append(tree)
        is_needed = self._session.is_open or self._session.is_saved or self._variables.doubts
        if is_needed and not (_ends_background(tree) or _only_attaches(tree)):
            try:
                wanted = self._read(tree)
                if purpose is Purpose.ONE_VALUE:
                    wanted = self.views.narrowed(wanted)
                if is_outermost and self._partial_fetches.rewrite(tree, wanted):
                    self._prepare(self._read(tree))
                    self._partial_fetches.fetch()
                else:
                    self._prepare(wanted)
                self._variables.doubts.check(wanted)
            except (Exception, KeyboardInterrupt) as error:
                self._note_error(error)
                raise _refusal(error) from None
        return tree

    def running(self) -> list[CellUsage]:
        """What the running cell reads, with any cells that it runs in turn."""
        if self._trees:
            return list(map(self._read, self._trees))
        return [self._variables.sync.read(self._shell.history_manager.input_hist_raw[-1])]

    def resume(self) -> None:
        """Sync the rest of the running cell after a turn on the worker, in which names changed."""
        self._prepare_again(with_writes=True)

    def _prepare_again(self, with_writes: bool = False) -> None:
        for wanted in self.running():
            if with_writes:
                wanted.names |= wanted.writes
            wanted.needs.clear()
            self._prepare(self._partial_fetches.extend(wanted))

    def _user_expressions(self, expressions: dict[str, str]) -> dict[str, Any]:
        """Evaluate the expressions that a request asks for after its code, each as a cell."""
        found: dict[str, Any] = {}
        for key, code in expressions.items():
            try:
                self.visit(ast.parse(code.strip()))
                found |= self._evaluate({key: code})
            except (InputRejected, SyntaxError) as error:
                found[key] = as_content(error) | {"status": "error"}
            self.views.end()
        return found

    def _read(self, tree: ast.AST) -> CellUsage:
        return cells.of_tree(tree, self._shell.input_transformer_manager.transform_cell)

    def _prepare(self, wanted: CellUsage) -> None:
        uses_names = wanted.names or wanted.writes or wanted.everything or wanted.lists_names
        if uses_names or wanted.texts or wanted.modules:
            lifecycle.retry_if_saved(self._session, lambda: self._bring(wanted))

    def _bring(self, wanted: CellUsage) -> None:
        if beside := self.background.prepare(wanted):
            self.files.before_cell(beside.texts)
            return
        self.background.refuse_if_failed(wanted)
        session = self._session
        comms = self._frontend.comms
        if session.is_saved and not comms.callbacks_ran:
            usage = self._variables.prepare_alone(session, wanted)
            if usage:
                self.files.before_cell(usage.texts)
                return
        if not lifecycle.resume(session):
            return
        client = session.client
        if session.replication is Replication.UNJOINED:
            if not wanted.texts or client.launcher.same_folder or client.is_quiet:
                return
            session.start_worker()  # A new worker can tell which files the dead one wrote.
        is_in_step = session.replication is Replication.IN_STEP
        may_have_changed = self._variables.threads.note_cell(wanted) or comms.callbacks_ran
        if may_have_changed and is_in_step and not client.is_quiet:
            comms.callbacks_ran = False
            self._variables.exchange(session)
        try:
            self.files.before_cell(self._variables.before_cell(session, wanted).texts)
        finally:
            self._variables.report()

    def _note_error(self, error: BaseException | None) -> None:
        """The error for a worker's death names what was lost, so no later cell need fail for it."""
        if isinstance(error, WorkerDied):
            self._variables.accept_losses()

    def _note_callback(self) -> None:
        """Code that runs outside any cell is a widget's callback, or a front end's own."""
        if self._frontend.editors_purpose in ONLY_LOOKING:
            self.views.end()
        elif not self._depth:
            self._variables.sync.replica.drift.note_unanalysed_code()

    def _enter(self, info: Any) -> None:
        self._depth += 1
        if text := marker.near_miss(info.raw_cell):
            self._frontend.notify(notices.warning(text))

    def _leave(self, result: Any) -> None:
        is_blank = result is not None and not (result.info.raw_cell or "").strip()
        self._depth = max(self._depth - (not is_blank), 0)
        if self._depth or self._frontend.editors_purpose in ONLY_LOOKING:
            return
        self._trees.clear()
        self._note_error(result and result.error_in_exec)
        self._variables.restore_set_aside()
        self._partial_fetches.finish()
        self.files.after_cell()
        session = self._session
        if session.is_saved:
            self._variables.sync.after_cell()
        elif session.replication is not Replication.UNJOINED:
            try:
                self._variables.after_cell(session)
            except KCoralError as error:
                self._frontend.notify(notices.warning(str(error)))
            except KeyboardInterrupt:
                return  # The worker will hear with the next cell.


def _ends_background(tree: ast.AST) -> bool:
    """Whether a cell begins by waiting or cancelling. The rest of it is prepared after that."""
    match tree:
        case ast.Module([ast.Expr(ast.Call(_, [ast.Constant(name), *_]) as call), *_]):
            return name in ("kcoral_wait", "kcoral_cancel") and "get_ipython" in ast.unparse(call)
    return False


def _only_attaches(tree: ast.AST) -> bool:
    """Whether a cell is an `--attach` that reads no variable. It reports a lost worker itself."""
    match tree:
        case ast.Module(
            [ast.Expr(ast.Call(_, [ast.Constant("kcoral_connect"), ast.Constant(line)]))]
        ):
            return "--attach" in str(line) and not {"$", "{"} & set(str(line))
    return False


def _refusal(error: BaseException) -> BaseException:
    """The error in a form that stops a cell. IPython swallows any other from a transformer."""
    content = as_content(error)
    if not (isinstance(error, KeyboardInterrupt) or hasattr(error, "_render_traceback_")):
        content["evalue"] = f"This cell was not run: {content['evalue']}"
        del content["traceback"]  # It has the text without those words.
    return imitation(content, InputRejected)
