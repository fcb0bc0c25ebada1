"""An error in a program as data, under the kind that stock KCoral gives it."""

import sys
import traceback
from pathlib import Path

from kcoral_jupyter import errors
from kcoral_jupyter.jobs.instructions import Call, Instruction, Return, Upload
from kcoral_jupyter.link.rpc import Fault

UPLOADED = "<uploaded:"
"""How the file name of an uploaded module begins."""
FALLBACK = str(Path(__file__).with_name("fallback"))
"""The folder of the `kcoral` package that programs import if stock KCoral is not installed."""

_KINDS = (
    "parse", "engine", "runtime", "compile", "serialization", "unavailable", "correctness",
    "gpu_access",
)  # fmt: skip
_LONGEST_TRACEBACK = 1 << 16


class InstructionError(errors.KCoralError):
    """An instruction cannot be carried out, for a reason that has its own kind."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class GpuAccessError(InstructionError):
    """A `cpu_only` function used the GPU by `call`. `stack` has the uploaded frames at the time."""

    def __init__(self, call: str, stack: list[traceback.FrameSummary]) -> None:
        self.call = call
        self.stack = stack
        self.location = "an unknown place"
        if stack:
            self.location = f"{stack[-1].filename}:{stack[-1].lineno} in {stack[-1].name}"
        super().__init__(
            "gpu_access",
            f"A cpu_only function used the GPU, by {call} at {self.location}. Others may be "
            "using it then. Move that work to a function that is not cpu_only.",
        )


def describe(error: BaseException, index: int, instruction: Instruction) -> Fault:
    """The fault to report for an error that the instruction at `index` raised."""
    kind, message = _classify(error, instruction)
    call = location = frames = ""
    if isinstance(error, GpuAccessError):
        call, location = error.call, error.location
        frames = "".join(traceback.format_list(error.stack))
    elif raised := error.__cause__ if isinstance(error, InstructionError) else error:
        frames = _users_traceback(raised)
    texts = message, frames[-_LONGEST_TRACEBACK:], call, location
    return Fault(index, kind, *map(_encodable, texts))


def names_its_kind(error: BaseException) -> bool:
    """Whether this is a `kcoral.errors.ExecutionError`, from stock KCoral or from `FALLBACK`."""
    return isinstance(error, getattr(sys.modules.get("kcoral.errors"), "ExecutionError", ()))


def _classify(error: BaseException, instruction: Instruction) -> tuple[str, str]:
    """An error's kind, and its message."""
    description = errors.describe(error)
    if isinstance(error, InstructionError) or names_its_kind(error):
        kind = getattr(error, "kind", None)
        if kind in _KINDS:
            return str(kind), str(error)
        return "engine", f"{description} (Its kind, {kind!r}, is none of {', '.join(_KINDS)}.)"
    if _needs_stock(error):
        return "unavailable", (
            f"{description}. Code that imports `kcoral.builtins` needs stock KCoral on the worker: "
            "`pip install kcoral` there."
        )
    match instruction:
        case Upload(kind="module"):
            return "parse", description
        case Return(key):
            return "serialization", f"Cannot return {key!r}. {description}"
        case Call() if isinstance(error, Exception):
            return "engine", description
    return "runtime", description


def _needs_stock(error: BaseException) -> bool:
    """Whether an import failed for want of a part of `kcoral` that `FALLBACK` lacks."""
    if not isinstance(error, ImportError) or (error.name or "").partition(".")[0] != "kcoral":
        return False
    return str(getattr(sys.modules.get("kcoral"), "__file__", FALLBACK)).startswith(FALLBACK)


def _users_traceback(error: BaseException) -> str:
    """An error's traceback, from the first frame of an uploaded module on."""
    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith(UPLOADED):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
