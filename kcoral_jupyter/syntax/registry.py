"""Register the magics, with their help and their one setting."""

import functools
from collections.abc import Callable
from typing import Any

from IPython.core.magic import needs_local_scope, no_var_expand
from traitlets import Bool
from traitlets.config import Configurable

from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.syntax import cuda, magics, marker

_MISPLACED = "%kcoral"
"""The line magic that IPython looks for when `%%kcoral` is not on a cell's first line."""


class KCoral(Configurable):
    """`%config KCoral.cards = False` switches the array cards off."""

    cards = Bool(True, help="Show a card for an array that is a remote cell's result.").tag(
        config=True
    )


def register(
    shell: Any,
    cell: Callable[[str, str], Any],
    line: Callable[[str, dict[str, Any]], Any],
    peek: Callable[[str], Any],
    command: Callable[[str, str], None],
) -> KCoral:
    """Add the magics and `# @kcoral`. Each `%kcoral_*` command calls `command(name, line)`."""

    def kcoral(text: str, local_ns: dict[str, Any]) -> Any:
        return line(text, local_ns)

    _add(shell, "kcoral", "cell", functools.partial(cell), magics.CELL)
    _add(shell, "kcoral", "line", no_var_expand(needs_local_scope(kcoral)), magics.CELL)
    _add(shell, "kcoral_peek", "line", no_var_expand(functools.partial(peek)), magics.PEEK)
    _add(shell, _MISPLACED, "line", functools.partial(_refuse_misplaced), magics.CELL)
    for name, parser in magics.COMMANDS.items():
        _add(shell, name, "line", functools.partial(command, name), parser)
    shell.input_transformers_cleanup.insert(1, marker.as_magic)  # After blank lines have gone.
    shell.configurables.append(config := KCoral(parent=shell))
    return config


def register_cuda(shell: Any, cell: Callable[[str, str], None]) -> None:
    _add(shell, cuda.NAME, "cell", functools.partial(cell), cuda.CUDA)


def unregister(shell: Any, config: KCoral) -> None:
    shell.configurables.remove(config)
    shell.input_transformers_cleanup.remove(marker.as_magic)
    for table in shell.magics_manager.magics.values():
        for name in ("kcoral", "kcoral_peek", _MISPLACED, cuda.NAME, *magics.COMMANDS):
            table.pop(name, None)


def _refuse_misplaced(line: str) -> None:
    raise UsageError(
        "%%kcoral must be the cell's first line, even above comments. Move it to the top. "
        "Nothing below it has run."
    )


def _add(shell: Any, name: str, kind: str, function: Any, parser: magics.Parser) -> None:
    function.__doc__ = parser.format_help()
    shell.register_magic_function(function, kind, name)
