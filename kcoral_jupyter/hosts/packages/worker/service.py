"""Install the notebook's packages on the worker: on request, and in our own environment unasked."""

import contextlib
import os
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kcoral_jupyter import formatting, ipython_internals
from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.files import access_hook
from kcoral_jupyter.hosts.bootstrap.messages import HostError
from kcoral_jupyter.hosts.bootstrap.private_env import PrivateEnv, is_private
from kcoral_jupyter.hosts.packages import installed
from kcoral_jupyter.hosts.packages.catalog import APPLE_ONLY
from kcoral_jupyter.hosts.packages.messages import (
    Catalog,
    CatalogEntry,
    GetPackage,
    Install,
    Origin,
    PackageFiles,
    PackageList,
)
from kcoral_jupyter.hosts.packages.worker import commands, gpu_builds, leftovers, matching
from kcoral_jupyter.hosts.packages.worker.plan import BuildFailed, Plan, Situation
from kcoral_jupyter.hosts.packages.worker.users_installer import UsersInstaller
from kcoral_jupyter.hosts.private_installs import Installer
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.worker.channel import Channel
from kcoral_jupyter.worker.children import link
from kcoral_jupyter.worker.children.finder import Offer, OfferFinder, is_the_users
from kcoral_jupyter.worker.children.service import Children


@dataclass(eq=False)
class WorkerPackages:
    """Only a worker in a private environment is given a catalog to `follow`.

    With the whole catalog it can install what the index has while the notebook is away, as during
    a long cell. `_children` gives the service for the processes that cells start.
    """

    _channel: Channel
    _shell: Any
    _warn: Callable[[str], None]
    _children: Callable[[], Children]

    def __post_init__(self) -> None:
        self.not_found: set[str] = set()
        """The modules for lack of which a cell has failed."""
        self._pid = os.getpid()
        self._catalog = Catalog([])
        self._offer = Offer({}, {})
        self._offered: list[CatalogEntry] = []
        self._has_news = False
        """Whether the catalog is yet to be compared with what has been imported."""
        self._outdated: set[str] = set()
        """The packages that the notebook has changed since this process imported them."""
        self._offered_at = 0
        self._failures: dict[str, str] = {}
        self._lock = threading.RLock()
        self._env = PrivateEnv(Path(sys.prefix), [], print)
        self._finder = OfferFinder(lambda: self._offer, self.provide)
        if is_private(sys.prefix):
            sys.meta_path.insert(0, self._finder)

    def follow(self, catalog: Catalog | None) -> None:
        if not catalog:
            return
        with self._lock, access_hook.suspended():
            now = {each.name: each.fingerprint for each in catalog.packages}
            before = _imported(self._catalog.packages)
            self._note_replaced(each for each in before if now.get(each.name) != each.fingerprint)
            self._catalog = catalog
            self._has_news = True
            self._remove_leftovers()
            self._renew_offer()

    def begin_cell(self, modules: Iterable[str]) -> None:
        """Install, in one step, what a cell imports. What has failed before is tried again."""
        if not self._catalog.packages:
            return
        self._failures.clear()
        with self._lock, access_hook.suspended():
            if self._env.changed_at() != self._offered_at:  # Another notebook has installed.
                self._renew_offer()
        modules = {name for each in modules for name in (*_parents(each), each)}
        offered = [m for m in modules if self._offer.modules.get(m) and m not in sys.modules]
        wanted = installed.providing((m for m in offered if not is_the_users(m)), self._offered)
        if len(wanted) > 1:
            with contextlib.suppress(HostError):  # Each is tried alone, when it is imported.
                self._install_unasked(wanted)
        else:
            self._try_to_install(wanted)
        if self._has_news:
            self._follow_upgrades()
        if self._outdated:
            self._warn(_restart_advice(self._outdated))

    def _follow_upgrades(self) -> None:
        """Replace what is running here, and any old copy that is quick to replace.

        A child that a cell starts with variables of its own cannot ask us, and runs what is there.
        """
        self._has_news = False
        with access_hook.suspended():
            ours = {name for name, stamp in self._env.matched().items() if stamp}
        quick = [each for each in self._offered if each.name in ours and each.fingerprint.is_pure]
        for each in [*_imported(self._offered), *quick]:
            if each in self._offered and self._failures.keys().isdisjoint(each.modules):
                self._try_to_install([each])

    def _remove_leftovers(self) -> None:
        try:
            if names := leftovers.find(self._catalog, self._situation(self._catalog)):
                Installer([], lambda line: None).install([], {}, names, [])
            leftovers.remember(self._catalog)
        except (HostError, OSError) as error:
            self._warn(f"The worker may have packages that the notebook has removed. {error}")

    def _note_replaced(self, imported: Iterable[CatalogEntry]) -> None:
        reloader = ipython_internals.autoreloader(self._shell)
        reloads = reloader and reloader.enabled and reloader.check_all
        for each in imported:
            if not (reloads and each.origin is Origin.EDITABLE and each.fingerprint.is_pure):
                self._outdated.add(each.name)

    def provide_command(self, package: str) -> None:
        """Install the package of a command that a child is about to run."""
        with self._lock:
            self._install_unasked([each for each in self._offered if each.name == package])

    def provide(self, module: str) -> None:
        """Install the package of a module that is being imported, or fail the import."""
        if os.getpid() != self._pid:
            link.ask(self._children().folder, "package", module)
            return
        with self._lock:
            wanted = installed.providing([module], self._offered)
            if module not in self._failures:
                self._try_to_install(wanted)
            # The kernel must go on with what it has.
            is_kernels = any(each.name in installed.kernel_packages() for each in wanted)
            if module in self._failures and not is_kernels:
                raise ModuleNotFoundError(f"No module named {module!r}", name=module)

    def explain(self, error: BaseException) -> str:
        """Why a module that was not found could not be installed, if that was tried."""
        if not (isinstance(error, ModuleNotFoundError) and error.name):
            return ""
        self.not_found.add(error.name)
        for each in installed.providing([error.name], self._catalog.packages):
            if APPLE_ONLY.fullmatch(each.name):
                return f"{each.name} is for Apple's machines. Use it in a local cell."
        return self._failures.get(error.name, "")

    def install(self, request: Install, progress: Callable[[str], None]) -> PackageList:
        """Answer an `Install`."""
        changed = []
        if request.names:
            try:
                changed = self._install(request.catalog, request.names, progress)
            except HostError as error:
                raise KCoralError(str(error)) from None
        versions = {each.name: each.release for each in installed.everything()}
        missing = sorted(self.not_found)
        return PackageList(versions, installed.imported(), missing, Environment.here(), changed)

    def _try_to_install(self, wanted: list[CatalogEntry]) -> None:
        """A failure is a warning, and is kept for the import to report."""
        try:
            self._install_unasked(wanted)
        except HostError as error:
            failure = f"{_listed(wanted)} could not be installed on the worker. {error}"
            self._failures |= {module: failure for each in wanted for module in each.modules}
            self._warn(failure)

    def _install_unasked(self, wanted: list[CatalogEntry]) -> None:
        with self._lock:
            # The user may have installed one meanwhile.
            chosen = self._situation(self._catalog).chosen if wanted else set()
            if not (wanted := [each for each in wanted if each.name not in chosen]):
                return
            changed = self._install_in_view(wanted)
            known = set(self._outdated)
            self._note_replaced(p for p in _imported(self._catalog.packages) if p.name in changed)
            if self._outdated - known:
                self._warn(_restart_advice(self._outdated))

    def _install_in_view(self, wanted: list[CatalogEntry]) -> list[str]:
        """Install, with a line under the cell for the installer's last output, then the outcome."""
        publish = self._shell.display_pub.publish
        line = uuid.uuid4().hex

        def show_progress(text: str) -> None:
            notice = notices.installing(f"Installing {_listed(wanted)} on the worker: {text}")
            publish(**notice.content(line), update=True)

        # This stops the clock of the cell's `--timeout`.
        publish(**notices.installing("").content(line), update=False)
        outcome = notices.NOTHING
        try:
            changed = self._install(self._catalog, [each.name for each in wanted], show_progress)
            if new := [each for each in wanted if each.name in changed]:
                others = len(changed) - len(new)
                needed = f", with {others} more as dependencies" if others else ""
                outcome = notices.quiet(f"Installed {_listed(new)} on the worker{needed}.")
            return changed
        finally:
            publish(**outcome.content(line), update=True)

    def _install(
        self, catalog: Catalog, names: list[str], progress: Callable[[str], None]
    ) -> list[str]:
        """Try each choice of the GPU's builds. Returns the packages that have changed."""
        is_ours = is_private(sys.prefix)
        installer = (Installer if is_ours else UsersInstaller)(catalog.index_options, progress)
        with self._lock, access_hook.suspended(), contextlib.ExitStack() as stack:
            stack.callback(self._finder.take_in_installed)
            stack.callback(self._renew_offer)
            situation = self._situation(catalog, names)
            names = [n for n in names if situation.notebook[n].origin is not Origin.PROJECT]
            before = situation.versions(situation.present)
            failure = HostError()
            for builds in _ways(situation):
                try:
                    # A Slurm login node sees our environment, but not this machine's /tmp.
                    scratch = tempfile.TemporaryDirectory(dir=sys.prefix if is_ours else None)
                    folder = Path(stack.enter_context(scratch))
                    changed = Plan(situation, builds, installer, self._ask, folder).carry_out(names)
                except BuildFailed as error:
                    failure = error
                    continue
                except OSError as error:
                    raise HostError(str(error)) from None
                after = {each.name: each.version for each in installed.everything()}
                as_before = {name for name in changed if before.get(name) == after.get(name)}
                return [n for n in changed if n in situation.notebook or n not in as_before]
            raise failure

    def _situation(self, catalog: Catalog, asked_for: Collection[str] = ()) -> Situation:
        notebook = {each.name: each for each in catalog.packages}
        if not is_private(sys.prefix):
            present = installed.distributions()
            others = ((name, each) for name, each in present.items() if name not in asked_for)
            kept = {n for n, p in others if matching.may_serve_as_dependency(p, notebook.get(n))}
            return Situation(notebook, present, {}, set(), kept)
        # What the host's own PYTHONPATH has is no part of the environment.
        present = installed.distributions(p for p in sys.path if str(p).startswith(sys.prefix))
        # These came with kcoral-jupyter, at the notebook's versions, and most of them are running.
        kernels = installed.kernel_packages().intersection(present) - {"numpy"}
        kernels -= {n for n, p in notebook.items() if p.origin in (Origin.OWN, Origin.EDITABLE)}
        users = (self._env.chosen().keys() & present.keys()) - set(asked_for)
        chosen = {name for name in users if matching.is_meant(present[name], notebook.get(name))}
        return Situation(notebook, present, self._env.matched(), chosen, set(kernels))

    def _renew_offer(self) -> None:
        if not self._catalog.packages:
            return
        self._offered_at = self._env.changed_at()
        situation = self._situation(self._catalog)
        builds = _ways(situation)[0]
        self._offered = [
            each
            for name, each in situation.notebook.items()
            if name not in situation.chosen | situation.content_with
            and each.origin is not Origin.PROJECT
            and not (APPLE_ONLY.fullmatch(name) or situation.is_current(name, builds))
        ]
        modules = {module: each.name for each in self._offered for module in each.modules}
        self._offer = Offer(
            {parent: "" for module in modules for parent in _parents(module)} | modules,
            {each.name: each.metadata for each in self._offered},
        )
        self._children().publish(offer=tuple(self._offer))
        with contextlib.suppress(OSError):  # On a full disk, a command is simply not found.
            commands.offer({name: each.name for each in self._offered for name in each.commands})

    def _ask(self, request: GetPackage) -> PackageFiles:
        try:
            with self._channel.calling() as can_ask:
                if not can_ask:
                    raise KCoralError("No cell is running. Import it in one first.")
                answer = self._channel.ask(request).message
        except KCoralError as error:
            raise HostError(f"The notebook did not send {request.name}. {error}") from None
        assert isinstance(answer, PackageFiles)
        return answer


def _ways(situation: Situation) -> list[gpu_builds.Builds]:
    notebook = {name: each.version for name, each in situation.notebook.items()}
    present = situation.versions(situation.present)
    chosen = situation.versions(situation.chosen | situation.content_with)
    return gpu_builds.choose(notebook, present, chosen, gpu_builds.gpus_here())


def _imported(entries: list[CatalogEntry]) -> list[CatalogEntry]:
    """Those of the packages that this process has imported from its environment."""
    names = set(installed.imported())
    packages = (each for each in installed.everything() if each.name in names)
    in_use = {module for each in packages for module in each.modules}
    found = installed.providing(list(sys.modules), entries)
    found = [each for each in found if each.origin is not Origin.PROJECT]
    return [each for each in found if in_use & set(each.modules) or each.origin is Origin.OWN]


def _restart_advice(names: Iterable[str]) -> str:
    return (
        f"The notebook's {formatting.listed(sorted(names))} has changed, and the worker still runs "
        "what it had imported before. Run `%kcoral_restart`."
    )


def _parents(module: str) -> list[str]:
    """`_parents("a.b.c") == ["a", "a.b"]`"""
    return [module[:at] for at, letter in enumerate(module) if letter == "."]


def _listed(wanted: Iterable[CatalogEntry]) -> str:
    return ", ".join(f"{each.name} {each.release}" for each in wanted)
