"""The state of the user's own modules: how often each has run, and its small data.

Only what changed after a module ran travels, so `DEVICE = "cuda" if … else "cpu"` stays as each
side computed it, while `config.lr = 0.1` holds on both.
"""

import importlib
from types import ModuleType
from typing import Any

from kcoral_jupyter.namespace.library_settings import Values
from kcoral_jupyter.values import instances, pickling
from kcoral_jupyter.values.site import Site

RUNS = "__runs__"
_LIMIT = 64 << 10


class _DataOnly:
    """A register that refuses the notebook's functions and classes, which must not be copied."""

    has_containers = False

    def number(self, obj: object, *, insist: bool = False) -> None:
        if insist:
            raise pickling.TooLarge


def read(module: ModuleType, site: Site) -> Values:
    """Each attribute that is data, pickled."""
    packer, found = pickling.Packer(site, _DataOnly()), {}
    for name, value in list(vars(module).items()):
        if name.startswith("__") or callable(value) or isinstance(value, ModuleType):
            continue
        try:
            kind = packer.kinds[type(value)]
            if not (kind.bulky or kind.reference(value, site)):
                found[name] = packer.dumps(value, limit=_LIMIT)
        except (Exception, pickling.TooLarge):
            continue
    return found


def write(module: ModuleType, site: Site, values: Values) -> None:
    if RUNS in values:
        importlib.reload(module)
    for name, data in values.items():
        if name != RUNS:
            new = pickling.load(data, (), site)
            if not _update(vars(module).get(name), new):
                setattr(module, name, new)


def _update(old: Any, new: Any) -> bool:
    """In place where possible, since `from config import OPTIONS` makes an alias."""
    is_mutable = isinstance(old, dict | list | set) or hasattr(old, "__dict__")
    if type(old) is not type(new) or not is_mutable or hasattr(old, "_value_"):
        return False
    return old is new or instances.transplant(old, new)
