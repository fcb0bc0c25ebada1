"""A copy of a value as bytes, which neither side keeps track of.

It can be made on any thread, and uses nothing that a running cell does.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.link.transfer import Payload
from kcoral_jupyter.values import diagnose
from kcoral_jupyter.values.codec import Immovable
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.pickling import ObjectPickler, Unpickler
from kcoral_jupyter.values.registry import CONTAINERS

_ATTEMPTS = 5


class Copy(Payload):
    """A pickled value. The objects in `shared`, which both sides have by number, are not copied."""

    is_worth_caching = False

    def __init__(self, value: Any, context: Context, shared: Mapping[int, Any]) -> None:
        self.has_containers = any(type(each) in CONTAINERS for each in shared.values())
        self._numbers = {id(obj): number for number, obj in shared.items()}
        self.data = self._pickle(value, context.apart())
        self.size = len(self.data)

    def number(self, obj: object, *, insist: bool = False) -> int | None:
        return self._numbers.get(id(obj))

    def pieces(self) -> Iterator[Buffer]:
        yield self.data

    def _pickle(self, value: Any, context: Context, attempts: int = _ATTEMPTS) -> bytes:
        try:
            return ObjectPickler(context, self).dumps(value)
        except Exception as error:
            if isinstance(error, RuntimeError) and attempts:  # A thread has changed a dict's size.
                return self._pickle(value, context, attempts - 1)
            raise Immovable(diagnose.explain(value, error, context).text) from None


def load(data: Buffer, context: Context, shared: Mapping[int, Any]) -> Any:
    """The value in the `data` of a `Copy`."""
    return Unpickler(data, (), context.apart(), shared.__getitem__).load()
