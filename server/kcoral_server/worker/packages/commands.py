"""Let a shell command, as in `!accelerate launch`, install the package that has it."""

import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from kcoral_jupyter import atomic
from kcoral_jupyter.wire.packages import CatalogEntry

_SECTION = re.compile(r"^\[console_scripts\]\s*$(.*?)(?=^\[|\Z)", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^\s*(\w[\w.-]*)\s*=\s*([\w.]+)", re.MULTILINE)
_MARK = "# It installs its package, which replaces it."


def offer(entries: Iterable[CatalogEntry]) -> None:
    """Put a stand-in beside this Python for each of the packages' commands that is not there."""
    for entry in entries:
        section = _SECTION.search(entry.metadata["entry_points.txt"])
        for name, module in _COMMAND.findall(section[1] if section else ""):
            if not (place := Path(sys.executable).with_name(name)).exists():
                install = shlex.join([sys.executable, "-c", f"import {module}"])
                again = f'! grep -q "^{_MARK}" "$0" && exec "$0" "$@"'
                with atomic.replacing(place) as file:
                    file.write(f"#!/bin/sh\n{_MARK}\n{install} >/dev/null && {again}\n".encode())
                place.chmod(0o755)
