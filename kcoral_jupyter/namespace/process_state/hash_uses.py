"""Refuse a cell that would mix two processes' hashes or addresses.

A string's hash comes from a seed that is fixed as the process starts, so the two sides cannot agree
on it, nor on the order of a set, nor on an `id`. One process's numbers are right as long as they
are the only ones. Each side therefore records the sets that its cells have numbered, and the tables
that they have keyed by `hash` or `id`. The records travel as a setting, and a cell that would use
one of those with other numbers fails. Syntax cannot prove that it matters, so it fails only once.
"""

import ast
import secrets
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.namespace.analysis import numbering
from kcoral_jupyter.namespace.analysis.bytecode import CodeUsage
from kcoral_jupyter.values.codec import ATOMS
from kcoral_jupyter.values.context import Context

_PROCESS = secrets.randbits(64)
_PLAIN = ATOMS | {tuple}
_TABLES = (dict, defaultdict, Counter, set, frozenset, list, tuple)
_SIZES = {"id": range(1 << 32, 1 << 48, 8), "hash": range(1 << 40, 1 << 63)}
"""What the results of these functions look like, less their signs."""
_ORDER = (
    "This cell numbers the items of `{0}`, a set that was numbered in another order on the other "
    "side, or on an earlier worker. Use `sorted({0})` in both cells."
)
_TABLE = (
    "`{0}` holds results of `{1}()` from the other side, or from an earlier worker, which differ "
    "from this cell's. Make `{0}` in this cell, or key it by the values themselves."
)
_BUCKET = (
    "`{0}` gives other numbers here than a cell has had on the other side, or on an earlier "
    "worker. Use a hash that every process agrees on, such as `zlib.crc32`, in both cells."
)

records: dict[str, Any] = {}
"""By `_Use.key`, the process that made the use, and the use's `numbers` and `is_certain`."""


class _Use(NamedTuple):
    key: str
    """Stands for the set or the table, and is the same in every process."""
    numbers: int
    """A digest that is the same in the processes which would agree."""
    is_certain: bool
    problem: str


def note(trees: list[ast.AST], usage: CodeUsage, context: Context) -> None:
    """After a cell, record its uses. `usage` is all that it has reached."""
    names = usage.names | usage.writes
    for use in (*_orders(trees, context, has_run=True), *_tables(names, context)):
        if use.is_certain or not records.get(use.key):
            records[use.key] = _PROCESS, use.numbers, use.is_certain


def check(trees: list[ast.AST], usage: CodeUsage, context: Context) -> None:
    """Before a cell, raise `CannotMove` if it would disagree with another process."""
    if not (trees and any(record and record[0] != _PROCESS for record in records.values())):
        return
    problems = []
    for use in (*_orders(trees, context, has_run=False), *_tables(usage.names, context)):
        own = _PROCESS, use.numbers, use.is_certain
        process, numbers, is_certain = records.get(use.key) or own
        if process != _PROCESS and numbers != use.numbers and (is_certain or use.is_certain):
            records[use.key] = own
            problems.append(use.problem)
    if problems:
        raise CannotMove(" ".join([*problems, "If the two need not agree, run this cell again."]))


def _orders(trees: list[ast.AST], context: Context, has_run: bool) -> Iterator[_Use]:
    """The sets that some code numbers, and the hashes that it takes for positions."""
    found = (each for tree in trees for each in numbering.find(tree, context, has_run))
    for source, value, is_certain, result in found:
        text = ast.unparse(source)
        if numbering.hashed_for_position(source):
            yield _Use("buckets", hash("seed"), True, _BUCKET.format(text))
            continue
        items = list(value) if type(value) in (set, frozenset) else []
        if items and _PLAIN.issuperset(map(type, items)):
            key = f"set {len(items)} {sum(map(_digest, items))}"
            yield _Use(key, _digest(items[:1000]), is_certain, _ORDER.format(text))
        # Where the items are unknown until the cell has run, the expression stands for them.
        listed = chain(*result.items()) if type(result) is dict else result
        has_strings = type(result) in (list, tuple, dict) and str in map(type, islice(listed, 9))
        has_strings |= ".columns" in text  # `df[list(set(df.columns))]` leaves no list to look at.
        if _makes_set(source) and (has_strings if has_run else value is None):
            yield _Use(f"code {_digest(text)}", hash("seed"), is_certain, _ORDER.format(text))


def _tables(names: set[str], context: Context) -> Iterator[_Use]:
    """The names whose keys or items look like results of `id` or `hash`."""
    for function in (_SIZES.keys() & names) - context.namespace.keys():
        numbers = hash("seed") if function == "hash" else _PROCESS
        for name in sorted(names):
            value: Any = context.namespace.get(name)
            keys = list(islice(value, 100)) if type(value) in _TABLES else []
            if keys and all(type(key) is int and abs(key) in _SIZES[function] for key in keys):
                yield _Use(f"{function} {name}", numbers, True, _TABLE.format(name, function))


def _makes_set(node: ast.AST) -> bool:
    match node:
        case ast.SetComp() | ast.Call(ast.Name("set" | "frozenset")):
            return True
        case ast.BinOp(left):
            return _makes_set(left)
    return False


def _digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode())
