"""NVRTC, which is quick and knows only device code, and nvcc, which builds whole programs."""

import io
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from kcoral_jupyter import cuda_toolkit
from kcoral_jupyter.cuda.source import readable
from kcoral_jupyter.errors import KCoralError

_STANDARD = "c++17"
_INSTALL_HINT = 'Install the `cuda` extra there: `%kcoral %pip install "kcoral-jupyter[cuda]"`.'
_NO_NVCC = (
    "A cell with `main`, host code or host headers needs nvcc, and the worker has none. "
    "Install the CUDA Toolkit there, and put nvcc on the server's PATH or set CUDA_HOME."
)
# NVRTC has one status for every error in the source, so only its log tells host code.
_NEEDS_HOST_COMPILER = re.compile(
    r'JIT mode|open source file|identifier "(INFINITY|NAN|M_\w+|U?INT_M..)" is undefined'
)
_NVCC_SETTINGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "CPATH")


class CompileError(KCoralError):
    """The compiler refused the cell."""


class NeedsNvcc(CompileError):
    """The cell has host code, or includes a header that only a host compiler has."""


class Compiled(NamedTuple):
    """What a compiler gives: a cubin, an executable if it linked one, and its warnings."""

    cubin: bytes
    program: bytes
    log: str


class Nvrtc:
    """Compiles device code in this process. `identity` goes into the key of a cached build."""

    name = "NVRTC"

    def __init__(self) -> None:
        try:
            import cuda.core  # noqa: F401
            from cuda import pathfinder
            from cuda.bindings import nvrtc

            version = nvrtc.nvrtcVersion()[1:]
        except (ImportError, RuntimeError) as error:
            raise KCoralError(f"The worker cannot load NVRTC ({error}). {_INSTALL_HINT}") from None
        folders = map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl", "nvcc"))
        self._includes = list(dict.fromkeys(filter(None, folders)))
        self._has_cache = version >= (12, 9)  # It is the driver's, so using it would start CUDA.
        self.identity = f"{self.name} {version} {self._includes}"

    def compile(self, text: str, arch: str) -> Compiled:
        from cuda.core import Program, ProgramOptions

        log = io.StringIO()
        options = ProgramOptions(
            arch=arch, std=_STANDARD, include_path=[".", *self._includes], no_cache=self._has_cache
        )
        try:
            cubin = Program(text, "c++", options).compile("cubin", logs=log).code
        except Exception as error:  # Its class is private to cuda-core.
            message = readable(str(error).split("compilation log:", 1)[-1])
            if "--gpu-architecture" in message:
                raise CompileError(f"The worker's NVRTC cannot compile for {arch}.") from None
            failure = NeedsNvcc if _NEEDS_HOST_COMPILER.search(message) else CompileError
            raise failure(f"\n{message}") from None
        return Compiled(bytes(cubin), b"", readable(log.getvalue()))


class Nvcc:
    """Runs nvcc, to build a whole program if it `links`, and otherwise a cubin."""

    name = "nvcc"

    def __init__(self, *, links: bool) -> None:
        if not (path := cuda_toolkit.find("nvcc")):
            raise KCoralError(_NO_NVCC)
        self._path = path
        self._links = links
        version = subprocess.run([self._path, "--version"], capture_output=True).stdout
        self.identity = f"{version!r} {links} {list(map(os.environ.get, _NVCC_SETTINGS))}"

    def compile(self, text: str, arch: str) -> Compiled:
        """Compile a source. With no `arch`, a program is for nvcc's default, and has no cubin."""
        with tempfile.TemporaryDirectory(prefix="kcoral-nvcc-") as folder:
            source, target = Path(folder, "cell.cu"), Path(folder, "built")
            source.write_text(text, encoding="utf-8")
            flags = [f"-std={_STANDARD}", "-O3", "-I.", "--keep", f"--keep-dir={folder}"]
            if not self._links:
                flags += ["-cubin", f"-arch={arch}"]
            elif arch:  # `-arch=sm_90a` would also build for plain sm_90, which lacks `wgmma`.
                virtual = arch.replace("sm_", "compute_")
                flags.append(f"-gencode=arch={virtual},code=[{arch},{virtual}]")
            done = subprocess.run(
                [self._path, *flags, source, "-o", target],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            log = readable(done.stdout.decode(errors="replace"))
            if done.returncode:
                raise CompileError(f"\n{log}")
            if not self._links:
                return Compiled(target.read_bytes(), b"", log)
            cubin = min(Path(folder).glob("cell*.cubin"), default=None)
            return Compiled(cubin.read_bytes() if arch and cubin else b"", target.read_bytes(), log)
