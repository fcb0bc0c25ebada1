"""Make a Triton kernel follow edits to the functions and constants that it uses.

Triton hashes a kernel with all that it calls once, and keeps what it compiled under that hash. In
a script nothing is defined twice. In a notebook, the kernel would go on running the old helper.
"""

import sys
import weakref
from collections.abc import Iterator, Set
from types import ModuleType
from typing import Any

from kcoral_jupyter import patches
from kcoral_jupyter.namespace.table import SyncStatus, Table
from kcoral_jupyter.patches import Patch
from kcoral_jupyter.values.libraries.triton_kernels import LocalHook, mentions

Scope = dict[str, Any]

_checks: "weakref.WeakSet[_EditCheck]" = weakref.WeakSet()
"""Weak, so that a kernel which has been redefined can be freed."""


def watch(shell: Any, about_to_change: Set[str]) -> None:
    """Before a cell, have each of the notebook's kernels check itself, now and at each launch."""
    if Patch.TRITON_EDITS not in patches.of(shell):
        patches.of(shell).add(Patch.TRITON_EDITS, _remove_checks)
    for kernel in _kernels(shell.user_ns):
        hooks = kernel.pre_run_hooks
        if not any(isinstance(hook, _EditCheck) for hook in hooks):
            hooks.insert(0, _EditCheck(kernel))
        found = next(hook for hook in hooks if isinstance(hook, _EditCheck))
        found()
        if found.depends_on(about_to_change):  # `triton.compile` calls no hook.
            found.forget()


def _remove_checks() -> None:
    for check in list(_checks):
        hooks = check.kernel.pre_run_hooks
        hooks[:] = [hook for hook in hooks if hook is not check]


def remove_leaked_globals(namespace: Scope, table: Table, written: Set[str]) -> None:
    """After a cell, unbind what Triton's interpreter has put in place of unfetched names.

    It fills unbound names, such as `T`, with its own globals. Where a name is unbound only because
    it has not been fetched, the user's value must stay.
    """
    leaked = getattr(sys.modules.get("triton.runtime.interpreter"), "__dict__", {})
    for name in (leaked.keys() & namespace.keys() & table.bindings.keys()) - written:
        binding = table.bindings[name]
        is_unfetched = binding.status is SyncStatus.STALE or binding.deferred
        is_needed = name == "interpreter_semantic"  # By the code that it has rewritten.
        if is_unfetched and not is_needed and namespace[name] is leaked[name]:
            del namespace[name]


class _EditCheck(LocalHook):
    """A launch hook that discards a kernel's compiled code when something that it uses changes."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._seen: list[tuple[Scope, str, Any]] = []
        self._call_graph: list[Any] = []
        _checks.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        is_same = all(scope.get(name) is value for scope, name, value in self._seen)
        if not (self._call_graph and is_same):
            self._find_dependencies()
            self._hash_again()

    def depends_on(self, names: Set[str]) -> bool:
        return any(name in names and _is_tritons(value) for _, name, value in self._seen)

    def forget(self) -> None:
        """Discard the hashes and compiled code of the kernel and of all that it calls."""
        for member in self._call_graph:
            member.hash = None
            member.used_global_vals = {}
            _discard_compiled(member)
        self._call_graph = []

    def _find_dependencies(self) -> None:
        """Find the kernel's call graph, and the names that its members use."""
        self._seen = []
        self._call_graph = [self.kernel]
        for member in self._call_graph:
            used = list(_lookups(member.fn))
            self._seen += used
            captured = [cell.cell_contents for cell in member.fn.__closure__ or ()]
            for value in [*(value for *_, value in used), *captured]:
                if _is_jitted(value) and not any(value is each for each in self._call_graph):
                    self._call_graph.append(value)

    def _hash_again(self) -> None:
        """Hash the call graph again, and discard the compiled code of what has changed.

        What was compiled is kept if the hash is as before, as when a cell is merely rerun.
        """
        before = list(map(_fingerprint, self._call_graph))
        for member in self._call_graph:
            member.hash = None
            member.used_global_vals = {}
        try:
            keys = [member.cache_key for member in self._call_graph]
            for member, key in zip(self._call_graph, keys, strict=True):
                member.hash = key + self._unhashed()
        except Exception:  # A launch will meet the same error, and report it.
            self.forget()
        for member, old in zip(self._call_graph, before, strict=False):
            if _fingerprint(member) != old:
                _discard_compiled(member)

    def _unhashed(self) -> str:
        """The constants, as Triton's hash leaves some out and its disk cache would give old code.

        Triton 3.2 leaves out all of them, and takes a plain value as in `N: tl.constexpr = 4`.
        """
        language = sys.modules["triton.language"]
        types = language.dtype, language.constexpr, int, float, str
        found = {f"{name}={value!r}" for _, name, value in self._seen if isinstance(value, types)}
        return ",".join(sorted(found))


def _kernels(namespace: Scope) -> list[Any]:
    """Return the kernels that names lead to, and the latest of each name in Triton's registry."""
    jit = sys.modules.get("triton.runtime.jit")
    known = getattr(jit, "_triton_jit_function_registry", {})
    found = {}
    for value in [*namespace.values(), *known.values()]:
        while issubclass(type(value), getattr(jit, "KernelInterface", ())):
            if _is_jitted(value) and value.fn.__globals__ is namespace:
                found[id(value)] = value
            value = getattr(value, "fn", None)
    return list(found.values())


def _lookups(function: Any) -> Iterator[tuple[Scope, str, Any]]:
    scope = function.__globals__
    for name, *attribute in mentions(function.__code__, function.__code__.co_filename):
        value = scope.get(name)
        if not attribute:
            yield scope, name, value
        elif isinstance(value, ModuleType) and value.__name__.partition(".")[0] != "triton":
            yield vars(value), attribute[0], vars(value).get(attribute[0])


def _is_jitted(value: object) -> bool:
    jit: Any = sys.modules["triton.runtime.jit"]
    return issubclass(type(value), getattr(jit, "JITCallable", jit.JITFunction))


def _is_tritons(value: object) -> bool:
    """Whether it is a kernel, a constant or a dtype, and not a module that is imported again."""
    return type(value).__module__.startswith("triton.")


def _fingerprint(kernel: Any) -> tuple[str | None, dict[Any, str]]:
    return kernel.hash, {key: repr(value) for key, (value, _) in kernel.used_global_vals.items()}


def _discard_compiled(kernel: Any) -> None:
    """The cache is `cache` up to Triton 3.2, then `device_caches`. A constexpr has none."""
    getattr(kernel, "device_caches", getattr(kernel, "cache", {})).clear()
