"""Find a `%kcoral_connect` that is written as plain Python, so that a notebook can be shared.

The "KCoral GPU" kernel can run no code until it has connected, so it must read such a cell. The
call counts only if it is sure to be reached: all that comes before it is an import, `%load_ext`, or
a test for what this kernel always has.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple


class Connect(NamedTuple):
    """The magic's arguments, and the cell without the call, with its line numbers kept."""

    line: str
    rest: str


def take(code: str) -> Connect | None:
    """The call of `run_line_magic("kcoral_connect", …)` with which a cell begins, if it does."""
    try:
        tree = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):
        return None
    for statement in _in_order(tree.body):
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(_, "run_line_magic"), arguments)):
                match arguments:
                    case [ast.Constant("kcoral_connect"), ast.Constant(str(line))]:
                        return Connect(line, _without(statement, code))
                    case [ast.Constant("load_ext"), ast.Constant("kcoral_jupyter")]:
                        continue
            case ast.Import() | ast.ImportFrom():
                continue
        break
    return None


def _in_order(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements, with its body in place of each `if` that is sure to be entered."""
    for statement in body:
        if isinstance(statement, ast.If) and _is_always_true(statement.test):
            yield from _in_order(statement.body)
        else:
            yield statement


def _is_always_true(test: ast.expr) -> bool:
    call = test.value if isinstance(test, ast.NamedExpr) else test
    return ast.unparse(call) in ("get_ipython()", "find_spec('kcoral_jupyter')")


def _without(statement: ast.stmt, code: str) -> str:
    """A cell with an empty tuple, of as many lines, in place of one statement."""
    lines = code.encode().splitlines(keepends=True)  # Columns count bytes.
    first = statement.lineno - 1
    last = (statement.end_lineno or 0) - 1
    before = lines[first][: statement.col_offset]
    after = lines[last][statement.end_col_offset :]
    lines[first : last + 1] = [before, b"(", b"\n" * (last - first), b");", after.lstrip(b" ;")]
    return b"".join(lines).decode()
