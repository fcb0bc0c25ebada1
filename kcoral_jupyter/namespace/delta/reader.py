"""Read a delta, and apply its records in place, so that aliases, views and devices survive."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from kcoral_jupyter.errors import describe
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.namespace import mirrors
from kcoral_jupyter.namespace.delta.format import Manifest, Record
from kcoral_jupyter.namespace.snapshot import has_drifted, take_baselines
from kcoral_jupyter.namespace.table import (
    Binding,
    Key,
    SyncStatus,
    Table,
    TrackedItem,
    TrackedObject,
)
from kcoral_jupyter.values import memory
from kcoral_jupyter.values.codec import Immovable
from kcoral_jupyter.values.pickling import NotImported, Unpickler
from kcoral_jupyter.values.problems import NO_PROBLEM, Cause, Problem, Unusable
from kcoral_jupyter.values.registry import Codecs

_REPLACED = Problem(
    " holds an object that changed on the other side and cannot be updated in place. Bind the "
    "name afresh"
)


class _Cycle(Unusable):
    """An object is needed while it is being made."""


def explain(error: BaseException) -> Problem:
    """Say why a value could not be rebuilt."""
    if isinstance(error, Unusable):
        return error.problem
    if isinstance(error, NotImported):
        return NO_PROBLEM  # The value came unasked, and may import once a cell asks for it.
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        if package == error.name:
            text = f" needs the package `{package}`, which is not installed"
            return Problem(text, Cause.MISSING_PACKAGE, package)
        release = f"{package} {getattr(sys.modules.get(package), '__version__', '')}".strip()
        return Problem(f" needs the module `{error.name}`, which {release} lacks")
    if isinstance(error, Immovable):
        return Problem(f" cannot be rebuilt: {error}")
    return Problem(f" cannot be rebuilt ({describe(error)})")


class _ReceivedRecord:
    """A record with its pickles, which making one reads. Its memory follows all the pickles."""

    def __init__(self, record: Record, reader: Reader) -> None:
        self.record = record
        self.pickles = [_read_pickle(reader, sizes) for sizes in record.sizes]
        self.chunks: dict[int, Buffer] = {}
        self.hashes: dict[int, int] = {}


class DeltaReader:
    """Reads an incoming delta, and applies its records.

    Making one reads the whole delta, and changes nothing that the user can reach.
    `load` binds a name whose value has not been unpickled yet.
    """

    def __init__(
        self, table: Table, manifest: Manifest, reader: Reader, load: Callable[[Binding], bool]
    ) -> None:
        self._load_deferred = load
        self._replaced: set[int] = set()
        self._table = table
        self._may_import = not manifest.unasked
        self._codecs = Codecs()
        self._objects: dict[int, Any] = {}
        self._failed: dict[Key, Problem] = {}
        self._making: set[int] = set()
        self._new: set[int] = set()
        self._filling: set[int] = set()
        self._drafted: set[int] = set()
        self._applied: dict[Key, TrackedItem] = {}
        self._received = {each.key: _ReceivedRecord(each, reader) for each in manifest.records}
        # A part that is here may lose its old owner before a record gives it to the new one.
        refs = {ref for record in manifest.records for ref in record.refs}
        for ref in refs & table.objects.keys():
            self._lookup(ref)
        for received in self._received.values():
            if received.record.nbytes is not None:
                self._read_memory(received, reader)

    def apply(self, bind: Callable[[str, Any], None]) -> list[TrackedItem]:
        """Apply what this side is waiting for. Returns the items that are now up to date."""
        table = self._table
        for key in list(self._received):
            item = table.get(key)
            if isinstance(key, str) if item is None else item.status is not SyncStatus.STALE:
                del self._received[key]  # This side has moved on, and will say so.
        self._find_conflicts()
        # Rebuilding a value may run code that reads a global, which a later record brings.
        too_early = [key for key in self._in_order() if not self._try(key, bind, may_wait=True)]
        waiting = None
        while too_early != waiting:  # A global that one needs may itself have needed another.
            waiting = too_early
            too_early = [key for key in waiting if not self._try(key, bind, may_wait=True)]
        for key in too_early:
            self._try(key, bind, may_wait=False)
        done = [item for item in self._applied.values() if item.status is SyncStatus.SHARED]
        self._received.clear()
        if self._replaced:
            self._refetch_referrers(set(done))
        take_baselines(table, done)
        return done

    def _try(self, key: Key, bind: Callable[[str, Any], None], may_wait: bool) -> bool:
        """Apply a record, or note the failure. Returns False if a needed global may yet come."""
        try:
            if key in self._failed:
                raise Unusable(self._failed[key])
            if isinstance(key, str):
                self._applied[key] = self._apply_name(self._table.bindings[key], bind)
                self._table.mark_shared(self._applied[key])
            else:
                self._complete(key)
        except (Exception, NotImported) as error:
            if may_wait and "NameError" in describe(error):  # Numba has it in another's text.
                return self._provide_globals(describe(error)) and self._try(key, bind, may_wait)
            self._fail(key, explain(error))
        return True

    def _provide_globals(self, error: str) -> bool:
        """Load the deferred names that a `NameError` quotes. Returns whether there were any."""
        quoted = re.findall(r"'(\w+)'", error) if self._may_import else []
        bindings = filter(None, map(self._table.bindings.get, quoted))
        return any(map(self._load_deferred, bindings))

    def _complete(self, number: int) -> None:
        """Make and fill an object, unless that is done or under way."""
        if number in self._applied or number in self._filling:
            return
        self._filling.add(number)
        try:
            self._applied[number] = self._apply_object(number)
            self._table.mark_shared(self._applied[number])
        finally:
            self._filling.remove(number)

    def _refetch_referrers(self, done: set[TrackedItem]) -> None:
        """Mark as stale what held an object that could not be changed in place."""
        for item in self._table.all_items():
            if item not in done and not self._replaced.isdisjoint(item.refs):
                item.digest = None
                is_in_doubt = item.status is SyncStatus.STALE and item.possibly_changed
                if item.status is SyncStatus.SHARED or is_in_doubt:
                    self._table.mark_outdated(item)

    def _read_memory(self, received: _ReceivedRecord, reader: Reader) -> None:
        """Read a record's chunks.

        Memory that is new goes straight to its place. A patch waits until all is here.
        """
        record = received.record
        target = None
        assert record.nbytes is not None and isinstance(record.key, int)
        if record.key not in self._table.objects:
            try:
                target = self._memory(self._lookup(record.key))
            except (Exception, NotImported) as error:
                self._failed[record.key] = explain(error)
        for index in record.chunk_indices():
            start, stop = memory.span(index, record.nbytes)
            chunk = reader.read(stop - start)
            received.hashes[index] = memory.digest(chunk)
            if target:
                target.write(start, chunk)
            elif record.key not in self._failed:
                received.chunks[index] = chunk
        if target:
            target.flush()

    def _memory(self, obj: Any) -> memory.Memory:
        found = self._codecs[type(obj)].memory(obj, self._table.context)
        if found is None:
            raise Unusable(" cannot be rebuilt: its memory is laid out otherwise here")
        return found

    def _find_conflicts(self) -> None:
        for item in list(self._table.get_all(self._received)):
            if item.conflict or has_drifted(self._table, item):
                item.conflict = True
                item.digest = None
                self._failed[item.key] = NO_PROBLEM

    def _in_order(self) -> Iterator[Key]:
        """The records' keys, with parts before their owners as far as cycles allow.

        Settings come first, and then names that need nothing else, such as those of modules.
        """

        def urgency(key: Key) -> tuple[bool, bool]:
            is_simple = isinstance(key, str) and not self._received[key].record.refs
            return not mirrors.is_setting(key), not is_simple

        started: set[Key] = set()
        stack = [(key, False) for key in sorted(self._received, key=urgency)[::-1]]
        while stack:
            key, are_parts_done = stack.pop()
            if are_parts_done:
                yield key
            elif key in self._received and key not in started:
                started.add(key)
                stack.append((key, True))
                stack += ((ref, False) for ref in reversed(self._received[key].record.refs))

    def _load(self, key: Key, which: int, lookup: Callable[[int], Any] | None = None) -> Any:
        data, buffers = self._received[key].pickles[which]
        lookup = lookup or self._lookup
        return Unpickler(data, buffers, self._table.context, lookup, self._may_import).load()

    def _make(self, number: int) -> Any:
        if number in self._making:
            raise _Cycle(" cannot be rebuilt: it is an argument of its own constructor")
        self._making.add(number)
        try:
            make, args = self._load(number, 0)
            return make(*args)
        finally:
            self._making.remove(number)

    def _lookup(self, number: int) -> Any:
        """Return the object with a number. A new object is made from its record first."""
        if number not in self._objects:
            if tracked := self._table.objects.get(number):
                self._objects[number] = self._table.target(tracked)
            elif number in self._failed or number not in self._received:
                raise Unusable(self._failed.get(number, NO_PROBLEM))
            elif self._received[number].record.chunks is not None:
                raise Unusable  # A patch for memory that died here in the meantime.
            else:
                self._objects[number] = self._make(number)
        # An empty object is enough for a pickle to refer to, and that is what allows cycles. But a
        # metaclass reads its arguments at once.
        if number in self._received and number not in self._failed and self._must_be_whole():
            with contextlib.suppress(_Cycle):  # Such as a method's `__class__` cell.
                self._complete(number)
            if number in self._new and number not in self._applied:
                self._draft(number)
        return self._objects[number]

    def _draft(self, number: int) -> None:
        """Fill a new object for now, with None in place of what is still being made.

        A trait refers to its class, whose metaclass reads the trait. The real fill comes later.
        """

        def lookup(other: int) -> Any:
            return None if other in self._making else self._lookup(other)

        if number not in self._drafted:
            self._drafted.add(number)
            with contextlib.suppress(Exception):  # Then it stays empty until the real fill.
                fill, state = self._load(number, 1, lookup)
                fill(self._objects[number], state)

    def _must_be_whole(self) -> bool:
        """Whether what is looked up now is for code that will use it at once."""
        return any(self._received[each].record.needs_whole_arguments for each in self._making)

    def _apply_name(self, binding: Binding, bind: Callable[[str, Any], None]) -> Binding:
        received = self._received[binding.key]
        if binding.conflict:
            raise Unusable
        try:
            bind(binding.key, self._load(binding.key, 0))
        except NotImported:  # Keep the pickle, and import only if a cell reads the name.
            if received.record.refs:
                raise
            data, buffers = received.pickles[0]
            binding.deferred = bytes(data), buffers
        return binding

    def _apply_object(self, number: int) -> TrackedObject:
        received = self._received[number]
        table = self._table
        obj = self._lookup(number)
        tracked = table.objects.get(number)
        record = received.record
        # How the object is made has changed, as when an array is resized. Its aliases must still
        # see the change, so the new object serves only as a pattern for the old one, if it can.
        if tracked and record.remade and not (record.needs_whole_arguments or number in self._new):
            new = self._make(number)
            if new is not obj and not self._codecs[type(obj)].update_in_place(obj, new):
                table.replace(tracked, new, _REPLACED)
                self._replaced.add(number)
                obj = self._objects[number] = new
                tracked = None
        if tracked is None and id(obj) in table.by_address:
            raise Unusable(" cannot be rebuilt: its constructor gave an object that exists already")
        if tracked is None:
            tracked = table.add(obj, SyncStatus.STALE, number)
            self._new.add(number)
        if record.nbytes is not None:
            self._patch(tracked, obj, received)
        else:
            tracked.hashes = None
        if len(received.pickles) > 1:
            fill, state = self._load(number, 1)
            fill(obj, state)
        self._codecs[type(obj)].after_arrival(obj)
        tracked.is_unfilled = False
        return tracked

    def _patch(self, tracked: TrackedObject, obj: Any, received: _ReceivedRecord) -> None:
        if received.chunks:
            target = self._memory(obj)
            for index, chunk in received.chunks.items():
                target.write(memory.span(index, target.nbytes)[0], chunk)
            target.flush()
        hashes = dict(enumerate(tracked.hashes or ())) if received.record.chunks is not None else {}
        tracked.hashes = list((hashes | received.hashes).values())

    def _fail(self, key: Key, problem: Problem) -> None:
        """Record that an item could not be applied, so that the sender hears of it."""
        table = self._table
        self._failed[key] = problem
        item = table.get(key)
        unfilled = self._objects.get(key) if isinstance(key, int) and item is None else None
        if unfilled is not None and id(unfilled) not in table.by_address:
            item = table.add(unfilled, SyncStatus.STALE, int(key))
            self._new.add(item.key)
        if isinstance(item, TrackedObject) and key in self._new:
            item.is_unfilled = True
        if item is None:
            table.dropped.add(int(key))
        else:
            table.mark_outdated(item)
            item.problem = problem


def _read_pickle(reader: Reader, sizes: list[int]) -> tuple[Buffer, list[bytearray]]:
    data = reader.copy(sizes[0])
    buffers = [bytearray(size) for size in sizes[1:]]
    for buffer in buffers:
        reader.read_into(memoryview(buffer))
    return data, buffers
