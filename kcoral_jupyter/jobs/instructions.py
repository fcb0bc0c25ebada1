"""The instructions of a program, and the form in which they and their results travel."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from kcoral_jupyter.link.chunks import Reader, framed, of_file
from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.link.transfer import Payload

STEP = "kcoral_step"
"""The iopub message by which a job says where it is. Unlike an RPC, it survives a crash."""

OUTCOME = "kcoral_outcome"
"""The iopub message by which a detached job gives the server its `JobOutcome`."""

TOOL_TEXT = "latin-1"
"""Streams carry text, and a tool writes bytes. This encoding has a character for every byte."""


class _Instruction(Struct, frozen=True, tag_field="op"):
    pass


class Upload(_Instruction, frozen=True, tag="upload"):
    """Put a value or a file on the worker. But for a module, its content is a numbered blob."""

    id: str
    kind: Literal["module", "tensor", "bytes", "file", "library"]
    source: str = ""
    blob: int = 0
    dtype: str = ""
    shape: list[int] = []
    path: str = ""


class GetFunction(_Instruction, frozen=True, tag="get_function"):
    """Look a function up in an uploaded module."""

    id: str
    module: str
    name: str
    cpu_only: bool


class Call(_Instruction, frozen=True, tag="run"):
    """Call a function. Each argument is a JSON value, or `{"$ref": id}`."""

    id: str
    fn: str
    args: list[Any]


class Return(_Instruction, frozen=True, tag="return"):
    """Return a result. A file or folder is at `path`, or at the one in the register `value`."""

    key: str
    kind: Literal["value", "file", "folder"]
    value: str = ""
    path: str = ""


Instruction: TypeAlias = Upload | GetFunction | Call | Return


def reference(value: object) -> str | None:
    """The id in `{"$ref": id}`, or None for any other value."""
    found = value.get("$ref") if isinstance(value, dict) and len(value) == 1 else None
    return found if found and isinstance(found, str) else None


class JsonWithBlobs(Payload):
    """A JSON text, and the blobs that it refers to by number. A path is read as it is sent.

    JSON has integers of any size and strings of any content, which MessagePack has not.
    """

    def __init__(self, text: str, blobs: Sequence[Buffer | Path]) -> None:
        self._parts = [text.encode(), *blobs]
        self._sizes = [p.stat().st_size if isinstance(p, Path) else len(p) for p in self._parts]
        self.size = sum(self._sizes)

    def pieces(self) -> Iterator[Buffer]:
        yield framed(self._sizes)
        for part in self._parts:
            if isinstance(part, Path):
                with open(part, "rb") as file:
                    yield from of_file(file)
            else:
                yield part

    @staticmethod
    def read(reader: Reader) -> tuple[Any, list[bytearray]]:
        text, *blobs = map(reader.copy, reader.value(list[int]))
        return json.loads(text), blobs
