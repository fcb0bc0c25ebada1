"""The limits past which work is put off until a value is read."""

from dataclasses import dataclass

BUDGET = 1 << 20
"""The bytes of changed values that a hand-over may send without being asked."""
ITEM_COST = 2 << 10
"""What it costs to compare an item, however small. The unit is one byte of a pickle."""
HASHED_PER_COST = 32
"""How many bytes of memory are hashed for that one unit."""


@dataclass(frozen=True)
class Budgets:
    """A replica's limits."""

    check: int = 1 << 20
    """The cost of what the worker compares after a cell. The rest is possibly changed."""
    walk: int = 500
    """The objects in a value that is walked before every cell. A larger one's walk is cached."""
    fetch: int = 8 << 20
    """The missing bytes of a value that a local cell fetches whole, though it reads only a part."""
