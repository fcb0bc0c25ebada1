"""Why a value cannot be sent or rebuilt: words for the user, and a cause for the code."""

import enum
from dataclasses import dataclass


class Cause(enum.Enum):
    """The kinds of problem that call for different advice. Saves may hold these numbers."""

    OTHER = 0
    IMMOVABLE_PART = 1
    BROKEN_GPU = 2
    MISSING_PACKAGE = 3
    NO_MEMORY = 4
    NO_DISK_SPACE = 5


@dataclass(frozen=True)
class Problem:
    """What is wrong with a value. One with no text is false, and means that a retry may work."""

    text: str = ""
    """Follows the value's name, as in `["writer"].lock is a thread lock`."""
    cause: Cause = Cause.OTHER
    package: str = ""
    """The package that is missing, if that is the cause."""

    def __bool__(self) -> bool:
        return bool(self.text)

    def __str__(self) -> str:
        return self.text

    @property
    def names_a_part(self) -> bool:
        """Whether the text begins with the path from the value to the part at fault."""
        return self.cause in (Cause.IMMOVABLE_PART, Cause.BROKEN_GPU)


NO_PROBLEM = Problem()


class _ProblemError(Exception):
    def __init__(self, problem: Problem | str = "") -> None:
        super().__init__(str(problem))
        self.problem = Problem(problem) if isinstance(problem, str) else problem


class Unsendable(_ProblemError):
    """A value cannot be pickled."""


class Unusable(_ProblemError):
    """A value that has arrived cannot be rebuilt."""
