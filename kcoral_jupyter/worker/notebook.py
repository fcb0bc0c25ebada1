"""What a worker keeps for its notebook, and its answers to calls. `cell` has a cell's steps."""

import contextlib
import functools
import gc
import os
import sys
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from kcoral_jupyter.background import peek
from kcoral_jupyter.background.messages import Peek
from kcoral_jupyter.background.worker import Background
from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.errors import KCoralError, ProtocolError, UsageError, describe_for_peer
from kcoral_jupyter.files import access_hook, path_literals
from kcoral_jupyter.files.messages import LaptopFiles, Need
from kcoral_jupyter.files.patterns import PathSet
from kcoral_jupyter.files.worker.project_files import (
    PathLiterals,
    ProjectFiles,
    explain_error,
    open_copy,
)
from kcoral_jupyter.hosts.packages.messages import Install, InstallProgress
from kcoral_jupyter.hosts.packages.worker.service import WorkerPackages
from kcoral_jupyter.link import rpc
from kcoral_jupyter.link.blocking import BlockingStream
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.link.packets import Save, Saved
from kcoral_jupyter.link.transfer import Received
from kcoral_jupyter.namespace import results
from kcoral_jupyter.namespace.analysis import cells
from kcoral_jupyter.namespace.budgets import BUDGET
from kcoral_jupyter.namespace.checkpoint import delete_kept, kept_objects
from kcoral_jupyter.namespace.delta.writer import Delta
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.ranks.parent import Ranks
from kcoral_jupyter.saves import checkpoint, save_files
from kcoral_jupyter.saves.messages import BackUp, DropRestored, GetCheckpoint, Recover, SaveReport
from kcoral_jupyter.saves.recovery import Recovery
from kcoral_jupyter.saves.worker import Saves
from kcoral_jupyter.syntax import registry
from kcoral_jupyter.worker import gpu_state
from kcoral_jupyter.worker.channel import Channel
from kcoral_jupyter.worker.children.service import Children
from kcoral_jupyter.worker.environment import WorkerEnvironment
from kcoral_jupyter.worker.ipc.launch import WorkerArgs
from kcoral_jupyter.worker.set_up import SetUpCells


class NotebookService:
    """The worker's variables, files, packages and saves, and the calls that use them."""

    def __init__(self, shell: Any, args: WorkerArgs, channel: Channel) -> None:
        self.options = rpc.RunCell()
        """The latest cell's options."""
        self.is_gpu_broken = False
        self.ran_callbacks: list[Any] = []
        """The callbacks of widgets that have had a message since the last turn."""
        self.environment = WorkerEnvironment()
        self.channel = channel
        self._shell = shell
        self.with_values = self._deleted = False
        self._epoch = self.begun_cell = self.finished_cell = ""
        self._names: list[str] = []
        self._args = args
        self.files: ProjectFiles | None = None
        self.packages = WorkerPackages(channel, shell, self._warn, lambda: self.children)
        self.sync = ShellSync(
            shell,
            is_worker=True,
            before_import=self._before_import,
            explain_error=self._explain_error,
        )
        self._saves = (
            Saves(self.sync, Path(args.saves_folder), self._header) if args.saves_folder else None
        )
        shell.ast_transformers.append(PathLiterals(self.sync.context))
        self.set_up = SetUpCells(self.sync, channel, self._prepare_set_up)
        self.background = Background(self.sync, channel, self._answer)
        self.ranks = Ranks(self.sync, self.set_up, self.background.paused)
        self.recovery = Recovery(self.sync, self.set_up, self._saves)
        shell.builtin_trap.__enter__()  # A library that a value imports looks for `get_ipython`.
        self._memory = gpu_state.MemoryWatch()
        self._freed = False
        registry.register_cuda(shell, self._compile)
        shell.register_magic_function(_refuse_save, "line", "kcoral_save")

    # For a cell

    def prepare(self, wanted: cells.CellUsage) -> list[str]:
        """Fetch the values, files and packages that some code needs. Returns its strings."""
        context = self.sync.context
        is_only_magics = not wanted.modules and wanted.names <= {"get_ipython"}
        usage = self.sync.before_cell(wanted, self._ask)
        texts = list(map(context.path_map.text, usage.texts))
        if self.files:
            pickles = context.arrived or ()
            in_pickles = (name for data in pickles for name in path_literals.in_bytes(data))
            self.files.requests.name([*texts, *in_pickles])
            for module in wanted.modules:  # One of the project's is not a package's.
                self.files.requests.before_import(module)
        self.packages.begin_cell(wanted.modules)
        if not is_only_magics:  # Every cell reaches the settings, and `%pip` has to run.
            self.channel.gpu_check.before_use(usage.modules)
        return texts

    def _prepare_set_up(self, code: str) -> None:
        wanted = self.sync.read(code)
        wanted.trees.clear()  # A repeat must not be refused for how it numbers a set.
        self.prepare(wanted)
        self.channel.await_lease()

    def run_magic(self, name: str, line: str) -> None:
        """Have the notebook carry out a magic. It may need our help meanwhile."""
        with self.background.paused(), self.channel.calling(with_files=True):
            self.channel.ask_and_serve(rpc.RunMagic(name, line), self._answer)

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Around code of the user's that is no cell, such as a widget's callback."""
        return self.files.copy.running() if self.files else contextlib.nullcontext()

    @functools.cached_property
    def children(self) -> Children:
        """The service for child processes. All notebooks share it, as a child may outlast one."""
        return Children(self._args.private, self._serve_child)

    def _serve_child(self, *request: Any) -> None:
        files = self.files
        match request:
            case "package", module:
                self.packages.provide(module)
            case "command", package:
                self.packages.provide_command(package)
            case "module", module, search if files:
                files.requests.before_import(module, search)
            case "access", method, *arguments:
                access_hook.tell(method, *arguments)
            case "need", encoded if files:
                files.requests.request(msgspec.msgpack.decode(encoded, type=Need))

    def _before_import(self, module: str) -> None:
        if self.files:
            self.files.requests.before_import(module)

    def _explain_error(self, error: BaseException) -> str:
        return self.packages.explain(error) or explain_error(error, self.files, self.channel)

    def _warn(self, text: str) -> None:
        self.sync.context.warnings.append(text)

    def _compile(self, line: str, source: str) -> None:
        from kcoral_jupyter.cuda import cell

        cell.run(line, source, self._shell.user_ns, self.notify, self._fetch_files)

    def _fetch_files(self, paths: set[str]) -> None:
        if self.files:
            self.files.requests.name(paths)

    def notify(self, notice: Notice) -> None:
        self._shell.display_pub.publish(**notice.content())

    def _ask(self, delta: Delta) -> None:
        with self.channel.asking(rpc.Sync(), delta) as answer:
            self.receive(answer.payload)

    def receive(self, payload: Reader) -> None:
        summary = self.sync.replica.receive(payload)
        self._deleted |= summary.deleted
        self.sync.arrivals.check_parts(summary.arrived)
        has_gpu = bool(os.environ.get("CUDA_VISIBLE_DEVICES"))
        self.sync.arrivals.check_devices(filter(results.is_users, summary.arrived), has_gpu)

    def hand_over(self, budget: int = BUDGET, **about_join: Any) -> None:
        """End the worker's turn: report what changed, with values up to `budget` bytes."""
        replica = self.sync.replica
        deltas = []
        threads = None
        ran_callbacks = self.ran_callbacks
        self.ran_callbacks = []
        if self.with_values:
            if ran_callbacks:
                replica.touch(ran_callbacks)
            threads = self.sync.threads.check()
            budget = 0 if self.is_gpu_broken else budget
            deltas.append(replica.hand_over(None, budget, lambda key: not results.is_result(key)))
        self._memory.after_turn(self._freed)
        self._freed = False
        done = rpc.Done()
        if self.files:
            report, about_files = self.files.report()
            done = rpc.Done(report)
            self.sync.context.warnings += about_files
        warnings = self.sync.take_warnings()
        done = replace(done, warnings=warnings, names=self._changed_names(), **about_join)
        done = replace(done, secrets=self.environment.new_secrets(), threads=threads)
        done = replace(done, must_finish=bool(self.sync.process_state.hooks.unfinished()))
        self.channel.reply(done, *deltas)

    def _changed_names(self) -> list[str] | None:
        if self.with_values:
            return None
        self.sync.replica.names.refresh()
        names = [name for name in self.sync.replica.table.bindings if results.is_users(name)]
        is_same = names == self._names
        self._names = names
        return None if is_same else names

    def drop_hidden_references(self, wanted: cells.CellUsage, *, keep_traceback: bool) -> None:
        """Drop old results and the last traceback, which hold tensors that the user cannot see."""
        shell = self._shell
        deleting = self._deleted or bool(wanted.deletes)
        self._deleted = False
        self._freed = deleting
        shell.last_execution_result = None
        self.sync.results.require(wanted)
        self.sync.results.forget_heavy(wanted, deleting)
        if hasattr(sys, "last_value") and not keep_traceback:
            for name in ("last_type", "last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)
            shell.InteractiveTB.tb = None
            gc.collect()  # A traceback and its frames are a cycle.
            gpu_state.give_back_memory()

    # Between cells

    def serve_call(self, stream: BlockingStream) -> None:
        """Answer an RPC that runs no cell."""
        self.channel.serve(stream, self._answer_between_cells)

    def _answer_between_cells(self, received: Received) -> None:
        # A value that is freed, or peeked at, may write a file.
        may_write = isinstance(received.message, rpc.Sync | Peek | Recover)
        with self.running() if may_write else contextlib.nullcontext():
            self._answer(received)

    def _answer(self, received: Received) -> None:
        message, payload, _ = received
        reply = self.channel.reply
        if isinstance(message, rpc.Sync):
            self.sync.replica.acknowledge(message.receipt.ack, message.receipt.refused)
        match message:
            case rpc.Join():
                self._join(message, payload)
            case rpc.Sync(turn=False):
                self.receive(payload)
                self.background.check_request()
                reply(rpc.Sync(), self.sync.replica.answer())
            case rpc.Sync(empty=empty, is_last=is_last):
                if is_last:
                    self.sync.process_state.hooks.finish()
                if not empty:
                    self.receive(payload)
                elif self.files:
                    self.files.sync.must_report_all = True
                if self._deleted:
                    self.drop_hidden_references(cells.CellUsage(), keep_traceback=False)
                self.hand_over(0 if empty else BUDGET)  # A value may be what cut the last one off.
            case GetCheckpoint():
                with checkpoint.taken(self.sync, checkpoint.Header(), {}) as values:
                    reply(GetCheckpoint(), values)
            case BackUp():
                reply(self._back_up())
            case DropRestored() if self._saves:
                self._saves.drop_restored()
                reply(rpc.Done())
            case Recover():
                self._recover(message, payload)
            case Install():
                reply(self.packages.install(message, self._report_installing))
            case Peek():
                in_rank = self.ranks.evaluate if self.ranks.are_running else None
                reply(*peek.answer(message, payload, self.sync, in_rank, self.background.bind))
            case rpc.ListVariables():
                reply(rpc.VariableList(self.sync.variables()))
            case LaptopFiles() if self.files:
                with access_hook.suspended():
                    self.files.sync.serve(message, payload)
            case _:
                raise ProtocolError(f"A worker cannot answer {type(message).__name__} here.")

    def _report_installing(self, line: str) -> None:
        self.channel.ask(InstallProgress(line))

    def _join(self, join: rpc.Join, payload: Reader) -> None:
        """Begin with a notebook: resume with it, restore what was saved, or start afresh."""
        self.channel.has_client = True
        self.with_values = self.set_up.with_values = join.with_values
        self.packages.follow(join.catalog)
        self._join_project(join)
        if not self._epoch:  # Hydra, for one, takes this for the notebook's folder.
            self._shell.user_ns["_dh"][:] = [Path.cwd()]
        found = checkpoint.Restored(
            [], is_resumed=bool(join.resumes) and join.resumes == self._epoch
        )
        if found.is_resumed:
            self.sync.replica.acknowledge(join.ack, join.refused)
        else:
            found.warnings.extend(checkpoint.outdated_warning(self.sync.absent_and_outdated()[1]))
        begun_cell = backup_age = None
        if self._saves and self._saves.has_final:
            found = self._restore(self._saves, join)
            begun_cell = found.header.begun_cell
        if self._saves and (backups := self._saves.unrecovered()):
            lacks_values = found.header.unsaved or not (found.is_whole and found.names)
            backup_age = save_files.age(backups[0]) if lacks_values else None
        if join.with_checkpoint:
            found.warnings += self.recovery.carry_over(payload)
        self._names = []
        last_ack = self.sync.replica.ack
        self._epoch = join.resumes if found.is_resumed else join.epoch
        if not found.is_resumed:
            self.sync.attach_peer(join.environment, join.same_folder)
        self.sync.context.warnings += found.warnings
        self.hand_over(
            last_ack=last_ack,
            resumed=found.is_resumed,
            finished_cell=self.finished_cell,
            begun_cell=begun_cell,
            backup_age=backup_age,
        )

    def _join_project(self, join: rpc.Join) -> None:
        context = self.sync.context
        earlier = self.files
        if earlier:
            earlier.requests.close()
        assert join.project
        if not self._saves:
            context.folder = Path(join.project.project.folders[0])
            return
        copy = earlier.copy if earlier else open_copy(self._args)
        files = self.files = ProjectFiles(copy, join.project, self.channel, self.children)
        files.sync.absent = PathSet(join.absent)
        context.folder = files.folder.root
        context.warnings += files.enter(is_first=not earlier)
        self.sync.map_paths(files.path_map())

    # Saves

    def save(self, request: Save) -> Saved:
        """Save for the server. A final save that has not been restored yet stays as it is."""
        try:
            if not self._saves or self._saves.has_final:
                return Saved()
            if request.is_final:
                with self.running():  # Open files are flushed.
                    self.sync.process_state.hooks.finish()
                    saved = self._saves.save_final(request.is_backup_current)
                copy = self.files and self.files.copy
                return replace(
                    saved, has_new_files=bool(copy and (copy.unreported or copy.is_busy))
                )
            return Saved(self._back_up().size)
        except Exception as error:
            return Saved(failure=describe_for_peer(error))

    def _back_up(self) -> SaveReport:
        if not self._saves:
            raise KCoralError("The embedded server keeps no sessions: it ends with the kernel.")
        with self.running():
            return self._saves.back_up()

    def _header(self) -> checkpoint.Header:
        return checkpoint.Header(
            epoch=self._epoch,
            generators=gpu_state.generators(),
            environment=self.environment.to_save(),
            set_up=list(self.set_up.has_run),
            finished_cell=self.finished_cell,
            begun_cell=self.begun_cell,
        )

    def _restore(self, saves: Saves, join: rpc.Join) -> checkpoint.Restored:
        assert self.files
        with self.files.requests.keeping_intact():  # The values suit the modules as they were.
            found = saves.restore(join)
        self.finished_cell = found.header.finished_cell
        self.begun_cell = found.header.begun_cell or ""
        self.recovery.note(found)
        self.recovery.has_settings = True
        return found

    def _recover(self, request: Recover, payload: Reader) -> None:
        if self.with_values:
            self.receive(payload)
        objects = kept_objects(self._shell.user_ns)
        self.sync.replica.touch(list(objects.values()))
        delete_kept(self._shell.user_ns)
        self.recovery.recover(request, objects)
        del objects
        self.hand_over()


def _refuse_save(line: str) -> None:
    """`%kcoral_save` in a `%%kcoral` cell. The proxy kernel replaces it with one that works."""
    raise UsageError("%kcoral_save cannot run in a %%kcoral cell. Put it in a local cell.")
