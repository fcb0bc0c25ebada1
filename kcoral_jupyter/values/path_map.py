"""Translate the paths in what arrives, where the two sides have a folder at different places."""

import functools
import itertools
import pickle
import pickletools
import re
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any
from urllib.parse import quote

from kcoral_jupyter.link.packets import Buffer

_STRINGS = ("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8")
_FIRST_NAME = re.compile(r"[/\\][^/\\]*")
_WINDOWS_FOLDER = re.compile(r"[A-Za-z]:/|//")
_WORDS = re.compile(r"""(?:[\\/][^\\/<>:"|\0-\x1f]*(?<! ))*""")
_ONE_WORD = re.compile(r"""(?:[\\/][^\\/<>:"'|\0- ]*)*""")
_TO_A_QUOTE = re.compile(r"""(?:[\\/][^\\/<>:"'|\0-\x1f]*(?<! ))*""")
_END_OF_PATH = re.compile(r"\.[A-Za-z]\w{0,4}(?= )| (?=--?\w)")
_REST_AFTER = {"": _WORDS, '"': _WORDS, "'": _TO_A_QUOTE}


class PathMap:
    """Replaces each of the other side's folders with ours, wherever a path begins in a string.

    That may be inside a URL, a query or a command. A path is left as it is if `keep` is true of
    its folder and the first name below that.
    """

    def __init__(
        self, pairs: Mapping[str, str] = {}, keep: Callable[[str, str], bool] = lambda *_: False
    ) -> None:
        changes = {theirs: ours for theirs, ours in pairs.items() if theirs not in (ours, "/")}
        self._changes = changes
        # A `file:` URL has a folder's spaces and accents escaped.
        changes = {_escape(theirs): _escape(ours) for theirs, ours in changes.items()} | changes
        self._pairs = {ours: ours for ours in changes.values()} | changes
        self.ours = tuple(pairs.values())
        self._keep = keep
        self._folders = sorted(self._pairs, key=len, reverse=True)
        either = "|".join(f"({_pattern(each)})" for each in self._folders)
        self._start = re.compile(rf"(?<![\w.~-])(?<!:/)(?:{either})(?![\w.-])")
        last_names = (_pattern(each, each.rpartition("/")[2]).encode() for each in changes)
        self._hint = re.compile(b"|".join(last_names)) if changes else None

    def __bool__(self) -> bool:
        return self._hint is not None

    @functools.cached_property
    def inverse(self) -> "PathMap":
        """What turns our paths into the other side's."""
        return PathMap({ours: theirs for theirs, ours in self._changes.items()})

    def nested(self, value: Any) -> Any:
        """A value with the paths in its strings translated, through plain containers and code."""
        if type(value) is CodeType:
            return self.code(value)
        if type(value) in (list, tuple, frozenset):
            return type(value)(map(self.nested, value))
        if type(value) is dict:
            return {self.nested(key): self.nested(each) for key, each in value.items()}
        return self.text(value) if type(value) is str else value

    def text(self, text: str) -> str:
        if not self._hint:
            return text
        pieces = []
        done = 0
        for found, following in itertools.pairwise([*self._start.finditer(text), None]):
            assert found
            theirs = self._folders[(found.lastindex or 0) - 1]
            start, end = found.span()
            if self._keep(theirs, _matched(_FIRST_NAME, text, end, len(text))[1:]):
                continue
            limit = following.start() if following else len(text)
            is_from_windows = _WINDOWS_FOLDER.match(theirs)
            below = _rest_of_path(text, start, end, limit) if is_from_windows else ""
            pieces += [text[done:start], self._pairs[theirs], below.replace("\\", "/")]
            done = end + len(below)
        return "".join([*pieces, text[done:]])

    def code(self, code: CodeType) -> CodeType:
        """A code object with its string constants translated."""
        return code.replace(co_consts=self.nested(code.co_consts)) if self else code

    def pickle(self, data: Buffer) -> Buffer:
        """A pickle with its strings translated."""
        return with_strings(data, self.text) if self.may_be_in(data) else data

    def may_be_in(self, data: Buffer) -> bool:
        """Whether a pickle may have a path to translate."""
        return bool(self._hint and self._hint.search(data))

    def outgoing(self, pieces: list[Buffer]) -> list[Buffer]:
        """A pickle of ours, as the other side is to get it."""
        return pieces


def with_strings(data: Buffer, change: Callable[[str], str]) -> bytes:
    """A pickle in which each string is replaced by what `change` gives for it."""
    data = bytes(data)
    pieces = []
    start = 0
    for opcode, value, at in pickletools.genops(data):
        if start < 0:
            start = at or 0
        is_changed = opcode.name in _STRINGS and (text := change(str(value))) != value
        if is_changed or opcode.name == "FRAME":  # A frame's length would be wrong.
            pieces.append(data[start:at])
            start = -1
        if is_changed:
            encoded = text.encode(errors="surrogatepass")
            pieces += [pickle.BINUNICODE8, len(encoded).to_bytes(8, "little"), encoded]
    return b"".join([*pieces, data[start:]])


def _escape(folder: str) -> str:
    return quote(folder, safe="/:", errors="surrogateescape")


def _pattern(folder: str, part: str | None = None) -> str:
    """A pattern for a folder, or a part of it. Windows takes either slash, and either case."""
    exact = re.escape(folder if part is None else part)
    return f"(?i:{exact})".replace("/", r"[/\\]") if _WINDOWS_FOLDER.match(folder) else exact


def _rest_of_path(text: str, start: int, end: int, limit: int) -> str:
    """The rest of the Windows path that begins with `text[start:end]`, up to `limit`.

    It may have spaces only if it begins the text or is quoted, since other words may follow it.
    Even then it ends with a file's extension, or before a command's option.
    """
    if found := _END_OF_PATH.search(text, end, limit):
        limit = found.end()
    return _matched(_REST_AFTER.get(text[start - 1 : start], _ONE_WORD), text, end, limit)


def _matched(pattern: "re.Pattern[str]", text: str, start: int, limit: int) -> str:
    return found[0] if (found := pattern.match(text, start, limit)) else ""
