"""A mirror: a hidden name that holds what a cell has assigned in a module.

After `config.lr = 0.1` or `torch.backends.cudnn.benchmark = True`, no variable has changed, and a
module travels only as its name. So the assigned value is also bound in the namespace, under a name
that no code can spell. It then travels as any variable does, with its identity, and the receiver
makes the same assignment.

This module has the names and the places that they stand for. In `process_state`, `user_modules`
finds the assignments in the user's modules, which are small enough to scan. `assignments` finds
those in libraries, where only the cell's code can say where to look.

Saves hold the names, in two spellings:

    _attribute config:Config.lr                  in one of the user's modules
    _setting torch.backends.cudnn:.benchmark     in a library
"""

import ast
import functools
import re
import sys
from types import ModuleType
from typing import Any, NamedTuple

ATTRIBUTE = "_attribute "
SETTING = "_setting "
_STEP = re.compile(r"""\.\w+|\[(?:'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|-?\d+)\]""")


class Deleted:
    """The value, as a class, of an attribute or item that a cell has deleted."""


def is_attribute(name: str) -> bool:
    """Whether a name mirrors an attribute of one of the user's modules."""
    return name.startswith(ATTRIBUTE)


def is_setting(name: object) -> bool:
    """Whether a name mirrors an assignment into a library."""
    return isinstance(name, str) and name.startswith(SETTING)


def is_mirror(name: str) -> bool:
    return name.startswith((ATTRIBUTE, SETTING))


class Place(NamedTuple):
    """A module, and the steps from the module to an attribute or item: `(".options", "['x']")`."""

    module: str
    steps: tuple[str, ...]

    @classmethod
    @functools.cache
    def of(cls, mirror: str) -> "Place":
        module, _, path = mirror.partition(" ")[2].partition(":")
        if is_attribute(mirror):
            return cls(module, tuple(f".{name}" for name in path.split(".", 1)))
        return cls(module, tuple(_STEP.findall(path)))

    @property
    def setting(self) -> str:
        """The name that mirrors this place in a library."""
        return f"{SETTING}{self.module}:{''.join(self.steps)}"

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def __str__(self) -> str:
        return self.module + "".join(self.steps)

    def read(self) -> Any:
        """Return the value here, or `Deleted` if there is none."""
        try:
            owner = self._owner()
            if isinstance(owner, type | ModuleType) and self.steps[-1][1:] in vars(owner):
                return vars(owner)[self.steps[-1][1:]]  # A `classmethod` itself, and not bound.
            return follow(owner, self.steps[-1])
        except Exception:
            return Deleted

    def write(self, value: Any) -> None:
        owner = self._owner()
        last = self.steps[-1]
        if last.startswith(".") and value is Deleted:
            delattr(owner, last[1:])
        elif last.startswith("."):
            setattr(owner, last[1:], value)
        elif value is Deleted:
            del owner[ast.literal_eval(last[1:-1])]
        else:
            owner[ast.literal_eval(last[1:-1])] = value

    def _owner(self) -> Any:
        return functools.reduce(follow, self.steps[:-1], sys.modules[self.module])


def follow(obj: Any, step: str) -> Any:
    """Return the attribute or item of `obj` that one step names."""
    if step.startswith("."):
        return getattr(obj, step[1:])
    key = ast.literal_eval(step[1:-1])
    if isinstance(obj, dict) and key not in obj:  # Looking would add the key to a `defaultdict`.
        raise KeyError(key)
    return obj[key]
