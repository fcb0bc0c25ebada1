"""What one side has installed, as far as the other side needs to know."""

import contextlib
import platform
from collections.abc import Iterable
from importlib import metadata

from msgspec import Struct

from kcoral_jupyter.version import __version__


class Environment(Struct, frozen=True):
    """One side's Python, and its main packages by version."""

    MAIN_PACKAGES = ("numpy", "torch", "jax", "pandas", "scikit-learn", "matplotlib")

    python: str
    packages: dict[str, str]
    follows_packages: bool = False
    """Whether it is a private environment, which installs what the notebook's catalog has."""

    @classmethod
    def here(cls) -> "Environment":
        packages = {"kcoral-jupyter": __version__} | installed_versions(cls.MAIN_PACKAGES)
        return cls(platform.python_version(), packages)

    @property
    def python_minor(self) -> str:
        return release(self.python)


def release(version: str, parts: int = 2) -> str:
    """`release("2.13.0+cpu") == "2.13"`"""
    return ".".join(version.split(".")[:parts])


def installed_versions(names: Iterable[str]) -> dict[str, str]:
    """The versions of those packages that are installed. None of them is imported."""
    found = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            if version := metadata.version(name):  # A damaged installation has none.
                found[name] = version
    return found
