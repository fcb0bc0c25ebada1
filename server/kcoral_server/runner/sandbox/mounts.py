"""What of the server's files and environment a sandboxed worker may see."""

import contextlib
import json
import os
import re
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kcoral_jupyter import cuda_toolkit

_SYSTEM = (
    "/usr /bin /sbin /lib /lib32 /lib64 /etc /opt /sys /nix/store /run/nvidia /run/opengl-driver"
)
_TOOLKIT_PARTS = "bin include lib lib64 nvvm targets extras compute-sanitizer nsight-compute*"
_USEFUL = re.compile(
    r"LANG|LANGUAGE|TZ|TERM|USER|LOGNAME|SHELL|CC|CXX|CPATH|(LD_)?LIBRARY_PATH|LD_PRELOAD|"
    r"HF_ENDPOINT|\w+_CA_BUNDLE|(?i:(https?|no)_proxy)|"
    r"(LC|CUDA|CUDNN|CUBLAS|NVIDIA|NVCC|NCCL|OMP|MKL|OPENBLAS|TORCH|PYTORCH|TRITON|PIP|SSL_CERT|HF_HUB)_\w+|"
    r"PYTHON\w+"
)
_SECRET_NAME = re.compile("TOKEN|SECRET|PASS|KEY|CRED|AUTH")
_SECRET_VALUE = re.compile(r"://[^/\s]+@")


def environment(passed: Sequence[str]) -> dict[str, str]:
    """The variables named in `passed`, and the useful ones that do not look like secrets."""
    return {
        name: value
        for name, value in os.environ.items()
        if name in passed
        or (
            _USEFUL.fullmatch(name)
            and not (_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))
        )
    }


def visible(added: Sequence[Path]) -> list[str]:
    """The paths to mount for reading, with those that the operator has `added`.

    Outermost first. What is found by itself is never the whole of the home or of `/tmp`.
    """
    home = Path.home().resolve()
    tools = (
        each
        for name in ("PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH")
        for each in os.environ.get(name, "").split(os.pathsep)
    )
    found = [
        *_SYSTEM.split(),
        os.path.realpath("/etc/resolv.conf"),
        *_python(),
        *_toolkit(home),
        *(each for each in tools if not Path(each).resolve().is_relative_to(home)),
    ]
    private = home, Path(tempfile.gettempdir()).resolve(), Path("/tmp")
    paths = [Path(each) for each in found if os.path.isabs(each) and os.path.exists(each)]
    paths = [path for path in paths if not any(p.is_relative_to(path.resolve()) for p in private)]
    kept: list[Path] = []
    for path in sorted({form for each in (*paths, *added) for form in (each, each.resolve())}):
        if not any(map(path.is_relative_to, kept)):
            kept.append(path)
    return list(map(str, kept))


def masked(visible: list[str], hidden: Sequence[Path]) -> list[str]:
    """The paths to cover: the server's own where they show, and what in `/etc` is private."""
    found = set(_private_under("/etc"))
    for root in map(Path, visible):
        for path in (each.resolve() for each in hidden if each.exists()):
            if path != root.resolve() and path.is_relative_to(root.resolve()):
                found.add(str(root / path.relative_to(root.resolve())))
    return [path for path in sorted(found) if found.isdisjoint(map(str, Path(path).parents))]


def _python() -> Iterator[str]:
    """The folders that this Python and its packages are in, editable ones included."""
    yield from (sys.prefix, sys.base_prefix, sys.exec_prefix, *sys.path[1:])
    yield str(Path(__file__).parents[2])
    yield sys.modules["kcoral_jupyter"].__path__[0]
    link = Path(sys.executable)
    while link.is_symlink():
        link = link.parent / link.readlink()
        yield os.path.normpath(link.parent)
    for package in metadata.distributions():
        with contextlib.suppress(ValueError, KeyError):
            origin = json.loads(package.read_text("direct_url.json") or "")
            if origin["dir_info"]["editable"]:
                yield unquote(urlsplit(origin["url"]).path)


def _toolkit(home: Path) -> Iterator[str]:
    """The folders that CUDA's programs need. Of the home, only a toolkit that a variable names."""
    roots = list(map(Path, cuda_toolkit.homes()))
    for program in filter(None, map(cuda_toolkit.find, cuda_toolkit.PROGRAMS)):
        folder = Path(program).resolve().parent
        if not folder.is_relative_to(home):
            yield str(folder)
            roots.append(folder.parent)
    for root in roots:
        if not home.is_relative_to(root.resolve()):
            yield from (str(path) for part in _TOOLKIT_PARTS.split() for path in root.glob(part))


def _private_under(folder: str) -> Iterator[str]:
    """What under `folder` is not readable by everyone."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.stat(follow_symlinks=False).st_mode & stat.S_IROTH:
                yield entry.path
            elif entry.is_dir(follow_symlinks=False):
                yield from _private_under(entry.path)
