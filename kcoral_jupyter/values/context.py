"""What pickling and unpickling need to know about the two sides."""

import copy
import os
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.values.path_map import PathMap

_INSTALLED = {"site-packages", "dist-packages"}


class LeftBehind(NamedTuple):
    """An attribute that did not come with its object. The reason follows its name."""

    owner: object
    attribute: str
    reason: str


@dataclass(eq=False)
class Context:
    """One side's namespace and settings, and what it knows of the other side, its peer.

    In a pickle it stands for the context of whichever side does the unpickling.
    """

    namespace: dict[str, Any]
    peer: Environment
    folder: Path | None = None
    fixtures: dict[str, object] = field(default_factory=dict)
    """Objects of which each side has its own, such as the shell."""
    cell_numbers: dict[str, int] = field(default_factory=dict)
    """The prompt number for each cell's file name, as tracebacks show it."""
    keep_devices: bool = False
    """Whether what was on a device arrives on one, as it does on the worker."""
    warnings: list[str] = field(default_factory=list)
    path_map: PathMap = field(default_factory=PathMap)
    mounts: tuple[str, ...] = ()
    """Folders besides `folder` that both sides have."""
    cwd: str = "/"
    """The working directory, as it last was when it existed."""
    arrived: list[bytes] | None = None
    """If a list, the first small pickles that arrive, as an object in C may hide a path in one."""

    is_restoring: bool = False
    """Whether what arrives is from a save, and so has no original left."""
    runs_every_cell: bool = False
    """Whether this is the proxy kernel's worker, which takes turns with no one."""
    own_device: str = ""
    """In one of a cell's ranks, the device that takes the place of all others of its type."""

    def __post_init__(self) -> None:
        self.scratch: dict[object, Any] = {}
        """Look-ups that hold only until user code next runs."""
        self.set_up_keys: dict[int, str] = {}
        """By id, the keys of the `fixtures` that a `--both` cell has made."""
        self.reassigned: set[tuple[str, str]] = set()
        """The places in libraries that cells have assigned to, which name something else there."""
        self.unsavable: dict[str, str] = {}
        """While a session is saved, the secrets that no pickle may hold, by name."""
        self.left_behind: list[LeftBehind] = []
        """What did not come with the objects that have arrived, until the user is told."""
        self.unviewable: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """By id, memory that NumPy cannot view on the peer: on a device, or of another dtype."""
        self.owning_arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """By id, the arrays that have travelled with their memory, which only a tensor may hold."""
        self.stand_ins: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """By id, the NumPy arrays that stand in for the peer's tensors or device arrays."""

    @property
    def peer_has_torch(self) -> bool:
        return "torch" in self.peer.packages

    def apart(self) -> "Context":
        """Return a context for the same peer, whose look-ups and warnings are its own."""
        other = copy.copy(self)
        other.scratch = {}
        other.warnings = []
        other.arrived = None
        return other

    def for_peer(self, peer: Environment) -> "Context":
        """Return a context for a second peer, which has the same paths as this side."""
        other = self.apart()
        other.peer = peer
        other.path_map = PathMap()
        other.set_up_keys = dict(self.set_up_keys)
        other.unviewable = self.unviewable.copy()
        other.stand_ins = self.stand_ins.copy()
        other.forget_stand_ins()
        return other

    def take_warnings(self) -> list[str]:
        """Return the warnings so far, each once, and clear them."""
        warnings = list(dict.fromkeys(self.warnings))
        self.warnings = []
        return warnings

    def secret_in(self, pieces: Iterable[Any]) -> str:
        """The name of an `unsavable` secret that one of these pickles holds, or else ""."""
        data = [bytes(piece) for piece in pieces] if self.unsavable else []
        held = (k for k, v in self.unsavable.items() if any(os.fsencode(v) in d for d in data))
        return next(held, "")

    def forget_stand_ins(self) -> None:
        """Treat stand-ins as plain arrays from now on, since the peer has gone."""
        self.stand_ins.clear()
        for address, memory in list(self.unviewable.items()):
            if hasattr(memory, "__array_interface__"):
                del self.unviewable[address]

    def is_users(self, definition: object) -> bool:
        """Whether a class or function is from the notebook, or from one of the user's modules."""
        home = getattr(definition, "__module__", None)
        return home == "__main__" or (type(home) is str and self.is_own(sys.modules.get(home)))

    def is_own(self, module: object) -> bool:
        """Whether a module is the user's, from the project, and not a library."""
        file = getattr(module, "__dict__", {}).get("__file__")
        if self.folder is None or not isinstance(file, str):
            return False
        inside = file.removeprefix(os.path.join(self.folder, ""))
        if inside == file or not _INSTALLED.isdisjoint(inside.split(os.sep)):
            return False
        if file.startswith(sys.base_prefix) and Path(sys.base_prefix).is_relative_to(self.folder):
            return False
        return not getattr(module, "__name__", "").startswith(("kcoral_jupyter", "kcoral_server"))
