"""Where keys and other state are kept, and the one format that they are kept in."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import platformdirs

from kcoral_jupyter.errors import KCoralError

FORMAT = 1


def folder(*parts: str) -> Path:
    """A folder under `KCORAL_HOME`. It need not exist."""
    root = os.environ.get("KCORAL_HOME") or platformdirs.user_data_dir("kcoral-jupyter", False)
    return Path(root).expanduser().absolute().joinpath(*parts)


def make_private(path: Path) -> Path:
    """Create a folder, and any missing parents, for its owner's eyes only."""
    if not path.parent.exists():
        make_private(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def store(path: Path, fields: dict[str, Any], *, replace: bool = True) -> None:
    """Write a file that only its owner can read, whole or not at all.

    With `replace=False` a file that is already there stays, so that racing writers agree.
    """
    try:
        handle, draft = tempfile.mkstemp(dir=make_private(path.parent), prefix=".")
        try:
            with open(handle, "w", encoding="utf-8") as file:
                json.dump({"format": FORMAT, **fields}, file, indent=1)
            (os.replace if replace else os.link)(draft, path)
        except FileExistsError:
            pass
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise KCoralError(
            f"Cannot write {path}: {error.strerror}. Set KCORAL_HOME to a folder that you can use."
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
