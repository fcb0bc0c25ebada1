"""The magics' arguments."""

import argparse
import ast
import functools
import keyword
import shlex
from typing import NoReturn

from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.syntax import options

_MOST_RANKS = 64
_EXCLUSIVE = (
    ("--background", "--both"),
    ("--background", "--output"),
    ("--ranks", "--both"),
    ("--ranks", "--profile"),
    ("--ranks", "--time"),
)


class Parser(argparse.ArgumentParser):
    """The parser of one magic's line. It raises `UsageError`, where argparse would exit."""

    def __init__(self, name: str, description: str) -> None:
        super().__init__(name, description=description, add_help=False, allow_abbrev=False)

    @functools.lru_cache  # noqa: B019
    def read(self, line: str) -> argparse.Namespace:
        """Parse a line up to any `#` comment. A line that holds a token is refused."""
        lexer = shlex.shlex(line, posix=True)
        lexer.whitespace_split = True
        lexer.escape = ""  # A backslash is part of a Windows path.
        lexer.commenters = ""
        words = []
        try:
            while not line[lexer.instream.tell() :].lstrip().startswith("#"):  # type: ignore[attr-defined]
                if (word := lexer.get_token()) is None:
                    break
                words.append(word)
        except ValueError:
            self.error("a quotation mark is not closed")
        if any("kcoral1_" in word.lower() for word in words):
            raise UsageError(
                "A token does not belong in a notebook. Set KCORAL_TOKEN, or connect without it "
                "and be asked. Revoke this one if the notebook was shared."
            )
        # Reading options between paths needs a usage line of our own, as `prog` has a `%`.
        parse = self.parse_intermixed_args if self.usage else self.parse_args
        return parse(options.joining_values(words))

    def add_flag(self, name: str, help: str) -> None:
        """Add an option that takes no value."""
        self.add_argument(name, action="store_true", help=help)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}\n{self.format_usage().strip()}")


COMMANDS: dict[str, Parser] = {}
"""By name, the line magics that `notebook/commands.py` carries out."""


def _command(name: str, description: str) -> Parser:
    COMMANDS[name] = Parser(f"%{name}", description)
    return COMMANDS[name]


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if bad := [name for name in names if not name.isidentifier() or keyword.iskeyword(name)]:
        raise argparse.ArgumentTypeError(f"{bad[0]!r} is not a variable's name")
    return names


def _ranks(text: str) -> int:
    """A number of processes, where 0 stands for all of the GPUs."""
    if text.strip().lower() == "all":
        return 0
    if not (text.strip().isdecimal() and 0 < int(text) <= _MOST_RANKS):
        raise argparse.ArgumentTypeError(f"{text!r} is neither `all` nor from 1 to {_MOST_RANKS}")
    return int(text)


def read_cell(line: str) -> argparse.Namespace:
    """The flags of `%%kcoral`, which must suit each other."""
    args = CELL.read(line)
    given = {f"--{name}" for name, value in vars(args).items() if value}
    if args.ranks is not None:  # `--ranks all` gives 0.
        given.add("--ranks")
    for one, other in _EXCLUSIVE:
        if {one, other} <= given:
            CELL.error(f"{one} cannot be combined with {other}")
    return args


def read_expression(line: str) -> str:
    """The line of `%kcoral_peek`."""
    try:
        ast.parse(line.strip(), mode="eval")
    except (SyntaxError, ValueError):
        raise UsageError(
            "%kcoral_peek needs one expression, as in `so_far = %kcoral_peek losses`."
        ) from None
    return line.strip()


CELL = Parser(
    "%%kcoral",
    "Run the cell on the worker. What it reads is sent, and what it assigns or changes is there "
    "for later cells on either side. With no connection yet, this connects to KCORAL_URL, or else "
    "starts the embedded server. `%kcoral STATEMENT` does the same for one line, and "
    "`x = %kcoral EXPRESSION` gives the value.",
)
_add_names = functools.partial(CELL.add_argument, type=_names, action="extend", default=[])
_add_names("-i", "--input", metavar="a,b", help="also send these")
_add_names("-o", "--output", metavar="c", help="fetch these now, however large")
CELL.add_flag("--both", "run a set-up cell on the worker and here, and again on each new worker")
CELL.add_flag(
    "--background", "give the notebook back while it runs; a cell that needs its values waits"
)
CELL.add_argument(
    "--ranks",
    type=_ranks,
    metavar="N",
    help="run it in N processes with a process group, one for each GPU; or `all`",
)
CELL.add_argument(
    "--timeout",
    type=options.positive_duration,
    metavar="TIME",
    help="interrupt after this long, as 90 or 5m, and kill the worker 3 s later if need be",
)
CELL.add_flag("--time", "report device time, wall time and peak memory")
CELL.add_flag("--profile", "show torch.profiler's top operations")
_add_use = functools.partial(
    CELL.add_mutually_exclusive_group().add_argument, action="store_const", dest="use"
)
_add_use("--exclusive", const="exclusive", help="have the GPU alone, for clean timings")
_add_use("--cpu-only", const="none", help="neither wait for the GPU, nor make others wait")
CELL.set_defaults(use="shared")

CONNECT = _command(
    "kcoral_connect",
    "Open a session on a server, or rejoin one. With a session open, "
    "`--duration` alone sets the time that it has left.",
)
CONNECT.add_argument(
    "url",
    nargs="?",
    help="such as ssh://[user@]host or slurm://login-node; by default KCORAL_URL, else local",
)
options.add_request_options(CONNECT)
options.add_environment_option(CONNECT)
CONNECT.add_argument(
    "--attach",
    type=options.label,
    metavar="ID_OR_NAME",
    help="rejoin a session, with its variables, its missed output and what it has saved",
)
CONNECT.add_argument(
    "--project",
    default="",
    metavar="PATH",
    help="the folder that the worker has; by default the nearest with .git or pyproject.toml",
)
CONNECT.add_argument(
    "--mount",
    action="append",
    default=[],
    metavar="LOCAL[=REMOTE]",
    help="also sync this folder, or say that the worker has it already, at REMOTE",
)
options.add_host_options(CONNECT)

STATUS = _command(
    "kcoral_status", "Show the connection, the device, and where each variable lives."
)
SAVE = _command("kcoral_save", "Save the worker's values now, so that a crash cannot lose them.")
RESTART = _command(
    "kcoral_restart", "Get a fresh worker. What only the old one holds is fetched first."
)
DISCONNECT = _command(
    "kcoral_disconnect", "Give the GPU back. What only the worker holds is fetched first."
)
for _parser in (RESTART, DISCONNECT):
    _parser.add_flag("--discard", "fetch nothing; only name what is lost")

INSTALL = _command("kcoral_install", "Install packages on the worker, at the notebook's versions.")
INSTALL.add_argument(
    "names", nargs="*", metavar="NAME", help="by default, all that the notebook has imported"
)
options.add_index_options(INSTALL)

WAIT = _command(
    "kcoral_wait", "Wait for the background cell, and raise its error if it has failed."
)
CANCEL = _command("kcoral_cancel", "Interrupt the background cell, and wait until it has stopped.")
PEEK = Parser(
    "%kcoral_peek EXPRESSION",
    "Give a copy of the expression's value as it is now on the worker, also while a background "
    "cell runs: `so_far = %kcoral_peek losses`.",
)

FORWARD = _command("kcoral_forward", "Reach a loopback port of the worker from this machine.")
FORWARD.add_argument("port", type=options.port, metavar="PORT", help="the worker's port")
FORWARD.add_argument(
    "--local", type=options.port, metavar="PORT", help="the port here; by default the same, if free"
)

SEND = _command("kcoral_send", "Copy files and folders of the project to the worker.")
FETCH = _command("kcoral_fetch", "Copy files and folders of the project from the worker.")
for _parser in (SEND, FETCH):
    _parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a file, a folder or a pattern with *"
    )
    _parser.add_flag("--force", "replace a copy that has changes of its own")

TRASH = _command(
    "kcoral_trash",
    "List what sync has deleted or replaced on this machine, or bring it back. It needs no server.",
)
TRASH.usage = "%(prog)s [list | restore] [--version N] [PATH ...]"
TRASH.add_argument("action", nargs="?", type=str.lower, choices=["list", "restore"], default="list")
TRASH.add_argument("paths", nargs="*", metavar="PATH", help="a file, a folder or a pattern with *")
TRASH.add_argument(
    "--version", type=int, default=1, metavar="N", help="which one to restore, as listed"
)
