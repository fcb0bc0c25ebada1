"""Keep a worker to its own folder, with bubblewrap."""

from kcoral_server.sandbox.bubblewrap import Sandbox, Unavailable

__all__ = ["Sandbox", "Unavailable"]
