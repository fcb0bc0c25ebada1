"""Answer a worker that asks for the skeletons of the project's repositories."""

import functools
import uuid
from collections.abc import Iterable
from pathlib import Path

from kcoral_jupyter.files.folder import Stamp, escaped, unescaped
from kcoral_jupyter.files.git_skeleton import Files, Skeleton
from kcoral_jupyter.files.messages import GetSkeletons, Skeletons
from kcoral_jupyter.files.paths import join, parent
from kcoral_jupyter.files.privacy import Privacy, Reason
from kcoral_jupyter.files.project import repository_of
from kcoral_jupyter.files.sync_state import SyncState

_LARGEST = 64 << 20
_LARGEST_UNASKED = 256 << 10
"""Any program may run git, but `!ls` must not wait for each autosave of a large notebook."""


class Repositories:
    """The repositories of the project, of its mounts, and of the folders in use within them."""

    def __init__(self, state: SyncState, privacy: Privacy) -> None:
        self._state = state
        self._privacy = privacy
        self._skeletons: dict[tuple[Path, str], Skeleton] = {}
        self._sent: dict[str, Files] = {}
        self._version = ""

    def answer(self, request: GetSkeletons) -> Skeletons:
        state = self._state
        state.look_again()
        nested = (parent(path) for path in state.index.stamps if path.endswith("/.git"))
        known = self._sent if request.version == self._version else {}
        largest = _LARGEST if request.names_git else _LARGEST_UNASKED
        self._sent = {}
        self._version = uuid.uuid4().hex
        changes = {}
        for path in {*state.folder.roots, *filter(state.is_known, nested)}:
            root = Path(state.folder.place(path))
            if not (top := repository_of(root)):
                continue
            if (top, path) not in self._skeletons:
                self._skeletons[top, path] = Skeleton(
                    top, root, functools.partial(self._stays, path)
                )
            results, named = _within(path, state.newer.paths), _within(path, request.named)
            if files := self._skeletons[top, path].files(results, named, largest):
                self._sent[path] = files
                old = known.get(path, {})
                changes[path] = {p: None if old.get(p) == new else new for p, new in files.items()}
        return Skeletons(self._version, changes)

    def _stays(self, folder: str, name: str) -> bool:
        """Whether a tracked file is private. Git may have versions of one that has been deleted."""
        path = join(folder, escaped(name))
        reason = self._privacy.why_withheld(path, self._state.folder.stamp(path) or Stamp(0))
        return reason not in (None, Reason.HIDDEN, Reason.TOOLING)


def _within(folder: str, paths: Iterable[str]) -> set[str]:
    """The paths that are in a folder, as git spells them from there."""
    start = join(folder, "")
    return {unescaped(path.removeprefix(start)) for path in paths if path.startswith(start)}
