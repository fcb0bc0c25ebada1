"""Pickle the classes that a library makes from an expression, such as `c_float * 3`."""

import ctypes
import operator
from typing import Any

from kcoral_jupyter.values import class_statements, library, standard
from kcoral_jupyter.values.classes import ClassCodec
from kcoral_jupyter.values.codec import Reduction
from kcoral_jupyter.values.context import Context


class DerivedClassCodec(ClassCodec):
    """Base for a metaclass's codec. The receiver evaluates the expression of a class that has one.

    The library caches such classes, so each stays one object without a number.
    """

    def expression(self, cls: Any) -> Reduction | None:
        raise NotImplementedError

    def reference(self, obj: Any, context: Context) -> Reduction | None:
        is_written = obj in class_statements.ranks
        return (not is_written and self.expression(obj)) or super().reference(obj, context)


class CTypeCodec(DerivedClassCodec):
    """Codec for the array and pointer types of ctypes."""

    def expression(self, cls: Any) -> Reduction | None:
        if cls.__bases__ == (ctypes.Array,):
            return Reduction(operator.mul, (cls._type_, cls._length_))
        if cls.__bases__ == (ctypes._Pointer,):
            return Reduction(ctypes.POINTER, (cls._type_,))
        return None


class PydanticClassCodec(DerivedClassCodec):
    """Codec for pydantic's models, of which `Box[int]` is derived, and `model_rebuild` edits."""

    def expression(self, cls: Any) -> Reduction | None:
        generic = vars(cls).get("__pydantic_generic_metadata__", {})
        if not generic.get("origin") or library.locate_definition(cls):
            return None
        return Reduction(operator.getitem, (generic["origin"], generic["args"]))

    def parts(self, obj: Any, context: Context) -> list[Any]:
        edits = _edits(obj)
        return [*super().parts(obj, context), *(v for each in edits for v in each.values())]

    def reduce(self, obj: Any, context: Context) -> Reduction:
        reduction = super().reduce(obj, context)
        if not (edits := _edits(obj)):
            return reduction
        state = context, reduction.fill, reduction.state, *map(dict, edits)
        return reduction._replace(fill=_fill_and_rebuild, state=state)


def _edits(cls: Any) -> tuple[dict[str, Any], ...]:
    """A model's configuration and fields, if it has been rebuilt since its statement."""
    statement = class_statements.statements.get(cls)
    is_rebuilt = statement and "__pydantic_validator__" in statement.changed(cls)
    return (cls.model_config, cls.model_fields) if is_rebuilt else ()


def _fill_and_rebuild(cls: Any, state: Any) -> None:
    context, fill, content, config, fields = state
    fill(cls, content)
    standard.refill(cls.model_config, config)
    standard.refill(cls.model_fields, fields)
    cls.model_rebuild(force=True, raise_errors=False, _types_namespace=context.namespace)
