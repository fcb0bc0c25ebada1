"""The state of the user's own modules: how often each has run, and changes in place to its data.

Only small data is watched, since it is pickled at every turn. See also `own_attributes`.
"""

import contextlib
from types import ModuleType

from kcoral_jupyter.namespace import own_attributes
from kcoral_jupyter.namespace.process_state.libraries import Values
from kcoral_jupyter.values import instances, pickling
from kcoral_jupyter.values.context import Context

RUNS = "__runs__"
_LIMIT = 64 << 10


class _DataOnly:
    """A numbering that refuses the notebook's functions and classes, which must not be copied."""

    has_containers = False

    def number(self, obj: object, *, insist: bool = False) -> None:
        if insist and callable(obj):
            raise pickling.TooLarge


def dumps(value: object, context: Context) -> bytes:
    """The pickle of some data. Raises `TooLarge` unless it is small, and only data."""
    return pickling.ObjectPickler(context, _DataOnly()).dumps(value, limit=_LIMIT)


def read(module: ModuleType, context: Context) -> Values:
    """Each attribute that is mutable data, pickled."""
    pickler = pickling.ObjectPickler(context, _DataOnly())
    found = {}
    for name, value in own_attributes.attributes(module):
        if not own_attributes.is_mutable_data(value):
            continue
        with contextlib.suppress(Exception, pickling.TooLarge):
            codec = pickler.codecs[type(value)]
            if not (codec.bulky or codec.reference(value, context)):
                found[name] = pickler.dumps(value, limit=_LIMIT)
    return found


def write(module: ModuleType, context: Context, values: Values) -> None:
    """Update a module's data in place."""
    current = dict(own_attributes.attributes(module))
    for name, data in values.items():
        if name in current:
            old = current[name]
            new = pickling.Unpickler(data, (), context).load()
            if type(old) is type(new) and old is not new:
                instances.update_in_place(old, new)
