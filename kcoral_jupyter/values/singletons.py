"""The floats and strings that are compared by identity: `{np.nan: 0}[x]` finds only that object."""

import pickle
import struct
import sys
from collections.abc import Iterable
from typing import Any

from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.values import library

_PLACES = {-1: ("numpy", "nan"), -2: ("math", "nan"), -3: ("argparse", "SUPPRESS")}
"""By the persistent id that stands for each in a pickle."""
_SUPPRESS = "==SUPPRESS=="
_AS_PICKLED = pickle.BINFLOAT + struct.pack(">d", float("nan")), _SUPPRESS.encode()


def may_be_in(pieces: Iterable[Buffer]) -> bool:
    """Whether a pickle may have one. Only then is it made again, on pickle's slow path."""
    return any(type(piece) is bytes and each in piece for piece in pieces for each in _AS_PICKLED)


def number(value: float | str) -> int | None:
    """Return a value's persistent id, or None if the value is no singleton."""
    if value != value or value == _SUPPRESS:  # Only a NaN differs from itself.
        for key, (module, name) in _PLACES.items():
            if getattr(sys.modules.get(module), name, None) is value:
                return key
    return None


def find(key: int) -> Any:
    return library.resolve(*_PLACES[key])
