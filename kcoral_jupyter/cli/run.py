"""`run`, which runs a script, a command or a profiler on a worker."""

import argparse
import contextlib
import functools
import itertools
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

from kcoral_jupyter.client.frontend import Terminal
from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.files import paths
from kcoral_jupyter.hosts.launchers import url as urls
from kcoral_jupyter.hosts.launchers.schemes import launcher_for
from kcoral_jupyter.hosts.launchers.tcp import DEFAULT_PORT
from kcoral_jupyter.jobs import detached, tools
from kcoral_jupyter.jobs.job import DEFAULT_TIMEOUT, Limits, say
from kcoral_jupyter.jobs.job_folder import StoredJob
from kcoral_jupyter.link.admin import Resources
from kcoral_jupyter.link.rpc import RunTool
from kcoral_jupyter.syntax import options
from kcoral_jupyter.syntax.options import duration, within

_TOOLS = {
    "python": ("the worker's Python", "SCRIPT [ARGS]"),
    "shell": ("any program, with no shell in between", "PROGRAM [ARGS]"),
    "compute-sanitizer": ("NVIDIA Compute Sanitizer", "[ITS OPTIONS] PROGRAM [ARGS]"),
    "ncu": ("NVIDIA Nsight Compute", "[ITS OPTIONS] -- PROGRAM [ARGS]"),
    "run-iket": ("the IKET profiler", "profile [ITS OPTIONS] -- PROGRAM [ARGS]"),
}
# The profilers, and those of their options that would put a report where we do not look.
_PROFILER_OPTIONS = {
    "ncu": ("-o", "-i", "--export", "--import", "--mode", "--config-file", "--config-file-path"),
    "run-iket": ("-o", "--output-dir", "--working-dir"),
}
_SET_BY_WORKER = ("CUDA_VISIBLE_DEVICES", "KCORAL_DIR")


def split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Our arguments, and the tool's. argparse would drop a `--` from among the tool's."""
    if argv[:1] != ["run"] or "--" not in argv:
        return argv, []
    at = argv.index("--")
    return argv[:at], argv[at + 1 :]


def add_commands(commands: Any) -> None:
    run = commands.add_parser("run", help="run a script or a profiler on a worker")
    choices = run.add_subparsers(dest="tool", required=True)
    repeated = {"action": "append", "default": []}
    for tool, (summary, rest) in _TOOLS.items():
        usage = f"kcoral-jupyter run {tool} [OPTIONS] -- {rest}"
        parser = choices.add_parser(tool, help=summary, usage=usage, allow_abbrev=False)
        parser.set_defaults(run=functools.partial(_run, parser))
        add = parser.add_argument
        add("misplaced", nargs="*", help=argparse.SUPPRESS)
        add("--send", type=Path, metavar="PATH", help="a file or folder to upload", **repeated)
        add("--fetch", type=_path, metavar="PATH", help="one to bring back, into --out", **repeated)
        add("--out", type=Path, metavar="DIR", help="a new folder for reports and fetched files")
        add(
            "-e",
            "--env",
            type=_variable,
            metavar="NAME[=VALUE]",
            help="a variable for the tool; by default with the value that it has here",
            **repeated,
        )
        add(
            "--timeout",
            type=duration,
            metavar="TIME",
            help="how long it may run (300s, unless detached)",
        )
        add("--detach", action="store_true", help="print a job's id, and leave it to the server")
        options.add_request_options(parser.add_argument_group("with --detach"))
        add(
            "--output-limit-bytes",
            type=within(1, 1 << 62),
            metavar="N",
            help="show only this much of each stream",
        )
        add("--url", help="the server; by default KCORAL_URL, else local")
        add("--host", help="the server's machine, in place of KCORAL_URL (127.0.0.1)")
        add("--port", type=options.port, help="the server's port, likewise (8000)")
        options.add_home_option(parser)


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    try:
        _check_options(args)
        _check_tools_arguments(args.tool, args.for_tool)
        url = _address(args).with_flags(args)
    except UsageError as error:
        parser.error(str(error))
    payloads = tools.pack_inputs(args.send)
    if args.out:
        make_out(args.out)
    arguments = list(map(os.fsencode, args.for_tool))
    request = RunTool(args.tool, arguments, dict(args.env), len(payloads), args.fetch)
    limits = Limits(None, args.timeout or DEFAULT_TIMEOUT, args.output_limit_bytes or sys.maxsize)
    # Leave in good order, or the tool would hold the GPU until the server misses us.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with contextlib.closing(launcher_for(url, Terminal())) as launcher:
        if not args.detach:
            return tools.ToolRun(request, args.out, limits).run(launcher, payloads)
        job = StoredJob(request, args.timeout)
        print(detached.submit(launcher, job, payloads, options.resources(args), args.name or ""))
        return 0


def _check_options(args: argparse.Namespace) -> None:
    if args.misplaced or not args.for_tool:
        raise UsageError("Put `--` after our options, and the tool's arguments after that.")
    if args.timeout == 0:
        raise UsageError("--timeout must be positive.")
    if args.detach and (args.out or args.output_limit_bytes):
        raise UsageError(
            "--detach takes neither --out nor --output-limit-bytes. Get the files later, with "
            "`kcoral-jupyter fetch ID --out DIR`."
        )
    if args.detach:
        return
    if args.name or options.resources(args) != Resources():
        raise UsageError("Only a job with --detach has a name, and a request of its own for GPUs.")
    if args.tool in _PROFILER_OPTIONS and not args.out:
        raise UsageError(f"{args.tool} needs --out, a folder for its reports.")
    if args.tool not in _PROFILER_OPTIONS and bool(args.fetch) != bool(args.out):
        raise UsageError("--fetch and --out go together: what to bring back, and where to.")


def _check_tools_arguments(tool: str, words: list[str]) -> None:
    if tool == "python":
        flags = itertools.takewhile(re.compile(r"-[^cmWX]*").fullmatch, words)
        if any(re.fullmatch(r"-|-\w*i\w*", flag) for flag in flags):
            raise UsageError("A tool has no standard input. Give Python a script, -c or -m.")
    if tool not in _PROFILER_OPTIONS:
        return
    if "--" not in words[:-1]:
        raise UsageError(f"Put a second `--` between the options of {tool} and the program.")
    options_end = words.index("--")
    if tool == "run-iket" and "profile" not in words[:options_end]:
        raise UsageError("run-iket needs `profile` before the second `--`.")
    for word in words[:options_end]:
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        if len(name) > 1 and any(each.startswith(name) for each in _PROFILER_OPTIONS[tool]):
            raise UsageError(f"Leave out {name}: we set up {tool} so that its reports reach --out.")


def make_out(out: Path) -> None:
    """Create the folder of `--out` now, so that a failure wastes none of the tool's time."""
    try:
        if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
            raise UsageError(f"{out} already exists. Give --out a new or an empty folder.")
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make the folder {out}: {error.strerror}.") from None


def _address(args: argparse.Namespace) -> urls.Address:
    """The server that `--url`, or `--host` and `--port`, or the environment names."""
    if args.host is None and args.port is None:
        return urls.default() if args.url is None else urls.parse(args.url)
    if args.url is not None:
        raise UsageError("Name the server either with --url, or with --host and --port.")
    host = "127.0.0.1" if args.host is None else args.host
    if re.fullmatch(r"\[?[\da-fA-F]*:[\da-fA-F]*:[\w:.%]*\]?", host):
        host = f"[{host.strip('[]')}]"
    elif not re.fullmatch(r"[\w.-]+", host):
        raise UsageError("--host takes a name or an IP address alone. For a URL, use --url.")
    url = urls.parse(f"tcp://{host}:{args.port or DEFAULT_PORT}")
    if os.environ.get("KCORAL_URL", "").strip():
        say(f"warning: --host and --port override KCORAL_URL, so this goes to {url}")
    return url


def _path(text: str) -> str:
    try:
        return paths.normalised(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _variable(text: str) -> tuple[str, bytes]:
    """An argument type for `NAME[=VALUE]`. The value may be a secret, so no message shows it."""
    name, has_value, value = text.partition("=")
    if not (name.isascii() and name.isidentifier()):
        raise argparse.ArgumentTypeError("a name has letters, digits and `_`, and no digit first")
    if name in _SET_BY_WORKER:
        raise argparse.ArgumentTypeError(f"{name} is set by the worker")
    if not has_value and name not in os.environ:
        raise argparse.ArgumentTypeError(f"{name} is not set here, so write {name}=VALUE")
    return name, os.fsencode(value if has_value else os.environ[name])
