"""What a Python does for us as it starts. Importing this connects a cell's child to its worker."""

import os
import sys

from kcoral_jupyter.worker.children import VARIABLE

_HOST_PATH = "KCORAL_HOST_PYTHONPATH"
_SHADOWS = ("libtorch", "libcudart", "libcudnn", "libcublas", "libnccl", "libnvJitLink")
_NEEDED = ("libcuda.so", "libpython")


def in_private_environment() -> None:
    """Keep the host's own packages and CUDA libraries from shadowing the environment's.

    Container images and cluster modules name theirs in `PYTHONPATH` and `LD_LIBRARY_PATH`. The
    server changes both for all that it starts. The host's modules can still be imported, last.
    """
    if sys.orig_argv[1:3] == ["-m", "kcoral_server"]:
        hosts = os.environ.pop("PYTHONPATH", "")
        os.environ[_HOST_PATH] = hosts or os.environ.get(_HOST_PATH, "")
        shadowing = set(map(os.path.abspath, hosts.split(":"))) if hosts else set()
        sys.path[:] = [each for each in sys.path if each not in shadowing]
        if libraries := os.environ.get("LD_LIBRARY_PATH"):
            os.environ["LD_LIBRARY_PATH"] = ":".join(filter(_is_harmless, libraries.split(":")))
    if not sys.flags.isolated:
        sys.path += filter(None, os.environ.get(_HOST_PATH, "").split(":"))


def _is_harmless(folder: str) -> bool:
    """Whether a folder has none of a framework's libraries, or has what nothing can do without."""
    names = os.listdir(folder) if os.access(folder, os.R_OK) and os.path.isdir(folder) else []
    has_needed = any(name.startswith(_NEEDED) for name in names)
    return has_needed or not any(name.startswith(_SHADOWS) for name in names)


# An installer, and the Pythons that it starts, must see the environment as it is.
if any(os.path.basename(word) in ("pip", "pip3") for word in sys.orig_argv[1:3]):
    os.environ.pop(VARIABLE, None)
if os.environ.get(VARIABLE) and not sys.flags.isolated:
    from kcoral_jupyter.worker.children import hooks

    hooks.install()
