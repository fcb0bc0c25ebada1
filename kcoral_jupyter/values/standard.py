"""Pickle the types of the standard library that pickle cannot carry, or would carry wrongly."""

import ast
import gc
import importlib
import itertools
import os
import re
import sys
import weakref
from pathlib import Path, PurePath
from types import MappingProxyType, ModuleType
from typing import Any

from kcoral_jupyter.values import instances, library
from kcoral_jupyter.values.codec import (
    Codec,
    Identity,
    Immovable,
    ImmovableCodec,
    ImmutableCodec,
    Reduction,
    ScalarCodec,
)
from kcoral_jupyter.values.context import Context


class ContainerCodec(Codec):
    """Codec for exactly `list`, `dict`, `set` and `bytearray`, which `ObjectPickler` pickles."""

    may_be_singleton = False

    def parts(self, obj: Any, context: Context) -> list[Any]:
        return contents(obj)

    def may_change_unseen(self, obj: Any) -> bool:
        return type(obj) is bytearray


class GetattrCodec(Codec):
    """Codec for instances whose class has a `__getattr__`.

    Pickle asks a new instance for `__setstate__`, which sends many a `__getattr__` into a loop.
    """

    default_pickle = False


class RealStateCodec(Codec):
    """Codec for a library's objects that are right as their attributes, and not by their pickle."""

    skips_library_hooks = True


def contents(container: Any) -> list[Any]:
    """The objects in a built-in container.

    The collector would do, except that it does not look into an instance's `__dict__`.
    """
    if isinstance(container, dict):
        return [*container, *container.values()]
    return gc.get_referents(container)


def refill(container: Any, content: Any) -> None:
    """Replace the content of a built-in container."""
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(content)


class ModuleCodec(ScalarCodec):
    """Codec for modules, which the receiver imports by name."""

    def reference(self, obj: ModuleType, context: Context) -> Reduction | None:
        name = getattr(obj, "__name__", "")
        if obj is os.path and context.namespace.get(name) is not obj:
            name = "os.path"  # As after `import os.path as osp`, but not `import posixpath`.
        return Reduction(import_module, (name,)) if name in sys.modules else None


def import_module(name: str) -> ModuleType:
    """Import a module. It is our own function, so that an unpickler can see the import coming."""
    return importlib.import_module(name)


class PathCodec(ScalarCodec):
    """Codec for paths. One from a Windows laptop must open on a Linux worker."""

    def reduce(self, obj: PurePath, context: Context) -> Reduction:
        if type(obj) is type(Path()):
            # With this end, `WindowsPathMap` does not take it for a string's spelling.
            end = "/." if os.name == "nt" and obj.is_absolute() else ""
            return Reduction(Path, (obj.as_posix() + end,))
        return Reduction(*instances.take_apart(obj)[:2])


class MatchCodec(ScalarCodec):
    """Codec for `re.Match`. The receiver runs the search again."""

    def reduce(self, obj: "re.Match[Any]", context: Context) -> Reduction:
        for method in ("search", "fullmatch"):
            for start in (obj.pos, obj.start()):
                search = getattr(obj.re, method)
                if getattr(search(obj.string, start, obj.endpos), "regs", None) == obj.regs:
                    return Reduction(_match_again, (obj.re, method, obj.string, start, obj.endpos))
        raise Immovable("a match that cannot be found again")


def _match_again(pattern: "re.Pattern[Any]", method: str, *args: Any) -> Any:
    return getattr(pattern, method)(*args)


class CountCodec(Codec):
    """Codec for `itertools.count`. From Python 3.14 only its `repr` tells how far it has come."""

    def reduce(self, obj: Any, context: Context) -> Reduction:
        if sys.version_info < (3, 12) or type(obj) is not itertools.count:
            return super().reduce(obj, context)
        try:
            arguments = ast.literal_eval(f"[{repr(obj).removeprefix('count(')[:-1]}]")
        except (ValueError, SyntaxError):
            raise Immovable("a counter of something other than plain numbers") from None
        return Reduction(itertools.count, tuple(arguments))


class DictViewCodec(ImmutableCodec):
    """Codec for the keys, values or items of a dict. They stay a live view."""

    def reduce(self, obj: Any, context: Context) -> Reduction:
        method = type(obj).__name__.partition("_")[2]  # Of dict_keys, keys.
        return Reduction(_make_view, (gc.get_referents(obj)[0], method))


def _make_view(mapping: dict[Any, Any], which: str) -> Any:
    return getattr(mapping, which)()


class MappingProxyCodec(ImmutableCodec):
    """Codec for read-only mappings. One stays a live view of the mapping behind it."""

    def reduce(self, obj: Any, context: Context) -> Reduction:
        return Reduction(MappingProxyType, tuple(gc.get_referents(obj)))


class WeakRefCodec(ScalarCodec):
    """Codec for weak references without a callback."""

    def weak_target(self, obj: Any) -> Any:
        return obj()

    def reduce(self, obj: "weakref.ref[Any]", context: Context) -> Reduction:
        if obj.__callback__ is not None:
            raise Immovable("a weak reference with a callback")
        return Reduction(_make_weak, (obj(),))


def _make_weak(target: object) -> "weakref.ref[Any]":
    return weakref.ref(set() if target is None else target)


class WeakProxyCodec(ScalarCodec):
    """Codec for `weakref.proxy`, for which pickle would send a copy of its target."""

    def weak_target(self, obj: Any) -> Any:
        try:
            return obj.__mro__[0] if isinstance(obj, type) else obj.__sizeof__.__self__
        except ReferenceError:
            return None

    def reduce(self, obj: Any, context: Context) -> Reduction:
        target = self.weak_target(obj)
        return Reduction(weakref.proxy, (set() if target is None else target,))


class WeakCollectionCodec(Codec):
    """Codec for weak sets and dictionaries."""

    def reduce(self, obj: Any, context: Context) -> Reduction:
        content = list(obj if isinstance(obj, weakref.WeakSet) else obj.items())
        return Reduction(type(obj), (), _refill_weak, content)


def _refill_weak(collection: Any, content: list[Any]) -> None:
    collection.clear()
    collection.update(content)


class ExceptionCodec(Codec):
    """Codec for exceptions.

    Pickle calls an exception's class with its `args`, which a custom `__init__` may refuse.
    """

    identity = Identity.ALWAYS  # Or a copy, which has no traceback, could come back in its place.
    optional_attributes = ("__cause__", "__context__")

    def is_ordinary(self, obj: Any) -> bool:
        return True

    def reduce(self, obj: BaseException, context: Context) -> Reduction:
        if type(obj).__reduce__ is not BaseException.__reduce__:
            return super().reduce(obj, context)
        content = instances.Content(dict(vars(obj)))
        return Reduction(_make_error, (type(obj), obj.args), instances.refill, content)


def _make_error(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    return error


class FileCodec(ImmovableCodec):
    """Refuses open files, except the standard streams. Cloudpickle would send their text."""

    def reference(self, obj: Any, context: Context) -> Reduction | None:
        for name in ("stdout", "stderr", "stdin"):
            if obj is getattr(sys, name):
                return Reduction(library.resolve, ("sys", name))
        return super().reference(obj, context)


class FixtureCodec(ImmovableCodec):
    """Codec for the shell and the kernel, of which each side has its own."""

    def reference(self, obj: Any, context: Context) -> Reduction | None:
        names = [name for name, fixture in context.fixtures.items() if fixture is obj]
        return Reduction(library.find_fixture, (context, names[0])) if names else None


class MemoryViewCodec(Codec):
    """Refuses memoryviews. Cloudpickle would turn them into bytes."""

    def reduce(self, obj: memoryview, context: Context) -> Reduction:
        raise Immovable("a memoryview")
