"""Build a program. Nothing here touches the network."""

import copy
import json
import os
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import asdict

from kcoral_jupyter.errors import RequestError
from kcoral_jupyter.files import paths
from kcoral_jupyter.jobs import instructions as jobs
from kcoral_jupyter.jobs.instructions import Call, GetFunction, Instruction, Return, Upload
from kcoral_jupyter.jobs.tensors import Tensor
from kcoral_jupyter.link.packets import Buffer

_UPLOAD_ARGUMENTS = {
    "module": {"source"},
    "tensor": {"value", "dtype", "shape"},
    "bytes": {"value"},
    "library": {"value"},
}


@dataclass(frozen=True)
class Register:
    """Stands for the value that an instruction will make, in later ones of the same program."""

    id: str
    _numbered_by: str = field(default="", compare=False, repr=False)
    """The program that chose the id, if the user did not. Every program chooses the same ones."""


class Program:
    """Instructions that a worker carries out in order. Only what is returned comes back.

    Uploads and arguments are copied when they are added. An instruction without an `id` gets one.
    """

    def __init__(self) -> None:
        self._instructions: list[Instruction] = []
        self._blobs: list[Buffer] = []
        self._ids: dict[str, str] = {}
        """Each instruction's id, with its register's `_numbered_by`."""
        self._keys: set[str] = set()
        self._files: set[str] = set()
        self._folders: set[str] = set()
        self._unnamed = 0
        self._identity = uuid.uuid4().hex

    @property
    def instructions(self) -> list[dict[str, Any]]:
        """The instructions so far, for reading."""
        return [{"op": i.__struct_config__.tag, **asdict(i)} for i in self._instructions]

    def upload(
        self,
        *,
        kind: str,
        id: str | None = None,
        source: str | None = None,
        value: Any = None,
        dtype: str | None = None,
        shape: list[int] | None = None,
    ) -> Register:
        """Add a "module" from Python `source`, or a "tensor", "bytes" or "library" from `value`.

        A tensor may be an array, a torch tensor, or raw bytes with `dtype` and `shape`. A library
        is the bytes of a shared object that exports TVM-FFI functions.
        """
        if kind not in _UPLOAD_ARGUMENTS:
            raise ValueError(
                f"An upload's kind must be 'module', 'tensor', 'bytes' or 'library', not {kind!r}. "
                "Files have upload_file and upload_folder."
            )
        arguments = {"source": source, "value": value, "dtype": dtype, "shape": shape}
        for name, given in arguments.items():
            if given is not None and name not in _UPLOAD_ARGUMENTS[kind]:
                raise TypeError(f"A {kind} upload takes no `{name}`.")
        if kind == "module":
            if not isinstance(source, str):
                raise TypeError("A module upload needs its `source` as a string.")
            return self._add(Upload, id, kind, source=source)
        if kind == "tensor":
            tensor = _tensor(value, dtype, shape)
            return self._add_blob(id, kind, tensor.data, dtype=tensor.dtype, shape=tensor.shape)
        return self._add_blob(id, kind, _bytes(value, "value"))

    def upload_file(self, *, blob: Any, path: str, id: str | None = None) -> Register:
        """Write bytes to `path` in the worker's folder. The register holds that path."""
        path = paths.normalised(path)
        self._check_vacant(path)
        register = self._add_blob(id, "file", _bytes(blob, "blob"), path=path)
        self._files.add(path)
        self._folders.update(paths.parents(path))
        return register

    def upload_folder(self, folder: str | os.PathLike[str], *, path: str) -> None:
        """Write every file under a local `folder`, hidden ones too, below `path` on the worker."""
        root = Path(folder)
        path = paths.normalised(path)
        paths.check_plain(root)
        if not root.is_dir():
            raise NotADirectoryError(f"{root} is a file. Use upload_file.")
        files = {
            paths.normalised(f"{path}/{name}"): (root / name).read_bytes()
            for name in sorted(paths.walk(root))
            if not (root / name).is_dir()
        }
        for name in files:
            self._check_vacant(name)
        for name, data in files.items():
            self.upload_file(blob=data, path=name)

    def get_function(
        self,
        *,
        module: Register | dict[str, str],
        name: str,
        cpu_only: bool = False,
        id: str | None = None,
    ) -> Register:
        """Pick a name from a module or library. A `cpu_only` function leaves the GPU to others."""
        source = self._defined_id(module, "module")
        if not isinstance(name, str) or not name:
            raise ValueError("`name` should say which function to pick, as a string.")
        if not isinstance(cpu_only, bool):
            raise TypeError("`cpu_only` takes a bool: True or False.")
        return self._add(GetFunction, id, source, name, cpu_only)

    def run(
        self, *, fn: Register, args: list[Any] | None = None, id: str | None = None
    ) -> Register:
        """Call a function. Each argument is a register, or a JSON value with none inside it."""
        if not isinstance(fn, Register):
            raise TypeError("`fn` takes the Register that get_function gave.")
        function = self._defined_id(fn, "fn")
        given = [
            {"$ref": self._id_of(each)} if isinstance(each, Register) else copy.deepcopy(each)
            for each in args or ()
        ]
        return self._add(Call, id, function, given)

    def return_(self, *, key: str, value: Register | dict[str, str]) -> None:
        """Return a register's value, as it is at this point, under `key`."""
        self._add_return(Return(key, "value", self._defined_id(value, "value")))

    def return_file(self, *, key: str, path: str | Register) -> None:
        """Return a file of the worker's folder, as a `ReturnedFile`."""
        self._return_path(key, "file", path)

    def return_folder(self, *, key: str, path: str | Register) -> None:
        """Return a folder and all that is in it, as a `ReturnedFolder`."""
        self._return_path(key, "folder", path)

    def _encode(self) -> jobs.JsonWithBlobs:
        """The program as it is sent. Raises if a call names a register that is not yet made."""
        made: set[str | None] = {None}
        for each in self._instructions:
            if isinstance(each, Call) and (unknown := set(map(jobs.reference, each.args)) - made):
                problem = f"{each.id!r} is given an unknown handle, {unknown.pop()!r}."
                raise RequestError(f"{problem} Is that register another program's?", 400, "parse")
            made.add(getattr(each, "id", None))
        document = json.dumps(self.instructions, allow_nan=False, default=_refuse_non_json)
        return jobs.JsonWithBlobs(document, self._blobs)

    def _add(self, op: Any, id: str | None, *fields: Any, **more: Any) -> Register:
        """Add an instruction of the class `op`, with the user's id or else the next free `OP_N`."""
        numbered_by = self._identity if id is None else ""
        while id is None:
            numbered = f"{op.__struct_config__.tag}_{self._unnamed}"
            self._unnamed += 1
            id = None if numbered in self._ids else numbered
        if not isinstance(id, str) or not id:
            raise ValueError("Give `id` a non-empty string, or leave it out.")
        if id in self._ids:
            raise ValueError(f"{id!r} is a duplicate instruction id.")
        self._ids[id] = numbered_by
        self._instructions.append(op(id, *fields, **more))
        return Register(id, numbered_by)

    def _add_blob(self, id: str | None, kind: str, data: Buffer, **fields: Any) -> Register:
        register = self._add(Upload, id, kind, blob=len(self._blobs), **fields)
        self._blobs.append(data)
        return register

    def _id_of(self, register: Register) -> str:
        """A register's id. Raises if it is another program's, and would be mistaken for ours."""
        if register.id in self._ids and register._numbered_by not in ("", self._identity):
            raise ValueError(
                f"{register} is another program's. A value does not outlast its program, so "
                "upload or compute it again in this one."
            )
        return register.id

    def _defined_id(self, register: object, role: str) -> str:
        """The id that a register or a `$ref` names. Raises unless this program has it."""
        id = self._id_of(register) if isinstance(register, Register) else jobs.reference(register)
        if id is None:
            raise TypeError(f"`{role}` must be a Register, not {type(register).__name__}.")
        if id not in self._ids:
            raise ValueError(f"`{role}` is an unknown handle: this program has no {id!r}.")
        return id

    def _check_vacant(self, path: str) -> None:
        """Raise if a file at `path` would clash with an earlier upload."""
        if path in self._files:
            raise ValueError(f"{path!r} is a duplicate path: a file is already uploaded there.")
        if path in self._folders or not self._files.isdisjoint(paths.parents(path)):
            raise ValueError(f"{path!r} is conflicting: no path can be both a file and a folder.")

    def _return_path(self, key: str, kind: Literal["file", "folder"], path: object) -> None:
        if isinstance(path, Register):
            self._add_return(Return(key, kind, self._defined_id(path, "path")))
        else:
            self._add_return(Return(key, kind, path=paths.normalised(path)))

    def _add_return(self, instruction: Return) -> None:
        key = instruction.key
        if not isinstance(key, str) or not key:
            raise ValueError("`key` should name the result, as a string.")
        if key in self._keys:
            raise ValueError(f"{key!r} is a duplicate return key.")
        self._keys.add(key)
        self._instructions.append(instruction)


def _bytes(value: Any, role: str) -> bytes:
    try:
        return value if type(value) is bytes else memoryview(value).tobytes()
    except TypeError:
        raise TypeError(f"`{role}` must be bytes-like, not {type(value).__name__}.") from None


def _tensor(value: Any, dtype: str | None, shape: list[int] | None) -> Tensor:
    if isinstance(value, bytes | bytearray | memoryview):
        if dtype is None or shape is None:
            raise TypeError("A tensor given as raw bytes needs `dtype` and `shape`.")
        return Tensor.of_bytes(dtype, shape, bytes(value))
    tensor = Tensor.of(value)
    if dtype is not None and dtype != tensor.dtype:
        raise ValueError(f"`dtype` is {dtype!r}, which does not match the value's {tensor.dtype}.")
    if shape is not None and list(shape) != tensor.shape:
        raise ValueError(f"`shape` is {shape}, which does not match the value's {tensor.shape}.")
    return tensor


def _refuse_non_json(value: object) -> None:
    raise TypeError(
        f"An argument holds a value of type {type(value).__name__}, which is not JSON. Upload "
        "tensors and bytes, and pass each register as an argument of its own."
    )
