"""Pickle the result of `msgspec.field`, which a class body may hold."""

import functools
from typing import Any

import msgspec

from kcoral_jupyter.values.codec import ImmutableCodec, Reduction
from kcoral_jupyter.values.context import Context


class StructFieldCodec(ImmutableCodec):
    """Codec for msgspec's `Field`."""

    def reduce(self, obj: Any, context: Context) -> Reduction:
        options = {name: getattr(obj, name) for name in ("default", "default_factory", "name")}
        return Reduction(functools.partial(msgspec.field, **options), ())
