"""Decide which of the laptop's paths stay where they are, and why."""

import contextlib
import enum
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from kcoral_jupyter.files import private_names
from kcoral_jupyter.files.folder import FOLDER, LINK, Folder, Stamp, root_of
from kcoral_jupyter.files.paths import join, parents

IGNORE_FILE = ".kcoralignore"
_SMALLEST_KEY_FILE = 100


class Reason(enum.Enum):
    """Why a path does not go to the worker by itself. Each value completes "…, as"."""

    ALIASED = "the worker has that folder already"
    EXCLUDED = f"{IGNORE_FILE} excludes it"
    TOOLING = "it belongs to this machine's tools"
    HIDDEN = "it is hidden, at the project's root, and not in git"
    CREDENTIAL = "it looks like a credential"
    LINK = "it is a link to something private, or outside the project. See --mount"


SENT_BY_HAND = (Reason.TOOLING, Reason.HIDDEN, Reason.CREDENTIAL)
"""The reasons that `%kcoral_send` overrules."""


class Privacy:
    """The rules for what never moves unasked.

    `aliased` are the folders of `--mount LOCAL=REMOTE`. `is_tracked` tells whether git has a path,
    or anything below it.
    """

    def __init__(
        self, folder: Folder, aliased: Iterable[str], is_tracked: Callable[[str], bool]
    ) -> None:
        self._folder = folder
        self._aliased = set(aliased)
        self._is_tracked = is_tracked
        self._lines: dict[str, list[str]] = {}
        self._patterns: dict[str, _Patterns] = {}
        self._keys: dict[str, tuple[Stamp, bool]] = {}
        self.reload()

    def reload(self) -> bool:
        """Read each `.kcoralignore` again. Returns whether any has changed."""
        lines = {root: self._read_lines(join(root, IGNORE_FILE)) for root in self._folder.roots}
        if lines == self._lines:
            return False
        self._lines = lines
        self._patterns = {root: _Patterns(each) for root, each in lines.items() if each}
        return True

    def why_it_stays(self, path: str, is_folder: bool) -> Reason | None:
        """Why a path moves in neither direction, whichever side has it."""
        if self._aliased and not self._aliased.isdisjoint([*parents(path), path]):
            return Reason.ALIASED
        root = root_of(path)
        if patterns := self._patterns.get(root):
            inside = path.removeprefix(root).lstrip("/")
            # As with git, no line takes back what is in an excluded folder.
            above = any(patterns.match_folder(each) for each in parents(inside))
            if above or (patterns.match_folder(inside) if is_folder else patterns.match(inside)):
                return Reason.EXCLUDED
        if private_names.is_in_credential_folder(path):
            return Reason.CREDENTIAL
        if private_names.is_tooling(path):
            return Reason.TOOLING
        if path.startswith(".") and not self._is_tracked(path.partition("/")[0]):
            return Reason.HIDDEN
        return None

    def why_withheld(self, path: str, stamp: Stamp) -> Reason | None:
        """Why what the laptop has at a path does not go to the worker."""
        reason = self.why_it_stays(path, stamp == FOLDER)
        if stamp == FOLDER or reason not in (None, Reason.HIDDEN):
            return reason
        if private_names.is_credential_file(path) or self._has_key(path, stamp):
            return Reason.CREDENTIAL
        if stamp.size == LINK and self._leads_astray(path):
            return Reason.LINK
        return reason

    def _leads_astray(self, link: str) -> bool:
        folder = self._folder
        target = folder.resolve(folder.place(link))
        if target is None or folder.entry(link).leads_elsewhere:
            return True
        stamp = folder.stamp(target)
        return bool(stamp and stamp.size != LINK and self.why_withheld(target, stamp))

    def _has_key(self, path: str, stamp: Stamp) -> bool:
        if not _SMALLEST_KEY_FILE <= stamp.size <= private_names.LARGEST_KEY_FILE:
            return False
        known = self._keys.get(path)
        if not known or known[0] != stamp:
            content = b""
            with contextlib.suppress(OSError), open(self._folder.place(path), "rb", 0) as file:
                content = file.read(stamp.size)
            known = self._keys[path] = stamp, private_names.has_private_key(content)
        return known[1]

    def _read_lines(self, path: str) -> list[str]:
        try:
            return Path(self._folder.place(path)).read_text("utf-8-sig", "replace").splitlines()
        except OSError:
            return []


class _Patterns:
    """The lines of a `.kcoralignore`. As with git, a malformed one matches nothing."""

    def __init__(self, lines: list[str]) -> None:
        from pathspec import GitIgnoreSpec

        patterns: list[Any] = []
        for line in lines:
            with contextlib.suppress(ValueError, re.error):
                patterns += GitIgnoreSpec.from_lines([line]).patterns
        self._folders: dict[str, bool] = {}
        self._spec = GitIgnoreSpec(patterns)
        # Most paths match no line, which one expression tells many times faster.
        each = (re.sub(r"\(\?P<\w+>", "(?:", p.regex.pattern) for p in patterns if p.regex)
        self._any = re.compile("|".join(each))

    def match_folder(self, path: str) -> bool:
        if path not in self._folders:
            self._folders[path] = self.match(f"{path}/")
        return self._folders[path]

    def match(self, path: str) -> bool:
        return bool(self._any.search(path) and self._spec.check_file(path).include)
