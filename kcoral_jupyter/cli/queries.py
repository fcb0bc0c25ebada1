"""The commands that ask a server about its hardware and its queue."""

import argparse
import contextlib
from typing import Any

import msgspec

from kcoral_jupyter import wording
from kcoral_jupyter.client import address, opening
from kcoral_jupyter.client.frontend import Terminal
from kcoral_jupyter.display import notices
from kcoral_jupyter.wire import errands


def add_commands(commands: Any) -> None:
    def add(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = commands.add_parser(name, help=summary)
        parser.set_defaults(run=run)
        parser.add_argument("--url", help="the server; by default KCORAL_URL, else local")
        parser.add_argument("--json", action="store_true", help="print JSON")
        return parser

    add("devices", _devices, "show a server's GPUs")


def _ask(args: argparse.Namespace, errand: errands.Errand) -> errands.Report:
    url = address.parse(args.url) if args.url else address.default()
    with contextlib.closing(opening.route_to(url)) as route:
        return opening.run_errand(route, errand, Terminal())


def _print(args: argparse.Namespace, data: object, rows: list[list[str]]) -> None:
    if args.json:
        print(msgspec.json.format(msgspec.json.encode(data)).decode())
    else:
        print(notices.columns(rows, indent=""))


def _devices(args: argparse.Namespace) -> None:
    devices = _ask(args, errands.Describe()).devices
    rows = [["HOST", "GPU", "NAME", "ARCH", "MEMORY", "BUSY", "DRIVER", "SLOTS"]]
    for each in devices:
        used, total = each.memory_used, each.memory_total
        memory = " of ".join(wording.size(size) for size in (used, total) if size is not None)
        busy = None if each.utilisation is None else f"{each.utilisation}%"
        slots = f"{each.slots_taken} of {each.slots} taken"
        row = each.host, each.index, each.name, each.arch, memory or None, busy, each.driver, slots
        rows.append(["-" if cell is None else str(cell) for cell in row])
    _print(args, devices, rows)
