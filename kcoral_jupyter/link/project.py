"""How a notebook's project is named to a server, which keeps a copy of it for that user."""

from pathlib import Path
from typing import Annotated

import xxhash
from msgspec import Meta, Struct

MOST_FOLDERS = 16
SKELETON = "skeleton.git"
"""The name of the folder that a copy's `.git` is a link to. Sync does not see such a link."""
_Path = Annotated[str, Meta(max_length=4096, pattern=r"^[^\x00]+$")]


class Project(Struct, frozen=True, omit_defaults=True):
    """The notebook's folders that a worker has copies of: the project's root, then each mount.

    Their paths are absolute, with `/`. The `key` tells this project from the user's others.
    """

    key: Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
    folders: Annotated[list[_Path], Meta(min_length=1, max_length=MOST_FOLDERS)]
    aliases: Annotated[dict[_Path, _Path], Meta(max_length=256)] = {}
    """The root's folders that the worker has already, each with the worker's path for it."""
    repository: _Path | None = None
    """The top of the git repository that holds the root, if that is above it."""

    @property
    def prefixes(self) -> list[str]:
        """What the paths in each folder begin with, in messages: "" for the root, else `/ID`."""
        return ["", *(f"/{short_hash(folder)}" for folder in self.folders[1:])]


def short_hash(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def skeleton_place(record: Path, folder: str) -> Path:
    """Where workers keep the skeleton of the git repository that holds a folder of the copy."""
    return record / "git" / short_hash(folder) / SKELETON
