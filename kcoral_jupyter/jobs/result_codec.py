"""What a program returns, as JSON and blobs. Nothing is pickled.

Scalars and lists stand for themselves. Every JSON object has one key, which says what it holds.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kcoral_jupyter import accelerator
from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.jobs.instructions import JsonWithBlobs
from kcoral_jupyter.jobs.returned import ReturnedFile, ReturnedFolder
from kcoral_jupyter.jobs.tensors import Tensor
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.link.packets import Buffer


class ResultEncoder:
    """Collects the values that a program returns, and copies each as it is added.

    `need_device` is called before a device is read.
    """

    def __init__(self, need_device: Callable[[], None]) -> None:
        self._need_device = need_device
        self._entries: list[str] = []
        self._blobs: list[Buffer] = []

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, key: str, value: object) -> None:
        before = len(self._blobs)
        try:
            self._entries.append(json.dumps([key, self._encoded(value, key)]))
        except BaseException:
            del self._blobs[before:]
            raise

    def take(self) -> JsonWithBlobs:
        """The results that were added since the last call, as a payload."""
        payload = JsonWithBlobs(f"[{','.join(self._entries)}]", self._blobs)
        self._entries = []
        self._blobs = []
        return payload

    def _encoded(self, value: Any, where: str) -> Any:
        """A value as JSON. `where` is its place in the result, for error messages."""
        match value:
            case float() if not math.isfinite(value):
                raise ValueError(f"{where} is {value}. Only a tensor may hold a non-finite number.")
            case None | int() | float() | str():
                return value
            case list() | tuple():
                return [self._encoded(each, f"{where}[{i}]") for i, each in enumerate(value)]
            case dict():
                if not all(isinstance(key, str) for key in value):
                    raise TypeError(f"{where} is a dict, which must have string keys.")
                return {"dict": {k: self._encoded(v, f"{where}[{k!r}]") for k, v in value.items()}}
            case bytes() | bytearray() | memoryview():
                return {"bytes": self._add_blob(bytes(value))}
            case ReturnedFile():
                return {"file": self._add_blob(value.read_bytes())}
            case ReturnedFolder(files, directories):
                return {"folder": self._encoded([dict(files), directories], where)}
            case _ if accelerator.is_tensor(value) or isinstance(value, np.ndarray):
                if accelerator.is_tensor(value) and not value.is_cpu:
                    self._need_device()
                dtype, shape, data = Tensor.of(value)
                return {"tensor": [dtype, shape, self._add_blob(data)]}
        raise TypeError(
            f"{where} is of type {type(value).__name__}. Return numbers, strings, bytes and "
            "tensors, or lists and dicts of them. For a NumPy scalar, return its `.item()`."
        )

    def _add_blob(self, data: Buffer) -> int:
        self._blobs.append(data)
        return len(self._blobs) - 1


def decode(reader: Reader) -> dict[str, Any]:
    """Read the results that a `ResultEncoder` wrote, by key."""

    def decoded(node: Any) -> Any:
        match node:
            case list():
                return list(map(decoded, node))
            case {"dict": dict(items)}:
                return {key: decoded(each) for key, each in items.items()}
            case {"bytes": blob}:
                return bytes(blobs[blob])
            case {"file": blob}:
                return ReturnedFile(bytes(blobs[blob]))
            case {"folder": [files, directories]}:
                return ReturnedFolder(decoded(files), tuple(directories))
            case {"tensor": [dtype, shape, blob]}:
                array = Tensor(dtype, shape, blobs[blob]).as_numpy().copy()  # It owns its data.
                blobs[blob] = bytearray()
                return array
            case dict():
                raise ValueError(f"there is no kind of value called {list(node)}")
        return node

    try:
        entries, blobs = JsonWithBlobs.read(reader)
        return {key: decoded(node) for key, node in entries}
    except (ValueError, TypeError, LookupError) as error:
        raise ProtocolError(f"A program's results were malformed: {error}") from None
