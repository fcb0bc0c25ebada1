"""What the two sides tell each other about a cell that runs in the background."""

from typing import Any

from msgspec import Struct

from kcoral_jupyter.link.packets import Tagged

INHERITED = "kcoral_inherited"
"""In an `execute_reply`, the key of the number of the background cell whose error that is."""
BOUND = "kcoral_bound"
"""Likewise, that of the names of a `Failure` that the cell has bound anew."""


class WriteSet(Struct, frozen=True, omit_defaults=True):
    """All that a cell may change."""

    names: list[str] = []
    """The names that it may bind, or whose values it may change."""
    objects: list[int] = []
    """The numbers of the mutable objects that it can get at."""
    modules: list[str] = []
    """The user's modules that it uses, and that have state."""
    attributes: list[list[str]] = []
    """What it assigns in other modules, as `["plt", "rcParams"]`."""
    files: list[str] = []
    """The names of the files that it mentions, or patterns for them."""
    generators: list[str] = []
    """The libraries whose global random numbers it may draw."""
    settings: list[str] = []
    """The libraries whose settings it changes by a call, such as `torch.set_default_dtype`."""
    imports: dict[str, str] = {}
    """Of its `names`, those that it only imports, each with what it imports."""
    paths: list[str] = []
    """The project's paths and patterns that any of its strings may name."""
    reads: list[str] = []
    """For threads that cells have left running, all the names that they use."""


class Failure(Struct, frozen=True):
    """The error of a background cell that nobody has waited for, and what it could change."""

    count: int
    write_set: WriteSet
    error: dict[str, Any]
    """The content of Jupyter's `error` message."""

    def error_for(self, used: str) -> dict[str, Any]:
        """The error of a cell that was not run, as it depends on what is `used`."""
        why = (
            f"This cell did not run: it uses {used}, and background cell [{self.count}] failed. "
            "Run it again to go on with the values as they are."
        )
        return self.error | {"traceback": [*self.error["traceback"], why]}


class Peek(Tagged, frozen=True):
    """Asks for a copy of an expression's value. Each way, the payload is one of `copies`.

    The notebook's is a dict of the variables that it has newer. `Peeked` answers.
    """

    expression: str
    classes: list[int] = []
    """The numbers of the classes that the notebook has, which are not copied."""
    bind: str | None = None
    """For a notebook with no values: the name that gets the copy, or "" to have it shown."""


class Peeked(Tagged, frozen=True):
    """The answer to `Peek`. `shown` is the content of a `display_data` message."""

    shown: dict[str, Any] | None = None


Rpc = Peek | Peeked
