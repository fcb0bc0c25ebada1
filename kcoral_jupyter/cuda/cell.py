"""What `%%kcoral_cuda` does, on the worker."""

import keyword
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kcoral_jupyter import accelerator, devices, formatting
from kcoral_jupyter.cuda import builds
from kcoral_jupyter.cuda.builds import Build
from kcoral_jupyter.cuda.kernel import Kernel
from kcoral_jupyter.cuda.source import Source
from kcoral_jupyter.display import notices
from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.errors import KCoralError, UsageError
from kcoral_jupyter.syntax.cuda import CUDA

_NO_KERNEL = (
    "The cell has no `main` and no `__global__` kernel. A template counts once it is instantiated, "
    "as by `template __global__ void scale<float>(float*, int);`."
)


class ProgramFailed(KCoralError):
    """The cell's `main` did not return 0."""


def run(
    line: str,
    cell: str,
    namespace: dict[str, Any],
    notify: Callable[[Notice], None],
    fetch: Callable[[set[str]], None],
) -> None:
    """Compile a cell, bind its kernels in `namespace`, and run its `main` if it has one."""
    own_arch = _own_arch()
    arch = CUDA.read(line).arch or own_arch
    source = Source.read(cell, _magic_line(namespace) + 1, fetch)
    if not arch and not source.has_main:
        raise UsageError(
            "This worker has no GPU to compile for. Name the one that is to run the kernels, as in "
            "`%%kcoral_cuda --arch sm_90`."
        )
    built = builds.build(source, arch)
    if built.log:
        notify(_verbatim(built.log))
    kernels = _kernels(built, arch)
    namespace.update(kernels)
    if kernels or built.program:
        notify(notices.quiet(_summary(built, arch, kernels)))
    else:
        notify(notices.warning(_NO_KERNEL))
    if built.program:
        if not own_arch:
            notify(notices.warning("This worker has no GPU, so the program's CUDA calls fail."))
        _execute(built.program)


def _own_arch() -> str:
    """The architecture of the worker's first GPU, or "". NVML tells without starting CUDA."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
    found = devices.discover().named(first) if first else []  # It may not be NVIDIA's.
    return accelerator.with_arch_suffix(found[0].arch) if found and found[0].arch else ""


def _magic_line(namespace: dict[str, Any]) -> int:
    """The line of the cell that called us: the first, or the second under `%%kcoral`."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals is not namespace:
        frame = frame.f_back
    return int(frame.f_lineno) if frame else 1


def _kernels(built: Build, arch: str) -> dict[str, Kernel]:
    """A build's kernels, by the Python name that each is bound to."""
    found = {}
    for bare in dict.fromkeys(each.bare_name for each in built.signatures):
        name = f"{bare}_" if keyword.iskeyword(bare) else bare
        overloads = tuple(each for each in built.signatures if each.bare_name == bare)
        found[name] = Kernel(name, arch, built.cubin, overloads)
    return found


def _summary(built: Build, arch: str, kernels: dict[str, Kernel]) -> str:
    made = [
        f"`{each}`" if name == each.bare_name else f"`{each}` as `{name}`"
        for name, kernel in kernels.items()
        for each in kernel.signatures
    ]
    what = formatting.listed(["the program", *made] if built.program else made)
    how = "from the cache" if built.is_cached else f"with {built.compiler}"
    return f"Built {what} for {arch}, {how}." if arch else f"Built {what}, {how}."


def _verbatim(log: str) -> Notice:
    html = f'<pre style="margin:0;white-space:pre;overflow-x:auto">{notices.plain(log)}</pre>'
    return Notice(log, notices.boxed(html, notices.AMBER))


def _execute(program: bytes) -> None:
    """Run a program. It writes to the worker's streams a line at a time, as to a terminal."""
    by_line = ["stdbuf", "-oL"] if shutil.which("stdbuf") else []
    with tempfile.TemporaryDirectory(prefix="kcoral-cuda-") as folder:
        path = Path(folder, "cell")
        path.write_bytes(program)
        path.chmod(0o700)
        status = subprocess.run([*by_line, str(path)], stdin=subprocess.DEVNULL).returncode
    if status < 0:
        raise ProgramFailed(f"The program was killed by a signal: {signal.strsignal(-status)}.")
    if status:
        raise ProgramFailed(f"The program exited with status {status}.")
