"""Data that a module of the user's takes from the clock or from chance, as it is imported.

    RUN_DIR = f"runs/{time.time_ns()}"        one value for the notebook
    DEVICE = "cuda" if has_gpu() else "cpu"   one value for each side

Each side runs the module, and the two runs may differ for either reason. Only the source tells
which. Values of the first kind are pickled as the first run leaves them, and replace the second's.
They travel unasked, so one that may hold a secret stays.
"""

import ast
import contextlib
import functools
import os
import re
from types import ModuleType

from kcoral_jupyter import environ
from kcoral_jupyter.namespace.analysis.strings import IDENTIFIER
from kcoral_jupyter.namespace.process_state import user_modules
from kcoral_jupyter.values import instances, pickling
from kcoral_jupyter.values.context import Context

KEY = "__one_offs__"
_CLOCK_OR_CHANCE = re.compile(
    r"\b(time|time_ns|strftime|now|utcnow|today|uuid[14]|rand\w*|choices?"
    r"|sample|permutation|normal|uniform)\("
)
_FUNCTION = re.compile(r"^( *)(async )?def .*\n((\1[ )].*)?\n)*", re.MULTILINE)
_OF_THE_MACHINE = re.compile(r"cuda|device|tempfile|mkdtemp", re.IGNORECASE)


def read(module: ModuleType, source: str, context: Context) -> dict[str, bytes]:
    """The pickles of a module's small one-off values, by paths such as `Config.run_name`."""
    if not _CLOCK_OR_CHANCE.search(_FUNCTION.sub("", source)):  # Parsing is slow, and seldom due.
        return {}
    found = {}
    with contextlib.suppress(SyntaxError, ValueError):  # The file has changed since it ran.
        for path in _assigned(ast.parse(source).body, set()):
            with contextlib.suppress(Exception, pickling.TooLarge):
                value = functools.reduce(getattr, path.split("."), module)
                if not callable(value):
                    found[path] = user_modules.dumps(value, context)
    secrets = list(map(os.fsencode, environ.recognisable_secrets().values()))
    return {path: data for path, data in found.items() if not any(s in data for s in secrets)}


def write(module: ModuleType, pickles: dict[str, bytes], context: Context) -> None:
    for path, data in pickles.items():
        *classes, name = path.split(".")
        owner = functools.reduce(getattr, classes, module)
        old = getattr(owner, name, None)
        new = pickling.Unpickler(data, (), context).load()
        is_container = isinstance(old, dict | list | set) and type(old) is type(new)
        if not (is_container and instances.update_in_place(old, new)):
            setattr(owner, name, new)


def _assigned(statements: list[ast.stmt], outer: set[str]) -> set[str]:
    """The paths that are one-off after some statements, given those that are so before them."""
    known = set(outer)
    for statement in statements:
        match statement:
            case ast.ClassDef(name=name, body=body):
                known |= {f"{name}.{each}" for each in _assigned(body, known) - known}
            case ast.If() | ast.Try() | ast.With():
                known = _assigned(statement.body + getattr(statement, "orelse", []), known)
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                text = ast.unparse(statement)
                targets = _names(statement, ast.Store) - _names(value, ast.Store)
                if _OF_THE_MACHINE.search(text) or _names_a_secret(text):
                    known -= targets
                elif _CLOCK_OR_CHANCE.search(text) or known & _names(value, ast.Load):
                    known |= targets
    return known


def _names_a_secret(code: str) -> bool:
    words = set(IDENTIFIER.findall(code))
    return environ.is_secret("", code) or any(environ.is_secret(word, word) for word in words)


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, use)}
