"""The `program` part of a request: check stock KCoral's JSON, and translate it into our jobs'."""

import json
import math
import re
from collections import Counter
from typing import Annotated, Any, Literal, NoReturn, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from kcoral_jupyter.errors import RequestError
from kcoral_jupyter.files import paths
from kcoral_jupyter.jobs import instructions as jobs
from kcoral_jupyter.jobs.job import DEFAULT_TIMEOUT
from kcoral_jupyter.jobs.tensors import Tensor

DIGEST = re.compile("[0-9a-f]{64}")
_LONGEST_TIMEOUT = 900
_MOST_OUTPUT = 16 << 20

_T = TypeVar("_T")
_Name = Annotated[str, Meta(min_length=1)]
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
    id: _Name = msgspec.field(name="$ref")


class _Module(_Strict):
    id: _Name
    kind: Literal["module"]
    source: str


class _Blob(_Strict):
    id: _Name
    kind: Literal["bytes", "library", "tensor", "file"]
    blob: str


class _Tensor(_Blob):
    dtype: str
    shape: Annotated[list[_Length], Meta(max_length=1024)]


class _File(_Blob):
    path: str


class _GetFunction(_Strict):
    id: _Name
    module: _Ref
    name: _Name
    cpu_only: bool = False


class _Run(_Strict):
    id: _Name
    fn: _Ref
    args: list[Any] = []


class _ReturnValue(_Strict):
    key: _Name
    value: _Ref


class _ReturnPath(_Strict):
    key: _Name
    kind: Literal["file", "folder"]
    path: str | _Ref


_UPLOADS = {"module": _Module, "bytes": _Blob, "library": _Blob, "tensor": _Tensor, "file": _File}


class StockProgram:
    """A request's program and options. The constructor raises a 400 for any that is not valid."""

    def __init__(self, text: bytes) -> None:
        self.instructions: list[dict[str, Any]] = []
        """As a worker takes them in `text`, but with no `args`."""
        self.blobs: dict[str, int] = {}
        """By its SHA-256, the number by which those refer to each blob."""
        self._tensors: list[tuple[_Tensor, int]] = []
        self._ids: set[str] = set()
        self._keys: set[str] = set()
        self._files: set[str] = set()
        self._folders: set[str] = set()
        where = "The program"
        try:
            document = msgspec.convert(_strict_json(text), _Document)
            for index, fields in enumerate(document.instructions):
                where = f"Instruction {index}"
                made = self._translate(fields)
                self.instructions.append({"op": jobs.op_of(made), **msgspec.structs.asdict(made)})
            self.text = json.dumps(self.instructions)
        except (ValueError, msgspec.ValidationError) as error:
            refuse(f"{where} is not valid. {error}")
        except RecursionError:
            refuse("The program's JSON is nested too deeply.")
        for instruction in self.instructions:  # Parsed, these are too large to wait in the queue.
            instruction.pop("args", None)
        options = document.options
        self.timeout = min(options.timeout_seconds, _LONGEST_TIMEOUT)
        self.output_limit = min(options.output_limit_bytes, _MOST_OUTPUT)
        self.gpus = None if options.gpu_count is UNSET else options.gpu_count

    def check_sizes(self, sizes: dict[str, int]) -> None:
        """Raise a 400 if one of these blobs, by their digests, does not fit its tensor."""
        for tensor, needed in self._tensors:
            if (size := sizes.get(tensor.blob, needed)) != needed:
                refuse(f"The tensor {tensor.id!r} expects {needed} bytes, and its blob has {size}.")

    def _translate(self, fields: dict[str, Any]) -> jobs.Instruction:
        match fields.pop("op", None):
            case "upload":
                return self._upload(fields)
            case "get_function":
                get = msgspec.convert(fields, _GetFunction)
                module = self._earlier(get.module.id)
                return jobs.GetFunction(self._new_id(get.id), module, get.name, get.cpu_only)
            case "run":
                run = msgspec.convert(fields, _Run)
                for id in filter(None, [run.fn.id, *map(jobs.reference, run.args)]):
                    self._earlier(id)
                return jobs.Call(self._new_id(run.id), run.fn.id, run.args)
            case "return" if "kind" not in fields:
                value = msgspec.convert(fields, _ReturnValue)
                return jobs.Return(self._new_key(value.key), "value", self._earlier(value.value.id))
            case "return":
                place = msgspec.convert(fields, _ReturnPath)
                key = self._new_key(place.key)
                if isinstance(place.path, _Ref):
                    return jobs.Return(key, place.kind, self._earlier(place.path.id))
                return jobs.Return(key, place.kind, path=paths.normalised(place.path))
            case op:
                raise ValueError(
                    f"It has the unknown op {op!r}. Use upload, get_function, run or return."
                )

    def _upload(self, fields: dict[str, Any]) -> jobs.Upload:
        if (kind := str(fields.get("kind"))) not in _UPLOADS:
            raise ValueError(f"The kind {kind!r} is unsupported. Use {', '.join(_UPLOADS)}.")
        upload: Any = msgspec.convert(fields, _UPLOADS[kind])
        id = self._new_id(upload.id)
        if isinstance(upload, _Module):
            return jobs.Upload(id, "module", source=upload.source)
        if not DIGEST.fullmatch(upload.blob):
            raise ValueError("Its `blob` is malformed: it must be a SHA-256 in lower-case hex.")
        number = self.blobs.setdefault(upload.blob, len(self.blobs))
        if isinstance(upload, _File):
            return jobs.Upload(id, "file", blob=number, path=self._new_file(upload.path))
        if isinstance(upload, _Tensor):
            width = Tensor.of_bytes(upload.dtype, [0], b"").as_numpy().itemsize
            if (size := math.prod(upload.shape) * width) >= 2**63:
                raise ValueError("Its `shape` is too large for any tensor.")
            self._tensors.append((upload, size))
            return jobs.Upload(id, "tensor", blob=number, dtype=upload.dtype, shape=upload.shape)
        return jobs.Upload(id, upload.kind, blob=number)

    def _earlier(self, id: str) -> str:
        if id not in self._ids:
            raise ValueError(f"It refers to {id!r}, an unknown handle: no earlier id is that.")
        return id

    def _new_id(self, id: str) -> str:
        return _claim(self._ids, id, "instruction id")

    def _new_key(self, key: str) -> str:
        return _claim(self._keys, key, "return key")

    def _new_file(self, path: str) -> str:
        path = paths.normalised(path)
        parents = paths.parents(path)
        if path in self._folders or not self._files.isdisjoint(parents):
            raise ValueError(f"{path!r} is conflicting: no path can be both a file and a folder.")
        self._folders.update(parents)
        return _claim(self._files, path, "path")


def refuse(problem: str) -> NoReturn:
    """Raise the error for a request that is not valid."""
    raise RequestError(problem, 400, "parse") from None


def _claim(taken: set[str], name: str, what: str) -> str:
    if name in taken:
        raise ValueError(f"{name!r} is a duplicate {what}.")
    taken.add(name)
    return name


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
