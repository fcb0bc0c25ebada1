"""The comment `# @kcoral`, which marks a remote cell as `%%kcoral` does."""

import re

MAGIC_LINE = re.compile(r"\s*(?:%%kcoral|#\s*@(?i:kcoral))(?:[^\S\r\n]+(.*?))?\s*$")
"""A line with either spelling. Its group is the options."""
_ATTEMPT = re.compile(r"(?im)^[ \t]*#+ *@ *k-?cor+al+:?( *-.*)?\s*$")


def as_magic(lines: list[str]) -> list[str]:
    """An input transformer that spells the comment as the magic."""
    if lines and (marked := MAGIC_LINE.match(lines[0])):
        return [f"%%kcoral {marked[1] or ''}".rstrip() + "\n", *lines[1:]]
    return lines


def near_miss(cell: str) -> str:
    """A misplaced or misspelled marker, which would quietly leave its cell at home, or ""."""
    first = cell.lstrip().partition("\n")[0]
    if first.startswith("%%") or MAGIC_LINE.match(first):
        return ""
    before_long_strings = re.split("'''|\"\"\"", cell, maxsplit=1)[0]
    found = _ATTEMPT.search(before_long_strings)
    return found[0].strip() if found else ""
