"""Find whose pickling hooks a class has, and which of an object's attributes they leave out."""

import copyreg
import enum
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from kcoral_jupyter.values import instances, kept_hashes, native_settings, raw_state
from kcoral_jupyter.values.codec import ATOMS
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.instances import Content

_HOOKS = {*instances.PICKLING_HOOKS, "__getnewargs_ex__"}
_CONSTRUCTORS = ("__newobj__", "__newobj_ex__", "_reconstructor")
_HANDLE = re.compile(r"(^|_)(fd|fileno|pid|handle|ptr|hash|hashcode)$", re.IGNORECASE)
_LIBRARYS_HANDLE = re.compile(r"(^|_)id$|handle|ptr|pointer|hash|addr", re.IGNORECASE)
_LOWEST_ADDRESS = 1 << 32
_PLAIN_CONTAINERS = (list, tuple, dict, set)
_ABSENT = object()


class Author(enum.Enum):
    """Who wrote a class's pickling hooks."""

    NOBODY = enum.auto()
    USER = enum.auto()
    LIBRARY = enum.auto()


class ClassFacts:
    """What decides how a class's instances travel."""

    def __init__(self, cls: type, context: Context) -> None:
        written = [each for each in cls.__mro__ if instances.is_pure_python(each)]
        users = [each for each in written if context.is_users(each)]
        with_hooks = [each for each in written if not _HOOKS.isdisjoint(vars(each))]
        is_registered = cls in cloudpickle.Pickler.dispatch_table
        self.is_users = bool(users)
        is_only_slots = self.is_users and raw_state.is_only_slots(cls)
        self.is_readable = raw_state.is_readable(cls) or is_only_slots
        self.fields = raw_state.fields(cls)
        self.settings = () if self.is_readable else native_settings.names(cls)
        """The names of the attributes that can be assigned in C."""
        self.hashes = kept_hashes.names(cls, users)
        """The names of the attributes that may keep a hash."""
        importable = (vars(each) for each in written if each.__module__ != "__main__")
        dicts = (name for each in importable for name, held in each.items() if type(held) is dict)
        self.class_dicts = tuple(name for name in dicts if not name.startswith("__"))
        """The names of an importable class's attributes that are dicts."""

        if any(each in users for each in with_hooks) or (users and is_registered):
            self.author = Author.USER
        else:
            self.author = Author.LIBRARY if with_hooks or not self.is_readable else Author.NOBODY

        if self.author is Author.NOBODY and instances.native_base(cls) is object:
            traps = {"__new__", "__getattr__", "__getattribute__"}
            if self.fields:  # Pickle sets slots by `setattr`, and the rest straight in `__dict__`.
                traps.add("__setattr__")
            is_trapped = any(traps & vars(each).keys() for each in users)
            suffices = not (is_trapped or _needs_arguments(cls))
        else:
            has_state = bool(cls.__dictoffset__ or self.fields)
            is_all_c = not (written or issubclass(cls, BaseException))
            suffices = not users and (is_registered or is_all_c or not has_state)
        self.pickle_suffices = suffices and not self.hashes
        """Whether plain pickle is known to lose nothing, and to run no code of the user's."""


def facts(cls: type, context: Context) -> ClassFacts:
    """A class's facts, which are worked out once in an operation."""
    key = ClassFacts, cls
    if key not in context.scratch:
        context.scratch[key] = ClassFacts(cls, context)
    found: ClassFacts = context.scratch[key]
    return found


def _needs_arguments(cls: type) -> bool:
    """Whether a class's `__new__` would refuse pickle's call."""
    function: Any = cls.__new__
    code = getattr(function, "__code__", None)
    return bool(code and code.co_argcount - len(function.__defaults__ or ()) > 1)


class OwnPickle(NamedTuple):
    """What an object's own hooks give."""

    make: Callable[..., Any]
    args: tuple[Any, ...]
    content: Content

    @classmethod
    def of(cls, obj: Any, author: Author) -> "OwnPickle":
        """Run the hooks, and undo what they do to `obj`, as after `state = self.__dict__`.

        A library's lazy loading is not undone: Pillow reads an image, and closes its file.
        """
        named = instances.attributes(obj)
        before = dict(dict.items(named or {}))
        try:
            make, args, content = instances.take_apart(obj)
            if named is not None and content.state is named and named is not obj:
                content = content._replace(state=dict(named))
            elif named and author is Author.LIBRARY and _has_loaded(before, named):
                before = dict(named)
            return cls(make, args, content)
        finally:
            if named is not None and list(map(id, named.values())) != [*map(id, before.values())]:
                dict.clear(named)
                dict.update(named, before)

    def makes_new(self, cls: type) -> bool:
        """Whether the pickle makes an instance of `cls`, and calls no function of the class."""
        return self.make is cls or any(self.make is vars(copyreg)[name] for name in _CONSTRUCTORS)

    def differences(self, attributes: dict[str, Any]) -> tuple[set[str], set[str]]:
        """Return the attributes that the pickle leaves out or blanks, and those that it alters."""
        state = self.content.state
        by_name: dict[Any, Any] = {}
        halves = state if type(state) is tuple else [state]  # A pair has attributes and slots.
        for half in halves:
            if isinstance(half, dict):
                by_name |= half
        left_out: set[str] = set()
        altered: set[str] = set()
        held = None
        for name, value in attributes.items():
            given = by_name.get(name, _ABSENT)
            if given is _ABSENT:
                held = held or self._held()
                if type(value) in ATOMS or id(value) not in held:
                    left_out.add(name)
            elif given is not value:
                (left_out if type(given) in ATOMS and not given else altered).add(name)
        return left_out, altered

    def extra_state(self, attributes: dict[str, Any]) -> Any:
        """The part of the pickled state that is not simply attributes."""
        state = self.content.state
        if isinstance(state, dict):
            state = {k: v for k, v in state.items() if attributes.get(k, _ABSENT) is not v}
        elif type(state) in (tuple, list):
            known = set(map(id, attributes.values()))
            state = [None if id(each) in known else each for each in state]
        return state, self.content.items, self.content.pairs

    def _held(self) -> set[int]:
        """The ids of what is near the top of the pickle."""
        level: list[Any] = [self.args, *self.content[:3]]
        found = set(map(id, level))
        for _ in range(2):
            small = (each for each in level if type(each) in _PLAIN_CONTAINERS and len(each) < 999)
            level = [x for each in small for x in (each.values() if type(each) is dict else each)]
            found.update(map(id, level))
        return found


def _has_loaded(before: dict[str, Any], after: dict[str, Any]) -> bool:
    return any(old is None and after.get(name) is not None for name, old in before.items())


def may_be_handle(name: str, value: Any, is_users: bool) -> bool:
    """Whether an attribute may be a number that means something only in this process.

    Such are descriptors, addresses and cached hashes. It is asked only of a class that has hooks.
    """
    if not isinstance(value, int) or isinstance(value, bool) or value == 0:
        return False
    is_suspect = abs(value) >= _LOWEST_ADDRESS or _LIBRARYS_HANDLE.search(str(name))
    return bool(_HANDLE.search(str(name)) or (is_suspect and not is_users))


def is_blank(value: Any) -> bool:
    """Whether a value is one that hooks put in place of what they leave out."""
    return (type(value) in ATOMS or type(value) in _PLAIN_CONTAINERS) and not value


def is_same(one: Any, other: Any) -> bool:
    """Whether two values are certainly alike. It runs no `__eq__` but those of plain data."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is dict:
        return is_same(list(one.items()), list(other.items()))
    if type(one) in (list, tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    return type(one) in ATOMS and bool(one == other)
