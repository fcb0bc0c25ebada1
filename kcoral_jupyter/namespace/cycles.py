"""Find garbage that the collector cannot, because our table holds one reference into it."""

import gc
import sys
from collections import Counter
from types import FunctionType, ModuleType
from typing import Any

_MOST = 200_000


def unreachable(roots: list[Any], pinned: set[int]) -> set[int]:
    """The ids of objects, from `roots` on, that only each other and the table refer to.

    This is the collector's own method: what has more references than we can account for is alive,
    and so is all that it leads to. Stopping early can only make more of it look alive.
    `roots` is emptied, since its references would count.
    """
    nodes, edges = _explore(roots)
    inner = Counter(child for children in edges.values() for child in children)
    alone = _counts({0: []})[0]
    alive = [
        address
        for address, count in zip(nodes, _counts(nodes), strict=True)
        if count - alone > inner[address] + (address in pinned)
    ]
    while alive:
        alive += edges.pop(alive.pop(), ())
    return set(edges)


def _counts(nodes: dict[int, Any]) -> list[int]:
    return list(map(sys.getrefcount, nodes.values()))


def _explore(pending: list[Any]) -> tuple[dict[int, Any], dict[int, list[int]]]:
    nodes: dict[int, Any] = {}
    edges = {}
    while pending and len(nodes) < _MOST:
        obj = pending.pop()
        if id(obj) not in nodes and _may_be_garbage(obj):
            children = gc.get_referents(obj)
            nodes[id(obj)], edges[id(obj)] = obj, list(map(id, children))
            if isinstance(obj, FunctionType):
                children = [obj.__closure__, obj.__defaults__, obj.__dict__]
            pending += children
    pending.clear()
    return nodes, edges


def _may_be_garbage(obj: object) -> bool:
    if issubclass(type(obj), type):
        return obj.__module__ == "__main__"
    return not issubclass(type(obj), ModuleType | str | int | float)
