"""Pickle what `np.load` gives for an `.npz` file."""

import io
from typing import Any

import numpy as np

from kcoral_jupyter.values.codec import Codec, Identity, Immovable, Reduction
from kcoral_jupyter.values.context import Context


class ArchiveCodec(Codec):
    """Codec for `NpzFile`. One holds its file open, so the file's content travels."""

    identity = Identity.ALWAYS  # Or the copy in memory could come back in its place.

    def parts(self, obj: Any, context: Context) -> list[Any]:
        return []

    def reduce(self, obj: Any, context: Context) -> Reduction:
        if obj.zip is None:
            raise Immovable("a closed .npz file")
        obj.zip.fp.seek(0)  # `zipfile` seeks before each read of its own.
        return Reduction(_open, (obj.zip.fp.read(), obj.zip.filename, obj.allow_pickle))


def _open(content: bytes, filename: str | None, allow_pickle: bool) -> Any:
    file = io.BytesIO(content)
    file.name = filename
    archive = np.load(file, allow_pickle=allow_pickle)
    archive.fid = file
    return archive
