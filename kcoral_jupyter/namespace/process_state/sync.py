"""Carry state that lives outside the namespace, such as seeds, to the other side.

Nothing is imported for this. What arrives for a module that is not loaded waits until it is.
"""

import contextlib
import importlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from kcoral_jupyter import environ, ipython_internals
from kcoral_jupyter.errors import describe
from kcoral_jupyter.files import path_literals
from kcoral_jupyter.formatting import listed
from kcoral_jupyter.namespace.own_attributes import OwnAttributes
from kcoral_jupyter.namespace.process_state import import_record, libraries, one_offs, user_modules
from kcoral_jupyter.namespace.process_state import shell as process_state_shell
from kcoral_jupyter.namespace.process_state.assignments import Assignments
from kcoral_jupyter.namespace.process_state.import_hook import ImportHook
from kcoral_jupyter.namespace.process_state.libraries import ACCESSORS, ENVIRONMENT, Values
from kcoral_jupyter.namespace.process_state.library_hooks import LibraryHooks
from kcoral_jupyter.namespace.process_state.loggers import NOTICE
from kcoral_jupyter.values import pickling
from kcoral_jupyter.values.context import Context

_SHELL = "__main__"
_ABSENT = object()
_NOT_SETTINGS = {"state", "seed", "cuda", "hooks"}


class ProcessState:
    """Tracks the state of the shell, of libraries and of the user's modules, and sends changes.

    Each module's state is a dict of values, kept under the module's name.
    """

    def __init__(
        self,
        shell: Any,
        context: Context,
        before_import: Callable[[str], None],
        after_reload: Callable[[], None],
    ) -> None:
        libraries.add_plugins()
        self.same_folder = False
        self._after_reload = after_reload
        self._shell = shell
        self._context = context
        self._as_imported: dict[str, Values] = {}
        self._one_offs: dict[str, dict[str, bytes]] = {}
        self._agreed: dict[str, Values] = {}
        self._in_flight: dict[str, Values] = {}
        self.waiting: dict[str, list[bytes]] = {}
        """Changes that have arrived for modules that are not loaded yet."""
        self.owed: dict[str, bytes] = {}
        """Changes that an earlier worker made, and the notebook has not had."""
        self.passes_on_waiting = False
        """Whether the peer is new, and lacks what an earlier one sent for unloaded libraries."""
        self._keeps_own = False
        self._used_early: set[str] = set()
        """The packages that local cells have used beside a background cell."""
        self._out_of_order: list[str] = []
        self._runs: Counter[str] = Counter()
        self._applying = False
        self._modified: dict[str, float] = {}
        self.attributes = OwnAttributes(context.namespace)
        self.assignments = Assignments(context)
        self.hooks = LibraryHooks(context)
        self._told: set[str] = set()
        self._given: dict[str, str] = {}
        self._imports = import_record.ImportRecord()
        self._before_repeat: dict[str, Values] | None = None
        """While an import only catches up with the other side, the state to put back."""
        self.texts: dict[str, set[str]] = {}
        """The strings in each of the user's modules, which may name files."""
        self.import_hook = ImportHook(before_import, self._is_watched, self._around_import)

    def find_own_modules(self) -> None:
        """Start tracking the user's modules that were imported before the hook could see them."""
        for name, module in list(sys.modules.items()):
            if name != _SHELL and name not in self._runs and self._context.is_own(module):
                self._after_import(module)

    def restart(self, *, leading: bool) -> None:
        """Meet a new peer. The side that is `leading` tells it all that it has set."""
        if leading:
            self._agreed = {name: self._baseline(name) for name in self._runs}
            self._agreed[ENVIRONMENT] = environ.shared(environ.at_start() | self._given)
            self.assignments.publish_all()
        else:
            self._agreed = {name: self._read(name) for name in self._loaded()}

    @contextlib.contextmanager
    def keeping_peer(self) -> Iterator[None]:
        """Around dealings with another peer. Afterwards, this one is owed what it was before."""
        agreed = {name: dict(values) for name, values in self._agreed.items()}
        before = self._in_flight, self.owed, self.same_folder, set(self._told)
        try:
            yield
        finally:
            self._agreed = {name: self._baseline(name) for name in self._runs} | agreed
            self._in_flight, self.owed, self.same_folder, self._told = before

    def note_used_early(self, modules: Iterable[str]) -> None:
        """Note a local cell that uses these modules, and does not wait for a background cell."""
        self._used_early.update([_SHELL], (each.partition(".")[0] for each in modules))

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
        self.attributes.publish()
        self.assignments.publish()

    def has_urgent_change(self) -> bool:
        """Whether a cell has ended something that the other side must end too, as a tracked run."""
        rows = (name for name, row in ACCESSORS.items() if row.is_removal_urgent)
        agreed = {name: self._agreed[name] for name in rows if self._agreed.get(name)}
        return any(values.keys() - self._read(name).keys() for name, values in agreed.items())

    def dismiss_notices(self) -> None:
        """Never warn of what stays on this side as things are now, since both have set it up."""
        self._told.update(self._read(name).get(NOTICE, "") for name in self._loaded())

    def give(self, variables: dict[str, str | None]) -> None:
        """Set environment variables that the peer has sent by name. They are never sent on."""
        environ.update(variables)
        given = environ.shared({k: v for k, v in variables.items() if v is not None})
        self._given |= given
        self._agreed.setdefault(ENVIRONMENT, {}).update(given)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Around code that the other side runs too. All state that travels is put back."""
        before = {name: self._read(name) for name in self._loaded()}
        try:
            yield
        finally:
            self._imports.leave_out_new()
            for name in self._loaded():
                old = before.get(name) or self._agreed.get(name, {})
                changed = _changed(name, self._read(name), old)
                changed.pop(user_modules.RUNS, None)
                self._put_back(name, changed)

    def changes(self) -> dict[str, bytes]:
        """By module, a pickle of the values that differ from what the two sides last agreed on."""
        self._in_flight = {}
        found = dict(self.owed)
        for name in self.waiting.keys() & ACCESSORS.keys() if self.passes_on_waiting else ():
            found |= {f"{name} {index}": data for index, data in enumerate(self.waiting[name])}
        for name in self._loaded():
            try:
                now = self._read(name)
                agreed = self._agreed.get(name, {})
                if now != agreed:
                    changed = _changed(name, agreed, now)
                    self._in_flight[name] = now
                    if (notice := changed.pop(NOTICE, None)) and notice not in self._told:
                        self._told.add(notice)
                        self._context.warnings.append(notice)
                    found[name] = self._dumps(name, changed)
            except Exception as error:
                warning = f"Settings of {name} did not travel: {describe(error)}"
                self._context.warnings.append(warning)
        return found

    def _dumps(self, module: str, values: Values) -> bytes:
        """Pickle a module's values. For a saved session, those that hold a secret are left out."""
        context = self._context
        pickler = pickling.ObjectPickler(context)
        for key in list(values) if context.unsavable else ():
            if secret := context.secret_in([pickler.dumps(values[key])]):
                del values[key]
                context.warnings.append(f"Not saved: {module}.{key} holds the secret in ${secret}.")
        return pickler.dumps(values)

    def delivered(self) -> None:
        """Take the last `changes` as agreed."""
        self._agreed.update(self._in_flight)
        self.owed = {}
        self.passes_on_waiting = False

    def apply_environment(self, changes: dict[str, bytes]) -> None:
        """Take from the other side's `changes` the part that any import may depend on."""
        if ENVIRONMENT in changes:
            self.waiting.setdefault(ENVIRONMENT, []).append(changes.pop(ENVIRONMENT))
            self._apply_waiting(ENVIRONMENT)

    def apply(self, changes: dict[str, bytes]) -> None:
        """Apply the other side's `changes`, now or when each module is imported.

        Several for one module have a number after its name.
        """
        names = [key.partition(" ")[0] for key in changes]
        for name, data in zip(names, changes.values(), strict=True):
            self.waiting.setdefault(name, []).append(data)
        had_reloader = ipython_internals.autoreloader(self._shell)
        self._apply_waiting(_SHELL)
        self._autoreload(is_new=not had_reloader)
        for name in names:
            if name in sys.modules:
                self._apply_waiting(name)

    def _autoreload(self, is_new: bool) -> None:
        """Reload now what `%autoreload` would, before values of the edited classes arrive."""
        if (reloader := ipython_internals.autoreloader(self._shell)) and not self._applying:
            self._applying = True
            patcher = getattr(reloader, "deduper_reloader", SimpleNamespace(enabled=False))
            was_patching = patcher.enabled
            if is_new:  # It has just taken the edited files for what was imported.
                reloader.modules_mtimes.update(self._modified)
                patcher.enabled = False
            try:
                reloader.check()
            finally:
                self._applying = False
                patcher.enabled = was_patching
            self.attributes.rebase()

    def _loaded(self) -> list[str]:
        return [name for name in (_SHELL, *ACCESSORS, *self._runs) if name in sys.modules]

    def _baseline(self, name: str) -> Values:
        return self._as_imported[name] | {user_modules.RUNS: self._runs[name]}

    def _read(self, name: str) -> Values:
        if name == _SHELL:
            values = process_state_shell.read(self._shell, self._context, self.same_folder)
            return values | self._imports.read()
        if name in ACCESSORS:
            return ACCESSORS[name].read(sys.modules[name])
        data = user_modules.read(sys.modules[name], self._context)
        if pickles := self._one_offs.get(name):
            data[one_offs.KEY] = pickles
        return data | {user_modules.RUNS: self._runs[name]}

    def _write(self, name: str, values: Values) -> None:
        if name == _SHELL:
            process_state_shell.write(self._shell, self._context, values)
        elif name not in ACCESSORS:
            self._write_own_module(sys.modules[name], values)
        elif values:
            ACCESSORS[name].write(sys.modules[name], values)

    def _write_own_module(self, module: ModuleType, values: Values) -> None:
        if user_modules.RUNS in values:
            importlib.reload(module)
        pickles = values.get(one_offs.KEY)
        if pickles and pickles != self._one_offs.get(module.__name__):
            self._one_offs[module.__name__] = pickles
            one_offs.write(module, pickles, self._context)
            self.attributes.module_ran(module, again=False)  # No cell has assigned these.
        user_modules.write(module, self._context, values)

    def _apply_waiting(self, name: str, *, just_imported: bool = False) -> None:
        was_applying = self._applying
        self._applying = True
        try:
            for data in self.waiting.pop(name, ()):
                values = pickling.Unpickler(data, (), self._context).load()
                before = self._read(name) if name in ACCESSORS else None
                if name == _SHELL:
                    self._imports.write(values)
                elif just_imported:
                    values.pop(user_modules.RUNS, None)
                if self._keeps_own and not just_imported:
                    self._drop_overtaken(name, values)
                    self._warn_of_early_use(name, values)
                self._write(name, values)
                self._agree_on(name, values, before)
        except Exception as error:
            self._context.warnings.append(f"Settings of {name} did not arrive: {describe(error)}")
        finally:
            self._applying = was_applying

    def _drop_overtaken(self, name: str, values: Values) -> None:
        """Take out of `values` what this side has changed since the two last agreed."""
        agreed = self._agreed.get(name, {})
        for key in _changed(name, agreed, self._read(name)).keys() & values.keys():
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
        if name == _SHELL:
            keys = values.keys() & {"cwd"}
        elif name in ACCESSORS and not ACCESSORS[name].is_edited_by_imports:
            keys = values.keys() - _NOT_SETTINGS
        else:
            return
        now = self._read(name)
        changed = sorted(key for key in keys if now.get(key, values[key]) != values[key])
        if changed and name.partition(".")[0] in self._used_early:
            what = "the working directory" if name == _SHELL else f"{name}'s {listed(changed)}"
            self._out_of_order.append(
                f"The background cell changed {what}, and a later local cell ran without that. "
                "Run that cell again, for the answer that it has in order."
            )

    def _agree_on(self, name: str, written: Values, before: Values | None) -> None:
        """Count as agreed what was written, and what that changed in turn, as a seed does."""
        now = self._read(name)
        agreed = self._agreed.setdefault(name, {})
        for key in now.keys() | (before or {}).keys():
            if key not in now:
                agreed.pop(key, None)
            elif key in written or (before and before.get(key, _ABSENT) != now[key]):
                agreed[key] = now[key]

    def _is_watched(self, spec: ModuleSpec) -> bool:
        name = spec.name
        is_repeat = name in self._imports.only_there and self._before_repeat is None
        if is_repeat or name in ACCESSORS or name in self.assignments.awaited:
            return True
        return self._context.is_own(SimpleNamespace(__name__=name, __file__=spec.origin))

    @contextlib.contextmanager
    def _around_import(self, module: ModuleType) -> Iterator[None]:
        name = module.__name__
        is_repeat = name in self._imports.only_there or self._applying
        # Another thread's import could put back what the cell has changed meanwhile.
        is_main = threading.current_thread() is threading.main_thread()
        is_outermost = is_repeat and is_main and self._before_repeat is None
        with self._catching_up() if is_outermost else contextlib.nullcontext():
            yield
            if name in sys.modules and (name in ACCESSORS or self._context.is_own(module)):
                warning_count = len(self._context.warnings)
                self._after_import(module)
                # If the other side's state has not arrived, the import's own effect must stay.
                if self._before_repeat is not None and warning_count == len(self._context.warnings):
                    self._before_repeat[name] = self._read(name)
        self._imports.only_there.discard(name)
        self.assignments.apply(sorted(self.assignments.awaited.pop(name, ())))

    @contextlib.contextmanager
    def _catching_up(self) -> Iterator[None]:
        """Around an import that the other side has made, which has had its effect already.

        A notebook imports a module once. If that draws a number, sets an option or prints, the
        second side must not do so again. A library that is loaded meanwhile joins the record.
        """
        before: dict[str, Values] = {}
        for name in self._loaded():
            with contextlib.suppress(Exception):  # Its own import may be under way.
                before[name] = self._read(name)
        self._before_repeat = before
        try:
            with import_record.without_printing():
                yield
        finally:
            self._before_repeat = None
        for name, old in before.items():
            now = self._read(name)
            changed = _changed(name, now, old)
            keys = {"cwd"} if name == _SHELL else old.keys() & now.keys() - {user_modules.RUNS}
            self._put_back(name, {key: changed[key] for key in changed.keys() & keys})

    def _put_back(self, name: str, values: Values) -> None:
        """Write values that were read here earlier, as if they had come from the other side."""
        with contextlib.suppress(Exception):  # Then the change travels, as any cell's would.
            data = self._dumps(name, values)
            self._write(name, pickling.Unpickler(data, (), self._context).load())

    def _after_import(self, module: ModuleType) -> None:
        name = module.__name__
        if name in ACCESSORS:
            self.hooks.prepare(name)
            # Its defaults need not travel. Its random state is new, and either side's will do.
            is_sent = ACCESSORS[name].starts_from_environment and not self._context.keep_devices
            self._agreed[name] = {} if is_sent else self._read(name)
        else:
            self._runs[name] += 1
            self.attributes.module_ran(module, again=self._runs[name] > 1)
            with contextlib.suppress(OSError):
                file = Path(module.__file__ or "")
                self._modified[name] = file.stat().st_mtime
                source = file.read_text("utf-8-sig", "replace") if file.suffix == ".py" else ""
                self.texts[name] = path_literals.literals(source)
                self._one_offs[name] = one_offs.read(module, source, self._context)
            self._as_imported[name] = user_modules.read(module, self._context)
            self._agreed[name] = self._baseline(name)
            if self._runs[name] > 1:
                self._after_reload()
                if not self._applying:
                    del self._agreed[name][user_modules.RUNS]
        self._apply_waiting(name, just_imported=True)


def _changed(name: str, old: Values, new: Values) -> Values:
    """What must be written to bring a module's state from `old` to `new`."""
    gone = old.keys() - new.keys() if name in ACCESSORS and ACCESSORS[name].has_removals else ()
    return dict.fromkeys(gone) | {k: v for k, v in new.items() if old.get(k, _ABSENT) != v}
