"""Have the project's own packages import on the worker, with their metadata and no installer."""

import contextlib
import os
import sys
from pathlib import Path

from kcoral_jupyter import atomic
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.wire.project import short_hash
from kcoral_jupyter.wire.rpc import ProjectView
from kcoral_server.worker.project_copy import ProjectCopy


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
    own = [store + short_hash(repr(view.metadata))] if view.metadata else []
    for name, text in view.metadata.items():
        if not (place := Path(own[0], name)).exists():
            with contextlib.suppress(OSError):  # On a full disk, the package is simply not found.
                place.parent.mkdir(parents=True, exist_ok=True)
                with atomic.replacing(place) as file:
                    file.write(text.encode())
    sys.path[:] = [each for each in sys.path if not str(each).startswith(store)]
    sys.path[1:1] = own  # Code may take the first entry for its own folder.
    inherited = os.environ.get("PYTHONPATH", "")
    if own or store in inherited:
        others = [each for each in inherited.split(":") if each and not each.startswith(store)]
        os.environ["PYTHONPATH"] = ":".join(own + others)
