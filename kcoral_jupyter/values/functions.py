"""Pickle functions, and the things that wrap or run them.

Stock cloudpickle gives a function a frozen copy of its globals. Here a notebook function is bound
to the receiver's live namespace, and a library's closure to the receiver's copy of the library.
"""

import builtins
import functools
import gc
import importlib
import sys
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from kcoral_jupyter.values import annotations, bytecode, library
from kcoral_jupyter.values.codec import (
    Codec,
    Identity,
    ImmovableCodec,
    ImmutableCodec,
    Reduction,
    ScalarCodec,
)
from kcoral_jupyter.values.context import Context

_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_CLASS_SCOPE = "__classdict__"


class DefinitionCodec(Codec):
    """Base for definitions, which are imported by name if possible, and otherwise have identity."""

    identity = Identity.ALWAYS

    def reference(self, obj: Any, context: Context) -> Reduction | None:
        if id(obj) in context.set_up_keys and not isinstance(obj, type):
            return super().reference(obj, context)  # Each side has made its own.
        found = library.locate_in_os_path(obj, context) or library.locate_definition(obj)
        is_same_there = found and found not in context.reassigned
        return Reduction(library.resolve, found) if found and is_same_there else None


class FunctionCodec(DefinitionCodec):
    """Codec for Python functions."""

    def parts(self, obj: FunctionType, context: Context) -> list[Any]:
        cells = _closure(obj)
        scope = cells.pop(_CLASS_SCOPE).names if _CLASS_SCOPE in cells else {}
        hints = annotations.of_function(obj, context)
        return [
            *cells.values(),
            *scope.values(),
            *(obj.__defaults__ or ()),
            *(obj.__kwdefaults__ or {}).values(),
            *(hints.values() if isinstance(hints, dict) else [hints]),
            *vars(obj).values(),
            *_private_globals(obj, context).values(),
        ]

    def code(self, obj: FunctionType, context: Context) -> CodeType | None:
        return obj.__code__ if obj.__globals__ is context.namespace else None

    def reduce(self, obj: FunctionType, context: Context) -> Reduction:
        home = _home(obj, context)
        is_library = home not in (None, "__main__") and not context.is_own(sys.modules[home or ""])
        blueprint = bytecode.describe(obj.__code__, home if is_library else None, context)
        fields = [*(getattr(obj, name) for name in _FIELDS), annotations.of_function(obj, context)]
        state = fields, dict(vars(obj)), _private_globals(obj, context)
        args = context, blueprint, home, _closure(obj)
        return Reduction(_make_function, args, _fill_function, state)

    def update_in_place(self, old: FunctionType, new: FunctionType) -> bool:
        if list(map(id, old.__closure__ or ())) != list(map(id, new.__closure__ or ())):
            return False
        old.__code__ = new.__code__
        return True


class _ClassScope:
    """The attributes of a class that a lazy annotation in its body uses. It arrives as a cell.

    The cell that it replaces holds the class's own `__dict__`, which cannot be pickled.
    """

    def __init__(self, attributes: dict[str, Any], code: CodeType) -> None:
        used = (name for each in bytecode.nested(code) for name in each.co_names)
        self.names = {name: attributes[name] for name in used if name in attributes}

    def __reduce__(self) -> tuple[Any, ...]:
        return CellType, (self.names,)


def _closure(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    cells: dict[str, Any] = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    if _CLASS_SCOPE in cells:
        cells[_CLASS_SCOPE] = _ClassScope(cells[_CLASS_SCOPE].cell_contents, code)
    return cells


def _home(function: FunctionType, context: Context) -> str | None:
    """The module whose globals the function uses, or None if it has its own, as from `exec`."""
    if function.__globals__ is context.namespace:
        return "__main__"
    name = function.__globals__.get("__name__", "__main__")
    is_module = getattr(sys.modules.get(name), "__dict__", None) is function.__globals__
    return name if is_module and name != "__main__" else None


def _private_globals(function: FunctionType, context: Context) -> dict[str, Any]:
    """The globals that a function uses, if they are neither a module's nor the notebook's."""
    if _home(function, context):
        return {}
    used = (name for code in bytecode.nested(function.__code__) for name in code.co_names)
    return {name: function.__globals__[name] for name in used if name in function.__globals__}


def _make_function(
    context: Context, blueprint: bytecode.Blueprint, home: str | None, cells: dict[str, CellType]
) -> FunctionType:
    if home is None:
        namespace: dict[str, Any] = {"__builtins__": builtins}
    else:
        namespace = context.namespace if home == "__main__" else vars(importlib.import_module(home))
    code = bytecode.build(blueprint, context)
    return FunctionType(code, namespace, closure=tuple(cells[name] for name in code.co_freevars))


def _fill_function(function: FunctionType, state: Any) -> None:
    (*fields, hints), named, private = state
    for name, value in zip(_FIELDS, fields, strict=True):
        setattr(function, name, value)
    setattr(function, "__annotations__" if isinstance(hints, dict) else "__annotate__", hints)
    function.__dict__ = named
    function.__globals__.update(private)


class ClosureCellCodec(Codec):
    """Codec for closure cells. Functions that share one share it on the other side too."""

    identity = Identity.ALWAYS

    def reduce(self, obj: CellType, context: Context) -> Reduction:
        return Reduction(_make_cell, (), _fill_cell, gc.get_referents(obj))


def _make_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: list[Any]) -> None:
    cell.cell_contents = contents[0] if contents else None
    if not contents:
        del cell.cell_contents


class CodeCodec(ScalarCodec):
    """Codec for code objects."""

    def code(self, obj: CodeType, context: Context) -> CodeType:
        return obj

    def reduce(self, obj: CodeType, context: Context) -> Reduction:
        return Reduction(bytecode.build, (bytecode.describe(obj, None, context), context))


class BuiltinCodec(ImmutableCodec):
    """Codec for built-in functions and methods, such as `items.append`."""

    def reference(self, obj: Any, context: Context) -> Reduction | None:
        found = library.locate_in_os_path(obj, context)
        return Reduction(library.resolve, found) if found else None

    def parts(self, obj: Any, context: Context) -> list[Any]:
        return [] if isinstance(obj.__self__, ModuleType) else [obj.__self__]


class LruCacheCodec(DefinitionCodec):
    """Codec for functions under `functools.lru_cache`. Each side keeps its own cache."""

    def reduce(self, obj: Any, context: Context) -> Reduction:
        return Reduction(_make_cached, (obj.__wrapped__, obj.cache_parameters()))

    def parts(self, obj: Any, context: Context) -> list[Any]:
        return [obj.__wrapped__]


def _make_cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class CachedPropertyCodec(ImmutableCodec):
    """Codec for `functools.cached_property`, which before Python 3.12 holds a lock."""

    def parts(self, obj: Any, context: Context) -> list[Any]:
        return [obj.func]

    def reduce(self, obj: Any, context: Context) -> Reduction:
        return Reduction(type(obj), (obj.func,), _name_property, (obj.attrname, obj.__doc__))


def _name_property(cached: Any, state: tuple[str, str]) -> None:
    cached.attrname, cached.__doc__ = state


class GeneratorCodec(ImmovableCodec):
    """Codec for generators and coroutines.

    One cannot move, but resuming it reaches its locals and globals.
    """

    def __init__(self, what: str, frame: str) -> None:
        super().__init__(what)
        self._frame = frame

    def reaches(self, obj: Any, context: Context) -> list[Any]:
        frame = getattr(obj, self._frame)
        if frame is None:
            return []
        # The iterator of a running loop is on the frame's stack, and not among its locals.
        held = gc.get_referents(obj, frame)
        outside = frame, frame.f_code, frame.f_back, frame.f_globals, frame.f_builtins
        return [each for each in held if not any(each is other for other in outside)]

    def code(self, obj: Any, context: Context) -> Any:
        frame = getattr(obj, self._frame)
        return frame.f_code if frame and frame.f_globals is context.namespace else None
