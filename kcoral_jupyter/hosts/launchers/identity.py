"""The name of this laptop's environment on a host, which also chooses the private server.

It must last, or a running session is lost. So it does not follow the host name, which macOS
takes from the network, nor the path of an environment that uv has made for one launch.
"""

import contextlib
import functools
import hashlib
import re
import socket
import subprocess
import sys
from pathlib import Path

from kcoral_jupyter import home
from kcoral_jupyter.errors import KCoralError

_SITE_PACKAGES = re.compile(r"(.+)[/\\][Ll]ib(64)?([/\\]python[^/\\]+)?[/\\]site-packages")
_TEMPORARY = re.compile(r"[/\\](\.tmp\w+|(archive|builds)-v\d+[/\\].+)$")


@functools.cache
def names() -> tuple[str, list[str]]:
    """The environment's name, and the names that release 0.2.0 gave it under each host name."""
    first = _first_host_name()
    hosts = [socket.gethostname(), first, *_name_off_the_network()]
    return _name(_laptop(first), _lasting_prefix()), [_name(each, sys.prefix) for each in hosts]


def _name(laptop: str, prefix: str) -> str:
    which = hashlib.sha256(repr((laptop, prefix)).encode()).hexdigest()
    return "py{}.{}-{}".format(*sys.version_info[:2], which[:10])


def _first_host_name() -> str:
    path = home.folder("client", "laptop.json")
    marks = {"host": socket.gethostname()}
    with contextlib.suppress(KCoralError):
        home.store(path, marks, replace=False)
        marks = home.load(path, "host") or marks
    return marks["host"]


def _name_off_the_network() -> list[str]:
    """A Mac's host name where the network gives it none."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        ask = ["scutil", "--get", "LocalHostName"]
        name = subprocess.check_output(ask, stderr=subprocess.DEVNULL, text=True).strip()
        return [f"{name}.local"]
    return []


def _laptop(host: str) -> str:
    """A host name, and what tells this laptop from a clone or a namesake."""
    marks = {"host": host}
    with contextlib.suppress(OSError):
        marks["home"] = str(Path.home().stat().st_ino)
        marks["machine"] = Path("/etc/machine-id").read_text()
    return repr([marks.get(each) for each in ("host", "home", "machine")])


def _lasting_prefix() -> str:
    """Our environment or, if that is in uv's cache, the one that it is layered over."""
    matches = (_SITE_PACKAGES.fullmatch(str(each)) for each in sys.path)
    prefixes = [sys.prefix, *(match[1] for match in matches if match)]
    return next((each for each in prefixes if not _TEMPORARY.search(each)), sys.base_prefix)
