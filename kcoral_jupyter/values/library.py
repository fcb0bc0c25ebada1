"""Find what the other side can import for itself: classes, functions and library singletons."""

import functools
import importlib
import os
import sys
from typing import Any

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.values.context import Context

Location = tuple[str, str]
"""A module's name, and a dotted path of attributes in it."""


def resolve(module: str, path: str, kind: str = "") -> Any:
    """Import a module, and follow a dotted path of attributes in it.

    `kind` is the name of the type that it must have, as a module's variable may hold anything here.
    """
    found = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    is_standard = module.partition(".")[0] in sys.stdlib_module_names  # Its types vary by release.
    if not is_standard and kind not in ("", type(found).__name__):
        raise CannotMove(f"it is the {kind} in `{module}.{path}`, which this side does not have")
    return found


def find_fixture(context: Context, key: str) -> Any:
    """Return this side's shell or kernel, or its own of a value that a `--both` cell made."""
    return context.fixtures[key]


def locate_definition(obj: Any) -> Location | None:
    """Where a class or function can be imported from. The notebook's own never can."""
    module = getattr(obj, "__module__", None)
    path = getattr(obj, "__qualname__", "")
    if not isinstance(module, str) or module == "__main__" or module not in sys.modules:
        return None
    try:
        found = functools.reduce(getattr, path.split("."), sys.modules[module])
    except Exception:
        return None
    return (module, path) if found is obj else None


def locate_in_os_path(obj: Any, context: Context) -> Location | None:
    """Where a function of `os.path` is. That is another module if the peer's system is another."""
    if getattr(obj, "__module__", None) in (os.path.__name__, "nt"):
        for name in os.path.__all__:
            found = getattr(os.path, name)
            if obj is found or obj is getattr(found, "__wrapped__", None):
                return None if (os.path.__name__, name) in context.reassigned else ("os.path", name)
    return None


def locate_instance(obj: object, context: Context) -> Location | None:
    """Where a singleton such as `dataclasses.MISSING` or `plt.rcParams` lives.

    Only the package that defines its type is searched. Elsewhere, as in `sys.last_value`, a
    module's attribute may be the user's object, which the other side does not have.
    """
    home = type(obj).__module__
    key = locate_instance, home, type(obj) is object
    if key not in context.scratch:
        modules = list(sys.modules) if type(obj) is object else _module_and_parents(home, context)
        context.scratch[key] = {
            id(value): (name, attribute)
            for name in modules
            if name not in ("__main__", "__mp_main__", "builtins", "sys")
            for attribute, value in list(getattr(sys.modules.get(name), "__dict__", {}).items())
            if (name, attribute) not in context.reassigned
        }
    found: Location | None = context.scratch[key].get(id(obj))
    return found


def _module_and_parents(module: object, context: Context) -> list[str]:
    """A library module and its parents. The last is the most public, and so the most stable."""
    if not isinstance(module, str) or context.is_own(sys.modules.get(module)):
        return []
    steps = module.split(".")
    return [".".join(steps[:length]) for length in range(len(steps), 0, -1)]
