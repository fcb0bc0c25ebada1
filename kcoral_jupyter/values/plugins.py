"""Find the codecs and settings that other packages declare as entry points."""

import functools
from collections.abc import Callable
from importlib import metadata
from typing import Any

from kcoral_jupyter.values.codec import Codec, Reduction
from kcoral_jupyter.values.context import Context


@functools.cache
def _installed() -> metadata.EntryPoints:
    """Read all entry points, and import none. That takes milliseconds, so it is done once."""
    return metadata.EntryPoints(e for each in metadata.distributions() for e in each.entry_points)


@functools.cache
def find(kind: str) -> dict[str, metadata.EntryPoint]:
    """The entry points in the group `kcoral_jupyter.KIND`, by name."""
    return {each.name: each for each in _installed().select(group=f"kcoral_jupyter.{kind}")}


def codec(type_name: str) -> Codec | None:
    """The codec that a package has declared for a type, if any."""
    entry = find("codecs").get(type_name)
    return _PluginCodec(entry.load) if entry else None


class _PluginCodec(Codec):
    """Codec for a package's function, which gives the fields of a `Reduction`.

    It is loaded as late as can be, so that a broken one fails only the values that need it.
    """

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load = load

    def reduce(self, obj: Any, context: Context) -> Reduction:
        return Reduction(*self._load()(obj))
