"""Pickle torch's modules, and look up a part of one where that only reads what is stored."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from kcoral_jupyter.values import steps
from kcoral_jupyter.values.codec import Codec, Identity, Reduction
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.libraries import placement, tensors
from kcoral_jupyter.values.steps import Found, Step

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_MOST_WRAPPERS = 5


class TorchModuleCodec(Codec):
    """Codec for `torch.nn.Module`.

    A module with parametrizations refuses pickle, only because its class was made on the fly.
    """

    def is_ordinary(self, obj: Any) -> bool:
        return "parametrizations" not in vars(obj).get("_modules", ())

    def parts(self, obj: Any, context: Context) -> list[Any]:
        if not context.keep_devices:
            placement.inherit_homes(obj)
        return super().parts(obj, context)

    def step(self, obj: Any, step: Step, context: Context) -> Found | None:
        """Also through torch's own `__getattr__` and `__getitem__`, which only read."""
        if found := steps.stored(obj, step):
            return found
        try:
            if step.is_attribute:
                return _attribute(obj, str(step.key), context)
            method = getattr(type(obj), "__getitem__", None)
            is_torchs = any(method is each.__getitem__ for each in _CONTAINERS)
            return Found(obj[step.key], _tables(obj)) if is_torchs else None
        except Exception:
            return None

    def reduce(self, obj: Any, context: Context) -> Reduction:
        if self.is_ordinary(obj):
            return super().reduce(obj, context)
        return Reduction(object.__new__, (type(obj),), tensors._fill_attributes, dict(vars(obj)))


class PretrainedModelCodec(TorchModuleCodec):
    """Codec for `PreTrainedModel`.

    Its constructor enters its class in a table. Without that, `output_hidden_states` gives None.
    """

    identity = Identity.ALWAYS

    def after_arrival(self, obj: Any) -> None:
        table = getattr(sys.modules["transformers.modeling_utils"], "_CAN_RECORD_REGISTRY", {})
        dict.setdefault(table, str(type(obj)), getattr(obj, "_can_record_outputs", None))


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
