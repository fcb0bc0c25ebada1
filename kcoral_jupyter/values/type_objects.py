"""Pickle the objects of `typing` that pickle can only send by name: parameters and aliases."""

import functools
import sys
import typing
from typing import Any

from kcoral_jupyter.values import library
from kcoral_jupyter.values.codec import Codec, Identity, ImmutableCodec, Reduction
from kcoral_jupyter.values.context import Context

_FLAGS = ("bound", "covariant", "contravariant", "infer_variance")


class TypeObjectCodec(Codec):
    """Codec for `TypeVar`, `ParamSpec`, `TypeVarTuple`, and the aliases of a `type` statement."""

    identity = Identity.ALWAYS

    def reference(self, obj: Any, context: Context) -> Reduction | None:
        home = obj.__module__
        name = obj.__name__
        if home != "__main__" and vars(sys.modules.get(home, typing)).get(name) is obj:
            return Reduction(library.resolve, (home, name))
        return None

    def parts(self, obj: Any, context: Context) -> list[Any]:
        args, keywords = _arguments(obj)
        return [*args, *keywords.values()]

    def reduce(self, obj: Any, context: Context) -> Reduction:
        args, keywords = _arguments(obj)
        cls: Any = type(obj)
        make = functools.partial(cls, obj.__name__, *args, **keywords)
        return Reduction(_make, (context, make))


class ParamSpecPartCodec(ImmutableCodec):
    """Codec for `P.args` and `P.kwargs`."""

    def reduce(self, obj: Any, context: Context) -> Reduction:
        return Reduction(type(obj), (obj.__origin__,))


def _arguments(obj: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What follows the name in the call that makes it."""
    if type(obj).__name__ == "TypeAliasType":
        return (obj.__value__,), {"type_params": obj.__type_params__}
    flags = {name: getattr(obj, f"__{name}__", None) for name in _FLAGS}
    keywords = {name: value for name, value in flags.items() if value not in (None, type(None))}
    keywords = {name: value for name, value in keywords.items() if value is not False}
    if "has_default" in vars(type(obj)) and obj.has_default():
        keywords["default"] = obj.__default__
    return getattr(obj, "__constraints__", ()), keywords


def _make(context: Context, make: Any) -> Any:
    """Call from the notebook's scope, since `typing` takes the module from its caller."""
    return eval("make()", context.namespace, {"make": make})
