"""The lines by which a program on the host talks to the notebook, over standard input and output.

Ours are `kcoral-KIND JSON`. Any other line is from ssh or a shell, and is shown only on a failure.
Once the server is ready, `kcoral_jupyter.hosts.multiplexer` carries the link between the lines.
"""

import json
import re
import sys
from typing import Any

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")


class HostError(Exception):
    """A failure on the host, in words for the user."""


class IndexUnreachable(HostError):
    """The host could not get an answer from a package index."""


def tell(kind: str, value: object = None) -> None:
    print(f"\nkcoral-{kind} {json.dumps(value)}", flush=True)


def ask(kind: str) -> Any:
    """Send a message, and return the notebook's answer."""
    tell(kind)
    for line in sys.stdin:
        if line.strip():
            return json.loads(line)
    raise SystemExit("The notebook has gone.")


def without_credentials(text: str) -> str:
    """`text`, less the user name and password of any URL in it."""
    return _CREDENTIALS.sub("", text)
