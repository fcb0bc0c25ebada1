"""Where the CUDA Toolkit's programs are looked for."""

import os
import shutil
import sys
from collections.abc import Mapping

PROGRAMS = ("nvcc", "ncu", "compute-sanitizer")


def homes(env: Mapping[str, str] = os.environ) -> list[str]:
    """The folders that may hold a toolkit which is not on `PATH`."""
    named = filter(None, map(env.get, ("CUDA_HOME", "CUDA_PATH")))
    return [*named, sys.prefix, "/usr/local/cuda"]


def find(program: str, env: Mapping[str, str] = os.environ) -> str | None:
    """The path of one of `PROGRAMS`, for a process that has the environment `env`."""
    folders = [env.get("PATH", ""), *(f"{home}/bin" for home in homes(env))]
    return shutil.which(program, path=os.pathsep.join(filter(None, folders)))
