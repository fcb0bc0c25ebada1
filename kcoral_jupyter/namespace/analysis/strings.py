"""Which variables a string may name, for a library that evaluates it in its caller's namespace.

Any library can do that, so the string's form decides, and not the function that it is given to:

    "y ~ I(x*w)", "a > @limit", "select * from df"    code: its names are read
    "w", "Loading model", "out/model.pt"              anything else: its words are mentioned

A plot titled "model" must not wait for the model, so a mention fetches nothing. An outdated value
that is only mentioned is unbound for that cell, and a library that does read it gets an error.
"""

import functools
import re
from typing import NamedTuple

IDENTIFIER = re.compile(r"(?<!\w)[^\W\d]\w*")
SHOWS_TEXT = re.compile(
    r"print|\w*(title|label|Error)|legend|text|annotate|desc|info|debug|warn(ing)?|write"
)
"""The functions and keywords whose strings are for people, however they look: `"log(loss)"`."""
_OPERATOR = re.compile(r"~(?!/)|(?<!\w)@\w|\w[(\[][^%]|[\w)\]] ?([+<>&|*]|[=!<>]=|\*\*) ?[\w(]")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`""")
_KEYWORD = re.compile(r"\b(and|or|not|in|is|if|else|for|lambda)\b")
_NOT_CODE = re.compile(r"\w +\w|[\\$]")
"""Prose, a regular expression, or TeX."""
_QUALIFIED = re.compile(r"__main__[.:](\w+)[\w.]*")
"""A name of the notebook's, as in Hydra's `_target_`."""
_QUERY = re.compile(r"\bselect\b", re.IGNORECASE)
_TABLE = re.compile(r"\b(?:from|join)\s+(\w+)", re.IGNORECASE)
_BEGINNING = re.compile(r"(\w+)(?:\*(?![\w(])|\{|%[ds])")


class Names(NamedTuple):
    """The names that a string reads if it is evaluated, and all of its words."""

    read: frozenset[str]
    mentioned: frozenset[str]


@functools.lru_cache(maxsize=4096)
def names_in(text: str) -> Names:
    words = frozenset(IDENTIFIER.findall(text))
    if found := _QUALIFIED.fullmatch(text):
        return Names(frozenset([found[1]]), words)
    if _QUERY.search(text):
        return Names(frozenset(_TABLE.findall(text)), words)
    bare = _KEYWORD.sub(",", _QUOTED.sub(",", text))
    if _OPERATOR.search(bare) and not _NOT_CODE.search(bare):
        return Names(words, words)
    return Names(frozenset(), words)


def beginnings(template: str) -> list[str]:
    """How the names begin that are completed as code is formatted: `w` for `f"y ~ w{k}"`."""
    found = _BEGINNING.findall(template)
    return found if found and names_in(template).read else []
