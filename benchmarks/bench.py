"""A server and notebooks for a benchmark, made with the tests' own drivers."""

import contextlib
import itertools
import tempfile
from pathlib import Path
from typing import Any

from tests.support.notebook import Notebook
from tests.support.server import Server


class Bench(contextlib.ExitStack):
    def __init__(self, *flags: str) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.server = self.own(Server(self.folder / "server", "--device", "cpu", *flags))
        self._token = self.server.new_token("bench")
        self._numbers = itertools.count()

    def own(self, thing: Any) -> Any:
        return self.enter_context(contextlib.closing(thing))

    def notebook(self, kernel: str = "python3", url: str = "") -> Any:
        folder = self.folder / f"notebook{next(self._numbers)}"
        env = {"KCORAL_TOKEN": self._token, "KCORAL_URL": url or self.server.url}
        notebook = self.own(Notebook(folder, kernel, **env))
        notebook.run("%load_ext kcoral_jupyter\n%kcoral_connect")
        return notebook
