"""Give the worker the project's own packages, with their metadata and commands, uninstalled."""

import contextlib
import os
import shlex
import sys
from importlib import metadata
from pathlib import Path

from kcoral_jupyter import atomic
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.files.messages import ProjectView
from kcoral_jupyter.files.worker.project_copy import ProjectCopy
from kcoral_jupyter.link.project import short_hash


def provide(view: ProjectView, copy: ProjectCopy) -> None:
    """Take the notebook's import path within the project, and its packages' metadata."""
    for place in reversed(import_path(view, copy)):
        if place not in sys.path:
            sys.path.insert(sys.path.index("") + 1 if "" in sys.path else 0, place)
    provide_metadata(view, copy)


def import_path(view: ProjectView, copy: ProjectCopy) -> list[str]:
    """Where the copy has the folders that the notebook imports from."""
    places = []
    for path in view.import_paths:
        with contextlib.suppress(KCoralError):
            places.append(os.path.normpath(copy.folder.place(path)))
    return places


def provide_metadata(view: ProjectView, copy: ProjectCopy) -> None:
    """Put `.dist-info` folders where this Python, and any that it starts, look first.

    Notebooks on one copy may have different packages, so each set has a folder of its own.
    """
    store = f"{copy.record.place}/packages/"
    own = [store + short_hash(repr((view.metadata, sys.executable)))] if view.metadata else []
    with contextlib.suppress(OSError):  # On a full disk, the package is simply not found.
        for name, text in view.metadata.items():
            _write_once(Path(own[0], name), text, 0o644)
        points = (point for each in metadata.distributions(path=own) for point in each.entry_points)
        for point in points:
            if point.group == "console_scripts" and "/" not in point.name:
                _write_once(Path(own[0], ".bin", point.name), _launcher(point), 0o755)
    sys.path[:] = [each for each in sys.path if not str(each).startswith(store)]
    sys.path[1:1] = own  # Code may take the first entry for its own folder.
    for variable, ours in [("PYTHONPATH", own), ("PATH", [f"{each}/.bin" for each in own])]:
        inherited = os.environ.get(variable, "")
        if own or store in inherited:
            others = [each for each in inherited.split(":") if each and not each.startswith(store)]
            os.environ[variable] = ":".join(ours + others)


def _launcher(point: metadata.EntryPoint) -> str:
    """A command's script. It is also one for `sh`, as a `#!` line cannot hold every path."""
    return (
        f"#!/bin/sh\n'''exec' {shlex.quote(sys.executable)} \"$0\" \"$@\"\n' '''\n"
        "from importlib.metadata import EntryPoint\n"
        f"main = EntryPoint('', {point.value!r}, '').load()\n"
        "if __name__ == '__main__':\n"
        "    raise SystemExit(main())\n"
    )


def _write_once(place: Path, text: str, mode: int) -> None:
    if not place.exists():
        atomic.write(place, text.encode(), mode)
