"""Find the `def` that made a function, in a file that may have been edited since."""

import __future__

import ast
import contextlib
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import psutil

from kcoral_jupyter.values.bytecode import nested


def find(function: FunctionType) -> ast.stmt:
    """The statement that defined a function. Raises ValueError if its source is gone."""
    code = function.__code__
    if (text := _newer_text(code.co_filename)) is not None:
        with contextlib.suppress(SyntaxError):
            if definition := next(_matching_definitions(code, text), None):
                return definition
        raise ValueError(
            f"{code.co_filename} has been edited since `{code.co_name}` was defined, so its "
            "source is gone. Reload the module, or run the file again."
        )
    try:
        text = inspect.getsource(function)
        # Taking the indentation off would change a string that spans lines.
        node = ast.parse(f"if 1:\n{text}" if text[0].isspace() else text).body[0]
    except (OSError, SyntaxError):
        raise ValueError(
            f"The source of `{function.__name__}` cannot be found. Define it in a file or a "
            "notebook cell, or upload it with a Program."
        ) from None
    return node.body[0] if isinstance(node, ast.If) else node


def _newer_text(filename: str) -> str | None:
    """A file's text, if it was written after this process began. A cell has no time of writing.

    An older file is trusted, since an import hook may make code differ from its source.
    """
    linecache.checkcache(filename)
    lines = linecache.getlines(filename)
    entry: Any = linecache.cache.get(filename)
    is_newer = lines and entry[1] is not None and entry[1] >= psutil.Process().create_time()
    return "".join(lines) if is_newer else None


def _matching_definitions(code: CodeType, text: str) -> Iterator[ast.FunctionDef]:
    """The definitions that give this code: in their file or, as with `%autoreload`, alone."""
    fingerprint = _fingerprint(code)
    flags = code.co_flags & __future__.annotations.compiler_flag

    def lines_of_matches(tree: ast.Module) -> set[int]:
        made = nested(compile(tree, "", "exec", flags, dont_inherit=True))
        return {each.co_firstlineno for each in made if _fingerprint(each) == fingerprint}

    in_place = lines_of_matches(tree := ast.parse(text))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = min((each.lineno for each in node.decorator_list), default=node.lineno)
            if first in in_place or first in lines_of_matches(ast.Module([node], [])):
                yield node


def _fingerprint(code: CodeType) -> tuple[object, ...]:
    """What code does, wherever it stands in its file."""
    constants = [_fingerprint(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return code.co_name, signature, code.co_code, code.co_names, code.co_varnames, constants
