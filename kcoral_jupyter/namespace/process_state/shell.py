"""State of the shell that travels: folder, import path, `__future__` imports and extensions."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import Any

from kcoral_jupyter.ipython_internals import autoreloader
from kcoral_jupyter.namespace.process_state.libraries import Values
from kcoral_jupyter.values.bytecode import POSTPONED_ANNOTATIONS
from kcoral_jupyter.values.context import Context

_PREFIXES = (sys.prefix, sys.base_prefix)


def read(shell: Any, context: Context, same_folder: bool) -> Values:
    """The shell's current state, with paths as the other side can use them."""

    with contextlib.suppress(FileNotFoundError):  # A purge must not cost a session its save.
        context.cwd = os.getcwd()

    def portable(path: str) -> str | None:
        absolute = os.path.normpath(os.path.join(context.cwd, path))
        return _portable(absolute, context.folder, context.mounts, same_folder)

    own = (p for p in sys.path if p and isinstance(p, str) and not p.startswith(_PREFIXES))
    return {
        "cwd": portable("."),
        "path": [each for each in map(portable, own) if each],
        "extensions": sorted(shell.extension_manager.loaded - {"kcoral_jupyter"}),
        "postponed": bool(shell.compile.flags & POSTPONED_ANNOTATIONS),
        "autoreload": _read_autoreload(reloader) if (reloader := autoreloader(shell)) else None,
    }


def _read_autoreload(reloader: Any) -> Values:
    flags = {name: getattr(reloader, name) for name in ("enabled", "check_all", "autoload_obj")}
    return flags | {"modules": dict(reloader.modules), "skip_modules": dict(reloader.skip_modules)}


@functools.lru_cache
def _portable(
    absolute: str, folder: Path | None, mounts: tuple[str, ...], same_folder: bool
) -> str | None:
    """A path relative to the project's root. Outside it, None unless both sides have it."""
    if folder and Path(absolute).is_relative_to(folder):
        return Path(absolute).relative_to(folder).as_posix()
    return absolute if same_folder or any(map(Path(absolute).is_relative_to, mounts)) else None


def write(shell: Any, context: Context, values: Values) -> None:
    """Apply the values of `read` that have changed on the other side."""
    assert context.folder
    if "cwd" in values and values["cwd"] is None:
        context.warnings.append(
            "The working directory has left the project, so a relative path no longer means the "
            "same file on both sides. Go back, or disconnect and connect from there."
        )
    elif "cwd" in values:
        (context.folder / values["cwd"]).mkdir(parents=True, exist_ok=True)
        os.chdir(context.folder / values["cwd"])
    present = {os.path.abspath(each) for each in sys.path if each}
    for path in reversed(values.get("path", ())):
        if (absolute := os.path.abspath(context.folder / path)) not in present:
            sys.path.insert(sys.path.index("") if "" in sys.path else 0, absolute)
    if values.get("postponed"):
        shell.compile.flags |= POSTPONED_ANNOTATIONS
    for name in values.get("extensions", ()):
        with contextlib.suppress(Exception):  # If a cell does need it, its magic will be missing.
            shell.extension_manager.load_extension(name)
    if values.get("autoreload"):
        vars(autoreloader(shell)).update(values["autoreload"])
