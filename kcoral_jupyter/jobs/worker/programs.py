"""Carry out a program's instructions in order, until one fails."""

import asyncio
import contextlib
import ctypes
import fcntl
import importlib
import io
import linecache
import os
import sys
import termios
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from kcoral_jupyter import accelerator, errors, interrupts
from kcoral_jupyter.cuda import driver
from kcoral_jupyter.files import paths
from kcoral_jupyter.files.folder import Folder
from kcoral_jupyter.jobs import instructions as jobs
from kcoral_jupyter.jobs.instructions import Call, GetFunction, Instruction, Return, Upload
from kcoral_jupyter.jobs.result_codec import ResultEncoder
from kcoral_jupyter.jobs.returned import ReturnedFile, ReturnedFolder
from kcoral_jupyter.jobs.tensors import Tensor
from kcoral_jupyter.jobs.worker import faults, gpu_access, libraries
from kcoral_jupyter.jobs.worker.faults import InstructionError
from kcoral_jupyter.link import rpc
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.worker import gpu_state
from kcoral_jupyter.worker.channel import Channel


def perform(channel: Channel, payload: Reader, announce: Callable[[int], None]) -> None:
    """Run the program in `payload`, and reply with its results and how it ended."""
    document, blobs = jobs.JsonWithBlobs.read(payload)
    instructions = msgspec.convert(document, list[Instruction])
    uploads = [each for each in instructions if isinstance(each, Upload)]
    # Only torch is imported this early. TVM-FFI starts the driver, which must wait for the first
    # lease, as that says which GPUs it may see.
    if any(each.kind in ("tensor", "library") or "torch" in each.source for each in uploads):
        with contextlib.suppress(Exception):  # Before the timeout starts. It will fail again.
            importlib.import_module("torch")
    sys.path.append(faults.FALLBACK)
    # Several uploads may have one blob. It is freed once the last of them has been taken out.
    contents = {each.id: blobs[each.blob] for each in uploads if each.kind != "module"}
    del blobs
    lease = _JobLease(channel)
    interpreter = _Interpreter(channel, lease, contents)
    with _as_a_script():
        fault = interpreter.run(instructions, announce)
    lease.release()
    ended = rpc.ProgramEnded(fault, *lease.times(), _gpu_numbers(channel.gpus))
    channel.reply(ended, interpreter.results.take())


class _JobLease:
    """The job's exclusive use of its GPUs, with the time it took. The constructor waits for it."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._began = time.monotonic()
        self._held_since: float | None = None
        self._waited = self._held = 0.0
        self.acquire()

    def acquire(self) -> None:
        if self._held_since is None:
            asked = time.monotonic()
            self._channel.change_lease("exclusive")
            self._held_since = time.monotonic()
            self._waited += self._held_since - asked

    def release(self) -> None:
        if self._held_since is not None:
            gpu_state.give_back_memory()
            self._channel.change_lease("none")
            self._held += time.monotonic() - self._held_since
            self._held_since = None

    def times(self) -> tuple[float, float, float]:
        """Seconds in all, seconds waiting for the GPUs, and seconds using them."""
        return time.monotonic() - self._began, self._waited, self._held


class _Interpreter:
    """Executes instructions, and keeps their values in registers."""

    def __init__(self, channel: Channel, lease: _JobLease, blobs: dict[str, bytearray]) -> None:
        self.results = ResultEncoder(lease.acquire)
        self._channel = channel
        self._lease = lease
        self._blobs = blobs
        self._root = Path.cwd().resolve()
        self._registers: dict[str, Any] = {}
        self._cpu_only: set[str] = set()

    def run(
        self, instructions: list[Instruction], announce: Callable[[int], None]
    ) -> rpc.Fault | None:
        """Execute the instructions in order, and return the fault of the first that fails."""
        try:
            for index, instruction in enumerate(instructions):
                announce(index)
                try:
                    self._channel.check()
                    self._execute(instruction)
                except BaseException as error:
                    return faults.describe(error, index, instruction)
            return None
        finally:
            self._registers.clear()

    def _execute(self, instruction: Instruction) -> None:
        registers = self._registers
        match instruction:
            case Upload(id, "module", source):
                with self._users_code(on_gpu=True):
                    registers[id] = _load_module(id, source)
            case Upload(id, "tensor", dtype=dtype, shape=shape):
                self._lease.acquire()
                registers[id] = self._to_device(Tensor(dtype, shape, self._blobs.pop(id)))
            case Upload(id, "library"):
                with self._users_code(on_gpu=True):
                    registers[id] = libraries.Library(id, self._blobs.pop(id))
            case Upload(id, "bytes"):
                registers[id] = bytes(self._blobs.pop(id))
            case Upload(id, "file", path=path):
                self._lease.release()
                self._write_file(path, self._blobs.pop(id))
                registers[id] = path
            case GetFunction(id, module, name, cpu_only):
                registers[id] = _attribute(registers[module], module, name)
                if cpu_only:
                    self._cpu_only.add(id)
            case Call(id, fn, args):
                if not callable(registers[fn]):
                    raise InstructionError("runtime", f"The value of {fn!r} is not callable.")
                given = [registers[ref] if (ref := jobs.reference(a)) else a for a in args]
                registers[id] = self._call(registers[fn], given, on_gpu=fn not in self._cpu_only)
            case Return(key, "value", value):
                self.results.add(key, registers[value])
            case Return(key, kind, value, path):
                self._lease.release()
                self.results.add(key, self._read_path(registers[value] if value else path, kind))

    def _call(self, function: Callable[..., Any], args: list[Any], *, on_gpu: bool) -> Any:
        is_watched = self._channel.gpus and not on_gpu
        watch = gpu_access.forbidden(function) if is_watched else contextlib.nullcontext()
        with self._users_code(on_gpu=on_gpu), watch:
            return function(*args)

    @contextlib.contextmanager
    def _users_code(self, *, on_gpu: bool) -> Iterator[None]:
        """Wrap a run of the user's code: set the lease before it, and check the GPU after it.

        The code may kill the process, so the client first gets what has been returned.
        """
        if not on_gpu:
            self._lease.release()
        if self.results:
            self._channel.ask(rpc.PartialResults(), self.results.take())
        if on_gpu:
            self._lease.acquire()
        try:
            with interrupts.raising():
                self._channel.check()
                yield
        except Exception as error:
            if on_gpu and not faults.names_its_kind(error) and accelerator.late_error():
                raise InstructionError("runtime", errors.describe(error)) from error
            raise
        if on_gpu and (late := accelerator.late_error()):
            raise InstructionError("runtime", f"{type(late).__name__}: {late}")
        if on_gpu and (reason := driver.failed_launch()):
            raise InstructionError(
                "runtime", f"A CUDA call failed, and nothing checked it: {reason}"
            )

    def _to_device(self, tensor: Tensor) -> Any:
        try:
            importlib.import_module("torch")
        except ImportError as error:
            raise InstructionError(
                "unavailable", f"A tensor needs torch on the worker: {error}"
            ) from None
        device = accelerator.available()
        self._channel.gpu_check.before_use(["torch"])
        return tensor.as_torch().to(device or "cpu", copy=True)

    def _write_file(self, path: str, data: bytearray) -> None:
        target = Folder(self._root).locate(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(target, "xb") as file:
            file.write(data)
        importlib.invalidate_caches()

    def _read_path(self, path: object, kind: str) -> ReturnedFile | ReturnedFolder:
        place = paths.locate(self._root, paths.normalised(path))
        if place.is_dir() != (kind == "folder"):
            raise ValueError(f"{path} is not a {kind}.")
        if kind == "file":
            return ReturnedFile(place.read_bytes())
        tree = {name: place / name for name in sorted(paths.walk(place))}
        files = {name: ReturnedFile(at.read_bytes()) for name, at in tree.items() if at.is_file()}
        return ReturnedFolder(files, tuple(name for name in tree if name not in files))


def _gpu_numbers(gpus: str) -> list[int]:
    """The server's numbers for the devices in a value of `CUDA_VISIBLE_DEVICES`."""
    names = gpus.split(",") if gpus else []
    if all(name.isdecimal() for name in names):
        return list(map(int, names))
    from kcoral_jupyter import devices  # NVML's module is slow to import.

    found = devices.discover()
    return [gpu.index for name in names for gpu in found.named(name)]


def _load_module(id: str, source: str) -> types.ModuleType:
    """Execute an uploaded source as a new module.

    Triton reads a kernel's source, and dataclasses look their module up, so both are registered.
    """
    module = types.ModuleType(f"uploaded_{len(sys.modules)}")
    sys.modules[module.__name__] = module
    module.__file__ = name = f"{faults.UPLOADED}{id}>"
    lines = io.StringIO(source.removeprefix("\ufeff"), newline=None).readlines()
    linecache.cache[name] = len(source), None, lines, name
    exec(compile("".join(lines), name, "exec", dont_inherit=True), vars(module))
    return module


def _attribute(module: object, id: str, name: str) -> Any:
    if isinstance(module, libraries.Library):
        return module.function(name)
    if not isinstance(module, types.ModuleType):
        raise InstructionError(
            "runtime", f"get_function needs a module or a library, and {id!r} is neither."
        )
    if name not in vars(module):
        raise InstructionError("parse", f"The module {id!r} defines no name {name!r}.")
    return vars(module)[name]


@contextlib.contextmanager
def _as_a_script() -> Iterator[None]:
    """Run a block with real files for its streams and no event loop running, unlike a cell."""
    loop = asyncio.get_running_loop()
    stdout, stderr = (
        io.TextIOWrapper(io.FileIO(fd, "w", False), "utf-8", "replace", write_through=True)
        for fd in (1, 2)
    )
    pipes = [os.dup(1), os.dup(2)]  # The program may put something else in their places.
    asyncio._set_running_loop(None)
    try:
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            yield
    finally:
        asyncio._set_running_loop(loop)
        ctypes.CDLL(None).fflush(None)
        while any(map(_has_unread, pipes)):  # Or the cell's end could overtake its output.
            time.sleep(0.001)


def _has_unread(pipe: int) -> bool:
    try:
        return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
    except OSError:
        return False
