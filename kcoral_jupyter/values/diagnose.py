"""Find the path to a part of a value, such as the one that keeps it from being pickled."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from kcoral_jupyter.errors import describe
from kcoral_jupyter.values import instances, objects
from kcoral_jupyter.values.codec import ATOMS, Immovable
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.pickling import ObjectPickler
from kcoral_jupyter.values.problems import Cause, Problem, Unsendable
from kcoral_jupyter.values.registry import CONTAINERS

_MAX_OBJECTS = 100_000


def explain(value: object, error: BaseException, context: Context) -> Problem:
    """Say why `value` cannot be pickled, as in `["writer"].lock is a thread lock`.

    The search follows what pickle would store, and so passes over what `__getstate__` leaves out.
    """
    pickler = ObjectPickler(context)
    queue = deque([("", value)])
    seen = {id(value): value}
    while queue and len(seen) < _MAX_OBJECTS:
        path, obj = queue.popleft()
        try:
            steps = list(_steps(obj, pickler))
        except Immovable as why:
            return Problem(f"{path} is {why}", why.cause)
        except Exception as why:
            text = f"{path} is a {type(obj).__qualname__}, which cannot be pickled ({why})"
            return Problem(text, Cause.IMMOVABLE_PART)
        for step, child in steps:
            if type(child) not in ATOMS and child is not context and id(child) not in seen:
                seen[id(child)] = child
                queue.append((path + step, child))
    if isinstance(error, Unsendable) and not error.problem.names_a_part:
        return error.problem  # What is said of a part, with no path, is true of its owner too.
    return Problem(f" cannot be pickled ({describe(error)})")


def paths(name: str, value: object, most: int) -> Iterator[tuple[str, Any]]:
    """A value's attributes and items at any depth, nearest first, each with its expression."""
    queue = deque([(name, value)])
    seen = set()
    while queue:
        path, obj = queue.popleft()
        yield path, obj
        if id(obj) not in seen and not issubclass(type(obj), type | ModuleType | FunctionType):
            seen.add(id(obj))
            found = [(path + step, child) for step, child in islice(_labels(obj), most)]
            most -= len(found)
            queue += found


def _steps(obj: Any, pickler: ObjectPickler) -> Iterator[tuple[str, Any]]:
    """The objects that pickling `obj` would store, each with the expression that leads to it."""
    codec = pickler.codecs[type(obj)]
    if codec.reference(obj, pickler.context):
        return
    if type(obj) in CONTAINERS or type(obj) in (tuple, frozenset):
        yield from _items(obj)
        return
    reduction = pickler.reduce(obj, codec)
    labels = {id(child): step for step, child in _labels(obj)}
    state = reduction.state
    rest = list(reduction.args)
    if isinstance(state, objects.State):
        rest += [state.attributes, state.shared_dict, state.items]
        state = state.content
    if isinstance(state, instances.Content):
        rest += [*(state.items or ()), *(value for _, value in state.pairs or ())]
        state = state.state
    rest += state.values() if type(state) is dict else [state]
    while rest:  # Unwrap the containers that the reduction made for itself.
        child = rest.pop(0)
        if id(child) not in labels and type(child) in (tuple, list, dict):
            rest += child.values() if isinstance(child, dict) else child
        else:
            yield labels.get(id(child), ""), child


def _items(container: Any) -> Iterator[tuple[str, Any]]:
    base = instances.native_base(type(container))
    if issubclass(base, dict):
        for key, value in dict.items(container):
            yield (f'["{key}"]' if isinstance(key, str) else f"[{key!r:.40}]"), value
            yield ".keys()", key
    elif issubclass(base, list | tuple | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(base.__iter__(container)))
    elif issubclass(base, set | frozenset):
        yield from (("{…}", item) for item in base.__iter__(container))


def _labels(obj: Any) -> Iterator[tuple[str, Any]]:
    yield from _items(obj)
    named = vars(obj) if isinstance(obj, type) else instances.attributes(obj) or {}
    yield from ((f".{name}", value) for name, value in named.items())
    if isinstance(obj, FunctionType):
        cells: tuple[CellType, ...] = obj.__closure__ or ()
        names = (f".<{name}>" for name in obj.__code__.co_freevars)
        yield from zip(names, cells, strict=True)
    elif isinstance(obj, MethodType):
        yield ".__self__", obj.__self__
