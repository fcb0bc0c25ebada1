"""Run a notebook's set-up cells on this worker, each once."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from kcoral_jupyter import interrupts
from kcoral_jupyter.errors import describe
from kcoral_jupyter.link.transfer import Aborted
from kcoral_jupyter.namespace import set_up
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.worker.channel import Channel


class SetUpCells:
    """The `--both` cells of a session. `prepare` fetches what a cell's code needs."""

    def __init__(self, sync: ShellSync, channel: Channel, prepare: Callable[[str], None]) -> None:
        self.has_run: dict[str, bool] = {}
        """By each cell's code, in order, whether this worker has run it."""
        self.with_values = False
        """Whether the notebook has variables of its own, and runs these cells too."""
        self.was_restored = False
        self._sync = sync
        self._channel = channel
        self._prepare = prepare

    def add(self, cells: Iterable[str]) -> None:
        for code in cells:
            self.has_run.setdefault(code, False)

    def run_pending(self) -> None:
        """Run, without their output, the cells that ran before this worker began."""
        for code in [code for code, has_run in self.has_run.items() if not has_run]:
            try:
                self._prepare(code)
                with (
                    self._undone(code),
                    self._channel.running_code(),
                    interrupts.raising(),
                    self._muted(),
                ):
                    set_up.execute(self._sync.shell, code)
            except Aborted:
                raise
            except (Exception, SystemExit) as error:
                warning = f"A --both cell failed on the new worker: {describe(error)}"
                self._sync.context.warnings.append(warning)
            self.has_run[code] = True

    @contextlib.contextmanager
    def _muted(self) -> Iterator[None]:
        """`sys.stdout` is not replaced, since a library that is being set up may keep it."""
        publisher = self._sync.shell.kernel.iopub_socket
        publisher.is_muted = True
        try:
            yield
        finally:
            publisher.is_muted = False

    def for_later(self, code: str) -> str:
        """Before a set-up cell runs: the code with which a later worker repeats it."""
        shell = self._sync.shell
        return set_up.with_inputs(shell.transform_cell(code), self._sync.read(code), shell.user_ns)

    def record(self, code: str) -> None:
        """Note a cell that has just run, as the latest."""
        self.has_run.pop(code, None)
        self.has_run[code] = True

    def first_run(self, code: str) -> contextlib.AbstractContextManager[None]:
        """Around a set-up cell as the user runs it. Under the proxy kernel it is the only run."""
        return self._undone(code) if self.with_values else contextlib.nullcontext()

    @contextlib.contextmanager
    def _undone(self, code: str) -> Iterator[None]:
        """Undo what the notebook's run will send. Under the proxy kernel, new names are kept."""
        sync = self._sync
        with contextlib.ExitStack() as stack:
            if self.with_values:
                stack.callback(sync.replica.discard_in_place_changes)
            if self.with_values or self.was_restored:
                stack.enter_context(sync.process_state.undone())
            stack.enter_context(set_up.restoring_names(sync.shell, keep_new=not self.with_values))
            if self.with_values:
                stack.enter_context(sync.setting_up(code))
            yield
