"""The comment `# @kcoral`, which marks a remote cell as `%%kcoral` does."""

import re

MAGIC_LINE = re.compile(r"\s*(?:%%kcoral|#\s*@(?i:kcoral))(?:[^\S\r\n]+(.*?))?\s*$")
"""A line with either spelling. Its group is the options."""
_ATTEMPT = re.compile(r"(?im)^[ \t]*#+ *@ *k-?cor+al+:?( *-.*)?\s*$")
_FIRST_LINE_ATTEMPT = re.compile(r"(?i)#+\s*(@\s*k-?cor+al+\b.*|kcoral:?(\s+-\S.*)?)")
"""More counts on the first line. On a later one, such a comment is more likely prose."""


def as_magic(lines: list[str]) -> list[str]:
    """An input transformer that spells the comment as the magic."""
    if lines and (marked := MAGIC_LINE.match(lines[0])):
        return [f"%%kcoral {marked[1] or ''}".rstrip() + "\n", *lines[1:]]
    return lines


def near_miss(cell: str) -> str:
    """A warning of a misplaced or misspelled marker, which leaves its cell local, or ""."""
    first = cell.lstrip().partition("\n")[0].rstrip()
    if first.startswith("%%") or MAGIC_LINE.match(first):
        return ""
    before_long_strings = re.split("'''|\"\"\"", cell, maxsplit=1)[0]
    if _FIRST_LINE_ATTEMPT.fullmatch(first):
        fault = f"`{first}` moves nothing"
    elif found := _ATTEMPT.search(before_long_strings):
        fault = f"`{found[0].strip()}` is not on the first line"
    else:
        return ""
    advice = "To run it on the worker, begin it with `# @kcoral`."
    return f"{fault}, so this cell runs in the notebook. {advice}"
