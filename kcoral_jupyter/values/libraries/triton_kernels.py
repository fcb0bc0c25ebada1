"""Pickle Triton's kernels. One travels as its function, and is compiled where it is launched."""

import ast
import functools
import inspect
import sys
import textwrap
from types import CodeType, FunctionType
from typing import Any

from kcoral_jupyter.values import library
from kcoral_jupyter.values.codec import Codec, Identity, Reduction
from kcoral_jupyter.values.context import Context

_OPTIONS = (
    "version", "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline",
    "launch_metadata",
)  # fmt: skip


class LocalHook:
    """Base for our own launch hooks on a kernel, which are not sent with it."""


class KernelCodec(Codec):
    """Codec for Triton's `autotune` and `heuristics`, which pickle once what they wrap does."""

    def reference(self, obj: Any, context: Context) -> Reduction | None:
        """Find a module's kernel by its function's name, which leads to its outermost wrapper."""
        function = obj
        while not isinstance(function, FunctionType):
            function = function.fn
        if function.__module__ == "__main__" or function.__module__ not in sys.modules:
            return None
        path = function.__qualname__
        found = getattr(sys.modules[function.__module__], path, None)
        while found is not None and found is not obj:
            found = getattr(found, "fn", None)
            path += ".fn"
        return None if found is None else Reduction(library.resolve, (function.__module__, path))


class JitFunctionCodec(KernelCodec):
    """Codec for `triton.jit` functions.

    The receiver decorates the function again, and so decides for itself whether to interpret it.
    """

    identity = Identity.ALWAYS

    def parts(self, obj: Any, context: Context) -> list[Any]:
        return [obj.fn, *_options(obj).values(), *_hooks(obj)]

    def code(self, obj: Any, context: Context) -> CodeType | None:
        """Code that reads all the globals in the kernel's source.

        Triton evaluates annotations and defaults from the source, where bytecode has none.
        """
        code = obj.fn.__code__
        is_notebooks = obj.fn.__globals__ is context.namespace
        return _reading_its_globals(code, code.co_filename) if is_notebooks else None

    def reduce(self, obj: Any, context: Context) -> Reduction:
        is_plain = type(obj).__name__ in ("JITFunction", "InterpretedFunction")
        recipe = None if is_plain else type(obj), obj.fn, _options(obj)
        return Reduction(_decorate, recipe, _set_hooks, _hooks(obj))

    def update_in_place(self, old: Any, new: Any) -> bool:
        return False


@functools.lru_cache(maxsize=256)
def mentions(code: CodeType, filename: str) -> frozenset[tuple[str, ...]]:
    """The globals in a kernel's source, alone and with an attribute: `("tl",), ("tl", "load")`.

    Code objects that differ only in their annotations are equal, hence the file name.
    """
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return frozenset()
    definition.decorator_list = []
    found: set[tuple[str, ...]] = set()
    for node in ast.walk(definition):
        match node:
            case ast.Name(name):
                found.add((name,))
            case ast.Attribute(ast.Name(name), attribute):
                found.add((name, attribute))
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    return frozenset(chain for chain in found if chain[0] not in own)


@functools.lru_cache(maxsize=256)
def _reading_its_globals(code: CodeType, filename: str) -> CodeType:
    return compile("\n".join(map(".".join, mentions(code, filename))), filename, "exec")


def _options(kernel: Any) -> dict[str, Any]:
    """The arguments of `triton.jit` that were given."""
    held = vars(kernel).get("kwargs") or vars(kernel)  # The interpreter's are in a dict.
    found = {name: held.get(name) for name in _OPTIONS}
    found["repr"] = given = held.get("repr", held.get("_repr"))
    if getattr(given, "__module__", "") == "triton.runtime.jit":  # Triton 3.2 wraps it in a lambda.
        found["repr"] = inspect.getclosurevars(given).nonlocals["repr"]
    return {name: value for name, value in found.items() if value not in (None, [])}


def _hooks(kernel: Any) -> list[Any]:
    hooks = getattr(kernel, "pre_run_hooks", ())
    return [each for each in hooks if not isinstance(each, LocalHook)]


def _decorate(cls: Any, function: FunctionType, options: dict[str, Any]) -> Any:
    import triton

    return (cls or triton.jit)(function, **options)


def _set_hooks(kernel: Any, hooks: list[Any]) -> None:
    if hasattr(kernel, "pre_run_hooks"):
        ours = [each for each in kernel.pre_run_hooks if isinstance(each, LocalHook)]
        kernel.pre_run_hooks[:] = ours + hooks
