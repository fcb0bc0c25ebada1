"""Relative paths, with `/`: their parts, and the strict rules for the trees that jobs carry.

A job's files travel as whole trees, so a link or a special file in one is an error. A notebook's
project holds whatever its user put there, and has the lenient rules of `Folder`.
"""

import os
import re
import stat
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from kcoral_jupyter import atomic

BYTECODE = "__pycache__"
_NOT_ON_WINDOWS = re.compile(
    r'[<>:"\\|?*\0-\x1f]|[. ](/|$)|(^|/)(CON|PRN|AUX|NUL|(COM|LPT)[1-9])([./]|$)', re.IGNORECASE
)
_LONGEST_NAME = 255
_LONGEST_PATH = 4096


def normalised(path: object) -> str:
    """`normalised("./a//b/") == "a/b"`. Raises ValueError for what could lead out of a folder."""
    if not isinstance(path, str):
        raise ValueError(f"A path on the worker must be a string, not {type(path).__name__}.")
    names = [name for name in path.split("/") if name not in ("", ".")]
    joined = "/".join(names)
    encoded = joined.encode(errors="replace")
    longest = max(map(len, encoded.split(b"/")))
    for is_broken, rule in (
        (path.startswith("/"), "must be relative"),
        (".." in names, "must not contain '..'"),
        ("\\" in path, "must have '/' between its names, and no backslash"),
        ("\0" in path, "must not contain NUL"),
        (not names, "must name a file or a folder"),
        (encoded.decode() != joined, "must be valid UTF-8"),
        (longest > _LONGEST_NAME or len(encoded) > _LONGEST_PATH, "is too long"),
    ):
        if is_broken:
            raise ValueError(f"The path {path!r} {rule}.")
    return joined


def parents(path: str) -> list[str]:
    """`parents("a/b/c") == ["a", "a/b"]`"""
    return [path[:at] for at, letter in enumerate(path) if letter == "/" and at]


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def folded(path: str) -> str:
    """What all spellings of a path have in common, whatever their letter case and Unicode form."""
    return unicodedata.normalize("NFD", path).lower()


def is_hidden(path: str) -> bool:
    return "/." in f"/{path}"


def is_transient(path: str) -> bool:
    """Whether a path is Python's bytecode or a draft of ours. Sync never lists either."""
    return f"/{BYTECODE}/" in f"/{path}/" or f"/{atomic.DRAFT}" in f"/{path}"


def suits_windows(path: str) -> bool:
    """False for a path that Windows refuses, or takes for another file, a stream or a device."""
    return not _NOT_ON_WINDOWS.search(path)


def check_plain(place: Path) -> None:
    """Raise unless this is a regular file or a folder, since a link or a pipe cannot travel."""
    mode = place.lstat().st_mode
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        what = "a symbolic link" if stat.S_ISLNK(mode) else "a special file"
        raise ValueError(f"{place} is {what}. Only regular files and folders can travel.")


def locate(root: Path, path: str) -> Path:
    """Where `path` is under `root`. It must exist, and pass `check_plain` at every step."""
    for step in [*parents(path), path]:
        check_plain(root / step)
    return root / path


def walk(root: Path, skip: str = "", left_out: list[str] | None = None) -> Iterator[str]:
    """Yield each path below `root`, nearest first, except for names that equal `skip`.

    A path that fails `normalised` or `check_plain` is an error, unless there is a `left_out` list
    to add the reason to.
    """
    folders = [""]
    for folder in folders:
        for name in sorted(set(os.listdir(root / folder)) - {skip}):
            try:
                check_plain(root / normalised(path := join(folder, name)))
            except ValueError as error:
                if left_out is None:
                    raise
                left_out.append(str(error))
                continue
            if (root / path).is_dir():
                folders.append(path)
            yield path
