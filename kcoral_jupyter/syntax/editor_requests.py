"""Recognise the code that an editor runs for itself, for completion or a view of the variables.

Such code mentions whatever the user has typed, or goes through `globals()`. Taken for a cell, it
would fetch every value after each keystroke. It is kept out of the history, but so is code that
programs such as nbclient and testbook run, which must get true values. So a request is an editor's
only if it is out of the history and also has an editor's own name in its code, not counting strings
and comments, or can do nothing but describe all variables. Any doubt makes it a cell.
"""

import ast
import enum
import functools
import re
from typing import Any

from kcoral_jupyter.syntax.split import magic_line

_LISTING_MAGIC = re.compile(r"(?m)^([ \t]*(?:\w+ *= *)?)%who(?:s|_ls)?[ \t\r]*$")
_OTHER_MAGIC = re.compile(r"(?m)^([ \t]*(?:\w+ *= *)?)[%!][a-z].*")
_LISTS_NAMES = {"globals", "locals", "vars", "dir", ".user_ns"}
_DESCRIBES = _LISTS_NAMES | {
    *("type", "repr", "str", "print", "list", "dict", "sorted", "getattr", "hasattr", "callable"),
    *("get_ipython", "json", "sys", ".dumps", ".getsizeof", ".__name__", ".__module__"),
    *(".items", ".keys", ".values", ".copy", ".append", ".startswith"),
}
"""The globals and attributes that a view of an unknown editor may use. All work on a stand-in."""


class Purpose(enum.Enum):
    """What an editor's request is for. The value matches a name or attribute that gives it away."""

    ONE_VALUE = (
        r"\.?_VSCODE_(get)?DataFrame\w*"
        r"|_jupyterlab_variableinspector_(getmatrixcontent|displaywidget|deletevariable)"
    )
    """The user has opened or deleted a variable in a view. This needs the true value."""
    COMPLETION = r"\.kernel\.do_(complete|inspect)"
    """Completion or help, which ask the worker by themselves."""
    OVERVIEW = (
        r"_+VSCODE_\w+|__jupyter_exec_background__|_rwho_ls|\w*DW_GET_DF_VARS\w*"
        r"|_jupyterlab_variableinspector_\w+|pydev_jupyter_vars"
    )
    """A view of the variables, or an editor's set-up."""


ONLY_LOOKING = (Purpose.COMPLETION, Purpose.OVERVIEW)
"""The requests that the user has not asked for, which must neither fetch nor wait."""


def purpose(content: dict[str, Any]) -> Purpose | None:
    """The purpose of a request with this content, or None if it is not an editor's own code."""
    if content.get("store_history", True) and not content.get("silent"):
        return None
    expressions = content.get("user_expressions") or {}
    return _of_code("\n".join(map(str, [content.get("code", ""), *expressions.values()])))


@functools.lru_cache(maxsize=8)
def _of_code(code: str) -> Purpose | None:
    if magic_line(code) is not None:
        return None
    if _LISTING_MAGIC.fullmatch(code.strip()) and "=" not in code:
        return Purpose.OVERVIEW
    try:  # The "KCoral GPU" kernel's process has no IPython to translate the magics.
        tree = ast.parse(_OTHER_MAGIC.sub(r"\1magic", _LISTING_MAGIC.sub(r"\1dir()", code)))
    except (SyntaxError, ValueError, RecursionError):
        return None
    names = _names(tree)
    # The inspector's set-up defines the function for one value, so only a use of it counts.
    called = [name for each in tree.body if isinstance(each, ast.Expr) for name in _names(each)]
    if any(re.fullmatch(Purpose.ONE_VALUE.value, name) for name in called):
        return Purpose.ONE_VALUE
    for each in ONLY_LOOKING:
        if any(re.fullmatch(each.value, name) for name in names):
            return each
    return Purpose.OVERVIEW if _only_describes(tree) else None


def _names(tree: ast.AST) -> set[str]:
    """The identifiers in some code. An attribute has its dot, and one of a kernel `.kernel.`."""
    found = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(name) | ast.FunctionDef(name) | ast.alias(name):
                found.add(name)
            case ast.Attribute(ast.Attribute(_, "kernel"), name):
                found.add(f".kernel.{name}")
            case ast.Attribute(_, name):
                found.add(f".{name}")
    return found


def _only_describes(tree: ast.Module) -> bool:
    """Whether code goes through all variables for their types, picks none out, and keeps none."""
    own = set()
    has_loop = False
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.arg(name):
                own.add(name)
            case ast.For(iter=source) | ast.comprehension(iter=source):
                has_loop |= bool(_names(source) & _LISTS_NAMES)
            case ast.Eq() | ast.In() | ast.Global():
                return False
            case ast.Subscript(slice=ast.Constant(str()), ctx=ast.Load()):  # globals()["model"]
                return False
    statements = ast.Expr | ast.Import | ast.FunctionDef | ast.Delete
    keeps_none = all(isinstance(each, statements) for each in tree.body)
    used = _names(tree) - own
    return has_loop and keeps_none and "type" in used and used <= _DESCRIBES
