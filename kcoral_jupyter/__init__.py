"""Run any notebook cell on a GPU that is somewhere else: `%load_ext kcoral_jupyter`."""

from typing import Any

from kcoral_jupyter.errors import KCoralError

__all__ = ["KCoralError", "load_ipython_extension", "unload_ipython_extension"]
__version__ = "0.1.0"


def load_ipython_extension(shell: Any) -> None:
    """Register the magics. IPython calls this for `%load_ext kcoral_jupyter`."""
    from kcoral_jupyter.magics import extension

    extension.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Disconnect and remove the magics. IPython calls this for `%unload_ext`."""
    from kcoral_jupyter.magics import extension

    extension.unload(shell)
