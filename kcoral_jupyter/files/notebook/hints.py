"""Hints for a cell that did not find a file or a module of the project."""

import os
import site
import socket
import sys

from kcoral_jupyter.files import project
from kcoral_jupyter.files.folder import quoted
from kcoral_jupyter.files.sync_state import SyncState


def explain_missing_file(state: SyncState, error: FileNotFoundError) -> str:
    """A hint for a local cell that did not find a file."""
    hint = (
        f"This cell ran in the notebook: it looked on {socket.gethostname()}, from {os.getcwd()}."
    )
    path = state.folder.path_of(error.filename) if isinstance(error.filename, str) else None
    if path and state.copy(path).is_file_or_link and path not in state.absent:
        return f"{hint} The worker has it: run `%kcoral_fetch {quoted(error.filename)}`."
    return hint


def explain_own_module(state: SyncState, name: str) -> str:
    """Why the worker cannot import a module that is the user's own, or "" if it is not theirs."""
    top = name.partition(".")[0]
    place = project.locate_module(top)
    if place is None:
        ends = f"/{top}.py", f"/{top}/__init__.py", f"/{top}"
        found = next((path for path in state.index.stamps if f"/{path}".endswith(ends)), None)
        return f"The project has {found}, but its folder is not on `sys.path`." if found else ""
    installed = (*site.getsitepackages(), site.getusersitepackages(), f"{sys.base_prefix}/lib")
    if place.startswith(installed) or not os.path.isabs(place):
        return ""
    if state.folder.resolve(place) is not None:
        return f"`{top}` is yours, at {place}, but the worker found no `{name}` in its copy."
    folder = os.path.dirname(os.path.dirname(place) if "__init__." in place else place)
    return (
        f"`{top}` is yours, at {place}, which is outside the project. To add it, connect with "
        f"`--mount {quoted(folder)}`."
    )
