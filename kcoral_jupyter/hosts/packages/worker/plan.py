"""Work out what to install, so that some of the notebook's packages and all they need are here.

Asking an installer for `name==version` would run whatever an index has under that name, and under
each name that it depends on. So the notebook's environment serves as the resolution, and we follow
the dependencies ourselves, a layer at a time:

1. The index's wheels for a layer are unpacked in a scratch folder. No source archive is built.
2. Each is compared with the notebook's files, as `matching` describes.
3. A pure-Python package that differs, or that the index lacks, comes from the notebook as a wheel.
   A compiled one ends the plan, and nothing is installed.
4. The requirements of those that were accepted are the next layer.

A requirement that the notebook lacks, as a Mac lacks CUDA's libraries, is *foreign*. Only those go
to the installer's resolver. Each was asked for by code that has been matched.
"""

import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from kcoral_jupyter.hosts.bootstrap.indexes import normalized
from kcoral_jupyter.hosts.bootstrap.messages import HostError, IndexUnreachable
from kcoral_jupyter.hosts.bootstrap.private_env import names_in
from kcoral_jupyter.hosts.bootstrap.room import require_room
from kcoral_jupyter.hosts.packages import installed
from kcoral_jupyter.hosts.packages.catalog import APPLE_ONLY
from kcoral_jupyter.hosts.packages.contents import Contents
from kcoral_jupyter.hosts.packages.messages import CatalogEntry, GetPackage, Origin, PackageFiles
from kcoral_jupyter.hosts.packages.worker import matching
from kcoral_jupyter.hosts.packages.worker.gpu_builds import Builds
from kcoral_jupyter.hosts.private_installs import Installer

_BYTES_FOR_A_GPU = {"torch": 5_000_000_000, "jax": 4_000_000_000, "tensorflow": 5_000_000_000}
_SITES = "lib*/*/*-packages"
_Need = tuple[str, str]
"""A package's name, and one of its extras or ""."""


class BuildFailed(HostError):
    """This choice of the GPU's builds cannot be installed, though another may."""


@dataclass
class Situation:
    """What the notebook and the worker's environment have, by each package's name."""

    notebook: dict[str, CatalogEntry]
    present: dict[str, metadata.Distribution]
    matched: dict[str, str]
    """The `stamp` that a present package had when it was last compared."""
    chosen: set[str]
    """The packages that stay as they are."""
    content_with: set[str]
    """The packages that stay as they are if their version is one that is asked for."""

    def versions(self, names: Iterable[str]) -> dict[str, str]:
        return {n: installed.version_of(self.present[n]) for n in names if n in self.present}

    def is_current(self, name: str, builds: Builds) -> bool:
        """Whether the environment is known to have a package of the notebook's."""
        has_stamp = self.matched.get(name) == stamp(self.notebook[name], builds)
        return has_stamp and self.has_build(name, builds)

    def has_build(self, name: str, builds: Builds) -> bool:
        if name not in builds.pins:
            return name in self.present
        return self.versions([name]) == {name: builds.pins[name]}


def stamp(entry: CatalogEntry, builds: Builds) -> str:
    """What stands for a package of the notebook's in the ledger of the environment."""
    return f"{entry.version} {entry.fingerprint.digest} {builds.extras.get(entry.name, '')}"


@dataclass(eq=False)
class Plan:
    """One installation."""

    _situation: Situation
    _builds: Builds
    _installer: Installer
    _ask: Callable[[GetPackage], PackageFiles]
    """Puts a request to the notebook."""
    _folder: Path
    """A folder for scratch."""

    def __post_init__(self) -> None:
        self._notebook = self._situation.notebook
        self._pins: dict[str, str] = {}
        self._accepted: dict[str, metadata.Distribution] = {}
        self._seen: set[_Need] = set()
        self._foreign: dict[str, Requirement] = {}

    def carry_out(self, names: Iterable[str]) -> list[str]:
        """Match the named packages. Returns the names of all that were added or replaced."""
        self._follow({(name, "") for name in names})
        if self._foreign:
            self._follow(self._resolve_foreign())
        builds = self._builds
        if conflict := builds.conflict(self._pins):
            raise BuildFailed(conflict)
        stale = builds.stale(self._pins, self._situation.present)
        for name in builds.left_out(self._pins):
            del self._pins[name]
        settled = (self._accepted.keys() | self._pins.keys()) & self._notebook.keys()
        stamps = {name: stamp(self._notebook[name], builds) for name in settled}
        self._installer.install(list(self._pins.values()), stamps, sorted(stale), builds.uv_options)
        return list(self._pins)

    # Following dependencies

    def _follow(self, layer: set[_Need]) -> None:
        while layer := layer - self._seen:
            extras = self._builds.extras
            layer |= {(name, extras[name]) for name, _ in layer if name in extras}
            self._seen |= layer
            self._obtain(sorted({name for name, _ in layer} - self._accepted.keys()))
            layer = {need for name, extra in layer for need in self._needs_of(name, extra)}

    def _needs_of(self, parent: str, extra: str) -> Iterator[_Need]:
        """The notebook's packages that a package requires here. Foreign ones are put aside."""
        situation = self._situation
        for requirement in requirements(self._accepted[parent], extra):
            name = normalized(requirement.name)
            entry = self._notebook.get(name)
            present = situation.versions([name]).get(name)
            is_enough = present and requirement.specifier.contains(present, prereleases=True)
            if name in situation.chosen or (name in situation.content_with and is_enough):
                continue
            if APPLE_ONLY.fullmatch(name) or (entry and entry.origin is Origin.PROJECT):
                continue
            # Another build of torch asks for another Triton, and for other bindings to CUDA.
            is_usual_build = parent not in self._builds.pins
            if entry and (is_usual_build or requirement.specifier.contains(entry.version, True)):
                yield from ((name, each) for each in requirement.extras)
                if not situation.is_current(name, self._builds):
                    yield name, ""
            elif name != "kcoral-jupyter":
                requirement.marker = None
                self._foreign[str(requirement)] = requirement

    def _resolve_foreign(self) -> set[_Need]:
        """Pin the foreign requirements. Returns the notebook's packages that the pins need."""
        preferred = {name: entry.release for name, entry in self._notebook.items()}
        try:
            pins = self._installer.resolve(list(self._foreign), preferred, self._builds.uv_options)
        except HostError as error:
            raise self._failure(self._accepted, str(error)) from None
        foreign = {normalized(each.name) for each in self._foreign.values()}
        needs = set()
        for name, pin in zip(names_in(pins), pins, strict=True):
            if name in self._situation.chosen or name in self._accepted:
                continue
            if name in foreign or name not in self._notebook:
                self._pins[name] = pin
            elif not self._situation.is_current(name, self._builds):
                needs.add((name, ""))
        return needs

    # Obtaining the notebook's packages

    def _obtain(self, names: list[str]) -> None:
        situation = self._situation
        from_index = []
        for name in names:
            entry = self._notebook[name]
            if name in self._builds.refusals:
                raise HostError(self._builds.refusals[name])
            if situation.is_current(name, self._builds) or self._matches_present(entry):
                self._accepted[name] = situation.present[name]
            elif entry.fingerprint.is_pure and entry.origin in (Origin.OWN, Origin.EDITABLE):
                self._take_from_notebook(entry, "")
            else:
                from_index.append(entry)
        if from_index:
            self._take_from_index(from_index)

    def _matches_present(self, entry: CatalogEntry) -> bool:
        has_build = self._situation.has_build(entry.name, self._builds)
        return has_build and not self._difference(entry, self._situation.present[entry.name])

    def _take_from_index(self, entries: list[CatalogEntry]) -> None:
        pins = self._builds.pins
        asked = [f"{each.name}==={pins[each.name]}" for each in entries if each.name in pins]
        asked += [f"{each.name}=={each.release}" for each in entries if each.name not in pins]
        for name in {each.name for each in entries} & _BYTES_FOR_A_GPU.keys():
            if name in {*pins, *self._builds.extras} and name not in self._situation.present:
                require_room(Path(sys.prefix), _BYTES_FOR_A_GPU[name], f"{name} with CUDA")
        folder = tempfile.mkdtemp(dir=self._folder)
        try:
            self._installer.unpack(asked, folder, self._builds.uv_options)
        except HostError as error:
            if len(entries) > 1 and not isinstance(error, IndexUnreachable):
                middle = len(entries) // 2  # Only the text of the error says which is missing.
                self._take_from_index(entries[:middle])
                self._take_from_index(entries[middle:])
                return
            for entry in sorted(entries, key=lambda each: each.fingerprint.is_pure):
                self._take_from_notebook(entry, f"The host found no wheel of it. {error}")
            return
        # Debian's Python adds `local/`, and Fedora's has both `lib` and `lib64`.
        sites = [*Path(folder).glob(_SITES), *Path(folder, "local").glob(_SITES)]
        unpacked = installed.distributions(map(str, sites))
        for entry in entries:
            package = unpacked[entry.name]
            if difference := self._difference(entry, package):
                self._take_from_notebook(entry, f"The one on the host's index {difference}.")
            else:
                self._accepted[entry.name] = package
                self._pins[entry.name] = f"{entry.name}==={installed.version_of(package)}"

    def _take_from_notebook(self, entry: CatalogEntry, why: str) -> None:
        if not entry.fingerprint.is_pure:
            again = " --force-reinstall" if entry.name in self._situation.present else ""
            raise self._failure(
                [entry.name],
                f"The notebook's {entry.name} {entry.version}, from {entry.origin.value}, has "
                f"compiled code, so it cannot be sent. {why}\nInstall a build of your choice with "
                f"`%kcoral %pip install{again}` and its source, or name its index with "
                "--index-url.",
            )
        self._installer.progress(f"Sending {entry.name} from the notebook")
        files = self._ask(GetPackage(entry.name, as_wheel=True))
        wheel = self._folder / Path(files.wheel_name).name
        wheel.write_bytes(files.wheel)
        (info,) = (each for each in zipfile.Path(wheel).iterdir() if each.name.endswith("-info"))
        self._accepted[entry.name] = metadata.PathDistribution(info)
        self._pins[entry.name] = f"{entry.name} @ {wheel.as_uri()}"

    def _difference(self, entry: CatalogEntry, package: metadata.Distribution) -> str:
        request = GetPackage(entry.name, as_wheel=False)
        files = Contents(package)
        return matching.difference(entry, files, lambda: self._ask(request).source_hashes)

    def _failure(self, names: Iterable[str], text: str) -> HostError:
        has_choice = not {*self._builds.pins, *self._builds.extras}.isdisjoint(names)
        return BuildFailed(text) if has_choice else HostError(text)


def requirements(package: metadata.Distribution, extra: str) -> Iterator[Requirement]:
    """What a package requires on this machine, with one extra."""
    for text in (value for key, value in installed.fields(package) if key == "Requires-Dist"):
        try:
            requirement = Requirement(text)
        except InvalidRequirement:  # What an old package needs is installed when it is imported.
            continue
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            yield requirement
