"""Rewrite a local cell for a partial fetch, where the cell needs only a little of a large value.

    n = model.config.hidden_size * 2    becomes    n = __kcoral_part__(0) * 2
    print(model)                        becomes    __kcoral_show__(0)

The first is a *chain*: a name, and the attributes and constant subscripts that follow it. The
second is a statement that only shows values, which the worker can run.
"""

import ast
from collections import Counter
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kcoral_jupyter.values.steps import Step

READ_PART = "__kcoral_part__"
SHOW = "__kcoral_show__"
_OWN_SCOPE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)
_NOT_RUN_NOW = (*_OWN_SCOPE, ast.pattern, getattr(ast, "TypeAlias", ast.pattern))
_READS = (
    ast.Constant, ast.Name, ast.Load, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple,
    ast.JoinedStr, ast.FormattedValue,
)  # fmt: skip
_LARGEST_INDEX = 1 << 62


class Chain(NamedTuple):
    """A name and the steps from it."""

    name: str
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return "".join([self.name, *map(str, self.steps)])


@dataclass
class PartialFetches:
    """What a rewritten cell refers to by index."""

    chains: list[Chain] = field(default_factory=list)
    statements: list[str] = field(default_factory=list)
    """Source, after enough blank lines to be on the same line as in the cell."""


class Display(NamedTuple):
    """How a cell shows values."""

    functions: Set[str]
    """The names, of `print`, `display`, `str` and `repr`, that still mean the built-in."""
    shows_last: bool
    """Whether the value of a last expression is shown."""
    is_small: Callable[[str], bool]
    """Whether a name holds a number or a short text, which the worker would show alike."""


def rewrite(tree: ast.Module, large: Set[str], display: Display) -> PartialFetches:
    """Rewrite a cell in place, for each `large` name that the cell only shows or reads part of."""
    shown = {node: names for node, names in _showing(tree, display) if names & large}
    shown = {n: names for n, names in shown.items() if all(map(display.is_small, names - large))}
    others = [each for each in tree.body if each not in shown]
    chains = {node: chain for each in others for node, chain in _chains(each)}
    other_uses = Counter(name for each in others for name in _names(each))
    other_uses -= Counter(chain.name for chain in chains.values())
    only_looked_at = large - other_uses.keys()
    fetches = PartialFetches()
    calls: dict[ast.AST, ast.expr] = {}
    for statement, names in shown.items():
        if names & large <= only_looked_at:
            calls[statement.value] = _call(SHOW, len(fetches.statements), statement)
            fetches.statements.append("\n" * (statement.lineno - 1) + ast.unparse(statement))
    for node, chain in chains.items():
        if chain.name in only_looked_at:
            calls[node] = _call(READ_PART, len(fetches.chains), node)
            fetches.chains.append(chain)
    _Replacer(calls).visit(tree)
    return fetches


class _Replacer(ast.NodeTransformer):
    def __init__(self, replacements: dict[ast.AST, ast.expr]) -> None:
        self._replacements = replacements

    def visit(self, node: ast.AST) -> Any:
        return self._replacements.get(node) or self.generic_visit(node)


def _call(function: str, index: int, place: ast.AST) -> ast.expr:
    call = ast.Call(ast.Name(function, ast.Load()), [ast.Constant(index)], [])
    return ast.fix_missing_locations(ast.copy_location(call, place))


def _names(tree: ast.AST) -> Iterator[str]:
    """Each use and each binding of a name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Global):
            yield from node.names
        else:
            yield from filter(None, (getattr(node, each, None) for each in ("id", "name", "rest")))


def _chains(node: ast.AST) -> Iterator[tuple[ast.AST, Chain]]:
    """The longest chains that are read while the cell runs."""
    if (chain := _chain(node)) and chain.steps:
        yield node, chain
    elif not isinstance(node, _NOT_RUN_NOW):
        for child in ast.iter_child_nodes(node):
            yield from _chains(child)


def _chain(node: ast.AST) -> Chain | None:
    match node:
        case ast.Name(name, ast.Load()):
            return Chain(name, ())
        case ast.Attribute(inner, name, ast.Load()) if not name.startswith("__"):
            step = Step(True, name)
        case ast.Subscript(inner, index, ast.Load()) if (key := _key(index)) is not None:
            step = Step(False, key)
        case _:
            return None
    start = _chain(inner)
    return start and Chain(start.name, (*start.steps, step))


def _key(node: ast.AST) -> str | int | None:
    match node:
        case ast.Constant(str(text)) if text.isprintable():
            return text
        case ast.Constant(int(index)) if type(index) is int and index < _LARGEST_INDEX:
            return index
        case ast.UnaryOp(ast.USub(), operand) if isinstance(positive := _key(operand), int):
            return -positive
    return None


def _showing(tree: ast.Module, display: Display) -> Iterator[tuple[ast.Expr, set[str]]]:
    """The top-level statements that only show values, each with the names that it shows."""
    functions = display.functions - set(_bound(tree))
    for statement in tree.body:
        match statement:
            case ast.Expr(ast.Call(ast.Name("print" | "display" as name), values, options)):
                if name not in functions or any(o.arg not in ("sep", "end") for o in options):
                    continue
                values = [*values, *(option.value for option in options)]
            case ast.Expr(value) if display.shows_last and statement is tree.body[-1]:
                values = [value]
            case _:
                continue
        if all(_only_reads(each, functions) for each in values):
            yield statement, set(_names(statement)) - functions


def _bound(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.alias | ast.FunctionDef | ast.ClassDef):
            yield getattr(node, "asname", None) or node.name


def _only_reads(node: ast.AST, functions: Set[str]) -> bool:
    """Whether an expression has nothing but names, constants, look-ups and conversions to text."""
    match node:
        case ast.UnaryOp(ast.USub(), ast.Constant()):
            return True
        case ast.Call(ast.Name("str" | "repr" as name), [inner], []) if name in functions:
            return _only_reads(inner, functions)
    parts = ast.iter_child_nodes(node)
    return isinstance(node, _READS) and all(_only_reads(each, functions) for each in parts)
