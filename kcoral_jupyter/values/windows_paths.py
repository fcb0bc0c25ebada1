"""Give a Windows notebook's paths `/` on the worker, and their own spelling when they come home.

Many strings have a backslash and are no path, such as `r"data\\d+"`. So a relative one is changed
only on evidence: `os.path.join` has returned it, or it names something on this machine.
"""

import functools
import ntpath
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from kcoral_jupyter import patches
from kcoral_jupyter.link.packets import Buffer
from kcoral_jupyter.patches import Patch
from kcoral_jupyter.values.path_map import PathMap, with_strings

_NAME = r'[^\\/<>:"|?*\0-\x1f]*[^\\/<>:"|?*\0-\x1f. ]'
_RELATIVE = re.compile(rf"(?:\.\.?[\\/])*{_NAME}(?:[\\/]{_NAME})*[\\/]?")
_ABSOLUTE = re.compile(r'(?:[A-Za-z]:|/)/[^<>:"|\0-\x1f]*')
_SHORT_WITH_SLASH = re.compile(rb"\x8c(?=(?s:.)[^\\/\0-\x1f]{0,254}[\\/])")
"""Where a pickle may have a string of under 256 bytes with either slash. Its length follows."""

_joined: set[str] = set()


class WindowsPathMap(PathMap):
    """The `PathMap` of a notebook on Windows. `exists` says whether a path names anything here.

    `spellings` has, for each path that has been sent, what it was here. It outlives a worker.
    """

    def __init__(
        self, pairs: Mapping[str, str], exists: Callable[[str], bool], spellings: dict[str, str]
    ) -> None:
        super().__init__(pairs)
        self._exists = exists
        self._spellings = spellings
        self._to_worker = PathMap({ours: theirs for theirs, ours in pairs.items()})

    def text(self, text: str) -> str:
        """A path that the worker has made gets backslashes, unless it is within a longer text."""
        if text in self._spellings:
            return self._spellings[text]
        translated = super().text(text)
        if translated == text or not _ABSOLUTE.fullmatch(translated):
            return translated
        is_whole = " " not in text or self._exists(translated)
        return translated.replace("/", "\\") if is_whole else translated

    def pickle(self, data: Buffer) -> Buffer:
        is_known = self._spellings and _has_short_string(data, self._spellings.__contains__)
        return with_strings(data, self.text) if is_known else super().pickle(data)

    def outgoing(self, pieces: list[Buffer]) -> list[Buffer]:
        data = b"".join(pieces)
        if self._to_worker.may_be_in(data) or _has_short_string(data, self._is_relative_path):
            return [with_strings(data, self._for_worker)]
        return pieces

    def _for_worker(self, text: str) -> str:
        """Note how a path is spelled. An absolute one is for the worker to translate."""
        if self._is_relative_path(text):
            self._spellings[slashed := text.replace("\\", "/")] = text
            return slashed
        if (there := self._to_worker.text(text)) != text:
            self._spellings[there] = text
        return text

    def _is_relative_path(self, text: str) -> bool:
        if "\\" not in text:
            return False
        if text in _joined or self._spellings.get(text.replace("\\", "/")) == text:
            return True
        above, _, below = text.rpartition("\\")
        start = f"{above}\\{below.partition('/')[0]}"  # The `folder` of f"{folder}/new.csv".
        return bool(_RELATIVE.fullmatch(text)) and (start in _joined or self._exists(start))


def watch_joins() -> None:
    """Remember each relative path that Windows' `os.path.join` returns to the user's code."""
    if Patch.WINDOWS_JOIN in patches.of_process:
        return
    join = ntpath.join

    @functools.wraps(join)
    def remembering(*parts: Any) -> Any:
        path = join(*parts)
        if type(path) is str and "\\" in path[1:] and path[0] not in "\\/" and ":" not in path:
            caller = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
            if caller not in sys.stdlib_module_names and caller != "kcoral_jupyter":
                _joined.add(path)
        return path

    patches.of_process.replace(Patch.WINDOWS_JOIN, ntpath, "join", remembering)


def _has_short_string(data: Buffer, is_wanted: Callable[[str], bool]) -> bool:
    """Whether a pickle may have such a string. This is far quicker than reading its opcodes."""
    starts = (found.end() for found in _SHORT_WITH_SLASH.finditer(data))
    return any(
        is_wanted(str(data[at + 1 : at + 1 + data[at]], "utf-8", "replace")) for at in starts
    )
