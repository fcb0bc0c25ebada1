"""What `importlib.metadata` is told of a package that will be installed when it is imported."""

import os
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from kcoral_jupyter.hosts.bootstrap.indexes import normalized


def find(offered: dict[str, dict[str, str]], name: str | None) -> Iterator[metadata.Distribution]:
    """The offered package of that name, or all of them."""
    for each in [normalized(name)] if name else list(offered):
        if each in offered:
            yield _Offered(offered[each])


class _Offered(metadata.Distribution):
    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(sysconfig.get_path("purelib"), path)
