"""Write a file whole or not at all."""

import contextlib
import functools
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

DRAFT = ".kcoral-"
_DRAFT_NAME = re.compile(rf"{re.escape(DRAFT)}(?:(\d+)-)?[0-9a-f]{{32}}")


def draft_in(folder: Path) -> Path:
    """A new name for a draft. It has this process's id, which tells whether it is still in use."""
    return folder / f"{DRAFT}{os.getpid()}-{uuid.uuid4().hex}"


@contextlib.contextmanager
def replacing(
    path: Path, *, mode: int = 0o666, commit: Callable[[Path, Path], None] = os.replace
) -> Iterator[BinaryIO]:
    """Yield a hidden draft beside `path`, which takes its place if the block does not raise.

    The draft is created with the permissions `mode`, less the umask. Once it is closed,
    `commit(draft, path)` puts it in place. It is removed whatever happens.
    """
    draft = draft_in(path.parent)
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            yield file
        commit(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Replace a file with `content`, making its folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, mode=mode) as file:
        file.write(content)


def remove_drafts(folder: Path) -> None:
    """Delete the drafts that a killed writer has left in a folder."""
    for draft in folder.glob(f"{DRAFT}*"):
        with contextlib.suppress(OSError):
            draft.unlink()


def remove_orphans(folder: str | Path, names: Iterable[str]) -> None:
    """Delete those of a folder's `names` that are drafts whose writer is no longer running."""
    for draft in filter(None, map(_DRAFT_NAME.fullmatch, names)):
        import psutil

        if not (draft[1] and psutil.pid_exists(int(draft[1]))):
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(folder, draft[0]))
