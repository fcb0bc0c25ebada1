"""Files and folders that a program returned. They are in memory until they are saved."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from kcoral_jupyter import atomic, formatting
from kcoral_jupyter.files import paths


@dataclass(frozen=True, repr=False)
class ReturnedFile:
    """The content of a file that a program returned."""

    _data: bytes

    def __repr__(self) -> str:
        return f"<ReturnedFile of {formatting.size(len(self._data))}>"

    def read_bytes(self) -> bytes:
        return self._data

    def save(self, destination: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the file, whole or not at all, into a folder that exists.

        Only with `overwrite` may the destination exist, and then it must be a regular file.
        """
        target = Path(destination)
        if not target.parent.is_dir():
            raise FileNotFoundError(f"Cannot save {target}: there is no folder {target.parent}.")
        if os.path.lexists(target) and not overwrite:
            raise FileExistsError(f"{target} exists. Pass overwrite=True to replace it.")
        if target.is_symlink() or (target.exists() and not target.is_file()):
            raise ValueError(f"{target} is not a regular file, so it cannot be overwritten.")
        with atomic.replacing(target) as file:
            file.write(self._data)
        return target


@dataclass(frozen=True)
class ReturnedFolder:
    """A folder that a program returned.

    `files` and `directories` have every path below the folder, relative and with `/`.
    """

    files: Mapping[str, ReturnedFile]
    directories: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        folders = set(self.directories)
        for path in (*self.files, *folders):
            if paths.normalised(path) != path or not folders.issuperset(paths.parents(path)):
                raise ValueError(f"The path {path!r} does not fit into the returned folder.")
        object.__setattr__(self, "files", MappingProxyType(dict(self.files)))

    def save(self, destination: str | os.PathLike[str]) -> Path:
        """Write the tree as a new folder, inside one that exists. A failure leaves nothing."""
        root = Path(destination)
        root.mkdir()
        try:
            for path in sorted(self.directories):
                (root / path).mkdir()
            for path, file in self.files.items():
                with open(root / path, "xb") as stream:  # Two names may differ only in case.
                    stream.write(file.read_bytes())
        except BaseException:
            shutil.rmtree(root, ignore_errors=True)
            raise
        return root
