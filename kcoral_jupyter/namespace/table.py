"""What one side knows about each name, and about each object that has identity.

    PRIVATE ── sent ──▶ SHARED ── changed here ──▶ AHEAD ── sent ──▶ SHARED
                           └──── changed there ──▶ STALE ─ fetched ─▶ SHARED

A new name starts AHEAD. An object goes back to PRIVATE when the other side's copy dies. The table
keeps an object alive only while the other side may still need its changes.
"""

import enum
import functools
import gc
import sys
import weakref
from collections.abc import Iterable
from typing import Any, TypeAlias

from kcoral_jupyter.namespace import cycles

Key: TypeAlias = str | int


class Standing(enum.Enum):
    PRIVATE = enum.auto()
    SHARED = enum.auto()
    AHEAD = enum.auto()
    STALE = enum.auto()


class Slot:
    """`digest` and `refs` describe this side's own pickle, as it was when the two last agreed."""

    __slots__ = ("conflict", "digest", "key", "problem", "refs", "size", "standing")

    def __init__(self, key: Key, standing: Standing) -> None:
        self.key, self.standing = key, standing
        self.digest: int | None = None
        self.refs: tuple[int, ...] = ()
        self.size = 0
        self.problem = ""
        self.conflict = False


class Binding(Slot):
    """A name. `parked` is a pickle that is not loaded until needed, as that means an import."""

    __slots__ = ("in_place", "kind", "parked")
    key: str

    def __init__(self, key: str, standing: Standing) -> None:
        super().__init__(key, standing)
        self.kind = ""
        self.in_place = False
        self.parked: tuple[bytes, list[bytearray]] | None = None


class Entry(Slot):
    """An object. `head` is the digest of its constructor, and `hashes` those of its chunks."""

    __slots__ = ("address", "hashes", "head", "ref")
    key: int

    def __init__(self, key: int, standing: Standing, address: int) -> None:
        super().__init__(key, standing)
        self.address = address
        self.ref: weakref.ref[Any] | None = None
        self.head: int | None = None
        self.hashes: list[int] | None = None

    @property
    def weighs_on_peer(self) -> bool:
        """Whether the other side may hold memory only because this copy is alive."""
        is_large = self.standing is not Standing.PRIVATE and self.size > 1 << 16
        return is_large or self.standing is Standing.STALE


def _counts(objects: dict[int, Any]) -> list[int]:
    return list(map(sys.getrefcount, objects.values()))


(_ALONE,) = _counts({0: []})


class Table:
    """One side numbers its objects 1, 3, 5… and the other 2, 4, 6…"""

    def __init__(self, first_number: int) -> None:
        self.bindings: dict[str, Binding] = {}
        self.entries: dict[int, Entry] = {}
        self.by_address: dict[int, Entry] = {}
        self.held: dict[int, Any] = {}
        """Objects that are AHEAD."""
        self.unannounced: dict[Key, Slot] = {}
        """Changes that the other side has not heard of. A deleted name is PRIVATE."""
        self.refused: set[Key] = set()
        """What arrived but could not be applied, which the sender has not heard yet."""
        self.dropped: set[int] = set()
        self.frees_peer = False
        """Whether the other side holds an object only for a copy that has died here."""
        self.weakly_known: set[int] = set()
        self.fostered: dict[int, Any] = {}
        """Objects whose only owners are on the other side, for now."""
        self._pinned: dict[int, Any] = {}  # Lists, dicts and others that take no weak reference.
        self.next_number = first_number

    def slot(self, key: Key) -> Slot | None:
        return self.bindings.get(key) if isinstance(key, str) else self.entries.get(key)

    def target(self, entry: Entry) -> Any:
        return entry.ref() if entry.ref else self._pinned.get(entry.key)

    def add(self, obj: object, standing: Standing, number: int | None = None) -> Entry:
        if number is None:
            number, self.next_number = self.next_number, self.next_number + 2
        entry = self.entries[number] = self.by_address[id(obj)] = Entry(number, standing, id(obj))
        self.dropped.discard(number)
        if type(obj).__weakrefoffset__:
            entry.ref = weakref.ref(obj, functools.partial(self._remove, entry))
        else:
            self._pinned[number] = obj
        return entry

    def retire(self, entry: Entry, successor: object, problem: str) -> None:
        """Put `successor` in an object's place in lists and dicts. Other ways to it are refused."""
        obj = self.target(entry)
        self._remove(entry)
        for holder in gc.get_referrers(obj):
            if type(holder) in (list, dict):
                places = holder.items() if isinstance(holder, dict) else enumerate(holder)
                for place in [place for place, each in places if each is obj]:
                    holder[place] = successor
        self.next_number += 2
        self.add(obj, Standing.STALE, -self.next_number).problem = problem

    def mark_changed(self, slot: Slot) -> None:
        slot.standing = Standing.AHEAD
        self.unannounced[slot.key] = slot
        if isinstance(slot, Entry):
            self.held[slot.key] = self.target(slot)

    def mark_private(self, number: int) -> None:
        """The entry stays, so that the pickles that mention its number stay the same."""
        if (entry := self.entries.get(number)) and entry.standing is not Standing.STALE:
            entry.standing, entry.hashes = Standing.PRIVATE, None
        for table in (self.held, self.fostered, self.unannounced):
            table.pop(number, None)

    def targets(self, numbers: Iterable[int]) -> dict[int, Any]:
        return {n: self.target(entry) for n in list(numbers) if (entry := self.entries.get(n))}

    def foster(self, candidates: dict[int, Any], only_weakly_known: bool) -> None:
        """Of these, keep what has no owner left here, for as long as the other side has it."""
        candidates.update(self.fostered)
        self.fostered.clear()
        for number, count in zip(list(candidates), _counts(candidates), strict=True):
            entry = self.entries.get(number)
            is_orphan = count <= _ALONE + (number in self._pinned)
            is_needed = not only_weakly_known or weakref.getweakrefcount(candidates[number]) > 1
            if is_orphan and is_needed and entry and entry.standing is not Standing.PRIVATE:
                self.fostered[number] = candidates[number]
        candidates.clear()

    def closure(self, numbers: Iterable[int]) -> list[Entry]:
        """The entries that these led to when they were last pickled."""
        seen, pending = set(), list(numbers)
        while pending:
            if (entry := self.entries.get(pending.pop())) and entry not in seen:
                seen.add(entry)
                pending += entry.refs
        return list(seen)

    def sweep(self, loosened: Iterable[Entry] = ()) -> None:
        """Let go of pinned objects that nothing else wants. `loosened` may be in dead cycles."""
        while lonely := [
            number
            for number, count in zip(list(self._pinned), _counts(self._pinned), strict=True)
            if count <= _ALONE
        ]:
            while lonely:
                if entry := self.entries.get(lonely.pop()):
                    self._remove(entry)
                    lonely += filter(self._is_lonely, entry.refs)
        numbers = [entry.key for entry in loosened if entry.key in self._pinned]
        ours = set(map(id, self._pinned.values())) if numbers else set()
        dead = cycles.unreachable([self._pinned[number] for number in numbers], ours) & ours
        for address in dead:
            self._remove(self.by_address[address])
        if dead:
            gc.collect()  # Or a parcel could revive the rest of the cycle, with these parts lost.

    def _is_lonely(self, number: int) -> bool:
        return number in self._pinned and sys.getrefcount(self._pinned[number]) <= _ALONE

    def _remove(self, entry: Entry, _: object = None) -> None:
        if self.entries.get(entry.key) is not entry:
            return
        del self.entries[entry.key]
        if self.by_address.get(entry.address) is entry:
            del self.by_address[entry.address]
        self.dropped.add(entry.key)
        self.frees_peer |= entry.weighs_on_peer
        self.weakly_known.discard(entry.key)
        entry.ref = None
        self._pinned.pop(entry.key, None)
