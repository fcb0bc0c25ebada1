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
from typing import NamedTuple

from kcoral_jupyter.values.kind import Immovable
from kcoral_jupyter.values.site import Site
from kcoral_jupyter.wire.environment import release

PYTHON = release(platform.python_version())
_POSTPONED = __future__.annotations.compiler_flag


class Blueprint(NamedTuple):
    python: str
    filename: str
    name: str
    module: str | None
    source: str
    cell: int | None
    bytecode: bytes | None
    place: tuple[int, int, int] | None = None
    """First line, rank among code of that name on that line, and `__future__` flags."""
    signature: tuple[tuple[str, ...], ...] = ()


def describe(code: CodeType, module: str | None, site: Site) -> Blueprint:
    """`module` names the library that the code is from, if it is from one."""
    filename, peer = code.co_filename, site.peer.python_minor
    source = "" if module else "".join(linecache.getlines(filename))
    known = PYTHON, filename, code.co_name, module, source, site.cell_numbers.get(filename)
    compiled = _dump(code, filename) if peer in (PYTHON, "") else None  # "" is any Python.
    if peer == PYTHON or module:
        return Blueprint(*known, compiled, signature=_signature(code))
    flags = code.co_flags & _POSTPONED
    rivals = _on_line(source, filename, flags, code.co_name, code.co_firstlineno)
    ranks = [rank for rank, rival in enumerate(rivals) if len(rivals) == 1 or rival == code]
    if not ranks and not compiled:
        raise Immovable(
            f"code with no source, which cannot go from Python {PYTHON} to Python {peer}"
        )
    return Blueprint(*known, compiled, (code.co_firstlineno, ranks[0], flags) if ranks else None)


def build(plan: Blueprint, site: Site) -> CodeType:
    if plan.source:
        lines = plan.source.splitlines(keepends=True)
        # With no modification time, linecache does not look for the file and evict the entry.
        linecache.cache.setdefault(plan.filename, (len(plan.source), None, lines, plan.filename))
    if plan.cell is not None:
        site.cell_numbers.setdefault(plan.filename, plan.cell)
    if plan.bytecode and plan.python == PYTHON:
        code: CodeType = marshal.loads(plan.bytecode)
        return code
    try:
        if plan.place:
            line, rank, flags = plan.place
            return _on_line(plan.source, plan.filename, flags, plan.name, line)[rank]
        (code,) = (
            candidate
            for candidate in _in_module(plan.module or "")
            if candidate.co_name == plan.name and _signature(candidate) == plan.signature
        )
    except (SyntaxError, LookupError, ValueError, AttributeError) as error:
        detail = f" ({error.msg})" if isinstance(error, SyntaxError) else ""
        raise Immovable(
            f"`{plan.name}`, made under Python {plan.python}, cannot be rebuilt under "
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
    """Version 2 has no back-references, which would vary with reference counts.

    Code objects that differ only in file name are equal, hence the second part of the key.
    """
    return marshal.dumps(code, 2)


def _signature(code: CodeType) -> tuple[tuple[str, ...], ...]:
    return code.co_varnames[: code.co_argcount], code.co_freevars


def _on_line(source: str, filename: str, flags: int, name: str, line: int) -> list[CodeType]:
    codes = _in_cell(source, filename, flags)
    return [code for code in codes if (code.co_name, code.co_firstlineno) == (name, line)]


@functools.lru_cache(maxsize=64)
def _in_cell(source: str, filename: str, flags: int) -> list[CodeType]:
    """Compiled a statement at a time, as IPython does, so that equal code compares equal."""
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    statements = (ast.Module([node], []) for node in ast.parse(source, filename).body)
    compiled = (compile(each, filename, "exec", flags, dont_inherit=True) for each in statements)
    return [inner for code in compiled for inner in nested(code)]


def _in_module(name: str) -> Iterator[CodeType]:
    return nested(importlib.import_module(name).__loader__.get_code(name))  # type: ignore[union-attr]
