"""Annotations of functions and classes, which from Python 3.14 are evaluated on first use.

Until then they are a function, `__annotate__`, which may use names that are not defined yet. It
travels to a peer with the same Python. Any other peer gets the values that it gives now.
"""

import contextlib
import functools
import gc
import importlib
import typing
from types import FunctionType
from typing import Any

from kcoral_jupyter.values.bytecode import PYTHON
from kcoral_jupyter.values.codec import ImmutableCodec, Reduction
from kcoral_jupyter.values.context import Context

_CLASS_FUNCTION = "__annotate_func__"
_CLASS_CACHE = "__annotations_cache__"


def of_function(function: FunctionType, context: Context) -> Any:
    """The annotations as a dict, or the `__annotate__` that has yet to evaluate them."""
    annotate = getattr(function, "__annotate__", None)
    if annotate is None or _is_evaluated(function):
        return function.__annotations__
    return annotate if _can_stay_lazy(context) else _evaluate(annotate, function)


def adapt_class(cls: type, attributes: dict[str, Any], context: Context) -> dict[str, Any]:
    """A class's attributes, with its annotations evaluated unless the peer can take them lazy."""
    if _can_stay_lazy(context):
        return attributes
    adapted = dict(attributes)
    annotate = adapted.pop(_CLASS_FUNCTION, None)
    if _CLASS_CACHE in adapted:
        adapted["__annotations__"] = adapted.pop(_CLASS_CACHE)
    elif annotate:
        adapted["__annotations__"] = _evaluate(annotate, cls)
    return adapted


def copy_to_constructor(cls: type) -> None:
    """Give a named tuple's `__new__` the annotations of its class, as `typing.NamedTuple` does."""
    constructor: Any = cls.__new__
    if annotate := vars(cls).get(_CLASS_FUNCTION):
        constructor.__annotate__ = annotate
    else:
        constructor.__annotations__ = vars(cls).get(_CLASS_CACHE, vars(cls).get("__annotations__"))


class ForwardRefCodec(ImmutableCodec):
    """Codec for `typing.ForwardRef`. It travels as its text, without its code and globals."""

    def parts(self, obj: Any, context: Context) -> list[Any]:
        return list(_options(obj, context).values())

    def reduce(self, obj: Any, context: Context) -> Reduction:
        make = functools.partial(typing.ForwardRef, **_options(obj, context))
        return Reduction(make, (obj.__forward_arg__,))


def _options(reference: Any, context: Context) -> dict[str, Any]:
    options = {"module": reference.__forward_module__, "is_class": reference.__forward_is_class__}
    if _can_stay_lazy(context):
        options["owner"] = getattr(reference, "__owner__", None)
    return {name: value for name, value in options.items() if value}


def _can_stay_lazy(context: Context) -> bool:
    return context.peer.python_minor == PYTHON


def _is_evaluated(function: Any) -> bool:
    """Whether a function's annotations have been evaluated.

    Reading `__annotations__` would evaluate them, so look for the dict that keeps the result.
    """
    others = function.__globals__, function.__builtins__, function.__kwdefaults__, vars(function)
    held = (each for each in gc.get_referents(function) if isinstance(each, dict))
    return any(all(each is not other for other in others) for each in held)


def _evaluate(annotate: Any, owner: object) -> dict[str, Any]:
    """The values, with its source text for each that has none yet. The owner stays lazy."""
    library = importlib.import_module("annotationlib")
    call = functools.partial(library.call_annotate_function, annotate, owner=owner)
    with contextlib.suppress(Exception):
        return dict(call(library.Format.VALUE))
    found: dict[str, Any] = call(library.Format.STRING)
    with contextlib.suppress(Exception):
        for name, value in call(library.Format.FORWARDREF).items():
            if not isinstance(value, library.ForwardRef):
                found[name] = value
    return found
