"""`doctor`, which checks that notebooks work with this machine's GPU or with a server's."""

import argparse
import os
import signal
from typing import Any

from kcoral_jupyter.cli import queries
from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.hosts.launchers import url as urls
from kcoral_jupyter.syntax.options import duration

_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def add_commands(commands: Any) -> None:
    summary = "check that notebooks work with a GPU"
    otherwise = ", else a temporary one on this machine"
    add = queries.add_command(commands, "doctor", _doctor, summary, otherwise).add_argument
    limit = "for each cell, apart from installations (2m)"
    add("--timeout", type=duration, default=120, metavar="TIME", help=limit)


def _doctor(args: argparse.Namespace) -> int:
    from kcoral_jupyter.doctor import report, runner

    named = args.url or os.environ.get("KCORAL_URL", "").strip()
    address = urls.parse(named or "local").with_flags(args)
    url = address.with_query if named else None
    if url is None and os.name != "posix":
        raise UsageError("Windows cannot run a server. Name one with --url, or in KCORAL_URL.")
    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt_once)
    print(f"Checking {address if url else 'this machine, with a temporary server'}.", flush=True)
    results = report.Report()
    runner.run(url, args.timeout, results)
    print(results.closing_line())
    return int(any(row.status is report.Status.FAILED for row in results.rows))


def _interrupt_once(*_: object) -> None:
    """Raise KeyboardInterrupt, and ignore later signals, which would cut the clean-up short."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
