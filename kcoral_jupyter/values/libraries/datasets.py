"""Pickle the tables of Arrow, and those that Hugging Face's `datasets` wraps around them.

A table may be mapped from a file, while its copy is in memory. A part with no identity is replaced
whenever its holder is sent back, so every table has identity. Tables are immutable, so the original
then stays as it is.
"""

from typing import Any

from kcoral_jupyter.values.codec import BulkyCodec, Codec, Identity, Reduction
from kcoral_jupyter.values.context import Context


class ArrowCodec(BulkyCodec):
    """Codec for pyarrow's tables, record batches and arrays."""

    may_be_singleton = False

    def size(self, obj: Any) -> int:
        return int(obj.get_total_buffer_size())


class TableCodec(Codec):
    """Codec for a data set's table. One that is mapped from a file arrives as a table in memory.

    Its own pickle has only the file's path, which is in a cache that the other side lacks.
    """

    identity = Identity.ALWAYS
    opaque = True
    may_be_singleton = False

    def parts(self, obj: Any, context: Context) -> list[Any]:
        """The blocks of a concatenation."""
        return [block for row in vars(obj).get("blocks", ()) for block in row]

    def reduce(self, obj: Any, context: Context) -> Reduction:
        from datasets.table import InMemoryTable

        if "blocks" in vars(obj):
            return super().reduce(obj, context)
        return Reduction(InMemoryTable, (obj.table,))

    def size(self, obj: Any) -> int:
        return 0 if "blocks" in vars(obj) else int(obj.table.get_total_buffer_size())

    def update_in_place(self, old: Any, new: Any) -> bool:
        return True
