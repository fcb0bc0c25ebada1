"""Run any notebook cell on a GPU that is somewhere else: `%load_ext kcoral_jupyter`."""

import importlib
from typing import TYPE_CHECKING, Any

from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.version import __version__ as __version__

if TYPE_CHECKING:
    from kcoral_jupyter.jobs.client import Client, ProtocolError, TransportError
    from kcoral_jupyter.jobs.functions import RemoteFunction
    from kcoral_jupyter.jobs.program import Program, Register
    from kcoral_jupyter.jobs.result import ProgramResult, RemoteExecutionError
    from kcoral_jupyter.jobs.returned import ReturnedFile, ReturnedFolder
    from kcoral_jupyter.timing import benchmark

__all__ = [
    "Client",
    "KCoralError",
    "Program",
    "ProgramResult",
    "ProtocolError",
    "Register",
    "RemoteExecutionError",
    "RemoteFunction",
    "ReturnedFile",
    "ReturnedFolder",
    "TransportError",
    "benchmark",
    "load_ipython_extension",
    "unload_ipython_extension",
]

_LAZY = {
    "Client": "jobs.client",
    "Program": "jobs.program",
    "ProgramResult": "jobs.result",
    "ProtocolError": "jobs.client",
    "Register": "jobs.program",
    "RemoteExecutionError": "jobs.result",
    "RemoteFunction": "jobs.functions",
    "ReturnedFile": "jobs.returned",
    "ReturnedFolder": "jobs.returned",
    "TransportError": "jobs.client",
    "benchmark": "timing",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


def load_ipython_extension(shell: Any) -> None:
    """Register the magics. IPython calls this for `%load_ext kcoral_jupyter`."""
    from kcoral_jupyter.notebook.magics import extension

    extension.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Disconnect and remove the magics. IPython calls this for `%unload_ext`."""
    from kcoral_jupyter.notebook.magics import extension

    extension.unload(shell)
