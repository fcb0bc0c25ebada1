"""The magics in a worker that is the notebook's whole kernel, where every cell is here already."""

from collections.abc import Callable
from typing import Any

from kcoral_jupyter.background import peek
from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.syntax import magics, registry
from kcoral_jupyter.syntax.marker import MAGIC_LINE


def install(sync: ShellSync, command: Callable[[str, str], None]) -> registry.KCoral:
    """Add the magics, and return their settings. `command` has the proxy carry one out."""
    shell = sync.shell
    sync.context.runs_every_cell = True

    def run_peek(line: str) -> Any:
        return peek.copied(peek.evaluate(sync, magics.read_expression(line), {}), sync.context)

    def run_line(line: str, local_ns: dict[str, Any]) -> Any:
        source = shell.input_transformer_manager.transform_cell(line)
        try:
            code = compile(source, "<%kcoral>", "eval")
        except SyntaxError:
            code = compile(source, "<%kcoral>", "exec")
        return eval(code, shell.user_ns, local_ns)

    def run_command(name: str, line: str) -> None:
        if name in ("kcoral_connect", "kcoral_restart", "kcoral_disconnect"):
            raise UsageError(
                f"In this kernel %{name} replaces the worker, so it cannot be indented."
            )
        if sync.replica.in_background:
            raise UsageError(f"%{name} cannot run inside a background cell.")
        command(name, line)

    # Without its first line, the cell can `await`, and the debugger can stop in it.
    shell.input_transformers_cleanup.insert(1, _drop_magic_line)
    return registry.register(
        shell, lambda line, cell: shell.run_cell(cell), run_line, run_peek, run_command
    )


def _drop_magic_line(lines: list[str]) -> list[str]:
    if not lines or not MAGIC_LINE.match(lines[0]):
        return lines
    first = next((index for index, line in enumerate(lines) if index and line.strip()), len(lines))
    return lines[first:] if "".join(lines[first:]).startswith("%%") else lines[1:]
