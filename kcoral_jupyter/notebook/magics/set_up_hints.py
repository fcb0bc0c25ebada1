"""Recognise an error that may come of a set-up call which ran only on the other side."""

import re
import sys
from collections.abc import Iterator

from kcoral_jupyter.syntax.split import magic_line
from kcoral_jupyter.values.virtual_subclasses import all_classes

_SET_UP_CALL = re.compile(
    r"^[ \t]*@?((?:\w+\.)*\w*(?:register|patch|install|enable|activate|initiali[sz]e|set_?up"
    r"|extension|pandas)\w*)\(([^\n]*(?:\n[ \t]+[^\n]*){0,5}(?:\n(?:def|class) \w+)?)",
    re.MULTILINE,
)
_REGISTERED_NAME = re.compile(r"""["']([^"'\n]{3,}?)(?:-v\d+)?["']|\n(?:def|class) (\w+)""")
_MISSING = re.compile(r"'([\w.]+)'(?: object)? has no attribute '(\w+)'")
_ADVICE = "Run such set-up code in a `%%kcoral --both` cell, so that it happens on both sides."


def explain(error: str, history: list[str], is_remote: bool) -> str:
    """A hint for an error's name and text, or "". `history` has the cells that have run."""
    there = "in the notebook" if is_remote else "on the worker"
    missing = _MISSING.search(error)
    if missing and is_remote and _library_has(*missing.groups()):
        return f"`{'.'.join(missing.groups())}` exists only {there}. {_ADVICE}"
    for call, arguments in _set_up_calls(history, on_worker=not is_remote):
        names = list(map("".join, _REGISTERED_NAME.findall(arguments)))
        is_named = any(re.search(rf"\b{re.escape(name)}\b", error) for name in names)
        if is_named or (missing and not (is_remote or names)):
            return f"`{call}(…)` ran only {there}. {_ADVICE}"
    if re.search("regist|Name(space)?NotFound", error):
        return f"If this was registered by a call or an import, that ran only {there}. {_ADVICE}"
    return ""


def _set_up_calls(history: list[str], on_worker: bool) -> Iterator[tuple[str, str]]:
    for cell in reversed(history):
        flags = magic_line(cell)
        if (flags is not None) == on_worker and "--both" not in (flags or ""):
            yield from _SET_UP_CALL.findall(cell)


def _library_has(owner: str, attribute: str) -> bool:
    """Whether a module, or a class that is not the notebook's, has this attribute here."""
    if attribute in getattr(sys.modules.get(owner), "__dict__", ()):
        return True
    named = (cls for cls in all_classes() if cls.__name__ == owner.rpartition(".")[2])
    bases = (base for cls in named for base in cls.__mro__ if base.__module__ != "__main__")
    return any(attribute in vars(base) for base in bases)
