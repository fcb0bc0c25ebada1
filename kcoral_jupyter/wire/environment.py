"""What one side has installed, as far as the other side needs to know."""

import platform
from importlib import metadata

from msgspec import Struct

_PACKAGES = ("kcoral-jupyter", "numpy", "torch", "pandas", "scikit-learn", "matplotlib")


class Environment(Struct, frozen=True):
    python: str
    packages: dict[str, str]

    @classmethod
    def here(cls) -> "Environment":
        """Read from the packages' metadata, so that none of them is imported."""
        found = {name: _version(name) for name in _PACKAGES}
        return cls(platform.python_version(), {name: v for name, v in found.items() if v})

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
