"""What this release can do that the first could not, and how to refuse what the other end lacks.

All releases speak protocol 1, so that a program can reach any server, and a notebook can be told
to upgrade. Each end lists its features as it connects, and sends nothing that the other lacks.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from msgspec import Struct, structs

from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.version import __version__

FIRST_VERSION = "0.1.0"
"""The release that names neither its version nor any feature."""

DEVICE_RETURN = "device-return"
"""Tensors go back to their device. Pickles may name `tensors._fill_on_device`."""
DEVICE_ARRAYS = "device-arrays"
"""Pickles may name the functions of `device_arrays`."""
LAZY_ANNOTATIONS = "lazy-annotations"
"""A function or class may come with an `__annotate__` in place of its annotations."""
COPIES = "copies"
"""The server's copy of a project is a cache, plus results. No notebook works without this."""
WHOLE_STATE = "whole-state"
"""Objects come with the state that their pickles leave out, and classes with their statements."""
SETTINGS = "settings"
"""The process state has environment variables, loggers, warning filters and assignments."""
LATE_INPUT = "late-input"
"""A client that attaches during a cell answers that cell's `input()`."""
LAZY_VALUES = "lazy-values"
"""A delta may leave values unchecked, or ask for a part. Pickles may name `_make_small`."""
FORWARDING = "forwarding"
"""The worker connects the streams of `tunnel` to its own ports."""
LIBRARIES = "libraries"
"""A program may upload a TVM-FFI library."""
FOLLOWS_PACKAGES = "follows-packages"
"""Listed only by a worker in a private environment, which installs from the notebook's catalog."""

FEATURES = [
    DEVICE_RETURN, DEVICE_ARRAYS, LAZY_ANNOTATIONS, COPIES, WHOLE_STATE, SETTINGS, LATE_INPUT,
    "SetPriority", "Run.environment", "Run.set_up", "Run.both", "Save", "KeepBackups", "Recover",
    "DropRestored", LAZY_VALUES, "Run.is_look", "Install", "InstallProgress", "Join.catalog",
    "Run.catalog", "Run.background", "Run.failures", "Run.ranks", "Detach", "Listen", "Peek",
    FORWARDING, LIBRARIES, "Hello.memory", "Hello.capability", "Reserve.terms.memory",
    "Reserve.terms.capability", "Vet.terms.memory", "Vet.terms.capability", "Hello.detached",
    "Prioritise", "ListUsage", "ReadJob",
]  # fmt: skip
"""A new message is listed by its tag, and a new option as `Tag.field`. Other entries are words."""

_UNKNOWN = re.compile(r"(?:unknown field `|Invalid (?:enum )?value ')(\w{1,64})")


class Unsupported(KCoralError):
    """The other end runs a release that lacks something that was asked of it."""


class Peer(NamedTuple):
    """The other end of a connection. `role` is what messages call it, such as "server"."""

    role: str
    version: str
    features: Collection[str]

    def check(self, message: Struct) -> None:
        """Raise `Unsupported` if `message` is of a kind, or sets an option, that the peer lacks."""
        if name := self.lacking(message):
            raise Unsupported(self.lacks(f"`{name}`"))

    def lacking(self, message: Struct) -> str:
        """The first feature that `message` uses and the peer lacks, or ""."""
        lacking = [name for name in FEATURES if name not in self.features]
        used = _used(message, _tag(message) or type(message).__name__) if lacking else ()
        return next((name for name in used if name in lacking), "")

    def lacks(self, what: str) -> str:
        """The line that tells the user so."""
        return (
            f"The {self.role} has kcoral-jupyter {self.version}, which lacks {what}. "
            f"Upgrade it to {__version__}, as here."
        )


def release_mismatch(notebook: str, server: str) -> str:
    """Why a notebook and a server of these releases cannot work together."""
    return (
        f"The notebook has kcoral-jupyter {notebook}, and the server has {server}. Upgrade the "
        "older one, with `pip install .` in a clone of the newer, and start it again."
    )


def unknown_name(decoding_error: object) -> str:
    """The tag, field or choice that msgspec did not know, or "" if it failed for another reason."""
    found = _UNKNOWN.search(str(decoding_error))
    return found[1] if found else ""


def refusal(name: str, sender: Peer) -> str:
    """The answer to a message that used `name`, which this end does not know."""
    theirs = sender.version or "a later release"
    return (
        f"The {sender.role} has kcoral-jupyter {theirs} and used `{name}`, which the other end "
        f"lacks. Upgrade that from {__version__}."
    )


def _tag(message: Struct) -> str:
    return str(message.__struct_config__.tag or "")


def _used(message: Struct, path: str) -> Iterator[str]:
    """The message's own name, and those of the fields that are not at their defaults."""
    yield path
    for field in structs.fields(message):
        value = getattr(message, field.name)
        default = field.default_factory() if callable(field.default_factory) else field.default
        if isinstance(value, Struct):
            yield from _used(value, _tag(value) or f"{path}.{field.encode_name}")
        elif value != default:
            yield f"{path}.{field.encode_name}"
