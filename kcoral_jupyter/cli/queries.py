"""The commands that ask a server about its hardware and its queue."""

import argparse
import contextlib
import sys
from typing import Any

import msgspec

from kcoral_jupyter import formatting
from kcoral_jupyter.client import connect
from kcoral_jupyter.client.frontend import Terminal
from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import ConnectError, UsageError
from kcoral_jupyter.hosts.launchers import url as urls
from kcoral_jupyter.hosts.launchers.base import Launcher
from kcoral_jupyter.hosts.launchers.schemes import launcher_for
from kcoral_jupyter.link import admin
from kcoral_jupyter.syntax import options


def add_command(commands: Any, name: str, run: Any, summary: str, otherwise: str = "") -> Any:
    """Add a command that reaches a server. `otherwise` says what serves if none is named."""
    parser = commands.add_parser(name, help=summary)
    parser.set_defaults(run=run)
    parser.add_argument("--url", help=f"the server; by default KCORAL_URL{otherwise}")
    options.add_home_option(parser)
    return parser


def add_commands(commands: Any) -> None:
    def add(name: str, run: Any, summary: str) -> Any:
        parser = add_command(commands, name, run, summary, ", else local")
        parser.add_argument("--json", action="store_true", help="print JSON")
        return parser

    add("devices", _devices, "show a server's GPUs")
    add("sessions", _sessions, "show the queue, and what is running or is kept")
    options.add_request_options(
        add("request", _request, "ask for a slot ahead of time, and print its id")
    )
    release = add("release", _release, "cancel a queued request, or end an active one")
    release.add_argument("id", type=options.label, metavar="ID")
    priority = add("priority", _priority, "change a request's priority, and so its place")
    priority.add_argument("id", type=options.label, metavar="ID")
    priority.add_argument("priority", type=options.priority, metavar="P")
    add("usage", _usage, "show the GPU hours of each owner and workspace")


def reaching_server(args: argparse.Namespace) -> "contextlib.closing[Launcher]":
    """The way to the running server that `--url` or the environment names."""
    url = (urls.parse(args.url) if args.url else urls.default()).with_flags(args)
    if url.is_embedded and args.run is not _devices:
        raise UsageError("This needs a running server. Name it with --url, or in KCORAL_URL.")
    return contextlib.closing(launcher_for(url, Terminal()))


def _ask(args: argparse.Namespace, admin_request: admin.AdminRequest) -> admin.ServerInfo:
    """Send a request to the server that the options name, and return its answer."""
    with reaching_server(args) as launcher:
        return connect.send_admin_request(launcher, admin_request, Terminal())


def _print(args: argparse.Namespace, data: object, rows: list[list[str]]) -> None:
    """Print `data` under `--json`, and otherwise `rows`."""
    if args.json:
        print(msgspec.json.format(msgspec.json.encode(data)).decode())
    else:
        print(notices.columns(rows, indent=""))


def _devices(args: argparse.Namespace) -> None:
    devices = _ask(args, admin.Describe()).devices
    rows = [["HOST", "GPU", "NAME", "ARCH", "MEMORY", "BUSY", "DRIVER", "SLOTS"]]
    for each in devices:
        sizes = each.memory_used, each.memory_total
        memory = " of ".join(formatting.size(size) for size in sizes if size is not None)
        busy = None if each.utilisation is None else f"{each.utilisation}%"
        slots = f"{each.slots_taken} of {each.slots} taken"
        row = each.host, each.index, each.name, each.arch, memory or None, busy, each.driver, slots
        rows.append(["-" if cell is None else str(cell) for cell in row])
    _print(args, devices, rows)


def _sessions(args: argparse.Namespace) -> None:
    sessions = _ask(args, admin.ListSessions()).requests
    rows = [["ID", "NAME", "OWNER", "WORKSPACE", "PRIORITY", "GPUS", "STATUS"]]
    for each in sessions:
        name = "".join(filter(str.isprintable, each.name)) or "-"
        gpus = "".join(filter(str.isprintable, f"{each.gpus} {each.gpu_shape}"))
        row = [each.id, name, each.owner, each.workspace, str(each.priority), gpus, status_of(each)]
        rows.append(row)
    _print(args, sessions, rows)


def _request(args: argparse.Namespace) -> None:
    resources = options.resources(args)
    (session,) = _ask(args, admin.Reserve(args.name or "", resources)).requests
    if session.status == "failed":
        raise ConnectError("The session could not start. The server's log says why.")
    _print(args, session, [[session.id]])
    advice = f"Use it with `%kcoral_connect --attach {session.id}`."
    print(f"It is {status_of(session)}. {advice}", file=sys.stderr)


def _release(args: argparse.Namespace) -> None:
    (session,) = _ask(args, admin.Release(args.id)).requests
    _print(args, session, [[f"Session {session.id} was {session.status}."]])


def _priority(args: argparse.Namespace) -> None:
    (session,) = _ask(args, admin.Prioritise(args.id, args.priority)).requests
    text = f"Session {session.id} has priority {session.priority}, and is {status_of(session)}."
    _print(args, session, [[text]])


def _usage(args: argparse.Namespace) -> None:
    usage = _ask(args, admin.ListUsage()).usage
    rows = [[each.owner, each.workspace, f"{each.gpu_hours:,.2f}", each.since] for each in usage]
    _print(args, usage, [["OWNER", "WORKSPACE", "GPU HOURS", "SINCE"], *rows])


def status_of(session: admin.SessionInfo) -> str:
    """A session's status in a few words."""
    if session.place:
        wait = session.seconds_to_start
        return f"queued in place {session.place}" + (
            f", for about {formatting.duration(wait)}" if wait else ""
        )
    if session.kept_until:
        until = session.kept_until[:16].replace("T", " ")
        code = session.job.exit_code if session.job else None
        ended = session.status if code is None else f"exited with {code}"
        return f"{ended}; {formatting.size(session.kept_bytes or 0)} kept until {until}"
    where = f" on {session.host}" if session.host and session.status == "active" else ""
    left = f", {formatting.duration(session.seconds_left)} left" if session.seconds_left else ""
    return session.status + where + left
