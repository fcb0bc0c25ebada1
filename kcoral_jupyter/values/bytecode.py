"""Code objects, with their source.

Bytecode from another Python minor version can crash the interpreter, so it is never sent to one.
The receiver compiles the defining cell, or its own copy of the library, and finds the code there.
"""

import __future__

import ast
import functools
import importlib
import linecache
import marshal
import platform
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from kcoral_jupyter import environ
from kcoral_jupyter.link.environment import release
from kcoral_jupyter.values.codec import Immovable
from kcoral_jupyter.values.context import Context

PYTHON = release(platform.python_version())
POSTPONED_ANNOTATIONS = __future__.annotations.compiler_flag


class Blueprint(NamedTuple):
    """What another process needs to rebuild a code object: bytecode, or source and a position."""

    python: str
    filename: str
    name: str
    module: str | None
    source: str
    cell: int | None
    bytecode: bytes | None
    place: tuple[int, int, int] | None = None
    """First line, rank among code of that name on that line, and `__future__` flags."""
    path: tuple[str, ...] = ()
    """In a library, the names of the definitions that lead to it, and then its free variables."""


def describe(code: CodeType, module: str | None, context: Context) -> Blueprint:
    """Make a code object's blueprint. `module` names its library, if it is from one."""
    filename = code.co_filename
    peer = context.peer.python_minor
    source = "" if module else _without_secrets("".join(linecache.getlines(filename)), context)
    known = PYTHON, filename, code.co_name, module, source, context.cell_numbers.get(filename)
    compiled = _dump(code, filename) if peer in (PYTHON, "") else None  # "" is any Python.
    if peer == PYTHON:
        return Blueprint(*known, compiled)
    if module:
        paths = (path for path, candidate in _in_module(module) if candidate == code)
        return Blueprint(*known, compiled, path=next(paths, ()))
    flags = code.co_flags & POSTPONED_ANNOTATIONS
    candidates = _on_line(source, filename, flags, code.co_name, code.co_firstlineno)
    ranks = [rank for rank, each in enumerate(candidates) if len(candidates) == 1 or each == code]
    if not ranks and not compiled:
        raise Immovable(
            f"code with no source, which cannot go from Python {PYTHON} to Python {peer}"
        )
    return Blueprint(*known, compiled, (code.co_firstlineno, ranks[0], flags) if ranks else None)


def _without_secrets(source: str, context: Context) -> str:
    """Mask the secrets that a cell assigns beside its functions. One inside a function is data."""
    if environ not in context.scratch:
        context.scratch[environ] = environ.recognisable_secrets().values()
    if not (secrets := [each for each in context.scratch[environ] if each in source]):
        return source
    kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds))
    in_functions = {n for each in functions for n in range(each.lineno, (each.end_lineno or 0) + 1)}
    lines = source.split("\n")
    for index in (index for index in range(len(lines)) if index + 1 not in in_functions):
        for secret in secrets:
            lines[index] = lines[index].replace(secret, "1" * len(secret))
    return "\n".join(lines)


def build(blueprint: Blueprint, context: Context) -> CodeType:
    """Rebuild a code object from its blueprint, and make its source available to tracebacks."""
    if source := blueprint.source:
        lines = source.splitlines(keepends=True)
        # With no modification time, linecache does not look for the file and evict the entry.
        entry = len(source), None, lines, blueprint.filename
        linecache.cache.setdefault(blueprint.filename, entry)
    if blueprint.cell is not None:
        context.cell_numbers.setdefault(blueprint.filename, blueprint.cell)
    if blueprint.bytecode and blueprint.python == PYTHON:
        return context.path_map.code(marshal.loads(blueprint.bytecode))
    try:
        if blueprint.place:
            line, rank, flags = blueprint.place
            return _on_line(blueprint.source, blueprint.filename, flags, blueprint.name, line)[rank]
        candidates = _in_module(blueprint.module or "")
        (code,) = (each for path, each in candidates if path == blueprint.path)
    except (SyntaxError, LookupError, ValueError, AttributeError) as error:
        detail = f" ({error.msg})" if isinstance(error, SyntaxError) else ""
        raise Immovable(
            f"`{blueprint.name}`, made under Python {blueprint.python}, cannot be rebuilt under "
            f"Python {PYTHON}{detail}"
        ) from None
    return code


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and all the code that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=4096)
def _dump(code: CodeType, filename: str) -> bytes:
    """Marshal a code object, in version 2 if possible, as later ones vary with reference counts.

    Code objects that differ only in file name are equal, hence the second part of the cache's key.
    """
    try:
        return marshal.dumps(code, 2)
    except ValueError:  # From Python 3.14 a constant may be a slice, as in `a[:, 0]`.
        return marshal.dumps(code)


def _on_line(source: str, filename: str, flags: int, name: str, line: int) -> list[CodeType]:
    codes = _in_cell(source, filename, flags)
    return [code for code in codes if (code.co_name, code.co_firstlineno) == (name, line)]


@functools.lru_cache(maxsize=64)
def _in_cell(source: str, filename: str, flags: int) -> list[CodeType]:
    """All the code objects in a cell's source.

    Compiled a statement at a time, as IPython does, so that equal code compares equal.
    """
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    statements = (ast.Module([node], []) for node in ast.parse(source, filename).body)
    compiled = (compile(each, filename, "exec", flags, dont_inherit=True) for each in statements)
    return [inner for code in compiled for inner in nested(code)]


@functools.lru_cache(maxsize=16)
def _in_module(name: str) -> list[tuple[tuple[str, ...], CodeType]]:
    """All the code objects in a module, each with its `Blueprint.path`."""
    loader: Any = importlib.import_module(name).__loader__
    found: list[Any] = [((), loader.get_code(name))] if hasattr(loader, "get_code") else []
    for path, code in found:
        inner = (each for each in code.co_consts if isinstance(each, CodeType)) if code else ()
        found += (((*path, each.co_name), each) for each in inner)
    return [((*path, *code.co_freevars), code) for path, code in found if code]
