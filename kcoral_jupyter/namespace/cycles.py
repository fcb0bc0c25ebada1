"""Find garbage that the collector cannot, because our table holds one reference into it."""

import gc
from collections import Counter
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from kcoral_jupyter.values.instances import ALONE, refcounts

_MAX_OBJECTS = 200_000


def counted(objects: dict[int, Any]) -> Iterator[tuple[int, int]]:
    """Each key, with the reference count of its value. That is `ALONE` if only the dict has it."""
    return zip(list(objects), refcounts(objects.values()), strict=True)


def unreachable(roots: list[Any], pinned: set[int]) -> set[int]:
    """The ids of objects, from `roots` on, that only each other and the table refer to.

    This is the collector's own method: what has more references than we can account for is alive,
    and so is all that it leads to. Stopping early can only make more of it look alive.
    `roots` is emptied, since its references would count.
    """
    nodes, edges = _explore(roots)
    inner = Counter(child for children in edges.values() for child in children)
    inner.update(pinned & nodes.keys())
    alive = [each for each, count in counted(nodes) if count > ALONE + inner[each]]
    while alive:
        alive += edges.pop(alive.pop(), ())
    return set(edges)


def _explore(pending: list[Any]) -> tuple[dict[int, Any], dict[int, list[int]]]:
    nodes: dict[int, Any] = {}
    edges = {}
    while pending and len(nodes) < _MAX_OBJECTS:
        obj = pending.pop()
        if id(obj) not in nodes and _may_be_garbage(obj):
            children = gc.get_referents(obj)
            nodes[id(obj)] = obj
            edges[id(obj)] = list(map(id, children))
            if isinstance(obj, FunctionType):
                children = [obj.__closure__, obj.__defaults__, obj.__dict__]
            pending += children
    pending.clear()
    return nodes, edges


def _may_be_garbage(obj: object) -> bool:
    if issubclass(type(obj), type):
        return obj.__module__ == "__main__"
    return not issubclass(type(obj), ModuleType | str | int | float)
