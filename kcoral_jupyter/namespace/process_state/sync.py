"""Carry state that lives outside the namespace, such as seeds, to the other side.

Nothing is imported for this. What arrives for a module that is not loaded waits until it is.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from kcoral_jupyter import environ, ipython_internals, patches
from kcoral_jupyter.errors import describe
from kcoral_jupyter.formatting import listed
from kcoral_jupyter.namespace.process_state import import_record, libraries
from kcoral_jupyter.namespace.process_state.assignments import Assignments
from kcoral_jupyter.namespace.process_state.import_hook import ImportHook
from kcoral_jupyter.namespace.process_state.ledger import SHELL, Ledger, Modules, difference
from kcoral_jupyter.namespace.process_state.libraries import ACCESSORS, ENVIRONMENT, Values
from kcoral_jupyter.namespace.process_state.user_modules import RUNS, UserModules
from kcoral_jupyter.namespace.table import Table
from kcoral_jupyter.values import pickling
from kcoral_jupyter.values.context import Context

_NOT_SETTINGS = {"state", "seed", "cuda", "hooks"}


class ProcessState:
    """Watches a shell's imports and assignments, and applies the changes that peers send."""

    def __init__(self, shell: Any, context: Context, before_import: Callable[[str], None]) -> None:
        libraries.add_plugins()
        self.user_modules = UserModules(context.namespace)
        self.assignments = Assignments(context)
        self.hooks = libraries.Hooks(context)
        self.modules = Modules(shell, self.user_modules)
        self.ledger = Ledger(self.modules, context)
        """The ledger of the shell's own peer."""
        self.tables: weakref.WeakSet[Table] = weakref.WeakSet()
        """The table of each peer, whose baselines a reload makes useless."""
        self._sender = self.ledger
        """The ledger of the peer whose delta is being applied, or else the shell's own."""
        self._shell = shell
        self._context = context
        self._keeps_own = False
        self._used_early: set[str] = set()
        """The packages that local cells have used beside a background cell."""
        self._out_of_order: list[str] = []
        self._applying = False
        self._before_repeat: dict[str, Values] | None = None
        """While an import only catches up with the other side, the state to put back."""
        ImportHook(before_import, self._is_watched, self._around_import, patches.of(shell))

    def find_own_modules(self) -> None:
        """Start tracking the user's modules that were imported before the hook could see them."""
        for name, module in list(sys.modules.items()):
            is_new = name != SHELL and name not in self.user_modules.runs
            if is_new and self._context.is_own(module):
                self._after_import(module)

    def receiving_from(self, ledger: Ledger) -> contextlib.AbstractContextManager[None]:
        """Around the arrival of a delta, which is entered in its sender's ledger.

        No argument can carry the ledger: unpickling imports modules, and the import hook then
        applies the settings that came for them. In the shell's own ledger, a save's or a rank's
        settings would count as agreed, and the notebook would never hear of them.
        """
        return _temporarily(self, "_sender", ledger)

    def note_used_early(self, modules: Iterable[str]) -> None:
        """Note a local cell that uses these modules, and does not wait for a background cell."""
        self._used_early.update([SHELL], (each.partition(".")[0] for each in modules))

    @contextlib.contextmanager
    def arriving_late(self) -> Iterator[list[str]]:
        """Around the arrival of a background cell's changes, which are older than this side's.

        Yields a list that afterwards says how local cells have had other answers than in order.
        """
        self._keeps_own = True
        self._out_of_order = []
        try:
            yield self._out_of_order
        finally:
            self._keeps_own = False
            self._used_early.clear()

    def publish(self) -> None:
        """Mirror in the namespace what cells have assigned in modules, and let libraries settle."""
        self.hooks.after_cell()
        self.user_modules.publish()
        self.assignments.publish()

    def has_urgent_change(self) -> bool:
        """Whether a cell has ended something that the other side must end too, as a tracked run."""
        for name, row in ACCESSORS.items():
            agreed = self.ledger.agreed.get(name)
            if row.is_removal_urgent and agreed and agreed.keys() - self.ledger.read(name).keys():
                return True
        return False

    def give(self, variables: dict[str, str | None]) -> None:
        """Set environment variables that the peer has sent by name. They are never sent on."""
        environ.update(variables)
        given = environ.shared({k: v for k, v in variables.items() if v is not None})
        self.modules.given |= given
        self.ledger.agreed.setdefault(ENVIRONMENT, {}).update(given)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Around code that the other side runs too. All state that travels is put back."""
        before = {name: self.ledger.read(name) for name in self.modules.loaded()}
        try:
            yield
        finally:
            self.modules.imports.leave_out_new()
            for name in self.modules.loaded():
                old = before.get(name) or self.ledger.agreed.get(name, {})
                changed = difference(name, self.ledger.read(name), old)
                changed.pop(RUNS, None)
                self.ledger.put_back(name, changed)

    def apply_environment(self, changes: dict[str, bytes]) -> None:
        """Take from the other side's `changes` the part that any import may depend on."""
        if ENVIRONMENT in changes:
            self.modules.waiting.setdefault(ENVIRONMENT, []).append(changes.pop(ENVIRONMENT))
            self._apply_waiting(ENVIRONMENT)

    def apply(self, changes: dict[str, bytes]) -> None:
        """Apply the other side's `changes`, now or when each module is imported.

        Several for one module have a number after its name.
        """
        names = [key.partition(" ")[0] for key in changes]
        for name, data in zip(names, changes.values(), strict=True):
            self.modules.waiting.setdefault(name, []).append(data)
        had_reloader = ipython_internals.autoreloader(self._shell)
        self._apply_waiting(SHELL)
        self._autoreload(is_new=not had_reloader)
        for name in names:
            if name in sys.modules:
                self._apply_waiting(name)

    def _autoreload(self, is_new: bool) -> None:
        """Reload now what `%autoreload` would, before values of the edited classes arrive."""
        if (reloader := ipython_internals.autoreloader(self._shell)) and not self._applying:
            patcher = getattr(reloader, "deduper_reloader", SimpleNamespace(enabled=False))
            if is_new:  # It has just taken the edited files for what was imported.
                reloader.modules_mtimes.update(self.user_modules.modified)
            may_patch = patcher.enabled and not is_new
            with _temporarily(self, "_applying", True), _temporarily(patcher, "enabled", may_patch):
                reloader.check()
            self.user_modules.rebase()

    def _apply_waiting(self, name: str, *, just_imported: bool = False) -> None:
        ledger = self._sender
        context = ledger.context
        try:
            with _temporarily(self, "_applying", True):
                for data in self.modules.waiting.pop(name, ()):
                    values = pickling.Unpickler(data, (), context).load()
                    before = ledger.read(name) if name in ACCESSORS else None
                    if name == SHELL:
                        self.modules.imports.write(values)
                    elif just_imported:
                        values.pop(RUNS, None)  # The import was as good as a reload.
                    if self._keeps_own and not just_imported:
                        self._drop_overtaken(name, values)
                        self._warn_of_early_use(name, values)
                    self.modules.write(name, values, context)
                    ledger.agree_on(name, values, before)
        except Exception as error:
            context.warnings.append(f"Settings of {name} did not arrive: {describe(error)}")

    def _drop_overtaken(self, name: str, values: Values) -> None:
        """Take out of `values` what this side has changed since the two last agreed."""
        agreed = self._sender.agreed.get(name, {})
        for key in difference(name, agreed, self._sender.read(name)).keys() & values.keys():
            is_counter = key == "hooks"  # The larger of the two stands.
            if (key in agreed or name == ENVIRONMENT) and not is_counter:
                del values[key]
                if key == "state":
                    self._out_of_order.append(
                        f"The background cell and a later local cell both used the random numbers "
                        f"of `{name}`. They are not the numbers of running the cells in order."
                    )

    def _warn_of_early_use(self, name: str, values: Values) -> None:
        """Say which of a background cell's settings a local cell has had to do without."""
        if name == SHELL:
            keys = values.keys() & {"cwd"}
        elif name in ACCESSORS and not ACCESSORS[name].is_edited_by_imports:
            keys = values.keys() - _NOT_SETTINGS
        else:
            return
        now = self._sender.read(name)
        changed = sorted(key for key in keys if now.get(key, values[key]) != values[key])
        if changed and name.partition(".")[0] in self._used_early:
            what = "the working directory" if name == SHELL else f"{name}'s {listed(changed)}"
            self._out_of_order.append(
                f"The background cell changed {what}, and a later local cell ran without that. "
                "Run that cell again, for the answer that it has in order."
            )

    def _is_watched(self, spec: ModuleSpec) -> bool:
        name = spec.name
        is_repeat = name in self.modules.imports.only_there and self._before_repeat is None
        if is_repeat or name in ACCESSORS or name in self.assignments.awaited:
            return True
        return self._context.is_own(SimpleNamespace(__name__=name, __file__=spec.origin))

    @contextlib.contextmanager
    def _around_import(self, module: ModuleType) -> Iterator[None]:
        name = module.__name__
        is_repeat = name in self.modules.imports.only_there or self._applying
        # Another thread's import could put back what the cell has changed meanwhile.
        is_main = threading.current_thread() is threading.main_thread()
        is_outermost = is_repeat and is_main and self._before_repeat is None
        with self._catching_up() if is_outermost else contextlib.nullcontext():
            yield
            if name in sys.modules and (name in ACCESSORS or self._context.is_own(module)):
                context = self._sender.context
                warning_count = len(context.warnings)
                self._after_import(module)
                # If the other side's state has not arrived, the import's own effect must stay.
                if self._before_repeat is not None and warning_count == len(context.warnings):
                    self._before_repeat[name] = self._sender.read(name)
        self.modules.imports.only_there.discard(name)
        self.assignments.apply(sorted(self.assignments.awaited.pop(name, ())))

    @contextlib.contextmanager
    def _catching_up(self) -> Iterator[None]:
        """Around an import that the other side has made, which has had its effect already.

        A notebook imports a module once. If that draws a number, sets an option or prints, the
        second side must not do so again. A library that is loaded meanwhile joins the record.
        """
        before: dict[str, Values] = {}
        for name in self.modules.loaded():
            with contextlib.suppress(Exception):  # Its own import may be under way.
                before[name] = self._sender.read(name)
        with _temporarily(self, "_before_repeat", before), import_record.without_printing():
            yield
        for name, old in before.items():
            now = self._sender.read(name)
            changed = difference(name, now, old)
            keys = {"cwd"} if name == SHELL else old.keys() & now.keys() - {RUNS}
            self._sender.put_back(name, {key: changed[key] for key in changed.keys() & keys})

    def _after_import(self, module: ModuleType) -> None:
        name = module.__name__
        if name in ACCESSORS:
            self.hooks.prepare(name)
            # Its defaults need not travel. Its random state is new, and either side's will do.
            is_sent = ACCESSORS[name].starts_from_environment and not self._context.keep_devices
            self._sender.agreed[name] = {} if is_sent else self._sender.read(name)
        else:
            self.user_modules.note_run(module, self._sender.context)
            self._sender.agreed[name] = self.user_modules.baseline(name)
            self.ledger.agreed.setdefault(name, self.user_modules.baseline(name))
            if self.user_modules.runs[name] > 1:
                for table in list(self.tables):  # Objects of a reloaded class pickle otherwise.
                    table.forget_digests()
                if not self._applying:
                    del self._sender.agreed[name][RUNS]
        self._apply_waiting(name, just_imported=True)


class PeerSettings(NamedTuple):
    """The process's state, with the ledger of the one peer that a replica serves."""

    process: ProcessState
    ledger: Ledger

    def receiving(self) -> contextlib.AbstractContextManager[None]:
        return self.process.receiving_from(self.ledger)

    def restart(self, *, leading: bool) -> None:
        """Meet a new peer. The side that is `leading` will send all that it has set."""
        self.ledger.restart(leading=leading)
        if leading:
            self.process.assignments.publish_all()


@contextlib.contextmanager
def _temporarily(owner: object, attribute: str, value: object) -> Iterator[None]:
    before = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, before)
