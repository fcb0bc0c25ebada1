"""Pickle one object at a time, with the objects that have identity replaced by their numbers."""

import gc
import io
import os
import pickle
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import cloudpickle
import xxhash

from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.values import instances, library, objects, renames, singletons, standard
from kcoral_jupyter.values.codec import ATOMS, Codec, Identity, Reduction
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.registry import CONTAINERS, Codecs

_NAMESPACE = 0
_MOST_KEPT = 200
_LONGEST_KEPT = 16 << 10
_LIBRARIES = f"{__package__}.libraries"
_REQUIRED_PACKAGES = {
    f"{_LIBRARIES}.arrays": "numpy",
    f"{_LIBRARIES}.device_arrays": "numpy",
    f"{_LIBRARIES}.jax_arrays": "jax",
    f"{_LIBRARIES}.numba_functions": "numba",
    f"{_LIBRARIES}.stand_ins": "numpy",
    f"{_LIBRARIES}.storages": "torch",
    f"{_LIBRARIES}.tensors": "torch",
    f"{_LIBRARIES}.triton_kernels": "triton",
}
"""The third-party package without which each of these modules cannot rebuild anything."""
_ONLY_IN_NUMPY_2 = {"numpy.rec": "numpy._core.records", "numpy.char": "numpy._core.defchararray"}
_CHEAP_IMPORTS = (sys.stdlib_module_names - {"antigravity", "this", "tkinter"}) | {"kcoral_jupyter"}


class TooLarge(BaseException):
    """A pickle outgrew its limit. No `except Exception` in a `__reduce__` may swallow this."""


class NotImported(BaseException):
    """Unpickling would import a module, and was asked not to."""


class Numbering(Protocol):
    """Tells a pickler which objects have identity, and under which numbers."""

    has_containers: bool
    """Whether any is a built-in container, which only pickle's slow path can see."""

    def number(self, obj: object, *, insist: bool = False) -> int | None:
        """The object's number, or None. With `insist`, one that has none is given one."""


@dataclass(slots=True)
class Pickled:
    """One pickle with its out-of-band buffers. It is also the file that a pickler writes to."""

    pieces: list[Buffer] = field(default_factory=list)
    buffers: list[memoryview] = field(default_factory=list)
    refs: dict[int, None] = field(default_factory=dict)
    """The numbers of the objects that it refers to, as an ordered set."""
    size: int = 0
    limit: float = float("inf")

    @classmethod
    def of(cls, data: bytes, buffers: Iterable[Buffer] = ()) -> "Pickled":
        return cls([data], [memoryview(buffer) for buffer in buffers], {}, len(data))

    def write(self, piece: Any) -> None:
        self.pieces.append(piece if type(piece) is bytes else bytes(piece))
        self._grow(len(self.pieces[-1]))

    def attach(self, buffer: pickle.PickleBuffer) -> None:
        """Keep an out-of-band buffer, without copying it."""
        self.buffers.append(buffer.raw())
        self._grow(len(self.buffers[-1]))

    def digest(self) -> int:
        if len(self.pieces) == 1 and not self.buffers:
            return xxhash.xxh3_128_intdigest(self.pieces[0])
        hasher = xxhash.xxh3_128()
        for piece in (*self.pieces, *self.buffers):
            hasher.update(piece)
        return hasher.intdigest()

    def _grow(self, count: int) -> None:
        self.size += count
        if self.size > self.limit:
            raise TooLarge


_EMPTY: dict[type, Pickled] = {cls: Pickled.of(pickle.dumps((cls, ()), 5)) for cls in CONTAINERS}


class ObjectPickler:
    """Pickles objects through their codecs, for one operation during which no user code runs."""

    def __init__(self, context: Context, numbering: Numbering | None = None) -> None:
        self.context = context
        self.numbering = numbering
        self.codecs = Codecs()

    def dump_object(self, obj: Any, codec: Codec, limit: float) -> list[Pickled]:
        """Pickle an object that has identity: how to make it, and if need be how to fill it."""
        if type(obj) in CONTAINERS:
            # Small and flat, as the rows of a data set are: plain pickle is several times faster.
            if len(obj) < 1000 and ATOMS.issuperset(map(type, standard.contents(obj))):
                content = pickle.dumps((standard.refill, obj), 5)
                if not singletons.may_be_in([content]):
                    return [_EMPTY[type(obj)], Pickled.of(content)]
            return [_EMPTY[type(obj)], self.dump((standard.refill, obj.copy()), limit=limit)]
        reduction = self.reduce(obj, codec)
        steps = (reduction[:2], reduction[2:]) if reduction.fill else (reduction[:2],)
        return [self.dump(step, opaque=codec.opaque, limit=limit) for step in steps]

    def reduce(self, obj: Any, codec: Codec) -> Reduction:
        """How the other side rebuilds an object."""
        return self.reduce_ordinary(obj, codec) or self.reduce_by_codec(obj, codec, copy=False)

    def reduce_ordinary(self, obj: Any, codec: Codec) -> Reduction | None:
        """The reduction of an ordinary object for which pickle's would not be right."""
        if type(obj).__dictoffset__ > 0:  # A `partial` pickles otherwise once anyone has asked.
            instances.attributes(obj)
        if not codec.is_ordinary(obj):
            return None
        return objects.reduce(obj, codec, self.context, self.shares_attributes)

    def reduce_by_codec(self, obj: Any, codec: Codec, copy: bool) -> Reduction:
        """The codec's reduction, adjusted so that a shared `__dict__` stays shared."""
        reduction = (codec.reduce_copy if copy else codec.reduce)(obj, self.context)
        if reduction.fill is instances.refill and self.shares_attributes(obj):
            content = reduction.state._replace(state=None, adopt=instances.attributes(obj))
            return reduction._replace(state=content)
        return reduction

    def shares_attributes(self, obj: object) -> bool:
        """Whether `vars(obj)` has identity, as after `config = vars(args)`."""
        if isinstance(obj, dict) and any(each is obj for each in gc.get_referents(obj)):
            return instances.attributes(obj) is obj  # self.__dict__ = self
        if self.numbering is None or not self.numbering.has_containers:
            return False
        shared = [each for each in instances.referents(obj) if isinstance(each, dict)]
        shared = [each for each in shared if self.numbering.number(each)]
        return any(each is instances.attributes(obj) for each in shared)

    def dump(self, value: Any, *, opaque: bool = False, limit: float = float("inf")) -> Pickled:
        """Pickle a value, with its buffers out of band. Raises `TooLarge` beyond `limit` bytes."""
        pickled = Pickled(limit=limit)
        slow = self.numbering is not None and self.numbering.has_containers
        (_SlowPickler if slow else _Pickler)(self, pickled, opaque).dump(value)
        if not slow and singletons.may_be_in(pickled.pieces):
            pickled = Pickled(limit=limit)
            _SlowPickler(self, pickled, opaque).dump(value)
        return pickled

    def dumps(self, value: Any, limit: float = float("inf")) -> bytes:
        """Pickle a small value, with its buffers inside."""
        pickled = Pickled(limit=limit)
        slow = self.numbering is not None and self.numbering.has_containers
        (_SlowPickler if slow else _Pickler)(self, pickled, False, in_band=True).dump(value)
        return b"".join(pickled.pieces)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, pickler: ObjectPickler, out: Pickled, opaque: bool, in_band: bool = False
    ) -> None:
        pickle.Pickler.__init__(self, out, 5, buffer_callback=None if in_band else out.attach)
        self._pickler = pickler
        self._refs = out.refs
        self._opaque = opaque

    def reducer_override(self, obj: Any) -> Any:
        pickler = self._pickler
        if id(obj) in _BY_NAME:
            return NotImplemented
        if obj is pickler.context:
            return _this_site, ()
        codec = pickler.codecs[type(obj)]
        if reference := codec.reference(obj, pickler.context):
            return reference[:2]
        may_have_identity = codec.identity is not Identity.NEVER
        may_have_identity &= not (self._opaque and codec.bulky)
        insist = codec.identity is Identity.ALWAYS and not codec.bulky
        if may_have_identity and (numbered := self._reduce_to_number(obj, insist)):
            return numbered
        reduction = pickler.reduce_ordinary(obj, codec)
        if reduction and not objects.is_just_own_pickle(reduction):
            insist = may_have_identity and objects.needs_identity(reduction)
            if insist and (numbered := self._reduce_to_number(obj, insist)):
                return numbered
        elif codec.default_pickle and not pickler.shares_attributes(obj):
            return NotImplemented
        else:
            reduction = pickler.reduce_by_codec(obj, codec, copy=True)
        return reduction.make, reduction.args, reduction.state, None, None, reduction.fill

    def _reduce_to_number(self, obj: Any, insist: bool) -> Any:
        """The reduction of an object to its number, or None if it has none."""
        numbering = self._pickler.numbering
        if not (number := numbering and numbering.number(obj, insist=insist)):
            return None
        self._refs[number] = None
        return _numbered, (number,)


class _SlowPickler(_Pickler):
    """Also sees lists, dicts, sets and `singletons`, which pickle hides from `reducer_override`."""

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) not in CONTAINERS:
            return singletons.number(obj) if type(obj) in (float, str) else None
        if obj is self._pickler.context.namespace:
            return _NAMESPACE
        numbering = self._pickler.numbering
        if number := numbering.number(obj) if numbering else None:
            self._refs[number] = None
        return number


def _numbered(number: int) -> Any:
    """In a pickle, stands for the object with this number. `Unpickler` puts its lookup in place."""
    raise pickle.UnpicklingError("Only `Unpickler` can read this pickle.")


def _this_site() -> Context:
    """In a pickle, stands for the receiver's `Context`."""
    raise pickle.UnpicklingError("Only `Unpickler` can read this pickle.")


_COMMON_FUNCTIONS = (
    _numbered, _this_site, library.resolve, standard.refill, standard.import_module,
    objects.make, objects.fill,
)  # fmt: skip
_BY_NAME = set(map(id, (*_COMMON_FUNCTIONS, *ATOMS - {type(None)}, *CONTAINERS)))


@dataclass(eq=False)
class Unpickler(pickle.Unpickler):
    """Loads one pickle that an `ObjectPickler` made."""

    data: Buffer
    buffers: Iterable[Buffer]
    context: Context
    lookup: Callable[[int], Any] = _numbered
    """Finds the object that has a number."""
    may_import: bool = True
    """If false, a pickle that would import a third-party module raises `NotImported`."""

    def __post_init__(self) -> None:
        data = self.context.path_map.pickle(self.data)
        arrived = self.context.arrived
        if arrived is not None and len(arrived) < _MOST_KEPT and len(data) < _LONGEST_KEPT:
            arrived.append(bytes(data))
        super().__init__(io.BytesIO(data), buffers=self.buffers)

    def persistent_load(self, number: int) -> Any:
        if number < 0:
            return singletons.find(number)
        return self.context.namespace if number == _NAMESPACE else self.lookup(number)

    def find_class(self, module: str, name: str) -> Any:
        # The unpickler's memo holds what is returned, so none of it may refer back to `self`.
        context = self.context
        may_import = self.may_import
        if renames.present_place(module, name)[0] == __name__:
            return self.lookup if name == _numbered.__name__ else lambda: context
        found = super().find_class(*_local_place(module, name, may_import))
        # These two take a module's name as an argument, which needs the same translation.
        if found is library.resolve:
            return lambda home, path, *kind: found(*_local_place(home, path, may_import), *kind)
        if found is standard.import_module:
            return lambda home: found(_local_place(home, "", may_import)[0])
        return found


def _local_place(module: str, name: str, may_import: bool) -> library.Location:
    """Where this side finds what a pickle calls `name` in `module`."""
    module, name = renames.present_place(module, name)
    return _local_module_name(module, may_import), name


def _local_module_name(module: str, may_import: bool) -> str:
    """The name of `module` on this side, whose NumPy, Python or system may be another."""
    if module in ("nt", "posix"):
        return os.name
    module = _ONLY_IN_NUMPY_2.get(module, module)
    needed = _REQUIRED_PACKAGES.get(module, module)
    if module == "__main__" or needed in sys.modules:
        return module
    if not may_import and needed.partition(".")[0] not in _CHEAP_IMPORTS:
        raise NotImported(needed)
    if module.startswith(("numpy.core", "numpy._core")):
        import numpy

        core = "numpy.core" if numpy.__version__.startswith("1.") else "numpy._core"
        return ".".join([core, *module.split(".")[2:]])
    if module.startswith("pathlib.") and sys.version_info[:2] != (3, 13):
        return "pathlib"
    return module
