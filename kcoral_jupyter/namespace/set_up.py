"""Set-up cells, which `%%kcoral --both` runs on the worker and then in the notebook.

The worker's run is for the effects that no rule carries, such as a library's registry. What does
travel is put back afterwards, and then comes from the notebook's run, so it happens only once.
"""

import ast
import asyncio
import collections
import contextlib
import inspect
from collections.abc import Coroutine, Iterator
from types import FunctionType
from typing import Any

from kcoral_jupyter.namespace import results
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.name_tracker import differences
from kcoral_jupyter.namespace.process_state.sync import ProcessState
from kcoral_jupyter.values import diagnose, movable
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.registry import CONTAINERS

_MOST_SEARCHED = 200
_LONGEST = 1000


def execute(shell: Any, code: str) -> Any:
    """Run code as a cell inside the running one, and return its result. Errors are raised."""
    source = shell.transform_cell(code)
    filename = shell.compile.cache(source, shell.execution_count, raw_code=code)
    body = shell.transform_ast(shell.compile.ast_parse(source, filename)).body
    has_result = bool(body) and isinstance(body[-1], ast.Expr) and not source.rstrip().endswith(";")

    def run(tree: ast.AST, mode: str) -> Any:
        with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            compiled = shell.compile(tree, filename, mode)
        result = eval(compiled, shell.user_ns)
        return _await(result) if compiled.co_flags & inspect.CO_COROUTINE else result

    last = body.pop() if has_result else None
    for statement in body:
        run(ast.Module([statement], []), "exec")
    return run(ast.Expression(last.value), "eval") if last else None


def _await(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Finish a coroutine from plain code, on the kernel's own loop if that is running.

    What it opens, such as an HTTP client, belongs to the loop on which later cells use it. A loop
    cannot be entered twice, so the running task and the callbacks that are due are set aside.
    """
    loop: Any = asyncio._get_running_loop()
    if not loop:
        return asyncio.run(coroutine)
    due = loop._ready
    loop._ready = collections.deque()
    if outer := asyncio.current_task():
        asyncio._leave_task(loop, outer)
    task = loop.create_task(coroutine)
    try:
        while not task.done():
            loop._run_once()
        return task.result()
    finally:
        task.cancel()
        loop._ready.extendleft(reversed(due))
        if outer:
            asyncio._enter_task(loop, outer)


@contextlib.contextmanager
def keeping_own_values(context: Context, state: ProcessState) -> Iterator[list[str]]:
    """Around a set-up cell: record its new values that cannot be sent, so each side uses its own.

    Yields a list that afterwards has their paths. The two classes that one of its statements makes
    become one shared class, since a library on each side may have registered its own.
    """
    before = dict(context.namespace)
    kept: list[str] = []
    yield kept
    state.publish()
    state.ledger.dismiss_notices()
    context.scratch.clear()
    for name in sorted(differences(before, context.namespace) & context.namespace.keys()):
        value = context.namespace[name]
        if isinstance(value, type) and (value.__module__, value.__name__) == ("__main__", name):
            _pair(value, name, context)
        for path, obj in diagnose.paths(name, value, _MOST_SEARCHED):
            is_inside = any(path.startswith((f"{each}.", f"{each}[")) for each in kept)
            is_container = type(obj) in (*CONTAINERS, tuple)
            if not (is_inside or is_container) and movable.obstacle(obj, context):
                _pair(obj, path, context)
                kept.append(path)
    context.scratch.clear()


@contextlib.contextmanager
def restoring_names(shell: Any, keep_new: bool) -> Iterator[None]:
    """Around the worker's run of a set-up cell. Afterwards the names are bound as they were."""
    namespace = shell.user_ns
    before = dict(namespace)
    try:
        yield
    finally:
        for name in differences(before, namespace):
            if results.is_result(name) or not results.travels(shell, name, namespace.get(name)):
                continue
            if name in before:
                namespace[name] = before[name]
            elif not keep_new:
                del namespace[name]


def with_inputs(source: str, cell: CellUsage, namespace: dict[str, Any]) -> str:
    """A cell's source, after lines that bind its small constant inputs as they are now."""
    bound = sorted(cell.needs & namespace.keys())
    inputs = (name for name in bound if _is_constant(namespace[name]))
    return "".join(f"{name} = {namespace[name]!r}\n" for name in inputs) + source


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, str):
        return len(value) < _LONGEST and (type(value) is str or all(map(_is_constant, value)))
    return type(value) in (type(None), bool, int, float) and (not value or abs(value) < 1e300)


def used_by_functions(cell: CellUsage, namespace: dict[str, Any]) -> set[str]:
    """The names that a library may use in any later cell, through what a set-up cell gave it."""
    named = (cell.needs | cell.writes) & namespace.keys()
    definitions = {name for name in named if isinstance(namespace[name], type | FunctionType)}
    return definitions.union(cell.names - cell.needs, *(f.names for f in cell.defines.values()))


def _pair(obj: object, path: str, context: Context) -> None:
    key = f"set-up {path}"
    context.set_up_keys.pop(id(context.fixtures.get(key)), None)
    context.fixtures[key] = obj
    context.set_up_keys[id(obj)] = key
