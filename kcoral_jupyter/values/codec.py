"""The interface that says how the objects of a type are sent, and its common base classes."""

import contextlib
import enum
import functools
import gc
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from kcoral_jupyter import accelerator
from kcoral_jupyter.values import instances, library, raw_state, steps
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.memory import Memory
from kcoral_jupyter.values.problems import Cause
from kcoral_jupyter.values.steps import Found, Step

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_REWRITING_HOOKS = instances.PICKLING_HOOKS - {"__getnewargs__"}
_PLAIN_BASES = ("builtins", "collections", "types")


class Identity(enum.Enum):
    """When it matters that an object stays one object."""

    NEVER = enum.auto()
    IF_SHARED = enum.auto()
    ALWAYS = enum.auto()


class Reduction(NamedTuple):
    """How to rebuild an object, in two steps.

    `make(*args)` creates it. `fill(obj, state)` sets the content of a new or an existing one.
    """

    make: Callable[..., Any]
    args: tuple[Any, ...]
    fill: Callable[[Any, Any], None] | None = None
    state: Any = None


class Immovable(Exception):
    """An object cannot leave its process. The message completes the sentence "`name` is …"."""

    cause = Cause.IMMOVABLE_PART


class OnBrokenGpu(Immovable):
    """An object's memory is on a GPU that an earlier error has made unreadable."""

    cause = Cause.BROKEN_GPU


def check_gpu(context: Context) -> None:
    """Raise `Immovable` if device memory cannot be read, so that no transfer fails halfway."""
    if check_gpu not in context.scratch:
        context.scratch[check_gpu] = accelerator.late_error() and accelerator.late_error()
    if context.scratch[check_gpu]:  # Only a sticky error shows a second time.
        raise OnBrokenGpu("on a GPU whose context is broken")


class Codec:
    """Says how to walk, pickle and update the objects of a type.

    This base class serves ordinary instances, through their own `__reduce__`.
    """

    identity = Identity.IF_SHARED
    opaque = False
    """Whether the `bulky` objects inside such an object travel as copies, without identity."""
    bulky = False
    """Whether such an object is mostly memory. One that no walk has met travels as a copy."""
    may_be_singleton = True
    """Whether to look for such an object among the globals of the library that defines it."""
    is_seen_when_made = False
    """Whether a cell that makes such an object shows it, so that no notice need say where it is."""
    skips_library_hooks = False
    """Whether an ordinary object goes as a copy of its real state, despite a library's hooks."""

    optional_attributes: tuple[str, ...] = ()
    """Attributes that an ordinary object can do without. One that cannot move becomes None."""

    @functools.cached_property
    def default_pickle(self) -> bool:
        """Whether an object without identity is left to pickle, as `reduce` would add nothing."""
        return type(self).reduce is Codec.reduce

    def is_ordinary(self, obj: Any) -> bool:
        """Whether `objects.reduce` is tried first. If that gives None, `reduce` is used."""
        return type(self).reduce is Codec.reduce

    def is_leaf(self, obj: Any, context: Context) -> bool:
        """Whether `obj` is small and has no parts. With one referrer, it then needs no identity."""
        return False

    def reference(self, obj: Any, context: Context) -> Reduction | None:
        """How the other side finds its own `obj`, if it has one. Then `obj` itself is not sent."""
        if key := context.set_up_keys.get(id(obj)):
            return Reduction(library.find_fixture, (context, key))
        found = library.locate_instance(obj, context) if self.may_be_singleton else None
        return Reduction(library.resolve, (*found, type(obj).__name__)) if found else None

    def parts(self, obj: Any, context: Context) -> list[Any]:
        """The objects that travel with `obj`."""
        return instances.referents(obj)

    def reaches(self, obj: Any, context: Context) -> list[Any]:
        """Objects that code can change through `obj`, but that do not travel with it."""
        return []

    def may_change_unseen(self, obj: Any) -> bool:
        """Whether a library could change `obj` by a way that no walk finds."""
        return True

    def step(self, obj: Any, step: Step, context: Context) -> Found | None:
        """A part that can travel without `obj`. None if only a whole `obj` can give the result."""
        found = steps.stored(obj, step)
        if not found or type(found.value) in ATOMS:
            return found
        # A library's pickling hooks may copy the part, and `obj` would then arrive without it.
        theirs = (cls for cls in type(obj).__mro__ if instances.is_pure_python(cls))
        theirs = (cls for cls in theirs if not context.is_users(cls))
        has_hooks = any(not _REWRITING_HOOKS.isdisjoint(vars(cls)) for cls in theirs)
        is_native = instances.native_base(type(obj)).__module__ not in _PLAIN_BASES
        return None if has_hooks or is_native else found

    def weak_target(self, obj: Any) -> Any:
        """What an immutable `obj` refers to without keeping it alive, if anything."""
        return None

    def texts(self, obj: Any, most: int) -> list[Any]:
        """The first strings that `obj` keeps outside Python's objects, which may name files."""
        return []

    def caveat(self, obj: Any) -> str:
        """How a bulky `obj` that has arrived differs from the original, as words after its name."""
        return ""

    def code(self, obj: Any, context: Context) -> Any:
        """The code object that `obj` runs against the notebook's namespace, if any."""
        return None

    def reduce(self, obj: Any, context: Context) -> Reduction:
        """How the other side rebuilds `obj`, apart from its `memory`. May raise `Immovable`."""
        make, args, content = instances.take_apart(obj)
        return Reduction(make, args, instances.refill, content)

    def reduce_copy(self, obj: Any, context: Context) -> Reduction:
        """How the peer rebuilds an `obj` without identity, whose pickle carries its memory too."""
        return self.reduce(obj, context)

    def memory(self, obj: Any, context: Context) -> Memory | None:
        """The bytes that `obj` owns, which travel in chunks outside its pickle."""
        return None

    def size(self, obj: Any) -> int:
        """Roughly the bytes that `obj` takes, without its parts."""
        return sys.getsizeof(obj, 0)

    def device(self, obj: Any) -> str:
        """Where the memory that `obj` owns is, or "" for the host."""
        return ""

    def after_arrival(self, obj: Any) -> None:
        """Do for an object with identity what its constructor would have done outside it."""

    def update_in_place(self, old: Any, new: Any) -> bool:
        """Make `old` like `new`, which was built from other arguments. False if it cannot be."""
        return instances.update_in_place(old, new)


class BulkyCodec(Codec):
    """Base for objects that are mostly memory, such as arrays and tensors."""

    identity = Identity.ALWAYS
    bulky = True

    def step(self, obj: Any, step: Step, context: Context) -> Found | None:
        """Only what describes the memory, and is immutable, which a dtype with fields is not."""
        is_description = step.is_attribute and step.key in ("shape", "ndim", "dtype")
        if is_description and not context.is_users(type(obj)):
            with contextlib.suppress(Exception):
                value = getattr(obj, str(step.key))
                return None if getattr(value, "names", None) else Found(value)
        return None


class ImmutableCodec(Codec):
    """Codec for immutable objects, whose parts may be mutable."""

    identity = Identity.NEVER
    may_be_singleton = False

    def is_ordinary(self, obj: Any) -> bool:
        """True for a subclass of a built-in type, or of the user's. A library has only caches."""
        cls = type(obj)
        is_subclass = raw_state.is_readable(cls) and instances.native_base(cls) not in (cls, object)
        return super().is_ordinary(obj) and (is_subclass or cls.__module__ == "__main__")

    def parts(self, obj: Any, context: Context) -> list[Any]:
        if instances.hides_dict(obj):
            return instances.referents(obj)
        found = gc.get_referents(obj)
        named = instances.attributes(obj) if type(obj).__dictoffset__ else None
        return [*(each for each in found if each is not named), *named.values()] if named else found


class ScalarCodec(ImmutableCodec):
    """Codec for immutable objects that have no parts to walk."""

    def parts(self, obj: Any, context: Context) -> list[Any]:
        return []


class ImmovableCodec(Codec):
    """Codec for objects that are tied to their process. A walk does not look inside them."""

    def __init__(self, what: str) -> None:
        self._what = what

    def parts(self, obj: Any, context: Context) -> list[Any]:
        return []

    def size(self, obj: Any) -> int:
        return type(obj).__basicsize__  # A mock would record a call of its `__sizeof__`.

    def reduce(self, obj: Any, context: Context) -> Reduction:
        raise Immovable(self._what)
