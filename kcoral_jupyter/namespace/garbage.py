"""Free on both sides what the user has let go of, and keep what only the peer still has.

The table refers to objects, so Python alone cannot tell when one is garbage. And an object that
dies here frees its twin, perhaps gigabytes of a GPU, only once the peer hears of that.
"""

import gc
from collections.abc import Callable
from typing import Any

from kcoral_jupyter.namespace.budgets import BUDGET
from kcoral_jupyter.namespace.delta.format import Manifest
from kcoral_jupyter.namespace.table import Binding, Table, TrackedObject
from kcoral_jupyter.values.codec import ATOMS

DropReferences = Callable[[set[TrackedObject]], None]
"""Drops the references to some objects that the user cannot see, such as those in `Out`."""
_ATOM_NAMES = {cls.__name__ for cls in ATOMS}


def may_leave_any(ended: list[Binding]) -> bool:
    """Whether the end of some bindings may have left garbage. A number or a string leaves none."""
    return any(binding.type_name not in _ATOM_NAMES for binding in ended)


def sweep(table: Table, ended: list[Binding]) -> None:
    """Let go of the objects that only ended bindings led to."""
    table.sweep(table.closure(ref for binding in ended for ref in binding.refs))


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
