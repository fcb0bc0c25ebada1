"""Where keys and other state are kept, and the one format that they are kept in."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import platformdirs

from kcoral_jupyter import atomic
from kcoral_jupyter.errors import KCoralError

FORMAT = 1


def folder(*parts: str) -> Path:
    """A folder under `KCORAL_HOME`. It need not exist."""
    root = os.environ.get("KCORAL_HOME") or platformdirs.user_data_dir("kcoral-jupyter", False)
    return Path(root).expanduser().absolute().joinpath(*parts)


def user_name(owner: str) -> str:
    """The name of a user's folders on a server, whatever characters their own name has."""
    return hashlib.sha256(owner.encode()).hexdigest()[:16]


def make_private(path: Path) -> Path:
    """Create a folder, and any missing parents, that only its owner can open."""
    if not path.parent.exists():
        make_private(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def store(path: Path, fields: dict[str, Any], *, replace: bool = True) -> None:
    """Write a file that only its owner can read, whole or not at all.

    With `replace=False` a file that is already there stays, so that racing writers agree.
    """
    commit = os.replace if replace else os.link
    try:
        make_private(path.parent)
        with (
            contextlib.suppress(FileExistsError),
            atomic.replacing(path, mode=0o600, commit=commit) as file,
        ):
            file.write(json.dumps({"format": FORMAT, **fields}, indent=1).encode())
    except OSError as error:
        raise KCoralError(
            f"Cannot write {path}: {error.strerror}. Set KCORAL_HOME to a folder that you can use, "
            "or on an ssh host, choose one with --home."
        ) from None


def load(path: Path, *required: str) -> dict[str, Any] | None:
    """What `store` wrote, or None if there is no such file."""
    try:
        fields: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        if fields["format"] > FORMAT:
            raise KCoralError(f"{path} was written by a newer kcoral-jupyter. Upgrade this one.")
        if missing := [name for name in required if name not in fields]:
            raise ValueError(f"it has no {missing[0]!r}")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise KCoralError(f"Cannot read {path}: {error}. Restore or delete it.") from None
    return fields
