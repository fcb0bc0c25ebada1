"""What one side knows about each name, and about each object that has identity.

Each entry has a `SyncStatus`, which says how this side's copy relates to the peer's:

    PRIVATE   the peer has no copy            AHEAD   this side's copy is the newer
    SHARED    the two copies agree            STALE   the peer's copy is the newer

Only the methods under "Transitions" in `Table` change a status. A test keeps other modules from it.

    Event                                     Method                    New status
    ----------------------------------------  ------------------------  ---------------
    a cell binds a name                       add_name                  AHEAD
    a cell deletes a name                     mark_deleted              PRIVATE
    a comparison finds a change               mark_changed(_in_place)   AHEAD
    the peer acknowledges a record            mark_shared               SHARED
    a record from the peer is applied         mark_shared               SHARED
    the peer could not apply a record         mark_undelivered          AHEAD
    the peer announces a change               mark_changed_by_peer      STALE
    the peer announces a new value            add_stale_name            STALE
    a record could not be applied here        mark_outdated             STALE
    the peer's copy dies                      mark_private              PRIVATE, or still STALE
    an object cannot be filled in place       replace                   STALE, for the old one
    a saved session is resumed                restore_status            the saved one

Comparing a large value after every cell would be slow. So the worker may announce that the value
is *possibly changed*: AHEAD there and STALE in the notebook, both with `possibly_changed` set, and
both keeping the hashes of their last pickles. A fetch makes the comparison. If the value is the
same, both sides `mark_shared` and no bytes move. If not, the worker calls `confirm_change` and
sends a record.

The table keeps an object alive only while the peer may still need the object's changes.
"""

import copy
import enum
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from kcoral_jupyter.namespace.cycles import counted, unreachable
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.instances import ALONE
from kcoral_jupyter.values.problems import NO_PROBLEM, Problem

Key: TypeAlias = str | int
"""A name, or an object's number."""


class SyncStatus(enum.Enum):
    """How this side's copy relates to the peer's. The members' names are stored in saves."""

    PRIVATE = enum.auto()
    SHARED = enum.auto()
    AHEAD = enum.auto()
    STALE = enum.auto()


@dataclass(slots=True, eq=False)
class TrackedItem:
    """The table's entry for a name or an object.

    `digest` and `refs` describe this side's own pickle, as it was when the two sides last agreed.
    """

    key: Key
    status: SyncStatus
    digest: int | None = None
    refs: tuple[int, ...] = ()
    """The numbers of the objects that the pickle refers to."""
    size: int = 0
    problem: Problem = NO_PROBLEM
    """Why the item could not be sent or rebuilt."""
    conflict: bool = False
    """Whether both sides have changed the item."""
    possibly_changed: bool = False
    """Whether the item is AHEAD or STALE only on suspicion, so that the copies may still agree."""
    has_unshared_parts: bool = False
    """Whether the baseline gives identity to a part that the other side's copy holds without."""
    cost: int = 0
    """Roughly the time that a comparison with the baseline takes, in the unit of `budgets`."""

    @property
    def may_be_same(self) -> bool:
        """Whether neither side knows of a difference between the two copies."""
        return self.status is SyncStatus.SHARED or self.possibly_changed


@dataclass(slots=True, eq=False)
class Binding(TrackedItem):
    """The table's entry for a name."""

    key: str
    type_name: str = ""
    in_place: bool = False
    """Whether the value was changed, and not replaced by an assignment."""
    deferred: tuple[bytes, list[bytearray]] | None = None
    """A pickle and its buffers, not loaded until a cell needs it, as that means an import."""
    kept_parts: dict[object, object] | None = None
    """Keeps alive what was fetched of the value, until all of it is here to own that."""


@dataclass(slots=True, eq=False)
class TrackedObject(TrackedItem):
    """The table's entry for an object that has identity.

    Its key is its number. That is negative for an outdated object that `Table.replace` has set
    aside.
    """

    key: int
    address: int = 0
    ref: weakref.ref[Any] | None = None
    make_digest: int | None = None
    """The digest of the pickle that makes the object, without the pickle that fills it."""
    hashes: list[int] | None = None
    """The digests of the chunks of the object's memory."""
    is_unfilled: bool = False
    """Whether the object was made here and could not be filled, and so never had a true value."""

    @property
    def holds_peer_memory(self) -> bool:
        """Whether the other side may hold memory only because this copy is alive."""
        is_large = self.status is not SyncStatus.PRIVATE and self.size > 1 << 16
        return is_large or self.status is SyncStatus.STALE


class Table:
    """The entries for one side's names and objects, and what the other side has yet to hear.

    `context` has the namespace, and says who the other side is.
    One side numbers its objects 1, 3, 5… and the other 2, 4, 6…
    """

    def __init__(self, context: Context, first_number: int) -> None:
        self.context = context
        self.bindings: dict[str, Binding] = {}
        self.objects: dict[int, TrackedObject] = {}
        self.by_address: dict[int, TrackedObject] = {}
        self.held: dict[int, Any] = {}
        """Objects that are AHEAD."""
        self.unannounced: dict[Key, TrackedItem] = {}
        """Changes that the other side has not heard of. A deleted name is PRIVATE."""
        self.refused: set[Key] = set()
        """What arrived but could not be applied, which the sender has not heard yet."""
        self.dropped: set[int] = set()
        """The numbers of objects that have died here, which the other side has not heard yet."""
        self.frees_peer = False
        """Whether the other side holds an object only for a copy that has died here."""
        self.weakly_known: set[int] = set()
        """The numbers of objects that a weak reference of the user's leads to."""
        self.kept_for_peer: dict[int, Any] = {}
        """Objects whose only owners are on the other side, for now."""
        self.pinned: dict[int, Any] = {}  # Lists, dicts and others that take no weak reference.
        self.next_number = first_number

    def get(self, key: Key) -> TrackedItem | None:
        return self.bindings.get(key) if isinstance(key, str) else self.objects.get(key)

    def get_all(self, keys: Iterable[Key]) -> Iterator[TrackedItem]:
        """Yield the entry for each key that has one."""
        return filter(None, map(self.get, keys))

    def all_items(self) -> list[TrackedItem]:
        return [*self.objects.values(), *self.bindings.values()]

    def target(self, tracked: TrackedObject) -> Any:
        """The object that an entry stands for."""
        return tracked.ref() if tracked.ref else self.pinned.get(tracked.key)

    def value(self, item: TrackedItem) -> Any:
        """The object that any item stands for, or None if it is dead or unbound."""
        if isinstance(item, TrackedObject):
            return self.target(item)
        return self.context.namespace.get(str(item.key))

    def skip_numbers_of(self, saved: "Table") -> None:
        """Never give out a number that a save has used, which a later recovery would mistake."""
        self.next_number = max(self.next_number, saved.next_number)

    def copy(self) -> "Table":
        """Return a table with copies of the entries, on which to try what a save must record.

        The copy keeps all of its objects alive, since only this table hears of their deaths. Its
        comparisons leave no look-ups or warnings in this table's context.
        """
        other = Table(self.context.apart(), self.next_number)
        other.bindings = {name: copy.copy(binding) for name, binding in self.bindings.items()}
        for number, tracked in self.objects.copy().items():
            if (obj := self.target(tracked)) is not None:
                other.objects[number] = other.by_address[id(obj)] = replace(tracked, ref=None)
                other.pinned[number] = obj
        for key, item in self.unannounced.items():
            other.unannounced[key] = other.get(key) or copy.copy(item)
        other.held = dict(self.held)
        other.kept_for_peer = dict(self.kept_for_peer)
        other.refused = set(self.refused)
        other.dropped = set(self.dropped)
        other.weakly_known = set(self.weakly_known)
        return other

    # Transitions

    def add(self, obj: object, status: SyncStatus, number: int | None = None) -> TrackedObject:
        """Start tracking an object, under a new number unless the peer has given it one."""
        if number is None:
            number = self.next_number
            self.next_number += 2
        tracked = TrackedObject(number, status, address=id(obj))
        self.objects[number] = self.by_address[id(obj)] = tracked
        self.dropped.discard(number)
        # An address is reused as soon as its object dies. So the entry either hears of the death,
        # or keeps the object alive until `sweep` finds that nothing else does.
        if type(obj).__weakrefoffset__:
            tracked.ref = weakref.ref(obj, functools.partial(self._remove, tracked))
        else:
            self.pinned[number] = obj
        return tracked

    def add_name(self, name: str, type_name: str) -> Binding:
        """Enter a name that has just been bound here."""
        binding = self.bindings[name] = Binding(name, SyncStatus.AHEAD, type_name=type_name)
        self.mark_changed(binding)
        return binding

    def add_stale_name(self, name: str, type_name: str, size: int, conflict: bool) -> Binding:
        """Enter a name whose value only the peer has."""
        binding = Binding(name, SyncStatus.STALE, size=size, conflict=conflict, type_name=type_name)
        self.bindings[name] = binding
        return binding

    def mark_deleted(self, name: str) -> None:
        """Have the next delta say that a name is gone. Its entry must have left `bindings`."""
        self.unannounced[name] = Binding(name, SyncStatus.PRIVATE)

    def mark_changed(self, item: TrackedItem) -> None:
        """Record a change here, and keep the object alive until the peer has the change."""
        self._set_status(item, SyncStatus.AHEAD)
        self.unannounced[item.key] = item
        if isinstance(item, TrackedObject):
            self.held[item.key] = self.target(item)

    def mark_changed_in_place(self, item: TrackedItem, possibly: bool = False) -> None:
        """Record a change that is no assignment to a name, or with `possibly` only a suspicion."""
        self.mark_changed(item)
        item.possibly_changed = possibly
        if isinstance(item, Binding):
            item.in_place = True

    def confirm_change(self, item: TrackedItem) -> None:
        """Record that a possibly changed item has been compared, and has changed."""
        item.possibly_changed = False

    def mark_shared(self, item: TrackedItem) -> None:
        """Record that the two copies agree."""
        self._set_status(item, SyncStatus.SHARED)

    def mark_undelivered(self, item: TrackedItem) -> None:
        """Record that the peer lacks an item after all, so that all of it must be sent again."""
        self._set_status(item, SyncStatus.AHEAD)
        if isinstance(item, TrackedObject):
            item.hashes = item.make_digest = None  # The peer has nothing to patch or to fill.
            self.held[item.key] = self.target(item)

    def mark_changed_by_peer(self, item: TrackedItem, possibly: bool) -> None:
        """Record a change that the peer has announced, or with `possibly` only a suspicion.

        A suspicion does not replace a certain change, of either side's, that is still unfetched.
        """
        self._set_status(item, SyncStatus.STALE, possibly and item.may_be_same)
        if isinstance(item, TrackedObject):
            item.conflict |= self.unannounced.pop(item.key, None) is not None
            self.held.pop(item.key, None)

    def mark_outdated(self, item: TrackedItem) -> None:
        """Record that this side's copy is of no use, so that the peer sends all of it."""
        self._set_status(item, SyncStatus.STALE)
        item.digest = None
        self.refused.add(item.key)

    def mark_private(self, number: int) -> None:
        """Record that the peer's copy of an object has died.

        The entry stays, so that the pickles that mention its number stay the same. A stale copy
        stays stale: the newer state has died unfetched, and no cell may read the older one.
        """
        if (tracked := self.objects.get(number)) and tracked.status is not SyncStatus.STALE:
            self._set_status(tracked, SyncStatus.PRIVATE)
            tracked.hashes = None
        for table in (self.held, self.kept_for_peer, self.unannounced):
            table.pop(number, None)

    def restore_status(self, item: TrackedItem, status: SyncStatus, possibly: bool = False) -> None:
        """Give a restored item the status that it had in the saved worker."""
        self._set_status(item, status, possibly and status is SyncStatus.AHEAD)

    def replace(self, tracked: TrackedObject, successor: object, problem: Problem) -> None:
        """Put `successor` in an object's place in lists and dicts. Other ways to it are refused."""
        obj = self.target(tracked)
        self._remove(tracked)
        for holder in gc.get_referrers(obj):
            if type(holder) in (list, dict):
                places = holder.items() if isinstance(holder, dict) else enumerate(holder)
                for place in [place for place, each in places if each is obj]:
                    holder[place] = successor
        # The peer knows no negative number, so the old object stays stale for good.
        self.next_number += 2
        self.add(obj, SyncStatus.STALE, -self.next_number).problem = problem

    def _set_status(self, item: TrackedItem, status: SyncStatus, possibly: bool = False) -> None:
        item.status = status
        item.possibly_changed = possibly

    # Lifetimes

    def forget_digests(self) -> None:
        """Have every item count as changed when it is next compared."""
        for item in self.all_items():
            item.digest = None

    def note_unshared_parts(self, items: Iterable[TrackedItem]) -> None:
        """Find the baselines that were taken here with identities which the peer lacks.

        A restored worker has those. Once such a part has been sent under another name, its owner's
        pickle is still the baseline, although the peer's owner holds a copy of the part.
        """
        for item in items:
            statuses = (part.status for part in self.get_all(item.refs))
            item.has_unshared_parts = SyncStatus.PRIVATE in statuses

    def targets(self, numbers: Iterable[int]) -> dict[int, Any]:
        """Return, by number, each of the numbered objects that is still alive."""
        return {n: self.target(tracked) for n in list(numbers) if (tracked := self.objects.get(n))}

    def shared_classes(self) -> dict[int, Any]:
        """By number, the classes that the other side has too."""
        entries = list(self.objects.values())
        known = self.targets(each.key for each in entries if each.status is not SyncStatus.PRIVATE)
        return {n: obj for n, obj in known.items() if issubclass(type(obj), type)}

    def keep_for_peer(self, candidates: dict[int, Any], only_weakly_known: bool) -> None:
        """Keep alive each candidate with no owner left here, for as long as the peer has a copy."""
        candidates.update(self.kept_for_peer)
        self.kept_for_peer.clear()
        for number, count in counted(candidates):
            tracked = self.objects.get(number)
            is_orphan = count <= ALONE + (number in self.pinned) + (number in self.held)
            is_needed = not only_weakly_known or weakref.getweakrefcount(candidates[number]) > 1
            if is_orphan and is_needed and tracked and tracked.status is not SyncStatus.PRIVATE:
                self.kept_for_peer[number] = candidates[number]
        candidates.clear()

    def closure(self, numbers: Iterable[int], most: int = sys.maxsize) -> list[TrackedObject]:
        """Return the numbered entries and all that their baselines lead to, `most` at most."""
        seen: set[TrackedObject] = set()
        pending = list(numbers)
        while pending and len(seen) < most:
            if (tracked := self.objects.get(pending.pop())) and tracked not in seen:
                seen.add(tracked)
                pending += tracked.refs[:most]
        return list(seen)

    def names_holding(self, is_wanted: Callable[[TrackedObject], bool]) -> list[str]:
        """Return the names whose baselines lead to such an entry."""
        bindings = self.bindings.values()
        return [each.key for each in bindings if any(map(is_wanted, self.closure(each.refs)))]

    def sweep(self, unbound: Iterable[TrackedObject] = ()) -> None:
        """Let go of pinned objects that nothing else wants. `unbound` may be in dead cycles."""
        while unreferenced := [number for number, count in counted(self.pinned) if count <= ALONE]:
            while unreferenced:
                if tracked := self.objects.get(unreferenced.pop()):
                    self._remove(tracked)
                    unreferenced += filter(self._is_unreferenced, tracked.refs)
        numbers = [tracked.key for tracked in unbound if tracked.key in self.pinned]
        ours = set(map(id, self.pinned.values())) if numbers else set()
        dead = unreachable([self.pinned[number] for number in numbers], ours) & ours
        for address in dead:
            self._remove(self.by_address[address])
        if dead:
            gc.collect()  # Or a delta could revive the rest of the cycle, with these parts lost.

    def _is_unreferenced(self, number: int) -> bool:
        return number in self.pinned and sys.getrefcount(self.pinned[number]) <= ALONE

    def _remove(self, tracked: TrackedObject, _: object = None) -> None:
        if self.objects.get(tracked.key) is not tracked:
            return
        del self.objects[tracked.key]
        if self.by_address.get(tracked.address) is tracked:
            del self.by_address[tracked.address]
        self.dropped.add(tracked.key)
        self.frees_peer |= tracked.holds_peer_memory
        self.weakly_known.discard(tracked.key)
        tracked.ref = None
        self.pinned.pop(tracked.key, None)
