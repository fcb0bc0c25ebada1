"""The packages that a notebook has, as a worker needs to know them to install the same."""

import enum

from msgspec import Struct

from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.packets import Tagged


class Package(Struct, frozen=True, array_like=True):
    """An installed package. `version` includes any label of the build, such as `+cpu`."""

    name: str
    version: str
    modules: list[str]
    """What it can be imported as: `sklearn`, or in a namespace package `google.protobuf`."""

    @property
    def release(self) -> str:
        """The version without its label."""
        return self.version.partition("+")[0]


class Origin(enum.Enum):
    """Where a notebook got a package from, as far as the metadata tells."""

    INDEX = "an index"
    """Which index is not recorded, so it may be a private one."""
    REBUILT = "another distribution"
    """conda, the system, or PyTorch's index: another build of a project that is public."""
    OWN = "git, a URL or a folder"
    EDITABLE = "a folder outside the project"
    PROJECT = "the project"
    """Its files travel with the project's, and nothing is installed for it."""


class Fingerprint(Struct, frozen=True, array_like=True):
    """What tells whether two installations of a package have the same code."""

    tags: list[str]
    """Those of its wheel, such as `cp312-cp312-macosx_14_0_arm64`."""
    is_pure: bool
    """Whether it has no compiled code, and so runs on any machine."""
    digest: str
    """A hash of all its files."""
    source_digest: str
    """A hash of the Python files that are the same in each platform's build, or "" for none."""


class CatalogEntry(Package, frozen=True, array_like=True):
    """One of the notebook's packages."""

    origin: Origin
    fingerprint: Fingerprint
    metadata: dict[str, str]
    """By name, enough of its `.dist-info` files to answer for it until it is installed."""
    commands: list[str]


class Catalog(Struct, frozen=True):
    """A notebook's packages, and its options for where the worker is to look for them."""

    packages: list[CatalogEntry]
    index_options: list[tuple[str, str]] = []
    environment: str = ""
    """A hash of the folders that hold the packages. uv's temporary environments each have one."""


class Install(Tagged, frozen=True):
    """Match some of a catalog's packages, or none. Answered by `PackageList`."""

    catalog: Catalog
    names: list[str]


class PackageList(Tagged, frozen=True):
    """The worker's packages by version, and the modules that its cells did not find."""

    versions: dict[str, str]
    imported: list[str]
    not_found: list[str]
    environment: Environment
    changed: list[str]
    """The packages that the `Install` has added or replaced."""


class GetPackage(Tagged, frozen=True):
    """Asks the notebook about the files of one of its packages. Answered by `PackageFiles`."""

    name: str
    as_wheel: bool


class PackageFiles(Tagged, frozen=True):
    """A package as a wheel, or else the hashes of its Python files."""

    wheel_name: str = ""
    wheel: bytes = b""
    source_hashes: dict[str, str] = {}


class InstallProgress(Tagged, frozen=True):
    """A line of the installer's output, during an `Install`. Answered by `Done`."""

    line: str


class ExplainModule(Tagged, frozen=True):
    """A module was not found on the worker. `Done` answers, with a warning if it is the user's."""

    name: str


Rpc = Install | PackageList | GetPackage | PackageFiles | InstallProgress | ExplainModule
