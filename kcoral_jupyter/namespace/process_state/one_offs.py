"""Data that a module of the user's takes from the clock or from chance, as it is imported.

    RUN_DIR = f"runs/{time.time_ns()}"        one value for the notebook
    DEVICE = "cuda" if has_gpu() else "cpu"   one value for each side

Each side runs the module, and the two runs may differ for either reason. Only the source tells
which. Values of the first kind are pickled as the first run leaves them, and replace the second's.
They travel unasked, so one that may hold a secret, or is drawn from the user's data, stays.
"""

import ast
import contextlib
import re
from pathlib import PurePath
from types import ModuleType

from kcoral_jupyter import environ
from kcoral_jupyter.namespace.analysis.strings import IDENTIFIER

_CLOCK_OR_CHANCE = re.compile(
    r"\b(time|time_ns|strftime|now|utcnow|today|uuid[14]|rand\w*|normal|uniform)\("
)
_CONVERTS = re.compile(
    r"str|int|float|round|range|list|dict|format|isoformat|timestamp"
    r"|Path|join|abspath|dirname|resolve"
)
"""The functions that only put their arguments in another form, and so bring in no data."""
_FUNCTION = re.compile(r"^( *)(async )?def .*\n((\1[ )].*)?\n)*", re.MULTILINE)
_OF_THE_MACHINE = re.compile(r"cuda|device|tempfile|mkdtemp", re.IGNORECASE)


def find(module: ModuleType, source: str) -> set[str]:
    """The paths of a module's one-off values, such as `Config.run_name`."""
    if _CLOCK_OR_CHANCE.search(_FUNCTION.sub("", source)):  # Parsing is slow, and seldom due.
        with contextlib.suppress(SyntaxError, ValueError):  # The file has changed since it ran.
            return _assigned(ast.parse(source).body, set(), module)
    return set()


def _assigned(statements: list[ast.stmt], outer: set[str], module: ModuleType) -> set[str]:
    """The paths that are one-off after some statements, given those that are so before them."""
    known = set(outer)
    for statement in statements:
        match statement:
            case ast.ClassDef(name=name, body=body):
                known |= {f"{name}.{each}" for each in _assigned(body, known, module) - known}
            case ast.If() | ast.Try() | ast.With():
                blocks = statement.body + getattr(statement, "orelse", [])
                known = _assigned(blocks, known, module)
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                text = ast.unparse(statement)
                targets = _names(statement, ast.Store) - _names(value, ast.Store)
                is_one_off = _CLOCK_OR_CHANCE.search(text) or known & _names(value, ast.Load)
                stays = _OF_THE_MACHINE.search(text) or _names_a_secret(text)
                if is_one_off and not (stays or _uses_data(value, known, module)):
                    known |= targets
                else:
                    known -= targets
    return known


def _uses_data(value: ast.expr, known: set[str], module: ModuleType) -> bool:
    """Whether an expression may hold more than one-off values, text, paths and numbers."""
    for call in (each for each in ast.walk(value) if isinstance(each, ast.Call)):
        name = ast.unparse(call.func).rpartition(".")[2]
        if not (_CLOCK_OR_CHANCE.fullmatch(f"{name}(") or _CONVERTS.fullmatch(name)):
            return True
    inputs = (vars(module).get(name, "") for name in _names(value, ast.Load) - known)
    plain = ModuleType | PurePath | str | int | float
    return not all(callable(each) or isinstance(each, plain) for each in inputs)


def _names_a_secret(code: str) -> bool:
    return any(environ.is_secret(word, code) for word in IDENTIFIER.findall(code))


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, use)}
