"""The signs of where one run of a session's code may have written, which other workers read too."""

import contextlib
import enum

import msgspec

from kcoral_jupyter.files import patterns
from kcoral_jupyter.files.folder import root_of
from kcoral_jupyter.files.paths import parents


class Sign(enum.Enum):
    """What the code has done with a path."""

    WROTE = "wrote"
    """Python code has opened the path for writing."""
    REMOVED = "removed"
    """Python code has deleted the path, or moved it away."""
    NAMED = "named"
    """A string has the path or a pattern for it, which C code or a program may have been given."""
    RAN_COMMAND = "ran a command"
    """This sign has no path, since a command may write anywhere."""


_LINE = msgspec.json.Decoder(tuple[Sign, str])


class Signs:
    """The paths for which there is each kind of sign."""

    def __init__(self) -> None:
        self.paths: dict[Sign, set[str]] = {sign: set() for sign in Sign}
        self._patterns: list[str] = []

    def add(self, sign: Sign, path: str) -> bytes:
        """Note a sign. Returns the line by which `read` learns of it, unless it is known."""
        if path in self.paths[sign]:
            return b""
        self.paths[sign].add(path)
        if sign is Sign.NAMED and patterns.is_pattern(path):
            self._patterns.append(path)
        return msgspec.json.encode((sign, path)) + b"\n"

    def read(self, lines: bytes) -> None:
        for line in lines.splitlines():
            with contextlib.suppress(msgspec.DecodeError):  # The last may be half written.
                self.add(*_LINE.decode(line))

    def has(self, sign: Sign, path: str) -> bool:
        """Whether there is such a sign for a path, or for a folder above it."""
        return not self.paths[sign].isdisjoint([root_of(path), *parents(path), path])

    def point_to(self, path: str) -> bool:
        """Whether the code is known to have written at a path, or to have its name."""
        database = path.rpartition("-")[0]  # SQLite adds `-wal` and the like to its name.
        if any(self.has(sign, path) for sign in (Sign.WROTE, Sign.REMOVED, Sign.NAMED)):
            return True
        is_matched = any(patterns.overlap(path, each) for each in self._patterns)
        return is_matched or (bool(database) and database in self.paths[Sign.WROTE])
