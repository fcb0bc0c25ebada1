"""Delete ended sessions and copies of projects that are too old, or over their owner's share."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from kcoral_jupyter import home
from kcoral_jupyter.errors import KCoralError
from kcoral_server import logs, project_store, session_store
from kcoral_server.session_store import SessionDir


class Folder(NamedTuple):
    """An ended session's folder, or a project's. `is_wanted` says if it is in use by now."""

    name: str
    owner: str
    is_project: bool
    used: float
    size: int
    is_wanted: Callable[[], bool] = lambda: False
    discard: Callable[[], object] = lambda: None


def prune(keep_for: float, keep_bytes: int, is_wanted: Callable[[SessionDir], bool]) -> None:
    """Delete what is past the limits, except a session that `is_wanted` by a live request.

    This runs on a thread of its own, while the server goes on opening and ending sessions.
    """
    folders = [*_sessions(is_wanted), *_projects(is_wanted)]
    oldest = time.time() - keep_for
    recent = [each for each in folders if each.used >= oldest]
    for folder in [each for each in folders if each.used < oldest] + surplus(recent, keep_bytes):
        if not folder.is_wanted():
            folder.discard()
            logs.event("deleted", quiet=True, session=folder.name)


def surplus(folders: Iterable[Folder], room: int) -> list[Folder]:
    """What must go for each owner to be within a fair share of `room` bytes.

    The room is shared equally, and what one owner leaves goes to the others. An owner's sessions
    come before their projects, and new ones before old. The newest of each kind always stays.
    """
    by_owner = defaultdict[str, list[Folder]](list)
    for folder in sorted(folders, key=lambda each: (each.is_project, -each.used)):
        by_owner[folder.owner].append(folder)
    found = []
    smallest_first = sorted(by_owner.values(), key=lambda own: sum(each.size for each in own))
    for rank, own in enumerate(smallest_first):
        share = room // (len(by_owner) - rank)
        left = share
        newest = {each.is_project: each for each in reversed(own)}
        for folder in own:
            if folder.size <= left:
                left -= folder.size
            elif folder is not newest[folder.is_project]:
                found.append(folder)
        room -= share - left
    return found


def _sessions(is_wanted: Callable[[SessionDir], bool]) -> Iterable[Folder]:
    def is_wanted_by_now(old: SessionDir) -> bool:
        """Measuring takes long, and meanwhile the session may have been used and saved again."""
        return is_wanted(old) or any(each.ended > old.ended for each in session_store.every(old.id))

    for each in session_store.ended():
        if each.server_pid and not is_wanted(each):
            with contextlib.suppress(KCoralError):  # The disk may be full until this is done.
                each.close([])  # Its server was killed, and its time starts now.
        size = project_store.size(each.path)
        wanted = functools.partial(is_wanted_by_now, each)
        owner = home.user_name(each.owner)
        yield Folder(each.id, owner, False, each.ended, size, wanted, each.discard)


def _projects(is_wanted: Callable[[SessionDir], bool]) -> Iterable[Folder]:
    def in_use() -> set[Path]:
        users = (each for each in session_store.every() if each.is_in_use or is_wanted(each))
        return {each.project_dir.path for each in users if each.project_dir}

    def is_in_use_by_now(path: Path) -> bool:
        return path in in_use()

    used_paths = in_use()
    for path in project_store.every():
        if path in used_paths:
            path.touch()
        used = path.stat().st_mtime
        wanted = functools.partial(is_in_use_by_now, path)
        discard = functools.partial(project_store.discard, path)
        size = project_store.size(path)
        yield Folder(path.name, path.parent.name, True, used, size, wanted, discard)
