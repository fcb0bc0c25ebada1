"""Let a shell command, as in `!accelerate launch` or `!ruff`, install the package that has it.

Each command that the environment lacks gets a stand-in, which runs this module as a program.
"""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from kcoral_jupyter import atomic
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.worker.children import VARIABLE, link

_HEADER = b"#!/bin/sh\n# It installs its package, which replaces it.\n"


def offer(packages: Mapping[str, str]) -> None:
    """Put stand-ins beside this Python. `packages` has, by command, the name of its package."""
    for command, package in packages.items():
        place = Path(sys.executable).with_name(command)
        if not place.exists():
            run = shlex.join([sys.executable, "-Im", __name__, package])
            atomic.write(place, _HEADER + os.fsencode(f'exec {run} "$0" "$@"\n'), 0o755)


def _run(package: str, place: str, *arguments: str) -> None:
    """Run the package's command or, if the worker does not install it, the host's own."""
    folder, command = os.path.split(os.path.abspath(place))
    failure = f"{command}: command not found"
    try:
        if VARIABLE in os.environ:
            link.ask(os.environ[VARIABLE], "command", package)
    except KCoralError as error:
        failure = str(error)
    others = (shutil.which(command, path=each) for each in [folder, *os.get_exec_path()])
    for program in filter(None, others):
        with open(program, "rb") as file:
            if file.read(len(_HEADER)) != _HEADER:
                os.execv(program, [program, *arguments])
    print(failure, file=sys.stderr)
    sys.exit(127)


if __name__ == "__main__":
    _run(*sys.argv[1:])
