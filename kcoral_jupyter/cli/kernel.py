"""`install-kernel`, which adds a kernelspec for one server."""

import argparse
from typing import Any

from kcoral_jupyter.hosts.launchers import url as urls
from kcoral_jupyter.syntax import options


def add_commands(commands: Any) -> None:
    kernel = commands.add_parser("install-kernel", help="add a launcher entry for one GPU machine")
    kernel.set_defaults(run=_install_kernel)
    kernel.add_argument(
        "--url", default="", help="the server; by default KCORAL_URL when the kernel starts"
    )
    kernel.add_argument("--name", default="", help="the entry's name; by default from the URL")
    options.add_environment_option(kernel)
    options.add_host_options(kernel)


def _install_kernel(args: argparse.Namespace) -> None:
    from kcoral_jupyter.notebook.proxy import spec

    target = urls.parse(args.url.strip() or "local").with_flags(args)
    print(spec.install(target.with_query if args.url.strip() else "", args.name, args.env))
