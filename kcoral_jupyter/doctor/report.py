"""The checks' results, and how they are printed."""

import enum
import shutil
import sys
import textwrap
import time
from dataclasses import dataclass

from kcoral_jupyter.doctor.checks import CHECKS, DRIVER

_NAME_WIDTH = max(len(check.name) for check in CHECKS)
_LOG_EVERY = 5


class Status(enum.Enum):
    """How a check ended, as it is printed."""

    PASSED = "passed"
    FAILED = "FAILED"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Row:
    """One check's result. `detail` is what it found, or why it failed or was skipped."""

    name: str
    status: Status
    detail: str
    remedy: str = ""


class Report:
    """Keeps and prints the rows, and on standard error the progress of the check under way."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._next_line_at = 0.0

    def progress(self, text: str) -> None:
        """Rewrite one line in a terminal. Elsewhere, add a line every few seconds."""
        if sys.stderr.isatty():
            _rewrite_line(text[: shutil.get_terminal_size().columns - 1])
        elif time.monotonic() >= self._next_line_at:
            self._next_line_at = time.monotonic() + _LOG_EVERY
            print(text, file=sys.stderr, flush=True)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._next_line_at = 0.0
        if sys.stderr.isatty():
            _rewrite_line("")
        label = f"{row.status.value:<7}  {row.name:<{_NAME_WIDTH}}  "
        width = max(shutil.get_terminal_size((100, 0)).columns - len(label), 40)
        lines = textwrap.wrap(row.detail, width, break_on_hyphens=False)
        if row.remedy:
            lines += textwrap.wrap(f"Remedy: {row.remedy}", width, break_on_hyphens=False)
        print(label + ("\n" + " " * len(label)).join(lines), flush=True)

    def closing_line(self) -> str:
        """The counts, and whether the checks ran on a GPU."""
        statuses = [row.status for row in self.rows]
        counts = ", ".join(f"{statuses.count(each)} {each.name.lower()}" for each in Status)
        if any(row.name == DRIVER.name and row.status is Status.PASSED for row in self.rows):
            return f"{counts}, on the GPU that the driver row names."
        return f"{counts}. No GPU was used, so this shows nothing about one."


def _rewrite_line(text: str) -> None:
    # Spaces, as an older Windows console would print an escape sequence.
    blank = " " * (shutil.get_terminal_size().columns - 1)
    print(f"\r{blank}\r{text}", end="", file=sys.stderr, flush=True)
