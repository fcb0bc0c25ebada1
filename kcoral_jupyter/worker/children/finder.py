"""Make the notebook's packages seem installed, and install each when its code is first needed.

Libraries look for many packages that they may never use: the first `torch.optim.Adam` asks
`importlib.util.find_spec` about 17. So such a probe, `metadata.version` and the entry points are
answered as in the notebook, with no installation. An import installs.

Each Python that a cell starts loads this module, which therefore imports little.
"""

import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from importlib import invalidate_caches, machinery
from importlib.machinery import FileFinder, ModuleSpec, PathFinder
from types import FrameType
from typing import Any, NamedTuple

_FRAMEWORKS = ("torch", "tensorflow", "jax", "paddle", "mxnet")
"""Each takes gigabytes, and a notebook seldom uses two."""
_LOADERS = [
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
]


class Offer(NamedTuple):
    """The notebook's packages that the environment is not known to have."""

    modules: dict[str, str]
    """By module, the package that has it. That is "" for a namespace such as `google`."""
    metadata: dict[str, dict[str, str]]
    """By package, the texts of some of its `.dist-info` files."""


class OfferFinder:
    """An entry for `sys.meta_path`. `install` takes a module's name, and raises if it fails."""

    def __init__(self, offer: Callable[[], Offer], install: Callable[[str], None]) -> None:
        self._offer = offer
        self._install = install
        self._pth_files = _pth_files()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Only a probe gets a spec from here. An import goes on to the usual finders."""
        modules = self._offer().modules
        if name not in modules or is_the_users(name):
            return None
        if not modules[name]:
            os.makedirs(_place(name), exist_ok=True)  # A namespace package is just a folder.
            sys.path_importer_cache[_place(name)] = _NamespaceFolder(name, self)
            invalidate_caches()
            return None
        caller = _caller()
        if caller.f_globals.get("__name__") == "importlib.util":
            return _Placeholder(name, self._load)
        if _is_second_framework(name, modules) and _can_do_without(caller):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        self._load(name)
        return None

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """For `importlib.metadata`. A search of chosen folders, as pip makes, gets nothing."""
        if context and context.path is sys.path:
            from kcoral_jupyter.hosts.packages.worker import offered_metadata

            yield from offered_metadata.find(self._offer().metadata, context.name)

    def iter_modules(self, prefix: str = "", parent: str = "") -> Iterator[tuple[str, bool]]:
        """For `pkgutil`, with which a library finds its plug-ins by their names."""
        for module in self._offer().modules:
            package, _, name = module.rpartition(".")
            if package == parent:
                yield prefix + name, True

    def take_in_installed(self) -> None:
        """Have this process see new packages, as if it had just started."""
        new = _pth_files() - self._pth_files
        self._pth_files |= new
        for name in sorted(new):
            site.addpackage(_place(""), name, None)
        invalidate_caches()

    def _load(self, name: str) -> None:
        self._install(name)
        self.take_in_installed()


class _NamespaceFolder:
    """The finder for a namespace package's folder. It also lists the members that are on offer."""

    def __init__(self, name: str, offers: OfferFinder) -> None:
        self._name = name
        self._offers = offers
        self._files = FileFinder(_place(name), *_LOADERS)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._files, attribute)

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        import pkgutil

        present = pkgutil.iter_importer_modules(self._files, prefix)  # type: ignore[attr-defined]
        return iter(sorted([*present, *self._offers.iter_modules(prefix, self._name)]))


class _Placeholder(ModuleSpec):
    """The answer to a probe. Any use of it, but as a yes, installs the package."""

    def __init__(self, name: str, install: Callable[[str], None]) -> None:
        self.name = name
        self._install = install

    def __getattr__(self, attribute: str) -> Any:
        # torch only lists the folders whose code it will not compile.
        asker = sys._getframe(1).f_globals.get("__name__", "")
        if attribute == "origin" and (self.name in _FRAMEWORKS or asker.startswith("torch.")):
            return os.path.join(_place(self.name), "__init__.py")
        if attribute.startswith("__") or "loader" in vars(self):
            raise AttributeError(attribute)
        self._install(self.name)
        folders = [os.path.dirname(_place(self.name))] if "." in self.name else None
        real = PathFinder.find_spec(self.name, folders)
        vars(self).update(vars(real or ModuleSpec(self.name, None)))
        return getattr(self, attribute)


def is_the_users(module: str) -> bool:
    """Whether a file of the project would be imported in place of the package."""
    packages = _place("")
    earlier = sys.path[: sys.path.index(packages)] if packages in sys.path else sys.path
    spec = PathFinder.find_spec(module.partition(".")[0], earlier)
    return bool(spec and spec.origin)


def _place(module: str) -> str:
    return os.path.normpath(os.path.join(sysconfig.get_path("purelib"), *module.split(".")))


def _pth_files() -> set[str]:
    names = os.listdir(_place("")) if os.path.isdir(_place("")) else []
    return {name for name in names if name.endswith(".pth")}


def _caller() -> FrameType:
    """The code that has asked for the module which is being looked for."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "_find_spec":
        frame = frame.f_back
    internals = ("importlib", "importlib._bootstrap", "_frozen_importlib")
    while frame.f_back and frame.f_globals.get("__name__") in internals:
        frame = frame.f_back
    return frame


def _is_second_framework(name: str, offered: dict[str, str]) -> bool:
    """Whether another framework is in use. Until one is, torch counts as the first."""
    if name not in _FRAMEWORKS:
        return False
    if any(each in sys.modules for each in _FRAMEWORKS if each != name):
        return True
    return name != "torch" and ("torch" in offered or os.path.isdir(_place("torch")))


def _can_do_without(frame: FrameType) -> bool:
    """Whether this is a library's import in a `try`, after whose failure it simply goes on."""
    import ast
    import linecache

    if not frame.f_code.co_filename.startswith(_place("")):
        return False
    tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    for node in (each for each in ast.walk(tree) if isinstance(each, ast.Try) and each.handlers):
        if node.lineno <= frame.f_lineno < node.handlers[0].lineno:
            inner = (each for handler in node.handlers for each in ast.walk(handler))
            return not any(isinstance(each, ast.Raise) for each in inner)
    return False
