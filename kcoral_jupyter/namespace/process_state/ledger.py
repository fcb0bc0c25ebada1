"""What this process and one peer have agreed on about the state outside the namespace.

Each module's state is a dict of values, kept under the module's name. `Modules` reads and writes
those dicts, and a process has one. A `Ledger` has their last agreed values, and each peer has one.
"""

import contextlib
import copy
import sys
from typing import Any

from kcoral_jupyter import environ
from kcoral_jupyter.errors import describe
from kcoral_jupyter.namespace.process_state import import_record
from kcoral_jupyter.namespace.process_state import shell as shell_state
from kcoral_jupyter.namespace.process_state.libraries import ACCESSORS, ENVIRONMENT, Values
from kcoral_jupyter.namespace.process_state.loggers import NOTICE
from kcoral_jupyter.namespace.process_state.user_modules import UserModules
from kcoral_jupyter.values import pickling
from kcoral_jupyter.values.context import Context

SHELL = "__main__"
"""The name under which the shell's own state travels."""
_ABSENT = object()


class Modules:
    """Reads and writes the state of the shell, of libraries and of the user's modules."""

    def __init__(self, shell: Any, users: UserModules) -> None:
        self.users = users
        self.imports = import_record.ImportRecord()
        self.given: dict[str, str] = {}
        """The environment variables that came by name, and are never sent on."""
        self.waiting: dict[str, list[bytes]] = {}
        """Changes that have arrived for modules that are not loaded yet."""
        self._shell = shell

    def loaded(self) -> list[str]:
        """The names of the loaded modules that have state to keep in step."""
        return [name for name in (SHELL, *ACCESSORS, *self.users.runs) if name in sys.modules]

    def read(self, name: str, context: Context, same_folder: bool) -> Values:
        if name == SHELL:
            return shell_state.read(self._shell, context, same_folder) | self.imports.read()
        if name in ACCESSORS:
            return ACCESSORS[name].read(sys.modules[name])
        return self.users.read(name, sys.modules[name], context)

    def write(self, name: str, values: Values, context: Context) -> None:
        if name == SHELL:
            shell_state.write(self._shell, context, values)
        elif name not in ACCESSORS:
            self.users.write(sys.modules[name], values, context)
        elif values:
            ACCESSORS[name].write(sys.modules[name], values)


class Ledger:
    """The state that one peer is known to have, from which its next changes are worked out."""

    def __init__(self, modules: Modules, context: Context) -> None:
        self.context = context
        self.same_folder = False
        self.agreed: dict[str, Values] = {}
        self.owed: dict[str, bytes] = {}
        """Changes that an earlier worker made, and the notebook has not had."""
        self.passes_on_waiting = False
        """Whether the peer is new, and lacks what an earlier one sent for unloaded libraries."""
        self._modules = modules
        self._in_flight: dict[str, Values] = {}
        self._told: set[str] = set()

    def fork(self, context: Context) -> "Ledger":
        """Return a ledger that starts as this one is now, and goes its own way."""
        other = copy.copy(self)
        other.context = context
        other.agreed = {name: dict(values) for name, values in self.agreed.items()}
        other._told = set(self._told)
        return other

    def restart(self, *, leading: bool) -> None:
        """Meet a new peer. The side that is `leading` will send all that it has set."""
        modules = self._modules
        if leading:
            self.agreed = {name: modules.users.baseline(name) for name in modules.users.runs}
            self.agreed[ENVIRONMENT] = environ.shared(environ.at_start() | modules.given)
        else:
            self.agreed = {name: self.read(name) for name in modules.loaded()}

    def read(self, name: str) -> Values:
        """A module's present state, in the form in which this peer would get it."""
        return self._modules.read(name, self.context, self.same_folder)

    def changes(self) -> dict[str, bytes]:
        """By module, a pickle of the values that differ from the agreed ones."""
        self._in_flight = {}
        found = dict(self.owed)
        if self.passes_on_waiting:
            waiting = self._modules.waiting
            for name in waiting.keys() & ACCESSORS.keys():
                found |= {f"{name} {index}": data for index, data in enumerate(waiting[name])}
        warnings = self.context.warnings
        for name in self._modules.loaded():
            try:
                now = self.read(name)
                agreed = self.agreed.get(name, {})
                if now != agreed:
                    changed = difference(name, agreed, now)
                    self._in_flight[name] = now
                    if (notice := changed.pop(NOTICE, None)) and notice not in self._told:
                        self._told.add(notice)
                        warnings.append(notice)
                    found[name] = self._dumps(name, changed)
            except Exception as error:
                warnings.append(f"Settings of {name} did not travel: {describe(error)}")
        return found

    def delivered(self) -> None:
        """Take the last `changes` as agreed."""
        self.agreed.update(self._in_flight)
        self.owed = {}
        self.passes_on_waiting = False

    def agree_on(self, name: str, written: Values, before: Values | None) -> None:
        """Count as agreed what the peer has sent, and what that changed in turn, as a seed does."""
        now = self.read(name)
        agreed = self.agreed.setdefault(name, {})
        for key in now.keys() | (before or {}).keys():
            if key not in now:
                agreed.pop(key, None)
            elif key in written or (before and before.get(key, _ABSENT) != now[key]):
                agreed[key] = now[key]

    def dismiss_notices(self) -> None:
        """Never warn of what stays on this side as things are now, since both have set it up."""
        self._told.update(self.read(name).get(NOTICE, "") for name in self._modules.loaded())

    def put_back(self, name: str, values: Values) -> None:
        """Write values that were read here earlier, as if they had come from the peer."""
        with contextlib.suppress(Exception):  # Then the change travels, as any cell's would.
            copied = pickling.Unpickler(self._dumps(name, values), (), self.context).load()
            self._modules.write(name, copied, self.context)

    def _dumps(self, module: str, values: Values) -> bytes:
        """Pickle a module's values. A save leaves out the values that hold a secret."""
        context = self.context
        pickler = pickling.ObjectPickler(context)
        if context.unsavable:
            for key in list(values):
                if secret := context.secret_in([pickler.dumps(values[key])]):
                    del values[key]
                    warning = f"Not saved: {module}.{key} holds the secret in ${secret}."
                    context.warnings.append(warning)
        return pickler.dumps(values)


def difference(name: str, old: Values, new: Values) -> Values:
    """What must be written to bring a module's state from `old` to `new`."""
    changed = {key: value for key, value in new.items() if old.get(key, _ABSENT) != value}
    if name in ACCESSORS and ACCESSORS[name].has_removals:
        return dict.fromkeys(old.keys() - new.keys()) | changed
    return changed
