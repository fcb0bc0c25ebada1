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
from urllib.parse import unquote

from kcoral_jupyter.host.indexes import normalized
from kcoral_jupyter.wire.packages import Package

_MODULE_FILE = re.compile(r"^((?:\w+/)*)(\w+)(?:\.py|(?:\.[\w-]+)?\.(?:so|pyd)),", re.MULTILINE)
_KERNEL_USES_IF_PRESENT = ("msgpack", "orjson")
_DESCRIBING = "METADATA", "PKG-INFO", "entry_points.txt", "top_level.txt", "requires.txt"
_FIELD = re.compile(r"^(Name|Version|Requires-Dist): *(.+)", re.MULTILINE)


def from_indexes() -> list[Package]:
    """The packages that came from an index. It is the same list until something is installed."""
    return _scan(_state())[0]


def everything() -> list[Package]:
    """All packages, including those installed from a folder, a repository or a URL."""
    return _scan(_state())[1]


def own_metadata(folders: tuple[Path, ...]) -> dict[str, str]:
    """The files that describe each package which was installed from within these folders.

    They are named as in `site-packages`. It is the same dict until something is installed, or the
    import path changes.
    """
    return _scan_own(folders, (_state(), tuple(map(str, sys.path))))


def providing(modules: Iterable[str], among: Iterable[Package]) -> list[Package]:
    """Those of the packages that have one of `modules`."""
    wanted = set(modules)
    return [each for each in among if not wanted.isdisjoint(each.modules)]


def imported() -> list[str]:
    """The names of the imported packages, but for those that run the kernel and not its cells."""
    ours = _required_by("kcoral-jupyter", set(_KERNEL_USES_IF_PRESENT)) - {"numpy"}
    # Neither `.pth` hooks, nor the plug-ins that the debugger loads from any package.
    public = [name for name in list(sys.modules) if not name.startswith(("_", "pydevd_plugins"))]
    return [each.name for each in providing(public, everything()) if each.name not in ours]


def _state() -> tuple[tuple[str, int], ...]:
    """Each folder of packages, and when one was last added to it or removed."""
    folders = (each for each in sys.path if str(each).endswith("-packages") and os.path.isdir(each))
    return tuple((each, os.stat(each).st_mtime_ns) for each in folders)


@functools.lru_cache(1)
def _scan(state: object) -> tuple[list[Package], list[Package]]:
    found: dict[str, tuple[Package, bool]] = {}
    for installed in metadata.distributions():
        fields = dict(_fields(installed))
        name = normalized(fields.get("Name", ""))
        if name and "Version" in fields and name not in found:
            package = Package(name, fields["Version"].partition("+")[0], _modules(installed))
            found[name] = package, _is_from_an_index(installed)
    return [p for p, is_public in found.values() if is_public], [p for p, _ in found.values()]


@functools.lru_cache(1)
def _scan_own(folders: tuple[Path, ...], state: object) -> dict[str, str]:
    found: dict[str, str] = {}
    for installed in metadata.distributions():
        if any(map(_source(installed).is_relative_to, folders)):
            fields = dict(_fields(installed))
            if name := normalized(fields.get("Name", "")).replace("-", "_"):
                for each in _DESCRIBING:
                    if text := installed.read_text(each):  # As for Python, the first one counts.
                        found.setdefault(f"{name}.dist-info/{each}", text)
    return found


def _source(installed: metadata.Distribution) -> Path:
    """The folder that a package was installed from, or that holds its `.egg-info`, if any."""
    with contextlib.suppress(ValueError, KeyError):
        origin = json.loads(installed.read_text("direct_url.json") or "")
        if "dir_info" in origin:
            place = unquote(origin["url"]).removeprefix("file://")
            return Path(place.removeprefix("/") if os.name == "nt" else place).resolve()
    beside = Path(str(installed.locate_file("")))
    # The project may hold a whole environment.
    return Path() if beside.name.endswith("-packages") else beside.resolve()


def _fields(installed: metadata.Distribution) -> Iterator[tuple[str, str]]:
    """Some of a package's metadata. Parsing all of it, as `.metadata` does, takes far longer."""
    text = installed.read_text("METADATA") or installed.read_text("PKG-INFO") or ""
    return ((key, value.strip()) for key, value in _FIELD.findall(text.partition("\n\n")[0]))


def _is_from_an_index(installed: metadata.Distribution) -> bool:
    """conda's packages name the folder that they were built in as their origin."""
    installer = (installed.read_text("INSTALLER") or "").strip()
    return installer == "conda" or bool(installer and not installed.read_text("direct_url.json"))


def _modules(installed: metadata.Distribution) -> list[str]:
    """The outermost modules and regular packages among a package's files."""
    files = _MODULE_FILE.findall(installed.read_text("RECORD") or "")
    regular = {folder for folder, stem in files if stem == "__init__"}
    found = set()
    for folder, stem in files:
        prefixes = (folder[: slash.end()] for slash in re.finditer("/", folder))
        found.add(next((each[:-1] for each in prefixes if each in regular), folder + stem))
    listed = (installed.read_text("top_level.txt") or "").split()
    return sorted(each.replace("/", ".") for each in found or listed)


def _required_by(name: str, found: set[str]) -> set[str]:
    """Add a package to `found`, and all that it needs with no extras."""
    found.add(name)
    for installed in metadata.distributions(name=name):
        for key, value in _fields(installed):
            needed = normalized(re.split(r"[^\w.-]", value)[0])
            if key == "Requires-Dist" and "extra" not in value and needed not in found:
                _required_by(needed, found)
    return found
