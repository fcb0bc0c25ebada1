"""Pickle Numba's functions. One travels as its Python function, and each side compiles it."""

from typing import Any

from kcoral_jupyter.values import library
from kcoral_jupyter.values.codec import Reduction
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.functions import DefinitionCodec


class DispatcherCodec(DefinitionCodec):
    """Codec for `numba.jit` functions, whose own pickle has a frozen copy of their globals."""

    def parts(self, obj: Any, context: Context) -> list[Any]:
        return [obj.py_func]

    def reduce(self, obj: Any, context: Context) -> Reduction:
        if library.locate_definition(type(obj)) is None:
            return super().reduce(obj, context)
        signatures = [] if obj._can_compile else [*obj.nopython_signatures]
        args = type(obj), obj.py_func, dict(obj.locals), dict(obj.targetoptions)
        return Reduction(_make, args, _fill, signatures)

    def update_in_place(self, old: Any, new: Any) -> bool:
        """True for the same function. Numba adds to its options as it compiles."""
        return old.py_func is new.py_func


def _make(cls: Any, function: Any, types: dict[str, Any], options: dict[str, Any]) -> Any:
    if "cuda" in cls.__module__:
        return cls(function, targetoptions=options)
    return cls(function, locals=types, targetoptions=options)


def _fill(dispatcher: Any, signatures: list[Any]) -> None:
    """Compile a function that was given its signatures, and takes no others."""
    if signatures and dispatcher._can_compile:
        dispatcher._compiler._failed_cache.clear()  # A global may have come since the last try.
        for signature in signatures:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
