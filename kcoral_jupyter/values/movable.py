"""Tell whether a value could be sent, without pickling it."""

from types import FunctionType
from typing import Any

from kcoral_jupyter.values import hooks, standard
from kcoral_jupyter.values.codec import ATOMS, Immovable
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.instances import Content
from kcoral_jupyter.values.registry import CONTAINERS, Codecs

_TRANSPARENT = {*CONTAINERS, tuple, frozenset, Content}


def obstacle(value: Any, context: Context) -> str:
    """What keeps a value in this process, in words such as "is a thread lock", or else ""."""
    if type(value) in ATOMS:
        return ""
    codecs, movable = context.scratch.setdefault(obstacle, (Codecs(), {}))
    seen = {id(context): context, id(context.namespace): context.namespace}
    pending = [value]
    while pending:
        obj = pending.pop()
        if id(obj) in seen or id(obj) in movable:
            continue
        seen[id(obj)] = obj
        verb = "is" if obj is value else "holds"
        try:
            pending += (each for each in _parts(obj, codecs, context) if type(each) not in ATOMS)
        except Immovable as why:
            return f"{verb} {why}"
        except Exception:
            return f"{verb} a {type(obj).__qualname__}, which cannot be pickled"
    movable.update(seen)
    return ""


def _parts(obj: Any, codecs: Codecs, context: Context) -> Any:
    """What a pickle of `obj` would hold. Raises if there can be no such pickle."""
    cls = type(obj)
    if cls in _TRANSPARENT:
        return obj if cls is Content else standard.contents(obj)
    codec = codecs[cls]
    if codec.bulky or issubclass(cls, type) or codec.reference(obj, context):
        return ()
    if cls is FunctionType:
        return codec.parts(obj, context)
    if codec.is_ordinary(obj):
        if codec.skips_library_hooks:
            return codec.parts(obj, context)
        is_left_to_hooks = hooks.facts(cls, context).author is hooks.Author.USER
        if is_left_to_hooks or codec.optional_attributes:
            return ()
    reduction = codec.reduce(obj, context)
    return reduction.args, reduction.state
