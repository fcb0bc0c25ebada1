"""Look up an attribute or an item of a torch module, where that only reads what is stored."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from kcoral_jupyter.values import steps
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.steps import Found, Step

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_MOST_WRAPPERS = 5


def find(module: nn.Module, step: Step, context: Context) -> Found | None:
    """Take a step into a module, also through torch's own `__getattr__` and `__getitem__`."""
    if found := steps.stored(module, step):
        return found
    try:
        if step.is_attribute:
            return _attribute(module, str(step.key), context)
        method = getattr(type(module), "__getitem__", None)
        is_torchs = any(method is each.__getitem__ for each in _CONTAINERS)
        return Found(module[step.key], _tables(module)) if is_torchs else None  # type: ignore[index]
    except Exception:
        return None


def _attribute(module: nn.Module, name: str, context: Context) -> Found | None:
    """A library's wrapper, as PEFT has, may hand on an attribute of the module that it wraps."""
    cls = type(module)
    if cls.__getattr__ is nn.Module.__getattr__ and steps.falls_to_getattr(module, name):
        return Found(getattr(module, name), _tables(module))
    via: tuple[Any, ...] = ()
    for each in _wrapped(module):
        if context.is_users(type(each)) and not (via and _tables_with(each, name)):
            return None  # Its code may need globals that have not been fetched.
        via += each, *_tables(each)
        for table in _tables_with(each, name):
            return Found(table[name], via) if getattr(module, name) is table[name] else None
    return None


def _wrapped(module: nn.Module) -> Iterator[nn.Module]:
    """A module, its only child, that one's only child, and so on."""
    for _ in range(_MOST_WRAPPERS):
        yield module
        if len(children := list(vars(module)["_modules"].values())) != 1:
            return
        (module,) = children


def _tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts that hold a module's attributes."""
    named = vars(module)
    return named, named["_parameters"], named["_buffers"], named["_modules"]


def _tables_with(module: nn.Module, name: str) -> list[dict[str, Any]]:
    return [table for table in _tables(module) if name in table]
