"""Split a cell into the magics that the proxy carries out, and the code that the worker runs."""

import re
from typing import NamedTuple

from kcoral_jupyter.syntax import magics, plain_connect
from kcoral_jupyter.syntax.marker import MAGIC_LINE

_COMMAND = re.compile(rf"%({'|'.join(magics.COMMANDS)})(?:\s+(.*))?")
_PEEK = re.compile(r"(?:([^\W\d]\w*)\s*=\s*)?%kcoral_peek(?:\s+(.*))?")
_LOAD = re.compile(r"%(?:re|un)?load_ext\s+kcoral_jupyter(\s+#.*)?")


class MagicCall(NamedTuple):
    """One `%kcoral_*` command of a cell, with the rest of its line."""

    name: str
    line: str


class PeekCall(NamedTuple):
    """A line `%kcoral_peek EXPRESSION`. `name` is what it is assigned to, if anything."""

    name: str
    expression: str


Step = MagicCall | PeekCall | str


def split(code: str) -> list[Step]:
    """A cell as its `%kcoral_*` commands and the code between them, in order.

    Each stretch of code keeps its line numbers. A cell with no such magic stays whole.
    """
    if "kcoral_" not in code or code.lstrip().startswith("%%") or magic_line(code) is not None:
        return [code]
    if found := plain_connect.take(code):
        return [MagicCall("kcoral_connect", found.line), *split(found.rest)]
    steps: list[Step] = []
    lines = code.splitlines(keepends=True)
    start = 0
    for number, line in enumerate(lines):
        command = _COMMAND.fullmatch(line.rstrip())
        peek = _PEEK.fullmatch(line.rstrip())
        is_ours = command or peek or _LOAD.fullmatch(line.rstrip())
        if is_ours and _is_complete(lines[start:number]):
            steps += _code_step(lines, start, number)
            if command:
                steps.append(MagicCall(*command.groups("")))
            elif peek:
                steps.append(PeekCall(*peek.groups("")))
            start = number + 1
    return steps + _code_step(lines, start, len(lines)) if start else [code]


def magic_line(code: str) -> str | None:
    """The arguments of `%%kcoral`, if the cell begins with it or with `# @kcoral`."""
    found = MAGIC_LINE.match(code.lstrip().partition("\n")[0])
    return found[1] or "" if found else None


def _has_code(lines: list[str]) -> bool:
    return any(line.strip() and not line.lstrip().startswith("#") for line in lines)


def _code_step(lines: list[str], start: int, stop: int) -> list[Step]:
    """Some lines as one step, padded to keep their numbers, or no step if they have no code."""
    return ["#\n" * start + "".join(lines[start:stop])] if _has_code(lines[start:stop]) else []


def _is_complete(lines: list[str]) -> bool:
    """Whether what follows is outside any string."""
    if not _has_code(lines):
        return True
    from IPython.core.inputtransformer2 import TransformerManager

    return bool(TransformerManager().check_complete("".join(lines) + "pass\n")[0] != "incomplete")
