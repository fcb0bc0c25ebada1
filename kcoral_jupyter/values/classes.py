"""Pickle classes that cannot be imported, such as the notebook's own.

A class is made empty and then given the sender's attributes, so no code of the user's runs twice.
Methods that Python generated have no source, and are generated again by the receiver's Python.
A class that a library had a hand in is made by `class_replay`, and given only what was set since.
"""

import collections
import contextlib
import dataclasses
import enum
import inspect
import types
import typing
from typing import Any

from kcoral_jupyter.values import (
    annotations,
    class_replay,
    class_statements,
    library,
    pytrees,
    virtual_subclasses,
)
from kcoral_jupyter.values.bytecode import PYTHON
from kcoral_jupyter.values.class_statements import Statement, is_dunder, statements
from kcoral_jupyter.values.codec import ATOMS, ImmutableCodec, Reduction
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.functions import DefinitionCodec

_BUILTIN = {cls: name for name, cls in vars(types).items() if isinstance(cls, type)}
_AT_CREATION = ("__module__", "__slots__", "__orig_bases__")
_BOOKKEEPING = {
    *_AT_CREATION, "__slotnames__", "_abc_impl", "__dataclass_fields__", "__dataclass_params__",
    *class_replay.OF_THIS_PYTHON,
}  # fmt: skip
_FROM_NAMEDTUPLE = {
    "__new__", "__repr__", "__getnewargs__", "__replace__", "_make", "_replace", "_asdict",
}  # fmt: skip
_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")


class Deleted:
    """Stands for an attribute that a class's statement made, and that has been deleted since."""


class ClassCodec(DefinitionCodec):
    """Codec for classes, including enums, dataclasses, named tuples and typed dicts."""

    def reference(self, obj: type, context: Context) -> Reduction | None:
        if obj is enum.EnumMeta:  # Its newer name is unknown to Python 3.10.
            return Reduction(library.resolve, ("enum", "EnumMeta"))
        if obj.__module__ == "annotationlib" and obj is typing.ForwardRef:  # Likewise before 3.14.
            return Reduction(library.resolve, ("typing", "ForwardRef"))
        if found := super().reference(obj, context):
            return found
        if type(obj) is type and obj in _BUILTIN:
            return Reduction(library.resolve, ("types", _BUILTIN[obj]))
        return None

    def parts(self, obj: type, context: Context) -> list[Any]:
        fields = vars(obj).get("__dataclass_fields__", {}).values()
        found = [type(obj), *obj.__bases__, *(field.default_factory for field in fields)]
        found += virtual_subclasses.registered(obj)
        found += _attributes_to_send(obj, context).values()
        found += (value for member in _member_fields(obj).values() for value in member.values())
        found += (value for each in _registrations(obj, context) for value in each.args)
        if statement := statements.get(obj):
            found += class_replay.parts(statement, obj, context)
        return found

    def code(self, obj: type, context: Context) -> types.CodeType | None:
        statement = statements.get(obj)
        return class_replay.annotations_as_code(statement) if statement else None

    def reduce(self, obj: Any, context: Context) -> Reduction:
        if obj in class_statements.unrecorded:
            context.warnings.append(
                f"The class `{obj.__name__}` was defined before %load_ext kcoral_jupyter, so its "
                "library may set it up wrongly on the worker. Run the cell that defines it again."
            )
        statement = statements.get(obj)
        is_replayed = statement and "__dataclass_fields__" in statement.baseline
        recipe = None if is_replayed else _dataclass_recipe(obj, context)
        registered = virtual_subclasses.registered(obj)
        state = _attributes_to_send(obj, context), recipe, registered, _member_fields(obj)
        make = class_replay.reduce(statement, obj, context) if statement else _bare(obj, context)
        if key := context.set_up_keys.get(id(obj)):
            make = Reduction(library.find_fixture, (context, key))
        extras = class_statements.ranks.get(obj), _registrations(obj, context)
        return make._replace(fill=_fill_and_register, state=(state, *extras))

    def update_in_place(self, old: type, new: type) -> bool:
        if old.__bases__ != new.__bases__ or type(old) is not type(new):
            return False
        old.__name__ = new.__name__
        old.__qualname__ = new.__qualname__
        return True


class EnumMemberCodec(ImmutableCodec):
    """Codec for the members of an enum."""

    def parts(self, obj: enum.Enum, context: Context) -> list[Any]:
        return [type(obj)]

    def reduce(self, obj: enum.Enum, context: Context) -> Reduction:
        if obj.name in _members(type(obj)):
            return Reduction(getattr, (type(obj), obj.name))
        return Reduction(type(obj), (obj.value,))


class NewTypeCodec(DefinitionCodec):
    """Codec for `typing.NewType`, which pickle can only send by name."""

    def reduce(self, obj: Any, context: Context) -> Reduction:
        return Reduction(_make_alias, (obj.__name__, obj.__module__, obj.__supertype__))


def _make_alias(name: str, module: str, supertype: type) -> Any:
    alias = typing.cast(Any, typing.NewType)(name, supertype)
    alias.__module__ = module
    return alias


def _bare(cls: Any, context: Context) -> Reduction:
    """How to make a class that has only what cannot be added later."""
    where = cls.__name__, cls.__qualname__
    initial = {name: vars(cls)[name] for name in _AT_CREATION if name in vars(cls)}
    if isinstance(cls, enum.EnumMeta):
        initial |= {name: member.value for name, member in _members(cls).items()}
    elif _is_namedtuple(cls):
        args = *where, cls.__module__, cls._fields, cls.__new__.__defaults__
        return Reduction(_make_namedtuple, args)
    elif typing.is_typeddict(cls):
        return Reduction(_make_typeddict, (*where, cls.__module__))
    return Reduction(_make_class, (type(cls), *where, cls.__bases__, initial, context))


def _registrations(cls: type, context: Context) -> list[pytrees.Registration]:
    """The registrations of a class, less those that running its statement will make."""
    found = pytrees.registrations(cls, context)
    for base in virtual_subclasses.bases(cls):
        if context.is_users(base) or library.locate_definition(base):
            found.append(pytrees.Registration("abc", virtual_subclasses.register, (base,), {}))
    statement = statements.get(cls)
    return [each for each in found if not statement or each.package not in statement.registered]


def _is_namedtuple(cls: type) -> bool:
    return tuple in cls.__bases__ and "_field_defaults" in vars(cls)


def _members(cls: Any) -> dict[str, enum.Enum]:
    return dict(cls.__members__) if isinstance(cls, enum.EnumMeta) else {}


def _is_user_function(value: Any) -> bool:
    function = getattr(value, "__func__", value)
    if not isinstance(function, types.FunctionType):
        return False
    is_standard = function.__module__ in ("enum", "collections", "dataclasses", "typing")
    return not (is_standard or str(function.__module__).startswith("namedtuple_"))


def _is_generated(cls: Any, name: str, value: Any) -> bool:
    """Whether Python made this attribute of a class, and will make it again on the other side."""
    if isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
        return value.__objclass__ in (cls, object)  # From 3.15, classes share `__dict__`'s.
    if type(value).__name__ == "CField":  # Of a ctypes structure.
        return True
    if isinstance(cls, enum.EnumMeta):
        machinery = name.startswith("_") and name.endswith("_") and name != "__doc__"
        return name in _members(cls) or (machinery and not _is_user_function(value))
    if name == "__extra_items__":  # Of a TypedDict, from Python 3.15.
        return value is getattr(typing, "NoExtraItems", None)
    if _is_namedtuple(cls):
        return name in cls._fields or (name in _FROM_NAMEDTUPLE and not _is_user_function(value))
    if "__dataclass_fields__" in vars(cls) and isinstance(value, types.FunctionType):
        code = getattr(inspect.unwrap(value), "__code__", value.__code__)
        return code.co_filename == "<string>" or code.co_name == "_replace"
    return False


def _attributes(cls: type, statement: Statement | None) -> dict[str, Any]:
    """The attributes that making the class does not give it."""
    own = _set_since(cls, statement) if statement else vars(cls)
    names = (name for name in own if name not in _BOOKKEEPING)
    return {name: own[name] for name in names if not _is_generated(cls, name, own[name])}


def _set_since(cls: type, statement: Statement) -> dict[str, Any]:
    """What was set or deleted since the statement ran, less what libraries cache under `__x__`."""
    deleted = (name for name in statement.baseline if name not in vars(cls))
    return {
        name: value
        for name, value in (statement.changed(cls) | dict.fromkeys(deleted, Deleted)).items()
        if not is_dunder(name)
        or name in ("__doc__", *statement.body)
        or _is_user_function(value)
        or (type(value) in ATOMS and name not in statement.baseline)
    }


def _attributes_to_send(cls: type, context: Context) -> dict[str, Any]:
    attributes = annotations.adapt_class(cls, _attributes(cls, statements.get(cls)), context)
    is_lazy = type(attributes.get("__doc__")).__module__ == "dataclasses"  # From Python 3.15.
    if is_lazy and context.peer.python_minor != PYTHON:
        attributes["__doc__"] = cls.__doc__
    return attributes


def _member_fields(cls: type) -> dict[str, dict[str, Any]]:
    """What an enum's own `__init__` put on each member."""
    return {
        name: {k: v for k, v in vars(member).items() if not (k[0] == k[-1] == "_")}
        for name, member in _members(cls).items()
    }


def _dataclass_recipe(cls: Any, context: Context) -> Any:
    """A dataclass's options and fields, for `_remake_dataclass`. None for another class."""
    if "__dataclass_fields__" not in vars(cls):
        return None
    options = {name: getattr(cls.__dataclass_params__, name) for name in _DATACLASS_OPTIONS}
    has_docs = hasattr(dataclasses.Field, "doc") and context.peer.python_minor == PYTHON
    fields = []
    for field in cls.__dataclass_fields__.values():
        given = {name: getattr(field, name) for name in class_replay.FIELD_OPTIONS}
        given["metadata"] = {**field.metadata}
        if has_docs and field.doc:
            given["doc"] = field.doc
        fields.append((field.name, field.type, field._field_type.name, given))
    return options, fields


def _make_class(
    meta: type,
    name: str,
    qualname: str,
    bases: tuple[type, ...],
    initial: dict[str, Any],
    context: Context | None = None,
) -> Any:
    """Make an empty class. The saves of release 0.1.0 give no `context`."""
    body = {"__qualname__": qualname, **initial}
    return class_replay.create(meta, name, bases, body, {}, context)


def _make_namedtuple(name: str, qualname: str, module: str, fields: Any, defaults: Any) -> Any:
    factory: Any = collections.namedtuple
    cls = factory(name, fields, rename=True, defaults=defaults, module=module)
    cls.__qualname__ = qualname
    return cls


def _make_typeddict(name: str, qualname: str, module: str) -> Any:
    cls = typing.cast(Any, typing.TypedDict)(name, {})
    cls.__qualname__ = qualname
    cls.__module__ = module
    return cls


def _fill_and_register(cls: Any, state: Any) -> None:
    content, rank, registrations = state
    _fill(cls, content, statements.get(cls))
    pytrees.register(cls, registrations)
    if rank and cls not in class_statements.ranks:
        class_replay.take_rank(cls, rank)


def _fill(cls: Any, state: Any, statement: Statement | None = None) -> None:
    attributes, recipe, registered, member_fields = state
    _set_attributes(cls, attributes, statement)
    if recipe and list(vars(cls).get("__dataclass_fields__", [None])) != [f[0] for f in recipe[1]]:
        _remake_dataclass(cls, *recipe)
        _set_attributes(cls, attributes, statement)
    if _is_namedtuple(cls) and not _is_user_function(cls.__new__):
        annotations.copy_to_constructor(cls)
    for subclass in registered:
        cls.register(subclass)
    for name, fields in member_fields.items():
        vars(cls[name]).update(fields)


def _set_attributes(cls: type, attributes: dict[str, Any], statement: Statement | None) -> None:
    meta = class_replay.library_metaclass(type(cls), None)
    baseline = statement.baseline if statement else {}
    undone = {name: baseline.get(name, Deleted) for name in _attributes(cls, statement)}
    undone = {name: value for name, value in undone.items() if name not in attributes}
    for name, value in (undone | attributes).items():
        if value is Deleted:
            with contextlib.suppress(TypeError, AttributeError):  # Some, like `__doc__`, must stay.
                meta.__delattr__(cls, name)
        elif name not in vars(cls) or vars(cls)[name] is not value:
            meta.__setattr__(cls, name, value)


def _remake_dataclass(cls: Any, options: dict[str, bool], fields: list[Any]) -> None:
    """Apply `dataclass` to a rebuilt class.

    Inherited fields are declared again, since a base may not have been filled yet.
    """
    markers = {"_FIELD_CLASSVAR": typing.ClassVar, "_FIELD_INITVAR": dataclasses.InitVar}
    slots = {k: v for k, v in vars(cls).items() if isinstance(v, types.MemberDescriptorType)}
    has_slots = "__slots__" in vars(cls)
    cls.__annotations__ = {name: markers.get(role, hint) for name, hint, role, _ in fields}
    for name, _, _, field_options in fields:
        if has_slots and not field_options["init"]:
            field_options = _with_factory(field_options)
        setattr(cls, name, dataclasses.field(**field_options))
    cls.__doc__ = cls.__name__  # Spares `dataclass` from composing one.
    dataclasses.dataclass(cls, **options)
    for name, hint, _, field_options in fields:
        made = cls.__dataclass_fields__[name]
        made.type = hint
        made.default = field_options["default"]
        made.default_factory = field_options["default_factory"]
    for name, descriptor in slots.items():
        setattr(cls, name, descriptor)


def _with_factory(options: dict[str, Any]) -> dict[str, Any]:
    """Have `__init__` set a field's default, which a class with slots has no attribute for."""
    default = options["default"]
    if default is dataclasses.MISSING:
        return options
    return options | {"default": dataclasses.MISSING, "default_factory": lambda: default}
