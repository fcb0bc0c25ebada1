"""What one side has installed, as far as the other side needs to know."""

import platform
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
        """Read from the packages' metadata, so that none of them is imported."""
        packages = {name: version for name in cls.MAIN_PACKAGES if (version := _version(name))}
        return cls(platform.python_version(), {"kcoral-jupyter": __version__} | packages)

    @property
    def python_minor(self) -> str:
        return release(self.python)


def release(version: str, parts: int = 2) -> str:
    """`release("2.13.0+cpu") == "2.13"`"""
    return ".".join(version.split(".")[:parts])


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
