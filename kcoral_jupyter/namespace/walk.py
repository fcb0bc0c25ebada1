"""The walk: find what some names can reach, and which of those objects need identity.

Before a cell runs, all that the cell could read must be current. Afterwards, all that it could
have changed must be compared. The names in the cell do not tell:

    def step(): opt.step()          # an earlier cell
    step()                          # this one names neither `opt` nor the model that it changes

Pickling the names to find out would copy every byte, fail at the first lock, and miss what code
can reach but pickles leave out, such as a function's globals. So a walk follows references: a
codec's `parts` and `reaches`, and from a function's bytecode to the globals that it may use. It
stops at what the peer can import, and at stale objects, whose references are out of date too.

The walk also decides on `identity`, which an object needs if it is mutable and has a second
referrer. That referrer may be anywhere in the process, and no search could be afforded. The
reference count tells at once. The walk goes a level at a time, so that the counts of a whole level
are read in one call. The contents of its lists and dicts come from one call of `gc.get_referents`.

Invariants:

- A doubt counts as "reached" and as "shared". That costs time, where the opposite mistake would be
  a wrong answer.
- While counts are read, the level is the walk's only reference to each new object. A stray one, in
  a local variable or an earlier `Walk`, makes the object look shared. Hence each `del walk`.
- A walk changes no status.

A `Walk` belongs to the thread that makes it. It uses its context's `scratch`, so a thread that
does not have the turn walks `apart`.
"""

import gc
import itertools
import sys
import weakref
from collections.abc import Iterable, Sequence, Set
from dataclasses import KW_ONLY, dataclass
from pathlib import PurePath
from typing import Any

from kcoral_jupyter.namespace.analysis import bytecode
from kcoral_jupyter.namespace.analysis.bytecode import LONGEST_PATH, CodeUsage
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.table import Key, SyncStatus, Table, TrackedItem, TrackedObject
from kcoral_jupyter.values.codec import ATOMS, Codec, Identity
from kcoral_jupyter.values.instances import ALONE, refcounts
from kcoral_jupyter.values.registry import CONTAINERS, Codecs

_PLAIN = frozenset({list, dict, tuple})
_MAX_TEXTS = 5000
_MAX_FORMULAS = 50
_MAX_DEPTH = 64
_READ_ANY_NAME = {id(eval), id(exec), id(globals), id(locals)}
FRESH = frozenset(SyncStatus) - {SyncStatus.STALE}


def _count_named(namespace: dict[str, Any], name: str) -> int:
    return sys.getrefcount(namespace[name])


# The counts for an object that has exactly one referrer of the user's. They are measured, since
# Python's releases differ in how many references a call holds. A named value has one more than
# the probe for `NameTracker`'s copy of the namespace, and a part has one more for its owner.
_ONE_OWNER = ALONE + 1
_ONE_NAME = _count_named({"": []}, "") + 1


@dataclass(eq=False)
class Walk:
    """One traversal of the object graph, and what it has found. A `from_` method extends it."""

    table: Table
    through: Set[SyncStatus] = FRESH
    """Which tracked objects to look inside."""
    _: KW_ONLY
    cell: CellUsage | None = None
    """Code whose names the walk follows too. Only with this does a function lead to its globals."""
    follow_reach: bool = False
    """Whether to go also where code can reach but pickles do not."""
    limit: int | None = None
    """If given, the walk adds up sizes, and gives up after this many objects."""
    skip: Set[str] = frozenset()
    """Names whose values it does not look at."""
    large: int = sys.maxsize
    """The number of objects past which a name goes in `large_names`."""
    shared: int = 0
    """How many objects to take for shared though they have one referrer, from the top down."""
    apart: bool = False
    """Whether to keep look-ups and warnings out of the table's context."""

    def __post_init__(self) -> None:
        self.context = self.table.context.apart() if self.apart else self.table.context
        self.names: set[str] = set()
        self.large_names: set[str] = set()
        """The names that led to more than `large` objects."""
        self.names_in_code: set[str] = set()
        """The globals of the functions that were met."""
        self.known: dict[TrackedObject, Any] = {}
        """The entries that were met, each with its object unless only weak references led there."""
        self.stale: set[Key] = set()
        self.wanted: dict[int, Any] = {}
        """By id, the objects that need identity and are not in the table yet."""
        self.usage = CodeUsage()
        if self.cell:
            self.usage.absorb(self.cell)
        self.has_containers = False
        self.count = self.size = 0
        self.bulk: dict[int, int] = {}
        """By id, the sizes of the objects that are mostly memory."""
        self.device = ""
        self.codecs = Codecs()
        self._seen: dict[int, Any] = {}
        self._weak: list[Any] = []
        self._recorded: list[int] = []
        self._strong = True
        self._name = ""

    @property
    def gave_up(self) -> bool:
        return self.limit is not None and self.count > self.limit

    def from_names(self, names: Iterable[str]) -> "Walk":
        """Walk from these names, and all that their code uses."""
        pending = set(names)
        while (pending := (pending | self._implied()) - self.names) or self._weak or self._recorded:
            self.names |= pending
            for name in sorted(pending - self.skip):
                before = self.count
                self._from_name(name)
                if self.count - before > self.large:
                    self.large_names.add(name)
            if not pending and self._weak:
                self._follow_weak()
            elif not pending:
                self._follow_recorded()
        return self

    def from_items(self, items: Sequence[TrackedItem]) -> "Walk":
        """Walk from some names, and from inside some objects whatever their status."""
        level: list[Any] = []
        for tracked in (item for item in items if isinstance(item, TrackedObject)):
            if (obj := self.table.target(tracked)) is not None and id(obj) not in self._seen:
                self._seen[id(obj)] = self.known[tracked] = obj
                self.has_containers |= type(obj) in CONTAINERS
                level += self._inside(obj, self.codecs[type(obj)], tracked)
        self._traverse(level, [])
        self.from_names(())
        return self.from_names(item.key for item in items if isinstance(item.key, str))

    def from_objects(self, objects: list[Any]) -> "Walk":
        """Walk from these objects, which count as shared."""
        self._traverse([], list(objects))
        return self.from_names(())

    def _implied(self) -> set[str]:
        """The names that the code met so far may use."""
        bindings = self.table.bindings
        if not self.cell:
            return set()
        if self.usage.everything:
            return set(bindings)
        classes = filter(self._is_class, bindings if self.usage.finds_classes else ())
        beginnings = tuple(self.usage.beginnings)
        completed = [name for name in bindings if name.startswith(beginnings)] if beginnings else []
        return self.usage.names.union(classes, completed)

    def _is_class(self, name: str) -> bool:
        if name in self.context.namespace:
            return isinstance(self.context.namespace[name], type)
        return self.table.bindings[name].type_name == "class"

    def _from_name(self, name: str) -> None:
        self._name = name
        namespace = self.context.namespace
        binding = self.table.bindings.get(name)
        if self.cell and name in self.cell.defines:
            self.usage.absorb(self.cell.defines[name])
        if binding is None:
            return
        if binding.status is SyncStatus.STALE or binding.deferred:
            self.stale.add(name)
        if name in namespace and (name not in self.stale or SyncStatus.STALE in self.through):
            cls = type(namespace[name])
            # Identity costs nothing where a weak reference can keep it.
            is_free = cls.__weakrefoffset__ and cls not in CONTAINERS
            is_shared = bool(is_free or self.shared) or _count_named(namespace, name) > _ONE_NAME
            shared: list[Any] = []
            self._note_refs(binding)
            self._traverse(self._visit(namespace[name], is_shared, shared), shared)

    def _follow_weak(self) -> None:
        """Follow weak references. They come last, to tell which objects nothing else leads to."""
        targets = self._weak
        self._weak = []
        self._strong = False
        self._traverse([], targets)
        objects = filter(None, (self.table.by_address.get(id(each)) for each in targets))
        self.table.weakly_known.update(tracked.key for tracked in objects)
        self._strong = True

    def _follow_recorded(self) -> None:
        """Visit the objects that earlier pickles referred to, and that the walk has not met."""
        numbers = self._recorded
        self._recorded = []
        objects = map(self.table.objects.get, numbers)
        self._traverse([], [self.table.target(t) for t in objects if t and t not in self.known])

    def _traverse(self, level: list[Any], shared: list[Any]) -> None:
        """Visit all that two lists lead to. No other list of ours may hold `level`'s objects."""
        # A piece that has been pickled may look twice as deep, as each instance has a dict then.
        deepest = _MAX_DEPTH if self.through else 2 * _MAX_DEPTH + 2
        for depth in itertools.count(1):
            if not (level or shared):
                return
            if depth % deepest == 0:  # Pickle recurses, so a long chain must go in pieces.
                shared = level + shared
                level = []
            self.count += len(level) + len(shared)
            if self.gave_up:
                return
            self._note_atoms(level)
            level[:] = [obj for obj in level if type(obj) not in ATOMS]
            if len(self.wanted) + len(level) < self.shared:
                shared = level + shared
                level = []
            level, shared = self._next_level(level, shared)

    def _next_level(self, level: list[Any], shared: list[Any]) -> tuple[list[Any], list[Any]]:
        plain: list[Any] = []
        inner: list[Any] = []
        inner_shared: list[Any] = []
        # With one referrer, an object can be met only once, so it needs no entry in `_seen`.
        for obj, count in zip(level, refcounts(level), strict=True):
            if count <= _ONE_OWNER and type(obj) in _PLAIN:
                plain.append(obj)
            elif count <= _ONE_OWNER and self._is_leaf(obj):
                self.size += 0 if self.limit is None else sys.getsizeof(obj)
            else:
                inner += self._visit(obj, count > _ONE_OWNER, inner_shared)
        for obj in shared:
            inner += self._visit(obj, True, inner_shared)
        if self.limit is not None:
            self.size += sum(map(sys.getsizeof, plain))
            if sum(map(len, plain)) > self.limit:
                self.count += sum(map(len, plain))
                return [], []
        level.clear()
        return inner + gc.get_referents(*plain), inner_shared

    def _is_leaf(self, obj: Any) -> bool:
        is_known = id(obj) in self.table.by_address or weakref.getweakrefcount(obj)
        return not is_known and self.codecs[type(obj)].is_leaf(obj, self.context)

    def _note_atoms(self, level: list[Any]) -> None:
        if self.limit is not None:
            self.size += sum(sys.getsizeof(obj) for obj in level if type(obj) in ATOMS)
        if self.follow_reach and level:
            self._note_texts(level)
        if self.cell and len(level) <= _MAX_FORMULAS:  # More would be a data set.
            for text in level:
                if type(text) is str and len(text) <= LONGEST_PATH:
                    self.names_in_code |= self.usage.note_string(text)

    def _note_texts(self, values: Sequence[Any]) -> None:
        """Collect strings that may name files. Of a great many, only the first few's folders."""
        is_many = len(values) + len(self.usage.texts) > _MAX_TEXTS
        sample = values[:20] if is_many else values
        texts = (each for each in sample if type(each) is str and len(each) <= LONGEST_PATH)
        folders = (each for text in texts if "/" in text for each in _folders_of(text))
        self.usage.texts.update(folders if is_many else texts)

    def _visit(self, obj: Any, is_shared: bool, inner_shared: list[Any]) -> list[Any]:
        """What to visit next. Whatever is shared through `obj` goes to `inner_shared` instead."""
        cls = type(obj)
        address = id(obj)
        if cls in ATOMS:
            self._note_atoms([obj])
            return []
        if address in self._seen:
            return []
        if obj is self.context.namespace:
            self.usage.everything = self.has_containers = True
            return []
        self.usage.everything |= address in _READ_ANY_NAME  # run = eval
        codec = self.codecs[cls]
        tracked = self.table.by_address.get(address)
        is_shared |= codec.identity is Identity.ALWAYS or weakref.getweakrefcount(obj) > 0
        if is_shared or tracked:
            self._seen[address] = obj
            if reference := codec.reference(obj, self.context):  # The peer has its own.
                self.usage.modules.update(home for home in reference.args[:1] if type(home) is str)
                inner_shared += (each for each in reference.args if isinstance(each, type | tuple))
                return []
        if codec.identity is Identity.NEVER:
            if (target := codec.weak_target(obj)) is not None:
                self._weak.append(target)
            elif issubclass(cls, PurePath) and self.follow_reach:
                self.usage.texts.add(obj.as_posix())
            # A shared tuple needs no identity, but shares its items: t = ([],); u = t
            if is_shared:
                inner_shared += self._inside(obj, codec, None)
                return []
        elif tracked or is_shared:
            self.has_containers |= cls in CONTAINERS
            if not tracked:
                self.wanted[address] = obj
            elif not self._note_known(tracked, obj):
                return []
        return self._inside(obj, codec, tracked)

    def _note_known(self, tracked: TrackedObject, obj: Any) -> bool:
        """Record a tracked object. Returns whether to look inside it."""
        self.known[tracked] = obj if self._strong else None
        if tracked.status is SyncStatus.STALE:
            self.stale.add(tracked.key)
        return tracked.status in self.through

    def _inside(self, obj: Any, codec: Codec, tracked: TrackedObject | None) -> list[Any]:
        if self.cell and (code := codec.code(obj, self.context)):
            self.usage.absorb(usage := bytecode.of_code(code))
            self.names_in_code |= usage.names
        if self.limit is not None:
            self.size += (size := codec.size(obj))
            if codec.bulky:
                self.bulk[id(obj)] = size
            self.device = self.device or codec.device(obj)
            if type(obj) in CONTAINERS - {bytearray} and len(obj) > self.limit:
                self.count += len(obj)
                return []
        if self.follow_reach and codec.bulky:
            self._note_texts(texts := codec.texts(obj, _MAX_TEXTS + 1))
            self.count += len(texts)
            if caveat := codec.caveat(obj):
                self.context.warnings.append(f"`{self._name}` {caveat}")
        found = codec.parts(obj, self.context)
        if self.follow_reach or (codec.opaque and self.limit is not None):
            found += codec.reaches(obj, self.context)
        self._note_refs(tracked)
        return found

    def _note_refs(self, item: TrackedItem | None) -> None:
        """Queue the objects that an item's last pickle referred to.

        A C object may hide a part from the collector, but could not from its last pickle.
        """
        if item and self.cell:
            self._recorded += item.refs


def _folders_of(path: str) -> list[str]:
    """The folders that the rest of a long list of paths like `data/cat/1.png` are likely in."""
    folder = path.rpartition("/")[0]
    return [folder, folder.rpartition("/")[0], path.partition("/")[0]]
