"""`install-kernel`."""

import argparse
from typing import Any


def add_commands(commands: Any) -> None:
    kernel = commands.add_parser("install-kernel", help="add a launcher entry for one GPU machine")
    kernel.set_defaults(run=_install_kernel)
    kernel.add_argument(
        "--url", default="", help="the server; by default KCORAL_URL when the kernel starts"
    )
    kernel.add_argument("--name", default="", help="the entry's name; by default from the URL")


def _install_kernel(args: argparse.Namespace) -> None:
    from kcoral_jupyter.kernel import spec

    print(spec.install(args.url, args.name))
