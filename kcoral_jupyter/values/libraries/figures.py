"""Pickle matplotlib's figures, and the callbacks that are connected to them."""

import importlib
import itertools
from typing import Any

from kcoral_jupyter.values import instances
from kcoral_jupyter.values.codec import Codec, Identity, Reduction
from kcoral_jupyter.values.context import Context


class FigureCodec(Codec):
    """Codec for `matplotlib.figure.Figure`."""

    identity = Identity.ALWAYS
    is_seen_when_made = True

    def reduce(self, obj: Any, context: Context) -> Reduction:
        return super().reduce(obj, context)._replace(fill=_fill)


def _fill(figure: Any, content: instances.Content) -> None:
    """Refill a figure, and load the inline backend.

    A figure shows as a picture only once the backend is loaded, which making one would do.
    """
    instances.refill(figure, content)
    backend = dict.get(importlib.import_module("matplotlib").rcParams, "backend")
    if "inline" in str(backend):
        importlib.import_module("matplotlib_inline.backend_inline")


class CallbacksCodec(Codec):
    """Codec for a `CallbackRegistry`.

    Its own pickle drops the user's callbacks. It also takes a number from a counter each time, so
    that a figure would always seem to have changed.
    """

    def parts(self, obj: Any, context: Context) -> list[Any]:
        return list(_users_callbacks(obj, context).values())

    def reduce(self, obj: Any, context: Context) -> Reduction:
        reduction = super().reduce(obj, context)
        state = reduction.state.state
        if type(state["_cid_gen"]) is int:
            obj._cid_gen = itertools.count(state["_cid_gen"])
        for (signal, number), callback in _users_callbacks(obj, context).items():
            state["callbacks"][signal][number] = callback
        return reduction


def _users_callbacks(registry: Any, context: Context) -> dict[tuple[str, int], Any]:
    """The connected functions and methods that the user has written, by signal and number."""
    return {
        (signal, number): reference()
        for signal, references in registry.callbacks.items()
        for number, reference in references.items()
        if context.is_users(getattr(reference(), "func", reference()))  # It may be a `partial`.
    }
