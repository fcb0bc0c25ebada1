"""Find the sets whose items a cell numbers, as `enumerate(chars)` and `vocab = list(words)` do.

Iterating over a set is usually harmless, so only the forms that keep positions count. The cell's
syntax gives the expressions, and the namespace their values. Calls of the user's functions are
followed, with their arguments. Only stored references are read, so none of the user's code runs.
"""

import ast
import contextlib
import functools
import inspect
import linecache
import re
from collections import ChainMap
from dataclasses import dataclass, field, replace
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from kcoral_jupyter.values import steps
from kcoral_jupyter.values.codec import ATOMS
from kcoral_jupyter.values.context import Context

_MOST_CALLS = 30
_KEEPS_POSITIONS = re.compile(r"sample|choices?|permutation|\w+_split|extend")
_NUMBERS = (int, float, bool)
"""Their hashes are the same in every process."""
_COLLECTIONS = (str, list, tuple, dict, set, frozenset)


class Numbering(NamedTuple):
    """A use of the order of what may be a set."""

    expression: ast.expr
    value: Any
    """None if it is not known."""
    is_certain: bool
    """False if the positions may not matter, as in `[len(word) for word in words]`."""
    result: Any
    """What the name holds that the statement assigns to, if that is known."""


def find(tree: ast.AST, context: Context, has_run: bool) -> list[Numbering]:
    """The numberings in a cell, which is about to run unless it `has_run`."""
    finder = _Finder(tree, context, ChainMap({}, context.namespace), has_run)
    with contextlib.suppress(RecursionError):
        finder.visit(tree)
    return finder.found


@dataclass
class _Finder(ast.NodeVisitor):
    """Visits one cell or function. Those for the functions that it calls share its lists."""

    tree: ast.AST
    context: Context
    scope: ChainMap[str, Any]
    has_run: bool
    """Whether `scope` has the results of the assignments already."""
    found: list[Numbering] = field(default_factory=list)
    followed: list[Any] = field(default_factory=list)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        """A function counts when it is called."""
        if node is self.tree:
            self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign | ast.Return) -> None:
        target = getattr(node, "targets", [None])[0]
        start = len(self.found)
        self.generic_visit(node)
        if node.value and _listed(node.value) is not node.value and not self._is_sorted(target):
            self._note(node.value, not isinstance(node.value, ast.ListComp))
        result = self._value(target)
        self.found[start:] = [each._replace(result=result) for each in self.found[start:]]
        if target and not self.has_run:
            self.scope[ast.unparse(target)] = self._value(node.value)

    visit_Return = visit_Assign

    def visit_For(self, node: ast.For) -> None:
        for statement in node.body:
            match statement:
                case ast.Assign([ast.Subscript(table)], ast.Call(ast.Name("len"), [counted])):
                    if ast.dump(table) == ast.dump(counted):  # number_of[c] = len(number_of)
                        self._note(node.iter)
                case ast.Expr(ast.Call(ast.Attribute(_, "append"))):
                    self._note(node.iter, is_certain=False)
        self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if _listed(node.value) is not node.value and not isinstance(node.slice, ast.Slice):
            self._note(node.value)
        if _listed(node.slice) is not node.slice:  # df[list(columns)]
            self._note(node.slice)
        self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.op, ast.Add) and not self._is_sorted(node.target):
            self._note(node.value)
        self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> None:
        item = hashed_for_position(node)
        if item and "hash" not in self.scope and type(self._value(item)) not in _NUMBERS:
            self.found.append(Numbering(node, None, True, None))
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        match node.func:
            case ast.Name("enumerate" | "zip"):
                for argument in node.args:
                    self._note(argument)
            case ast.Attribute(owner, "index"):
                self._note(owner)
            case ast.Attribute(owner, "extend") if self._is_sorted(owner):
                pass
            case ast.Name(name) | ast.Attribute(_, name) if _KEEPS_POSITIONS.fullmatch(name):
                for argument in node.args[:1]:
                    self._note(argument)
                self._follow(node)
            case _:
                self._follow(node)
        self.generic_visit(node)

    def _note(self, node: ast.expr, is_certain: bool = True) -> None:
        source = _listed(node)
        self.found.append(Numbering(source, self._value(source), is_certain, None))

    def _is_sorted(self, target: ast.AST | None) -> bool:
        """Whether a list is sorted in the same code, as after `chars = list(set(text))`."""
        if not target:
            return False
        name = ast.unparse(target)
        return f"{name}.sort(" in self._source or f"sorted({name})" in self._source

    @functools.cached_property
    def _source(self) -> str:
        return ast.unparse(self.tree)

    def _follow(self, call: ast.Call) -> None:
        function: Any = self._value(call.func)
        owners: list[Any] = []
        if issubclass(type(function), type):
            owners = [None]
            function = inspect.getattr_static(function, "__init__")
        elif type(function) is MethodType:
            owners = [function.__self__]
            function = function.__func__
        if type(function) is not FunctionType or not self.context.is_users(function):
            return
        self.followed.append(function)
        code = function.__code__
        if len(self.followed) <= _MOST_CALLS and (tree := _definition(code, code.co_filename)):
            names = dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars)
            arguments = [*owners, *map(self._value, call.args)]
            names.update(zip(code.co_varnames, arguments, strict=False))
            names.update((str(each.arg), self._value(each.value)) for each in call.keywords)
            scope = ChainMap(names, function.__globals__)
            replace(self, tree=tree, scope=scope, has_run=False).visit(tree)

    def _value(self, node: ast.AST | None) -> Any:
        """The value of a simple expression, or else None."""
        match node:
            case ast.Name(name):
                return self.scope.get(name)
            case ast.Constant(value):
                return value
            case ast.Set(items) if all(isinstance(each, ast.Constant) for each in items):
                return ast.literal_eval(node)
            case ast.Attribute(ast.Name(owner), name) if f"{owner}.{name}" in self.scope:
                return self.scope[f"{owner}.{name}"]
            case ast.Attribute(owner, name):
                return _attribute(self._value(owner), name)
            case ast.Subscript(owner, ast.Constant(str() | int() as key)):
                found = steps.stored(self._value(owner), steps.Step(False, key))
                return found.value if found else None
            case ast.Call(ast.Name("set" | "frozenset"), [argument]):
                items = self._value(argument)
                if type(items) in _COLLECTIONS and ATOMS.issuperset(map(type, items)):
                    return set(items)
            case ast.BinOp(left, _, right) | ast.Call(ast.Attribute(left, "union"), [right]):
                # Another operator gives other items, but the sides disagree on these just as much.
                operands = self._value(left), self._value(right)
                if all(type(each) in (set, frozenset) for each in operands):
                    return operands[0] | operands[1]
                if all(type(each) in _NUMBERS for each in operands):
                    return operands[0]  # Only its being a number matters.
        return None


def hashed_for_position(node: ast.AST) -> ast.expr | None:
    """What an expression makes a position from, as `hash(word) % size` does from `word`."""
    match node:
        case ast.BinOp(
            ast.Call(ast.Name("hash"), [item])
            | ast.Call(ast.Name("abs"), [ast.Call(ast.Name("hash"), [item])]),
            ast.Mod(),
        ):
            return item
    return None


def _listed(node: ast.expr) -> ast.expr:
    """What an expression lists in order, as `list(chars)` does `chars`. If nothing, itself."""
    match node:
        case (
            ast.Call(ast.Name("list" | "tuple") | ast.Attribute(_, "array" | "join"), [inner])
            | ast.List([ast.Starred(inner)])
            | ast.ListComp(_, [ast.comprehension(_, inner, [])])
        ):
            return _listed(inner)
        case ast.Subscript(whole, ast.Slice()) if _listed(whole) is not whole:
            return _listed(whole)
    return node


def _attribute(owner: Any, name: str) -> Any:
    if found := steps.stored(owner, steps.Step(True, name)):
        return found.value
    value = inspect.getattr_static(owner, name, None)
    is_method = type(value) is FunctionType and getattr(type(owner), name, None) is value
    return MethodType(value, owner) if is_method else value


@functools.lru_cache(maxsize=256)
def _definition(code: CodeType, filename: str) -> ast.AST | None:
    """A function's syntax tree, if its source is known."""
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(filename)))):
            is_named = isinstance(node, ast.FunctionDef) and node.name == code.co_name
            if is_named and code.co_firstlineno <= getattr(node, "end_lineno", 0):
                return node
    return None
