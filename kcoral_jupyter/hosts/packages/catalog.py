"""Describe the notebook's packages for a worker, and say which have no place there."""

import functools
import os
import re
import threading
from pathlib import Path

from msgspec.structs import replace

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files import access_hook, private_names
from kcoral_jupyter.hosts.packages import editable, installed
from kcoral_jupyter.hosts.packages.contents import Contents, wheel
from kcoral_jupyter.hosts.packages.messages import CatalogEntry, GetPackage, Origin, PackageFiles

APPLE_ONLY = re.compile(r"mlx(-.+)?|pyobjc(-.+)?|.+-metal|appnope|applaunchservices|rubicon-objc")
"""Packages with no use on Linux. Some install there, and transformers then breaks on `mlx`."""
_OF_A_MACHINE = re.compile(
    r"nvidia-(cu(?!tlass|dnn-frontend)|nccl|nv(?!idia)).*|cuda-toolkit|jax-cuda.+"
)
"""CUDA's libraries. The host gets those that its own build of a framework asks for."""
_PLATFORM_NAMES = {"tensorflow-macos": "tensorflow", "tensorflow-intel": "tensorflow"}
_PUBLIC_LABEL = re.compile(r"\+(cpu|cu\d+|rocm|xpu)")
_LARGEST_SENT = 512 << 20
_scanning = threading.Lock()
_edition = 0
"""How often `forget` has been called. An edit within `site-packages` changes no folder's date."""


@access_hook.suspended()
def describe(project: tuple[Path, ...]) -> list[CatalogEntry]:
    """The notebook's packages, as they are now. `project` has the folders that a worker has."""
    with _scanning:
        fixed, outside = _lasting(project, (_edition, installed.state()))
    return [*fixed, *(_entry(name, Contents(each.package), project) for name, each in outside)]


def forget() -> None:
    """Have the next `describe` look at each package's files again."""
    global _edition
    _edition += 1


def start_scan() -> None:
    """Do most of the work of `describe` anew while a worker starts. It can take a second."""

    def scan() -> None:
        with access_hook.suspended(), _scanning:
            _scan((_edition, installed.state()))

    forget()
    threading.Thread(target=scan, name="kcoral packages", daemon=True).start()


def contents(name: str) -> Contents:
    """The files behind an entry."""
    found = installed.distributions()
    others = (other for other, usual in _PLATFORM_NAMES.items() if usual == name and other in found)
    return Contents(found[next(others, name)])


@access_hook.suspended()
def files_for_worker(request: GetPackage) -> PackageFiles:
    """Answer a worker that cannot tell from its index whether it has the notebook's code."""
    files = contents(request.name)
    if not request.as_wheel:
        return PackageFiles(source_hashes=files.source_hashes())
    places = {path: place for path, place in files.places.items() if os.path.isfile(place)}
    beside = {path: place for path, place in files.beside.items() if os.path.isfile(place)}
    if files.is_editable:  # A working folder may hold more than was meant to be published.
        places = {k: v for k, v in places.items() if not private_names.is_credential_file(k)}
    if sum(map(os.path.getsize, [*places.values(), *beside.values()])) > _LARGEST_SENT:
        raise CannotMove(f"It is over {_LARGEST_SENT >> 20} MiB, which is too large to send.")
    return PackageFiles(*wheel(files.package, _read(places), _read(beside)))


def _read(places: dict[str, str]) -> dict[str, bytes]:
    return {path: Path(place).read_bytes() for path, place in places.items()}


@functools.lru_cache(1)
def _lasting(
    project: tuple[Path, ...], state: object
) -> tuple[list[CatalogEntry], list[tuple[str, Contents]]]:
    """The entries that last until something is installed, and the packages that may be edited."""
    fixed, edited = _scan(state)
    outside = [(n, each) for n, each in edited if _origin(each, project) is Origin.EDITABLE]
    inside = [_entry(n, each, project) for n, each in edited if (n, each) not in outside]
    return fixed + inside, outside


@functools.lru_cache(1)
def _scan(state: object) -> tuple[list[CatalogEntry], list[tuple[str, Contents]]]:
    """The entries of ordinary packages, and the files of those that were installed with `-e`."""
    fixed: dict[str, CatalogEntry] = {}
    folders: dict[str, set[str]] = {}
    edited = []
    for name, package in installed.distributions().items():
        if name == "kcoral-jupyter" or _OF_A_MACHINE.fullmatch(name):
            continue
        files = Contents(package)
        if files.is_editable:
            edited.append((name, files))
        elif name in _PLATFORM_NAMES or name not in fixed:  # There, `tensorflow` has no files.
            name = _PLATFORM_NAMES.get(name, name)
            fixed[name] = _entry(name, files, ())
            folders[name] = {path.partition("/")[0] for path in files.places if "/" in path}
    # A plug-in or a model that is put in another package's folder comes when that is imported.
    modules = {module for each in fixed.values() for module in each.modules}
    for name, entry in fixed.items():
        joined = folders[name] & modules if entry.modules else folders[name]
        fixed[name] = replace(entry, modules=sorted({*entry.modules, *joined}))
    return list(fixed.values()), edited


def _entry(name: str, files: Contents, project: tuple[Path, ...]) -> CatalogEntry:
    package = files.package
    modules = files.modules()
    header = [f"Name: {name}"] if name in _PLATFORM_NAMES.values() else []
    header += [f"{key}: {value}" for key, value in installed.fields(package)]
    metadata = {
        "METADATA": "\n".join(["Metadata-Version: 2.1", *header]),
        "entry_points.txt": package.read_text("entry_points.txt") or "",
        "top_level.txt": "\n".join(sorted({each.partition(".")[0] for each in modules})),
    }
    origin = _origin(files, project)
    version = installed.version_of(package)
    commands = sorted(files.commands)
    return CatalogEntry(name, version, modules, origin, files.fingerprint(), metadata, commands)


def _origin(files: Contents, project: tuple[Path, ...]) -> Origin:
    package = files.package
    if files.is_editable:
        is_inside = any(map(installed.source_of(package).is_relative_to, project))
        is_importable = is_inside and editable.import_roots(package) is not None
        return Origin.PROJECT if is_importable else Origin.EDITABLE
    installer = (package.read_text("INSTALLER") or "").strip()
    version = installed.version_of(package)
    # conda's packages name the folder that they were built in as their origin.
    if installer in ("conda", "debian", "rpm", "brew", "") or _PUBLIC_LABEL.search(version):
        return Origin.REBUILT
    return Origin.OWN if package.read_text("direct_url.json") or "+" in version else Origin.INDEX
