"""The `program` part of a request: check stock KCoral's JSON, and translate it into our jobs'.

A `Program` checks that ids, keys and paths fit together. It is given no blob and no argument, as
those are large. They are filled in afterwards.
"""

import json
import math
import re
from collections import Counter
from typing import Annotated, Any, Literal, NoReturn, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from kcoral_jupyter.errors import RequestError
from kcoral_jupyter.jobs import tensors
from kcoral_jupyter.jobs.instructions import reference
from kcoral_jupyter.jobs.job import DEFAULT_TIMEOUT, Limits
from kcoral_jupyter.jobs.program import Program, Register

DIGEST = re.compile("[0-9a-f]{64}")
_LONGEST_TIMEOUT = 900
_MOST_OUTPUT = 16 << 20

_T = TypeVar("_T")
_Length = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _Strict(Struct, forbid_unknown_fields=True):
    """A JSON object of the protocol, none of which may have an unknown field."""


class _Options(_Strict):
    timeout_seconds: Annotated[float, Meta(gt=0)] = DEFAULT_TIMEOUT
    output_limit_bytes: Annotated[int, Meta(ge=0)] = 1 << 20
    gpu_count: Annotated[int, Meta(ge=1, le=8)] | UnsetType = UNSET


class _Document(_Strict):
    instructions: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    options: _Options = msgspec.field(default_factory=_Options)


class _Ref(_Strict):
    id: str = msgspec.field(name="$ref")


class _Module(_Strict):
    id: str
    source: str


class _Blob(_Strict):
    id: str
    blob: str


class _Tensor(_Blob):
    dtype: str
    shape: Annotated[list[_Length], Meta(max_length=1024)]


class _File(_Blob):
    path: str


class _GetFunction(_Strict):
    id: str
    module: _Ref
    name: str
    cpu_only: bool = False


class _Run(_Strict):
    id: str
    fn: _Ref
    args: list[Any] = []


class _ReturnValue(_Strict):
    key: str
    value: _Ref


class _ReturnPath(_Strict):
    key: str
    kind: Literal["file", "folder"]
    path: str | _Ref


_UPLOADS = {"module": _Module, "bytes": _Blob, "library": _Blob, "tensor": _Tensor, "file": _File}


class StockProgram:
    """A request's program and options. The constructor raises a 400 for any that is not valid."""

    def __init__(self, text: bytes) -> None:
        self.blobs: dict[str, int] = {}
        """By its SHA-256, the number by which the instructions refer to each blob."""
        self._tensors: list[tuple[_Tensor, int]] = []
        self._program = Program()
        where = "The program"
        try:
            document = msgspec.convert(_strict_json(text), _Document)
            rest = []
            for index, fields in enumerate(document.instructions):
                where = f"Instruction {index}"
                rest.append(self._add(fields))
            self.instructions = self._program.instructions
            """With no arguments. Parsed, those are too large to wait in the queue."""
            self.text = json.dumps([a | b for a, b in zip(self.instructions, rest, strict=True)])
        except (ValueError, msgspec.ValidationError) as error:
            refuse(f"{where} is not valid. {error}")
        except RecursionError:
            refuse("The program's JSON is nested too deeply.")
        options = document.options
        gpus = None if options.gpu_count is UNSET else options.gpu_count
        timeout = min(options.timeout_seconds, _LONGEST_TIMEOUT)
        self.limits = Limits(gpus, timeout, min(options.output_limit_bytes, _MOST_OUTPUT))

    def check_sizes(self, sizes: dict[str, int]) -> None:
        """Raise a 400 if one of these blobs, by their digests, does not fit its tensor."""
        for tensor, needed in self._tensors:
            if (size := sizes.get(tensor.blob, needed)) != needed:
                refuse(f"The tensor {tensor.id!r} expects {needed} bytes, and its blob has {size}.")

    def _add(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Add an instruction to the `Program`. Returns the fields that are to be filled in."""
        program = self._program
        match fields.pop("op", None):
            case "upload":
                return self._add_upload(str(fields.pop("kind", None)), fields)
            case "get_function":
                get = msgspec.convert(fields, _GetFunction)
                module = Register(get.module.id)
                program.get_function(module=module, name=get.name, cpu_only=get.cpu_only, id=get.id)
            case "run":
                run = msgspec.convert(fields, _Run)
                for id in filter(None, map(reference, run.args)):
                    program._defined_id(Register(id), "args")
                program.run(fn=Register(run.fn.id), id=run.id)
                return {"args": run.args}
            case "return" if "kind" not in fields:
                value = msgspec.convert(fields, _ReturnValue)
                program.return_(key=value.key, value=Register(value.value.id))
            case "return":
                place = msgspec.convert(fields, _ReturnPath)
                path = Register(place.path.id) if isinstance(place.path, _Ref) else place.path
                program._return_path(place.key, place.kind, path)
            case op:
                raise ValueError(
                    f"It has the unknown op {op!r}. Use upload, get_function, run or return."
                )
        return {}

    def _add_upload(self, kind: str, fields: dict[str, Any]) -> dict[str, Any]:
        if kind not in _UPLOADS:
            raise ValueError(f"The kind {kind!r} is unsupported. Use {', '.join(_UPLOADS)}.")
        upload: Any = msgspec.convert(fields, _UPLOADS[kind])
        if kind == "module":
            self._program.upload(kind=kind, source=upload.source, id=upload.id)
            return {}
        if not DIGEST.fullmatch(upload.blob):
            raise ValueError("Its `blob` is malformed: it must be a SHA-256 in lower-case hex.")
        number = self.blobs.setdefault(upload.blob, len(self.blobs))
        if kind == "file":
            self._program.upload_file(blob=b"", path=upload.path, id=upload.id)
            return {"blob": number}
        if kind == "tensor":
            if (size := tensors.size_of(upload.dtype, upload.shape)) >= 2**63:
                raise ValueError("Its `shape` is too large for any tensor.")
            self._tensors.append((upload, size))
        self._program.upload(kind="bytes", value=b"", id=upload.id)
        return fields | {"kind": kind, "blob": number}


def refuse(problem: str) -> NoReturn:
    """Raise the error for a request that is not valid."""
    raise RequestError(problem, 400, "parse") from None


def _strict_json(text: bytes) -> Any:
    """Parse JSON that is in UTF-8, and has no repeated key, NaN or infinity."""

    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"It has the non-finite number {number}.")
        return value

    def unique(pairs: list[tuple[str, _T]]) -> dict[str, _T]:
        if len(made := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise ValueError(f"An object has the duplicate key {key!r}.")
        return made

    try:
        return json.loads(
            text.decode(), object_pairs_hook=unique, parse_float=finite, parse_constant=finite
        )
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"Its JSON is malformed: {error}") from None
