"""Evaluate the expression of `%kcoral_peek`, on any thread."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from kcoral_jupyter import formatting
from kcoral_jupyter.background.messages import Peek, Peeked
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.namespace import write_sets
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.namespace.table import SyncStatus, Table
from kcoral_jupyter.values import copies
from kcoral_jupyter.values.codec import Immovable
from kcoral_jupyter.values.context import Context


def answer(
    request: Peek,
    payload: Reader,
    sync: ShellSync,
    in_rank: Callable[[str, dict[str, Any]], Any] | None,
    bind: Callable[[str, Any], None],
) -> tuple[Any, ...]:
    """The reply to a `Peek`, and its payload. While there are ranks, `in_rank` has the values."""
    context = sync.context
    table = sync.replica.table
    given = load_given(b"".join(map(bytes, payload.rest())), context, table)
    value = (in_rank or functools.partial(evaluate, sync))(request.expression, given)
    if request.bind is None:
        return Peeked(), pickled(value, context, table.targets(request.classes))
    if request.bind:
        bind(request.bind, copied(value, context))
    elif value is not None:
        data, metadata = sync.shell.displayhook.compute_format_data(value)
        return (Peeked({"data": data, "metadata": metadata}),)
    return (Peeked(),)


def evaluate(sync: ShellSync, expression: str, given: dict[str, Any]) -> Any:
    """An expression's value, with the `given` variables in place of the worker's own."""
    table = sync.replica.table
    usage = sync.read(expression)
    usage.names -= given.keys()
    reached = write_sets.walk_all(table, usage, apart=True).names
    bindings = table.get_all(reached - sync.shell.user_ns.keys())
    if lacking := [b.key for b in bindings if b.status is SyncStatus.STALE]:
        raise KCoralError(f"The worker lacks {formatting.names(map(str, lacking))}.")
    namespace = sync.shell.user_ns | given
    return eval(expression, namespace)


def load_given(data: bytes, context: Context, table: Table) -> dict[str, Any]:
    """The variables that came with a request. Their functions find each other as globals."""
    if not data:
        return {}
    apart = copy.copy(context)
    apart.namespace = dict(context.namespace)
    given: dict[str, Any] = copies.load(data, apart, table.targets(table.objects))
    apart.namespace.update(given)
    return given


def pickled(value: Any, context: Context, shared: dict[int, Any]) -> copies.Copy:
    try:
        return copies.Copy(value, context, shared)
    except Immovable as why:
        raise KCoralError(f"value{why}.") from None


def copied(value: Any, context: Context) -> Any:
    """A copy for this process, which is of the same classes."""
    own = {id(each): each for each in list(context.namespace.values()) if isinstance(each, type)}
    return copies.load(pickled(value, context, own).data, context, own)
