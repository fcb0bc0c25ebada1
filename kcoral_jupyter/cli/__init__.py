"""The `kcoral-jupyter` command. Only this package knows both the client and the server."""

import argparse
import functools
import os
import sys
from collections.abc import Sequence

from kcoral_jupyter.cli import doctor, jobs, kernel, queries, run, server
from kcoral_jupyter.errors import KCoralError, UsageError
from kcoral_jupyter.hosts.launchers import askpass
from kcoral_jupyter.syntax import options
from kcoral_jupyter.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if askpass.VARIABLE in os.environ and len(sys.argv) == 2:
        return askpass.ask_notebook(sys.argv[1])
    parser = argparse.ArgumentParser(
        "kcoral-jupyter", description="Run notebook cells on a GPU that is somewhere else."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    server.add_commands(commands)
    if os.name != "posix":
        for name, command in commands.choices.items():
            command.set_defaults(run=functools.partial(_refuse_on_windows, name))
    for module in (queries, run, jobs, kernel, doctor):
        module.add_commands(commands)
    ours, for_tool = run.split(list(sys.argv[1:] if argv is None else argv))
    args = parser.parse_args(options.joining_values(ours), argparse.Namespace(for_tool=for_tool))
    try:
        status = int(args.run(args) or 0)
        print(end="", flush=True)
        return status
    except KCoralError as error:
        print(f"kcoral-jupyter: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As after `| head`. Python would report it again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _refuse_on_windows(command: str, _: argparse.Namespace) -> None:
    raise UsageError(
        f"`{command}` does not run on Windows. Run it on the GPU machine, or in WSL on this one."
    )
