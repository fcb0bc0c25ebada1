"""Calls of `cache_clear`, which empty a function's cache on the other side too.

Each side has its own entries, as `lru_cache` gives no way to read them. Users clear a cache when
its entries have become wrong, and then the other side's are wrong too.
"""

import contextlib
import functools
import sys
import uuid
from typing import Any

from kcoral_jupyter.namespace.analysis.bytecode import CodeUsage

calls: dict[str, str] = {}
"""For each call, as `load.cache_clear`, a mark that is new whenever a cell may have made it."""


def note(usage: CodeUsage) -> None:
    """After some code has run, record the calls that it spells out."""
    for chain in usage.chains:
        if chain[-1] == "cache_clear":
            calls[".".join(chain)] = uuid.uuid4().hex


def write(_: Any, values: dict[str, Any]) -> None:
    calls.update(values)
    for call in values:
        with contextlib.suppress(AttributeError):  # Then this side has no such cache.
            clear: Any = functools.reduce(getattr, call.split("."), sys.modules["__main__"])
            clear()
