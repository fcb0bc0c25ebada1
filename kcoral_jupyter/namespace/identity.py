"""Identity: why an alias survives a trip to the other side and back.

The problem
-----------

    losses = []                     # a local cell
    log = {"train": losses}

    %%kcoral
    log["train"].append(0.3)

    print(losses)                   # a local cell, which must print [0.3]

Why the obvious ways fail
-------------------------

Pickle keeps aliases only within one pickle, and loading one always makes new objects. If each
variable were pickled alone, `log` would get a copy of `losses`, and an optimiser a copy of its
model. One pickle of the whole namespace would send everything for any change, and would leave the
old objects in whatever did not travel. Tracking every object would be right, but a list of a
million rows would cost a million entries.

What we do
----------

An object gets an *identity*, a number that both sides know it by, where a program could notice the
lack: the object is mutable, and its reference count shows a second referrer. `walk` finds those.
Some always get one: the types whose codec says so, such as tensors, arrays of over 1 KiB and the
notebook's functions and classes; an instance that a name holds, as a weak reference tracks it for
nothing; and every so many links of a long chain. Everything else is pickled inside its owner.

Wherever a pickle would hold an object with identity, it holds the number instead. The object has a
record of its own, in two halves: how to *make* it, and how to *fill* it. The receiver makes an
object only for a number that is new there. Otherwise it fills the object that it already has, so
all that refers to the object sees the change, and a tensor stays on its device.

In the example, the list has two referrers, and becomes object 1:

    to the worker    log = {"train": #1}      #1: make list(), fill []
    to the notebook                           #1: fill [0.3]

The notebook's table says that #1 is the very list which `losses` holds, and that list is filled.
The name `losses` never travels. The two halves also allow cycles, since an object can be made
before the parts that refer to it, and be filled after them.

Invariants
----------

- A number means one object, on both sides, for as long as they are peers. The notebook gives out
  odd numbers and the worker even ones, so neither has to ask. No number is used twice.
- An object keeps its number even once it has only one referrer again.
- When an object gains a number, its owner's pickle changes, so the owner is sent again.
- Each side compares an object only with its own last pickle of that object, never with the peer's.
  A pickle that is unstable therefore costs a resend, and no more.
- Where an object cannot be filled in place, it is replaced in lists and dicts, and a cell that
  reaches the old one by another way is refused. The number passes to the new one (`Table.replace`).
- A saved session keeps the numbers and statuses (`checkpoint`), so identity survives a restore. The
  save is written as if to a second notebook, so the worker can go on with the first afterwards.

The parts are in `table` (the numbers), this module (which objects a pickle gives by number),
`values.pickling` (the pickles) and `delta.reader` (making and filling). All of them run on the
thread that has the replica's turn.
"""

from kcoral_jupyter.namespace.table import SyncStatus, Table, TrackedItem
from kcoral_jupyter.values.registry import CONTAINERS


class TableNumbering:
    """Numbers the objects that are in the table, and those that a walk has found to be shared."""

    def __init__(self, table: Table) -> None:
        self.has_containers = False
        self.wanted: dict[int, object] = {}
        self._table = table

    def number(self, obj: object, *, insist: bool = False) -> int | None:
        tracked = self._table.by_address.get(id(obj))
        if tracked is None and (insist or id(obj) in self.wanted):
            tracked = self._table.add(obj, SyncStatus.PRIVATE)
            self.wanted[id(obj)] = obj  # A `__reduce__` may have made it just now.
        return tracked.key if tracked else None


class PreviousNumbering(TableNumbering):
    """Numbers only the objects that an item's last pickle gave by number.

    Pickling the item again then gives the same bytes unless its content has changed, whichever of
    its parts have gained identity since.
    """

    def __init__(self, table: Table, item: TrackedItem) -> None:
        super().__init__(table)
        targets = {ref: table.target(table.objects[ref]) for ref in item.refs}
        self._known = {id(target): ref for ref, target in targets.items()}
        self.has_containers = any(type(target) in CONTAINERS for target in targets.values())

    def number(self, obj: object, *, insist: bool = False) -> int | None:
        # No entry has -1, so a new part that must have identity makes the pickle differ.
        return self._known.get(id(obj), -1 if insist else None)
