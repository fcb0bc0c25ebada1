"""This very release, in the forms in which another machine can install it."""

import base64
import functools
import hashlib
import importlib.util
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from kcoral_jupyter.hosts.launchers import identity
from kcoral_jupyter.hosts.packages import contents, installed

_START_UP = b"import kcoral_jupyter.worker.children.start_up as s; s.in_private_environment()\n"
"""A `.pth` file, which each Python of the private environment runs as it starts."""


def describe_laptop() -> dict[str, object]:
    """What `bootstrap.start` needs to know to make or check the private environment."""
    needed = installed.kernel_packages() - {"kcoral-jupyter"}
    versions = {each.name: each.release for each in installed.everything() if each.name in needed}
    python = "{}.{}".format(*sys.version_info)
    name, former_names = identity.names()
    return {
        "name": name,
        "former_names": former_names,
        "python": python,
        "release": hashlib.sha256(repr(_files()).encode()).hexdigest()[:16],
        "versions": versions,
    }


def wheel() -> tuple[str, str]:
    """A wheel's file name, and its content in base64."""
    name, content = contents.wheel(metadata.distribution("kcoral-jupyter"), _files())
    return name, base64.b64encode(content).decode()


@functools.cache
def _files() -> dict[str, bytes]:
    """A wheel's files, from wherever ours are imported. They are read once, as our modules are."""
    files = {"kcoral_jupyter.pth": _START_UP}
    for package in ("kcoral_jupyter", "kcoral_server"):
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        for path in sorted(folder.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                files[path.relative_to(folder.parent).as_posix()] = path.read_bytes()
    return files


def requirement() -> str:
    """What to give pip for the server. A checkout or a wheel must first be copied there."""
    origin = installed.direct_url(metadata.distribution("kcoral-jupyter"))
    if not origin:
        return f"kcoral-jupyter[server]=={metadata.version('kcoral-jupyter')}"
    parts = urlsplit(origin["url"])
    if parts.scheme == "file":
        return f"./{parts.path.rstrip('/').rpartition('/')[2]}[server]"
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"kcoral-jupyter[server] @ {url}"
