"""Tie a `Peer` to an IPython shell. The notebook, the worker and each rank have a `ShellSync`."""

import ast
import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from kcoral_jupyter import environ, formatting, ipython_internals, patches
from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.rpc import VariableInfo
from kcoral_jupyter.namespace import mirrors, results, set_up, tracebacks
from kcoral_jupyter.namespace.analysis import cells
from kcoral_jupyter.namespace.analysis.bytecode import CodeUsage
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.arrivals import Arrivals
from kcoral_jupyter.namespace.delta.writer import Delta
from kcoral_jupyter.namespace.mirrors import Place
from kcoral_jupyter.namespace.name_tracker import type_name_of
from kcoral_jupyter.namespace.peer import Peer
from kcoral_jupyter.namespace.process_state import calls, hash_uses, import_hook, triton_cache
from kcoral_jupyter.namespace.process_state.sync import PeerSettings, ProcessState
from kcoral_jupyter.namespace.replica import Replica
from kcoral_jupyter.namespace.table import Key, SyncStatus, TrackedObject
from kcoral_jupyter.namespace.threads import ThreadWatch
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.values.class_statements import ClassRecorder
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.path_map import PathMap


class ShellSync:
    """Keeps an IPython shell's variables, results and process state in step with a peer's.

    `before_import` is called before each search for a module. `explain_error` gives the hint
    under a `FileNotFoundError`.
    """

    def __init__(
        self,
        shell: Any,
        *,
        is_worker: bool,
        before_import: Callable[[str], None],
        explain_error: Callable[[BaseException], str],
    ) -> None:
        self.shell = shell
        self.is_worker = is_worker
        fixtures = {"shell": shell, "kernel": getattr(shell, "kernel", None)}
        self.context = Context(shell.user_ns, Environment("", {}), Path.cwd(), fixtures)
        self.context.keep_devices = is_worker
        self.context.cell_numbers = ipython_internals.cell_numbers(shell)
        self.process_state = ProcessState(shell, self.context, before_import)
        self.lost: set[str] = set()
        """Names that were only on a worker that has ended."""
        self.set_up_names: set[str] = set()
        """Names that any cell may use, through a library that a `--both` cell has set up."""
        self._warned_of_names: set[str] = set()
        self.arrivals = Arrivals(self.context)
        ClassRecorder(self.context, shell)
        self._writes: set[str] = set()
        self._running: tuple[list[ast.AST], CodeUsage] | None = None
        self._history_seen = 0
        self._for_cell = contextlib.ExitStack()
        self._start_peer()
        self.process_state.find_own_modules()
        tracebacks.install(shell, lambda error: self._explain_name(error) or explain_error(error))

    def close(self) -> None:
        """Undo the patches that serve the shell."""
        patches.of(self.shell).undo()

    @property
    def replica(self) -> Replica:
        """The replica for the shell's own peer. A new peer has a new one."""
        return self.peer.replica

    def attach_peer(self, peer: Environment, same_folder: bool, folder: Path | None = None) -> None:
        """Start afresh with a new peer, which has none of the values that are here."""
        self.detach_peer()
        self.context.peer = peer
        self.process_state.ledger.same_folder = same_folder
        if folder and self.context.folder != folder:
            self.context.folder = folder
            self.process_state.find_own_modules()
        self.peer.settings.restart(leading=not self.is_worker)
        if not self.is_worker:
            self.process_state.ledger.passes_on_waiting = True
            self._watch_history()

    @contextlib.contextmanager
    def second_peer(
        self, environment: Environment, *, same_folder: bool, leading: bool
    ) -> Iterator[Peer]:
        """Yield a peer for a save or for a cell's ranks, beside the shell's own.

        With `leading`, this side sends and the peer has nothing, not even the values that `--both`
        cells make. Otherwise this side only receives.
        """
        context = self.context.for_peer(environment)
        if leading:
            context.set_up_keys.clear()
        ledger = self.process_state.ledger.fork(context)
        ledger.same_folder = same_folder
        peer = Peer(PeerSettings(self.process_state, ledger), self._new_replica)
        try:
            peer.take_deferred(self.peer)
            peer.settings.restart(leading=leading)
            yield peer
        finally:
            peer.close()

    def _watch_history(self) -> None:
        """Find the assignments of the cells that ran while there was no peer."""
        history = self.shell.history_manager.input_hist_parsed
        for source in history[self._history_seen :]:
            environ.note_earlier_cell(source)
            cell = self.read(source)
            self._note_calls(cell.trees, cell)
            for usage in (cell, *cell.defines.values()):
                self.process_state.assignments.watch(usage.targets, has_run=True)
        self._history_seen = len(history)

    def _note_calls(self, trees: list[ast.AST], usage: CodeUsage) -> None:
        """Record a cell's uses of hashes, the classes that it registers, and caches it clears."""
        hash_uses.note(trees, usage, self.context)
        calls.note(usage, self.shell.user_ns)

    def map_paths(self, path_map: PathMap) -> None:
        """Translate the paths in what arrives from now on."""
        self.context.path_map = path_map
        self.context.mounts = path_map.ours

    def detach_peer(self) -> None:
        """Forget the peer. The values that only the peer had are lost."""
        earlier = self.peer
        self.context.forget_stand_ins()
        self._start_peer()
        self.peer.take_deferred(earlier)

    def _start_peer(self) -> None:
        settings = PeerSettings(self.process_state, self.process_state.ledger)
        self.peer = Peer(settings, self._new_replica)
        self.results = results.Results(self.shell, self.replica)
        self.threads = ThreadWatch(self.replica)

    def _new_replica(self, settings: PeerSettings) -> Replica:
        travels = functools.partial(results.travels, self.shell)
        free_memory = None if self.is_worker else _free_memory
        context = settings.ledger.context
        return Replica(context, self.is_worker, travels, settings, self._drop_results, free_memory)

    def _drop_results(self, objects: set[TrackedObject]) -> None:
        self.results.forget_holding(objects)

    def before_cell(self, cell: CellUsage, ask: Callable[[Delta], object]) -> CodeUsage:
        """Fetch what a cell can reach, and return all that it may use. May raise `CannotMove`."""
        aliases = self.results.require(cell)
        cell.names |= self.settings(only_imported=True) | self.set_up_names
        usage = self.replica.prepare(cell, ask)
        may_import = any(name not in sys.modules for name in usage.modules)
        if not (settings := self.settings(only_imported=not may_import)) <= cell.names:
            cell.names |= settings
            usage = self.replica.prepare(cell, ask)
        if may_import or any(self.context.is_own(sys.modules[name]) for name in usage.modules):
            usage = self._prepare_own_code(cell, ask, usage)
        self.process_state.assignments.apply(sorted(settings))
        for name in sorted(filter(mirrors.is_mirror, self.replica.unavailable)):
            self._report_own_assignment(name, usage)
        unseen = set(filter(results.is_users, self.replica.unavailable)) - self._warned_of_names
        if usage.everything and unseen:
            self._warned_of_names |= unseen
            self.context.warnings.append(
                f"This cell may read any name, but will not find {formatting.names(unseen)}, which "
                "cannot move."
            )
        hash_uses.check(cell.trees, usage, self.context)
        if cell.trees:
            self._running = cell.trees, usage
        self.results.provide(cell, aliases)
        self.results.keep_users_aliases()
        import_hook.import_submodules(usage.chains, self.shell.user_ns)
        self.process_state.assignments.watch(usage.targets)
        self._writes = usage.writes
        if "triton" in sys.modules:
            triton_cache.watch(self.shell, usage.writes)
        has_torch = "torch" in sys.modules or "torch" in usage.modules
        if self.is_worker and self.arrivals.uses_mps(usage) and has_torch:
            with contextlib.suppress(ImportError):  # The cell's own import will say why.
                from kcoral_jupyter.values.libraries import apple_gpu

                self._for_cell.enter_context(apple_gpu.AsOwnDevice())
        return usage

    def after_cell(self) -> int:
        """Record what a cell has done. Returns the bytes that it has freed on the other side."""
        self._for_cell.close()
        self.process_state.publish()
        if self._running:
            self._note_calls(*self._running)
            self._running = None
        self._history_seen = len(self.shell.history_manager.input_hist_parsed)
        triton_cache.remove_leaked_globals(self.shell.user_ns, self.replica.table, self._writes)
        return self.replica.settle()

    @contextlib.contextmanager
    def setting_up(self, code: str) -> Iterator[list[str]]:
        """Around a `--both` cell. Afterwards the list has what each side keeps its own of."""
        if self.is_worker:  # The notebook's run is the one that counts.
            self._running = None
        with set_up.keeping_own_values(self.context, self.process_state) as kept:
            yield kept
        self.set_up_names |= set_up.used_by_functions(self.read(code), self.shell.user_ns)

    def read(self, code: str) -> CellUsage:
        """What a cell reads and writes."""
        return cells.of_cell(code, self.shell.input_transformer_manager.transform_cell)

    def settings(self, only_imported: bool = False) -> set[str]:
        """The names that mirror assignments into libraries, which any cell may depend on."""
        names = filter(mirrors.is_setting, self.replica.table.bindings)
        return {n for n in names if not only_imported or Place.of(n).package in sys.modules}

    def _report_own_assignment(self, mirror: str, usage: CodeUsage) -> None:
        """Tell of an assignment into a module that cannot come. Refuse a cell that reads it."""
        spelled = results.spelling(mirror)
        problem = self.replica.unavailable[mirror].problem
        told = (
            f"Each side keeps its own `{spelled}`: {spelled}{problem}. To set it on both, use "
            "`%%kcoral --both`."
        )
        package, *_, attribute = spelled.partition("[")[0].split(".")
        is_assigned = any(target[-1] == f".{attribute}" for target in usage.targets)
        is_in_use = any(module.partition(".")[0] == package for module in usage.modules)
        is_named = attribute in usage.words | usage.writes  # As by `from module import attribute`.
        if is_in_use and is_named and not is_assigned:
            raise CannotMove(told)
        self.context.warnings.append(told)

    def _prepare_own_code(
        self, cell: CellUsage, ask: Callable[[Delta], object], usage: CodeUsage
    ) -> CodeUsage:
        """Also fetch and set the attributes that cells have assigned on the user's modules.

        A module that is not loaded yet may be the user's, or import one that is.
        """
        if attributes := set(filter(mirrors.is_attribute, self.replica.table.bindings)):
            cell.names |= attributes
            usage = self.replica.prepare(cell, ask)
            self.process_state.user_modules.apply(sorted(attributes))
        usage.texts.update(*self.process_state.user_modules.texts.values())
        return usage

    def absent_and_outdated(self) -> tuple[list[str], list[str]]:
        """The names that only the peer has, and those of which this side has an older value."""
        table = self.replica.table
        self.replica.names.refresh()
        names = [n for n, b in table.bindings.items() if results.is_users(n) and not b.deferred]
        absent = [name for name in names if name not in self.shell.user_ns]
        # Any other stale name has been unbound, and so is absent.
        bound = (binding for binding in table.bindings.values() if binding.possibly_changed)
        if all(item.status is not SyncStatus.STALE for item in (*table.objects.values(), *bound)):
            return absent, []
        return absent, list(self.replica.find_unavailable(set(names) - set(absent)))

    def only_possibly_changed(self, names: Iterable[str]) -> set[str]:
        """Return, of some outdated names, each whose value is only possibly changed."""
        return {name for name in names if not self._has_certain_change(self.stale_in(name))}

    def _has_certain_change(self, stale: Iterable[Key]) -> bool:
        return not all(item.possibly_changed for item in self.replica.table.get_all(stale))

    def stale_in(self, name: str) -> set[Key]:
        """The outdated items among a name and all that it holds."""
        return Walk(self.replica.table, follow_reach=True).from_names([name]).stale

    def holding_stand_ins(self) -> list[str]:
        """The names that hold a NumPy array here, in place of the peer's tensor or device array."""
        stand_ins = self.context.stand_ins
        if not stand_ins:
            return []
        holders = self.replica.table.names_holding(lambda tracked: tracked.address in stand_ins)
        return list(filter(results.is_users, holders))

    def variables(self) -> list[VariableInfo]:
        """List the user's variables on this side, with their types, sizes and devices."""
        replica = self.replica
        found = []
        replica.names.refresh()
        for name, binding in sorted(replica.table.bindings.items()):
            if binding.deferred:
                found.append(VariableInfo(name, binding.type_name, 0))
            elif name in self.shell.user_ns and results.is_users(name):
                walk = Walk(replica.table, frozenset(SyncStatus), limit=1_000_000)
                walk.from_names([name])
                type_name = type_name_of(self.shell.user_ns[name])
                is_stale = self._has_certain_change(walk.stale)
                found.append(VariableInfo(name, type_name, walk.size, walk.device, is_stale))
        self.context.scratch.clear()
        return found

    def take_warnings(self) -> list[str]:
        return self.context.take_warnings()

    def _explain_name(self, error: BaseException) -> str:
        name = str(error.name) if isinstance(error, NameError) else ""
        if name in self.replica.unavailable:
            return self.replica.unavailable[name].message(self.replica.side)
        return f"`{name}` was only on a worker that has since ended." if name in self.lost else ""


def _free_memory() -> int:
    import psutil  # Few cells fetch anything, and loading the extension should be quick.

    return int(psutil.virtual_memory().available)
