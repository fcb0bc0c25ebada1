"""Compile a source once. Builds are cached on disk, under a hash of all that went into them."""

import contextlib
import hashlib
import os
from pathlib import Path

import msgspec
import platformdirs

from kcoral_jupyter import atomic
from kcoral_jupyter.cuda import signatures
from kcoral_jupyter.cuda.compilers import CompileError, NeedsNvcc, Nvcc, Nvrtc
from kcoral_jupyter.cuda.signatures import Signature
from kcoral_jupyter.cuda.source import Source
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.lru_folder import LruFolder
from kcoral_jupyter.version import __version__

_MOST_CACHED = 200


class Build(msgspec.Struct, frozen=True):
    """A compiled cell. `program` is its executable, if it has a `main`."""

    compiler: str
    cubin: bytes
    signatures: list[Signature]
    program: bytes
    log: str
    is_cached: bool = False


def build(source: Source, arch: str) -> Build:
    """Compile with NVRTC where that can, and otherwise with nvcc."""
    if source.has_main:
        return _cached(Nvcc(links=True), source, arch)
    try:
        return _cached(Nvrtc(), source, arch)
    except NeedsNvcc as refusal:
        try:
            nvcc = Nvcc(links=False)
        except KCoralError as missing:
            raise CompileError(f"{refusal}\n\n{missing}") from None
    return _cached(nvcc, source, arch)


def _cached(compiler: Nvrtc | Nvcc, source: Source, arch: str) -> Build:
    """The build from the cache, or else a new one, which is added to it."""
    if not source.is_complete:
        return _compile(compiler, source, arch)
    inputs = __version__, compiler.identity, arch, source.text, sorted(source.headers.items())
    key = hashlib.sha256(msgspec.msgpack.encode(inputs)).hexdigest()
    cache = os.environ.get("KCORAL_CACHE") or platformdirs.user_cache_dir("kcoral-jupyter", False)
    folder = LruFolder(Path(cache, "cuda"), _MOST_CACHED, weigh=lambda size: 1)
    path = folder.path / key
    with contextlib.suppress(OSError, msgspec.DecodeError):
        cached = msgspec.msgpack.decode(path.read_bytes(), type=Build)
        path.touch()
        return msgspec.structs.replace(cached, is_cached=True)
    built = _compile(compiler, source, arch)
    folder.prepare()
    # A cache that cannot be written costs only time.
    with contextlib.suppress(OSError), atomic.replacing(path, mode=0o600) as file:
        file.write(msgspec.msgpack.encode(built))
    folder.trim()
    return built


def _compile(compiler: Nvrtc | Nvcc, source: Source, arch: str) -> Build:
    cubin, program, log = compiler.compile(source.text, arch)
    found = signatures.find(cubin, lambda more: compiler.compile(source.text + more, arch).cubin)
    return Build(compiler.name, cubin, found, program, log)
