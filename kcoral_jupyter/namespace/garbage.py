"""Free on both sides what the user has let go of, and keep what only the peer still has.

The table refers to objects, so Python alone cannot tell when one is garbage. And an object that
dies here frees its twin, perhaps gigabytes of a GPU, only once the peer hears of that.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

from kcoral_jupyter.namespace.budgets import BUDGET
from kcoral_jupyter.namespace.delta.format import Manifest
from kcoral_jupyter.namespace.table import Binding, Table, TrackedObject

DropReferences = Callable[[set[TrackedObject]], None]
"""Drops the references to some objects that the user cannot see, such as those in `Out`."""


def free_peer(table: Table, ended: list[Binding], drop_references: DropReferences) -> None:
    """Try harder to free the objects that have outlived a `del`, and so hold the peer's memory."""
    deleted = (binding for binding in ended if binding.key not in table.bindings)
    numbers = [ref for binding in deleted for ref in binding.refs]

    def survivors() -> set[TrackedObject]:
        return {tracked for tracked in table.closure(numbers) if tracked.holds_peer_memory}

    if survivors():
        drop_references(survivors())
        if sum(tracked.size for tracked in survivors()) > BUDGET:
            gc.collect()
        table.sweep()


def possible_orphans(table: Table, manifest: Manifest, is_worker: bool) -> dict[int, Any]:
    """Return the objects that a delta may leave with no owner here, though the peer has one.

    A weak reference to such an object must stay alive. On the worker, a GPU tensor must stay on
    the GPU after a local `best = model; del model`. Only the worker keeps all such objects, since
    two sides that each kept an object for the other would never let go.
    """
    numbers = set(table.weakly_known)
    if is_worker:
        keys = [*manifest.deleted, *(change.key for change in manifest.changed)]
        numbers.update(ref for owner in table.get_all(keys) for ref in owner.refs)
    return table.targets(numbers)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Keep the cycle collector out of work that makes many objects and few cycles.

    Otherwise it goes over all of torch and the notebook, several times in one large sync.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
