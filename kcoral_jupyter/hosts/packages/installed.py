"""What is installed for this Python, read from metadata so that nothing is imported."""

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from kcoral_jupyter.hosts.bootstrap.indexes import normalized
from kcoral_jupyter.hosts.packages.messages import Package

_MODULE_FILE = re.compile(r"^((?:\w+/)*)(\w+)(?:\.py|(?:\.[\w-]+)?\.(?:so|pyd)),", re.MULTILINE)
_KERNEL_USES_IF_PRESENT = ("msgpack", "orjson")
_DESCRIBING = "METADATA", "PKG-INFO", "entry_points.txt", "top_level.txt", "requires.txt"
_FIELD = re.compile(r"^(Name|Version|Summary|Requires-Dist): *(.+)", re.MULTILINE)
_P = TypeVar("_P", bound=Package)


def everything() -> list[Package]:
    """All packages. It is the same list until something is installed."""
    return _scan(state())


def distributions(folders: Iterable[str] | None = None) -> dict[str, metadata.Distribution]:
    """By name, the packages in `folders`, or on the import path. The first of a name counts."""
    found: dict[str, metadata.Distribution] = {}
    # With a list of its own, this leaves out what a worker has only offered to install.
    for each in metadata.distributions(path=list(sys.path if folders is None else folders)):
        header = dict(fields(each))
        if "Name" in header and "Version" in header:
            found.setdefault(normalized(header["Name"]), each)
    return found


def own_metadata(folders: tuple[Path, ...]) -> dict[str, str]:
    """The files that describe each package which was installed from within the `folders`.

    They are named as in `site-packages`. It is the same dict until something is installed, or the
    import path changes.
    """
    return _scan_own(folders, (state(), tuple(map(str, sys.path))))


def providing(modules: Iterable[str], among: Iterable[_P]) -> list[_P]:
    """The packages that have one of `modules`."""
    wanted = set(modules)
    return [each for each in among if not wanted.isdisjoint(each.modules)]


def imported() -> list[str]:
    """The names of the imported packages, but for those that run the kernel and not its cells."""
    ours = kernel_packages() - {"numpy"}
    # Neither `.pth` hooks, nor the plug-ins that the debugger loads from any package.
    public = [name for name in list(sys.modules) if not name.startswith(("_", "pydevd_plugins"))]
    return [each.name for each in providing(public, everything()) if each.name not in ours]


@functools.cache
def kernel_packages() -> frozenset[str]:
    """The names of kcoral-jupyter and of all that it needs."""
    return frozenset(_required_by("kcoral-jupyter", set(_KERNEL_USES_IF_PRESENT)))


def state() -> tuple[tuple[str, int], ...]:
    """Each folder of packages, and when one was last added to it or removed."""
    folders = (each for each in sys.path if str(each).endswith("-packages") and os.path.isdir(each))
    return tuple((each, os.stat(each).st_mtime_ns) for each in folders)


def fields(installed: metadata.Distribution) -> Iterator[tuple[str, str]]:
    """Some of a package's metadata. Parsing all of it, as `.metadata` does, takes far longer."""
    text = installed.read_text("METADATA") or installed.read_text("PKG-INFO") or ""
    return ((key, value.strip()) for key, value in _FIELD.findall(text.partition("\n\n")[0]))


def version_of(installed: metadata.Distribution) -> str:
    return dict(fields(installed))["Version"]


def direct_url(installed: metadata.Distribution) -> dict[str, Any]:
    """Where a package came from, as PEP 610 records it. It is empty for a package of an index."""
    with contextlib.suppress(ValueError):
        return dict(json.loads(installed.read_text("direct_url.json") or ""))
    return {}


def source_of(installed: metadata.Distribution) -> Path:
    """The folder that a package was installed from, or that holds its `.egg-info`, if any."""
    origin = direct_url(installed)
    if "dir_info" in origin and "url" in origin:
        place = unquote(origin["url"]).removeprefix("file://")
        return Path(place.removeprefix("/") if os.name == "nt" else place).resolve()
    beside = Path(str(installed.locate_file("")))
    # The project may hold a whole environment.
    return Path() if beside.name.endswith("-packages") else beside.resolve()


def modules_of(installed: metadata.Distribution) -> list[str]:
    """The outermost modules and regular packages among a package's files."""
    listed = (installed.read_text("top_level.txt") or "").replace("/", ".").split()
    return modules_in(installed.read_text("RECORD") or "") or sorted(listed)


def modules_in(record: str) -> list[str]:
    """The outermost modules in a `RECORD`, each line of which has a path and then a comma."""
    files = _MODULE_FILE.findall(record)
    regular = {folder for folder, stem in files if stem == "__init__"}
    found = set()
    for folder, stem in files:
        prefixes = (folder[: slash.end()] for slash in re.finditer("/", folder))
        found.add(next((each[:-1] for each in prefixes if each in regular), folder + stem))
    return sorted(each.replace("/", ".") for each in found)


@functools.lru_cache(1)
def _scan(state: object) -> list[Package]:
    found = distributions().items()
    return [Package(name, version_of(each), modules_of(each)) for name, each in found]


@functools.lru_cache(1)
def _scan_own(folders: tuple[Path, ...], state: object) -> dict[str, str]:
    found: dict[str, str] = {}
    for installed in metadata.distributions():
        if not any(map(source_of(installed).is_relative_to, folders)):
            continue
        if name := normalized(dict(fields(installed)).get("Name", "")).replace("-", "_"):
            for each in _DESCRIBING:
                if text := installed.read_text(each):  # As for Python, the first one counts.
                    found.setdefault(f"{name}.dist-info/{each}", text)
    return found


def _required_by(name: str, found: set[str]) -> set[str]:
    """Add a package to `found`, and all that it needs with no extras."""
    found.add(name)
    for installed in metadata.distributions(name=name, path=list(sys.path)):
        for key, value in fields(installed):
            needed = normalized(re.split(r"[^\w.-]", value)[0])
            if key == "Requires-Dist" and "extra" not in value and needed not in found:
                _required_by(needed, found)
    return found
