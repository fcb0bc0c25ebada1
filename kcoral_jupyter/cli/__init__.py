"""The `kcoral-jupyter` command. Only this package knows both the client and the server."""

import argparse
import sys
from collections.abc import Sequence

from kcoral_jupyter import __version__
from kcoral_jupyter.cli import kernel, queries, run, server
from kcoral_jupyter.errors import KCoralError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "kcoral-jupyter", description="Run notebook cells on a GPU that is somewhere else."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (server, queries, run, kernel):
        module.add_commands(commands)
    ours, for_tool = run.split(list(sys.argv[1:] if argv is None else argv))
    args = parser.parse_args(ours, argparse.Namespace(for_tool=for_tool))
    try:
        return int(args.run(args) or 0)
    except KCoralError as error:
        print(f"kcoral-jupyter: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
