"""Watch a namespace for names that are bound, rebound and deleted."""

from collections.abc import Callable, Iterable
from itertools import compress, repeat
from operator import is_not
from typing import Any

from kcoral_jupyter.namespace.table import Binding, SyncStatus, Table
from kcoral_jupyter.values.codec import ATOMS

_ABSENT = object()


class _Placeholder:
    def __repr__(self) -> str:
        return "<a value on the other side>"


class NameTracker:
    """Finds changed names, by comparing the namespace with a shallow copy of it."""

    def __init__(self, table: Table, travels: Callable[[str, Any], bool]) -> None:
        self.ended: list[Binding] = []
        """Bindings that have ended, whose objects may be garbage now."""
        self.to_check: set[str] = set()
        """Names whose values may have been changed in place."""
        self._namespace = table.context.namespace
        self._table = table
        self._travels = travels
        self._previous: dict[str, Any] = {}
        self._released: dict[str, int] = {}
        self._hidden: dict[str, Any] = {}
        self._placeholders: dict[str, object] = {}

    def refresh(self) -> None:
        """Bring the table up to date with the namespace."""
        namespace = self._namespace
        previous = self._previous
        self._undo_temporary_changes()
        for name, address in self._released.items():
            same = id(namespace.get(name, _ABSENT)) == address
            previous[name] = namespace[name] if same else _Placeholder()
            if same:  # Or a new object at the old address, which only its pickle can tell.
                self.to_check.add(name)
        self._released.clear()
        current = namespace.copy()
        for name in differences(previous, current):
            self._rebound(name, current.get(name, _ABSENT))
        self._previous = current

    def release(self, names: Iterable[str]) -> None:
        """Let go of values that the cell may replace, so that they are freed when it does."""
        for name in names:
            value = self._previous.get(name)
            is_small = type(value) in ATOMS - {bytes} or isinstance(value, _Placeholder)
            binding = self._table.bindings.get(name)
            # No pickle of a stale value is compared, which alone tells a new one at its address.
            if not (is_small or (binding and binding.status is SyncStatus.STALE)):
                self._released[name] = id(self._previous.pop(name))

    def bind_placeholders(self, names: Iterable[str]) -> None:
        """Give stale names something to `del`, which is cheaper than fetching their values."""
        for name in names:
            binding = self._table.bindings.get(name)
            if binding and name not in self._namespace and name not in self._hidden:
                placeholder = self._placeholders[name] = _Placeholder()
                self._namespace[name] = self._previous[name] = placeholder

    def hide(self, name: str) -> None:
        """Unbind a name for one cell, which must not see its outdated value."""
        if name in self._namespace:
            self._hidden[name] = self._namespace.pop(name)
            self._previous.pop(name, None)

    def cover(self, name: str, stand_in: object) -> None:
        """Bind a name to a stand-in until the next `refresh`."""
        self.hide(name)
        self.bind(name, stand_in)
        self._placeholders[name] = stand_in

    def bind(self, name: str, value: Any) -> None:
        """Bind a name without counting that as a change on this side."""
        self._namespace[name] = self._previous[name] = value

    def unbind(self, name: str) -> None:
        """Unbind a name without counting that as a change on this side."""
        self._namespace.pop(name, None)
        self._previous.pop(name, None)

    def is_rebound(self, name: str) -> bool:
        """Whether a name may have changed since the last `refresh`."""
        return self._namespace.get(name, _ABSENT) is not self._previous.get(name, _ABSENT)

    def remove(self, name: str) -> None:
        """Take a temporary name out of the namespace and the table, and tell nobody."""
        self.unbind(name)
        self._table.bindings.pop(name, None)
        self._table.unannounced.pop(name, None)

    def end(self, name: str) -> None:
        """Take a name out of the table, and keep its entry in `ended`."""
        if binding := self._table.bindings.pop(name, None):
            self.ended.append(binding)

    def _undo_temporary_changes(self) -> None:
        for name, placeholder in self._placeholders.items():
            if self._namespace.get(name) is placeholder:
                self.unbind(name)
        for name, value in self._hidden.items():
            self._namespace.setdefault(name, value)
            self._previous[name] = value
        self._placeholders.clear()
        self._hidden.clear()

    def _rebound(self, name: str, value: Any) -> None:
        was_known = name in self._table.bindings
        self.end(name)
        if value is not _ABSENT and self._travels(name, value):
            self._table.add_name(name, type_name_of(value))
        elif was_known:
            self._table.mark_deleted(name)


def differences(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    """The names that are bound otherwise in `new` than in `old`.

    This runs several times a cell, and IPython adds a name for each, so the loops are in C.
    """
    names = list(new)
    if names[: len(old)] == list(old):
        found = [*compress(names, map(is_not, new.values(), old.values())), *names[len(old) :]]
    else:
        before = map(old.get, names, repeat(_ABSENT))
        found = [*compress(names, map(is_not, new.values(), before)), *old.keys() - new.keys()]
    return {name for name in found if isinstance(name, str)}


def type_name_of(value: object) -> str:
    """The name of a value's type, or "class" for any class."""
    return "class" if issubclass(type(value), type) else type(value).__name__
