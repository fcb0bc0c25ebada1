"""Start the proxy kernel. This command line is in users' kernelspecs."""

import argparse
from pathlib import Path

from kcoral_jupyter.notebook.proxy.kernel import Proxy

parser = argparse.ArgumentParser("python -m kcoral_jupyter.kernel")
parser.add_argument("-f", type=Path, required=True, help="the connection file")
parser.add_argument("--url", default="")
parser.add_argument("--env", action="append", default=[])
args, _ = parser.parse_known_args()  # Front ends add options that are meant for ipykernel.
Proxy(args.f, args.url, args.env).run()
