"""The worker's end of the socket that its children ask on."""

import contextlib
import marshal
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kcoral_jupyter import atomic
from kcoral_jupyter.errors import describe
from kcoral_jupyter.files import access_hook
from kcoral_jupyter.worker.children import VARIABLE

_SITE = str(Path(__file__).with_name("site"))
_PATIENCE = 5
"""For a child to finish its request. It may have been stopped halfway."""


class Children:
    """A thread that calls `serve` with each request.

    Its folder is within `private`, or else in a sandbox's `/tmp`. Both end with the worker.
    """

    def __init__(self, private: str, serve: Callable[..., None]) -> None:
        self.folder = tempfile.mkdtemp(dir=private if os.access(private, os.W_OK) else "/tmp")
        self._serve = serve
        self._view: dict[str, Any] = {
            "prefix": sys.prefix,
            "roots": (),
            "import_path": [],
            "offer": ({}, {}),
            "has_gpu": False,
        }
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"{self.folder}/socket")
        self._listener.listen(socket.SOMAXCONN)
        # Or a fork that outlives us would keep the socket open, with nobody to answer.
        os.register_at_fork(after_in_child=self._listener.close)
        threading.Thread(target=self._run, name="kcoral children", daemon=True).start()

    def publish(self, **changes: Any) -> None:
        """Change what children know of the project and the packages, and have new ones look."""
        if self._view | changes != self._view:
            self._view |= changes
            with access_hook.suspended(), contextlib.suppress(OSError):
                self._write_view()
        # A cell, or a restored session, may have replaced these.
        os.environ[VARIABLE] = self.folder
        if _SITE not in (inherited := os.environ.get("PYTHONPATH", "")).split(":"):
            os.environ["PYTHONPATH"] = f"{_SITE}:{inherited}".removesuffix(":")

    def _write_view(self) -> None:
        with atomic.replacing(Path(self.folder, "view")) as file:
            marshal.dump(self._view, file)

    def _run(self) -> None:
        with access_hook.suspended():
            while True:
                with contextlib.suppress(OSError, EOFError), self._listener.accept()[0] as child:
                    child.settimeout(_PATIENCE)
                    request = marshal.loads(b"".join(iter(lambda: child.recv(1 << 16), b"")))
                    child.sendall(self._answer(request))
                    child.shutdown(socket.SHUT_WR)  # A fork made meanwhile holds it open too.

    def _answer(self, request: tuple[Any, ...]) -> bytes:
        fetching = Path(self.folder, "fetching")
        fetching.touch()
        try:
            self._serve(*request)
        except ModuleNotFoundError as error:
            return marshal.dumps((error.name, str(error)))
        except Exception as error:
            return marshal.dumps(("", describe(error)))
        finally:
            fetching.unlink()
        return b""
