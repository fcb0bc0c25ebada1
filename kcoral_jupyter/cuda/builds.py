"""Compile a source once. What was built is kept on disk, under a hash of all that went into it."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import msgspec
import platformdirs

from kcoral_jupyter import __version__
from kcoral_jupyter.cuda import signatures
from kcoral_jupyter.cuda.compilers import CompileError, NeedsNvcc, Nvcc, Nvrtc
from kcoral_jupyter.cuda.signatures import Signature
from kcoral_jupyter.cuda.source import Source
from kcoral_jupyter.errors import KCoralError

_MOST_KEPT = 200


class Build(msgspec.Struct, frozen=True):
    compiler: str
    cubin: bytes
    signatures: list[Signature]
    program: bytes
    log: str
    is_cached: bool = False


def build(source: Source, arch: str) -> Build:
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
    if not source.is_complete:
        return _compile(compiler, source, arch)
    inputs = __version__, compiler.identity, arch, source.text, sorted(source.headers.items())
    key = hashlib.sha256(msgspec.msgpack.encode(inputs)).hexdigest()
    path = Path(platformdirs.user_cache_dir("kcoral-jupyter", False), "cuda", key)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        kept = msgspec.msgpack.decode(path.read_bytes(), type=Build)
        path.touch()
        return msgspec.structs.replace(kept, is_cached=True)
    built = _compile(compiler, source, arch)
    with contextlib.suppress(OSError):  # A cache that cannot be written costs only time.
        _keep(path, built)
    return built


def _compile(compiler: Nvrtc | Nvcc, source: Source, arch: str) -> Build:
    cubin, program, log = compiler.compile(source.text, arch)
    found = signatures.find(cubin, lambda more: compiler.compile(source.text + more, arch).cubin)
    return Build(compiler.name, cubin, found, program, log)


def _keep(path: Path, built: Build) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(msgspec.msgpack.encode(built))
    os.replace(draft.name, path)
    for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_MOST_KEPT]:
        old.unlink()
