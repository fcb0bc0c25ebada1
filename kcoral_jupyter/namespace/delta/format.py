"""The wire format of a delta.

    ack (8 bytes) · Manifest · each record's pickles and their buffers · each record's chunks

A sender counts nothing as delivered until the next delta from the other side acknowledges it, so
a transfer that is given up halfway leaves both tables as they were.
"""

from collections.abc import Iterable

from msgspec import Struct, field

from kcoral_jupyter.values import memory
from kcoral_jupyter.values.problems import Cause
from kcoral_jupyter.values.steps import Step

PART = "_kcoral_part"
"""The temporary name under which a part of a value travels."""


class Change(Struct, array_like=True, omit_defaults=True):
    """A name or object that changed, or that was asked for and cannot be sent."""

    key: str | int
    type_name: str = ""
    size: int = 0
    in_place: bool = False
    problem: str = ""
    possibly_changed: bool = False
    """Whether the sender has not compared the item, and only suspects a change."""
    unremarkable: int = 0
    """The bytes of `size` that a notice leaves out, as when another name holds them too."""
    cause: Cause = Cause.OTHER


class Record(Struct, array_like=True, omit_defaults=True, gc=False):
    """Describes the pickles and chunks that follow for one name or object.

    A name's value is one pickle. An object is two: how to make it, and how to fill it. `sizes` has,
    for each pickle, its length and then those of its buffers.
    """

    key: str | int
    sizes: list[list[int]]
    refs: tuple[int, ...] = ()
    remade: bool = False
    """Whether the receiver's copy, if it has one, must be made again and not just filled."""
    nbytes: int | None = None
    chunks: list[int] | None = None
    """Which chunks of its memory follow, or None for all."""
    needs_whole_arguments: bool = False
    """Whether the object is made only once, and its arguments must be filled first."""

    @property
    def size(self) -> int:
        """How many bytes follow, of pickles and of memory."""
        pickled = sum(map(sum, self.sizes))
        if self.nbytes is None or self.chunks is None:
            return pickled + (self.nbytes or 0)
        spans = (memory.span(index, self.nbytes) for index in self.chunks)
        return pickled + sum(stop - start for start, stop in spans)

    def chunk_indices(self) -> Iterable[int]:
        """The indices of the chunks of memory that follow."""
        return memory.indices(self.nbytes or 0) if self.chunks is None else self.chunks


class Manifest(Struct, omit_defaults=True):
    """The header of a delta: what has changed, what follows, and what the sender asks for."""

    serial: int
    changed: list[Change] = []
    deleted: list[str] = []
    records: list[Record] = []
    unsendable: list[Change] = []
    unasked: bool = False
    """Whether the records were sent only because they are small. They must cause no import."""
    unchanged: list[str | int] = []
    """Possibly changed items that a comparison has found unchanged. They need no record."""
    wanted: list[str | int] = []
    steps: list[Step] = []
    """For a partial fetch, the steps from the one `wanted` item to the part that is asked for."""
    steps_taken: int = 0
    """How many of the steps that were asked for lead to the value of `PART`."""
    room: int = 0
    """If not 0, the most bytes that the answer may have."""
    refused: list[str | int] = []
    """What the sender of this delta received earlier, and could not apply."""
    dropped: list[int] = []
    """The numbers of the objects whose copies have died on the sender's side."""
    process_state: dict[str, bytes] = field(default_factory=dict, name="settings")
