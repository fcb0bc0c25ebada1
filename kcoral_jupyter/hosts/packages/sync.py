"""Match the worker's packages to the notebook's: unasked in our environment, else on request."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kcoral_jupyter import formatting
from kcoral_jupyter.client.frontend import Console, LiveLine
from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import CannotMove, KCoralError, UsageError
from kcoral_jupyter.hosts.bootstrap.indexes import normalized
from kcoral_jupyter.hosts.packages import catalog, installed
from kcoral_jupyter.hosts.packages.messages import Catalog, CatalogEntry, Install, PackageList
from kcoral_jupyter.link import rpc
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.project import short_hash
from kcoral_jupyter.link.transfer import Received

IndexOptions = list[tuple[str, str]]


@dataclass(eq=False)
class PackageSync:
    """Tells one session's workers which packages the notebook has, and has them installed."""

    _call: Callable[[rpc.Rpc], Received]
    _console: Console
    _index_options: IndexOptions
    _project: tuple[Path, ...]

    def __post_init__(self) -> None:
        self._progress = LiveLine(self._console)
        self._worker = Environment("", {})
        self._sent: list[CatalogEntry] = []
        self.promised: set[str] = set()
        """The main packages that the worker will install when they are first imported."""

    def begin_with(self, worker: Environment) -> None:
        """Begin with a worker. Its `packages` are kept current, as they decide how values go."""
        self._worker = worker
        self.promised = set()
        self._sent = []

    def before_restart(self) -> None:
        if self._sent:
            catalog.start_scan()

    def new_catalog(self) -> Catalog | None:
        """What a worker that installs by itself has yet to hear."""
        if not self._worker.follows_packages:
            return None
        if (found := catalog.describe(self._project)) == self._sent:
            return None
        self._sent = found
        for each in found:
            if each.name in Environment.MAIN_PACKAGES and each.name not in self._worker.packages:
                # Values travel as if it were there.
                self._worker.packages[each.name] = each.release
                self.promised.add(each.name)
        folders = [folder for folder, _ in installed.state()]
        return Catalog(found, self._index_options, short_hash(repr(folders)))

    def differences(self) -> list[list[str]]:
        """The name, our version and the worker's, of each imported package where those differ."""
        there = self._install([], [])
        self.promised -= there.versions.keys()
        here = {each.name: each.release for each in installed.everything()}
        will_come = {each.name for each in self._sent} - set(there.imported)
        rows = []
        for name in sorted({*installed.imported(), *there.imported} - will_come):
            if here.get(name) != there.versions.get(name):
                rows.append([name, here.get(name, "none"), there.versions.get(name, "none")])
        return rows

    def install(self, names: list[str], index_options: IndexOptions) -> None:
        """Carry out `%kcoral_install`."""
        catalog.forget()
        available = catalog.describe(self._project)
        words = [word for text in names for word in text.replace(",", " ").split()]
        wanted = [_find(word, available) for word in words]
        before = self._install([], [])
        if not wanted:
            used = {*installed.imported(), *before.imported}
            used.update(each.name for each in installed.providing(before.not_found, available))
            wanted = [each for each in available if each.name in used]
            wanted = [each for each in wanted if not catalog.APPLE_ONLY.fullmatch(each.name)]
        after = self._install([each.name for each in wanted], index_options)
        self._worker.packages.update(after.environment.packages)
        if not after.changed:
            self._console.notify(notices.quiet("The worker already has the notebook's versions."))
            return
        shown = [each for each in wanted if each.name in after.changed]
        listed = ", ".join(f"{each.name} {each.release}" for each in shown)
        self._console.notify(notices.quiet(f"Installed on the worker: {listed or 'dependencies'}."))
        if stale := [name for name in before.imported if name in after.changed]:
            text = f"The worker had imported {formatting.listed(stale)}. Run `%kcoral_restart`."
            self._console.notify(notices.warning(text))

    def show_progress(self, line: str) -> None:
        self._progress.set(notices.quiet(line))

    def _install(self, names: list[str], index_options: IndexOptions) -> PackageList:
        packages = catalog.describe(self._project) if names else []
        offered = Catalog(packages, self._index_options + index_options)
        try:
            answer = self._call(Install(offered, names))
        except CannotMove as error:
            raise KCoralError(str(error)) from None
        finally:
            self._progress.finish()
        assert isinstance(answer.message, PackageList)
        return answer.message


def explain_missing(module: str) -> str:
    """How to give the worker a module, if the notebook has it from a package."""
    if found := installed.providing([module], installed.everything()):
        names = " ".join(each.name for each in found)
        return f"`{module}` is not installed on the worker. Run `%kcoral_install {names}`."
    return ""


def _find(name: str, available: list[CatalogEntry]) -> CatalogEntry:
    """The notebook's package of that name, or else the one that provides a module of that name."""
    named = [each for each in available if each.name == normalized(name)]
    found = named or installed.providing([name, name.lower()], available)
    if re.search("[=<>~]", name):
        raise UsageError(
            "%kcoral_install takes names alone, and matches the notebook's versions. For another "
            f"version, run `%kcoral %pip install {name}`."
        )
    if not found:
        raise UsageError(
            f"The notebook has no package {name!r}, so there is no version to match. To install "
            "it only on the worker, run `%kcoral %pip install NAME`."
        )
    return found[0]
