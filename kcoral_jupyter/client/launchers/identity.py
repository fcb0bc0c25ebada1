"""The name of this laptop's environment on a host, which also chooses the private server.

It must last, or a running session is lost. So it does not come from the host name, which macOS
takes from the network, nor from the path of an environment that uv has made for one launch.
"""

import contextlib
import functools
import hashlib
import re
import secrets
import socket
import sys

from kcoral_jupyter import home
from kcoral_jupyter.errors import KCoralError

_SITE_PACKAGES = re.compile(r"(.+)[/\\][Ll]ib(64)?([/\\]python[^/\\]+)?[/\\]site-packages")
_TEMPORARY = re.compile(r"[/\\](\.tmp\w+|(archive|builds)-v\d+[/\\].+)$")


@functools.cache
def names() -> tuple[str, str]:
    """The name, and the one that release 0.2.0 would give."""
    return _name(_laptop(), _lasting_prefix()), _name(socket.gethostname(), sys.prefix)


def _name(laptop: str, prefix: str) -> str:
    which = hashlib.sha256(repr((laptop, prefix)).encode()).hexdigest()
    return "py{}.{}-{}".format(*sys.version_info[:2], which[:10])


def _laptop() -> str:
    """A random name. Its file's inode is part of it, so that a cloned laptop is another one."""
    path = home.folder("client", "laptop.json")
    with contextlib.suppress(KCoralError):
        if not path.exists():
            home.store(path, {"name": secrets.token_hex(16)}, replace=False)
        if stored := home.load(path, "name"):
            return f"{stored['name']} {path.stat().st_ino}"
    return socket.gethostname()


def _lasting_prefix() -> str:
    """Our environment or, if that is in uv's cache, the one that it is layered over."""
    matches = (_SITE_PACKAGES.fullmatch(str(each)) for each in sys.path)
    prefixes = [sys.prefix, *(match[1] for match in matches if match)]
    return next((each for each in prefixes if not _TEMPORARY.search(each)), sys.base_prefix)
