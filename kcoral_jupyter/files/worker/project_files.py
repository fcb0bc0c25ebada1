"""The worker's copy of the project: set it up for each notebook that joins, and explain errors."""

import ast
import contextlib
import errno
import multiprocessing.process
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.files import access_hook, project
from kcoral_jupyter.files.folder import Folder
from kcoral_jupyter.files.messages import ProjectView, Report
from kcoral_jupyter.files.paths import join
from kcoral_jupyter.files.worker import project_packages
from kcoral_jupyter.files.worker.project_copy import ProjectCopy
from kcoral_jupyter.files.worker.requests import FileRequests
from kcoral_jupyter.files.worker.sync import WorkerFileSync
from kcoral_jupyter.hosts.bootstrap.private_env import is_private
from kcoral_jupyter.hosts.packages.messages import ExplainModule
from kcoral_jupyter.link import rpc
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.path_map import PathMap
from kcoral_jupyter.worker.channel import Channel
from kcoral_jupyter.worker.children.service import Children
from kcoral_jupyter.worker.ipc.launch import WorkerArgs


def open_copy(args: WorkerArgs) -> ProjectCopy:
    """The copy that a worker was started with, which serves every notebook that joins it."""
    copies = dict(zip(args.project.prefixes, args.copies, strict=True)) if args.project else {}
    root = Path(copies.pop("", args.folder))
    with access_hook.suspended():
        folder = Folder(root, {prefix: Path(copy) for prefix, copy in copies.items()})
        return ProjectCopy(folder, Path(args.record or args.saves_folder), not args.project)


class ProjectFiles:
    """All that syncs files with one notebook. There is none where the worker runs in its folder."""

    def __init__(
        self, copy: ProjectCopy, view: ProjectView, channel: Channel, children: Children
    ) -> None:
        copy.record.notebook = view.project.key
        self.copy = copy
        self.folder = copy.folder
        self.sync = WorkerFileSync(copy, view, channel)
        self.requests = FileRequests(self.sync, children.folder)
        self._children = children
        self._view = view

    @contextlib.contextmanager
    def running_cell(self) -> Iterator[None]:
        """Around a cell, from before its values arrive."""
        self.requests.begin_cell()
        with self.copy.running():
            self.sync.is_cell_running = True
            try:
                yield
            finally:
                self.sync.is_cell_running = False
                with self.copy.locked():
                    self.copy.remove_placeholders()

    def bring_up_to_date(self) -> list[str]:
        """Before a cell, have the notebook mend the copy if need be. Returns any warnings."""
        with access_hook.suspended():
            if self.sync.may_be_outdated():
                self.sync.exchange(is_before_cell=True)
                project_packages.provide_metadata(self.sync.view, self.copy)  # For a purge.
            import_path = project_packages.import_path(self.sync.view, self.copy)
            self._children.publish(import_path=import_path)
            return self._link_aliases()

    def report(self) -> tuple[Report, list[str]]:
        """What the notebook is told of files at the end of a turn, and any warnings."""
        unsynced = self.requests.unsynced
        with access_hook.suspended():
            if self.sync.must_report_all or self.copy.activity.is_running:
                self.copy.scan()  # Otherwise a run has just ended with one.
            return replace(self.sync.report(), not_found=unsynced.not_found()), unsynced.warnings()

    def path_map(self) -> PathMap:
        """What turns the notebook's paths into ours."""
        theirs = dict(zip(self._view.project.folders, self._view.project.prefixes, strict=True))
        roots = self.folder.roots

        def is_this_machines(folder: str, name: str) -> bool:
            """Both machines may have a `/home/me`, with different things in it."""
            if folder not in theirs or not name:
                return False
            path = join(theirs[folder], name)
            with access_hook.suspended():
                is_synced = self.folder.exists(path) or path in self.sync.absent.paths
                return not is_synced and os.path.lexists(f"{folder}/{name}")

        pairs = {folder: str(roots[prefix]) for folder, prefix in theirs.items() if prefix in roots}
        return PathMap(pairs | self._view.aliases, is_this_machines)

    def enter(self, is_first: bool) -> list[str]:
        """Take the notebook's import path, and in a new worker its directory. Returns warnings."""
        view = self._view
        with access_hook.suspended():
            project_packages.provide(view, self.copy)
            if is_first:
                (cwd := self.folder.locate(view.cwd)).mkdir(parents=True, exist_ok=True)
                os.chdir(cwd)
                # A spawned process looks here for what the worker finds through "" in `sys.path`.
                multiprocessing.process.ORIGINAL_DIR = str(cwd)  # type: ignore[attr-defined]
            roots = tuple(f"{os.path.realpath(each)}/" for each in self.folder.roots.values())
            self._children.publish(roots=roots)
            missing = (ours for ours in view.aliases.values() if not os.path.isdir(ours))
            advice = "In a sandbox, see --sandbox-path."
            return [f"--mount: the worker has no folder {ours}. {advice}" for ours in missing]

    def _link_aliases(self) -> list[str]:
        """Have folders of the project lead to where the worker has them already, or say why not."""
        warnings = []
        for path, ours in self._view.project.aliases.items():
            link = Path(self.folder.place(path))
            if not os.path.isdir(ours) or (link.is_symlink() and os.readlink(link) == ours):
                continue
            with self.copy.locked(), self.copy.changing(path):
                try:
                    link.parent.mkdir(parents=True, exist_ok=True)
                    if link.is_symlink():
                        link.unlink()
                    link.symlink_to(ours)
                except OSError:
                    warnings.append(f"--mount: the worker has files of its own in {path}.")
        return warnings


def explain_error(error: BaseException, files: ProjectFiles | None, channel: Channel) -> str:
    """A hint for a remote cell that did not find a file or a module, or could not write."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        top = error.name.partition(".")[0]
        if (own := _ask_about(error.name, files, channel)) or project.locate_module(top):
            return own
        if top in sys.stdlib_module_names:
            return f"`{top}` is a module of Python's own, which the worker's Python does not have."
        lack = f"`{top}` is not installed on the worker"
        if channel.has_client:
            lack += ", and the notebook has no package with it either"
        how = "with `%kcoral %pip install PACKAGE`"
        if is_private(sys.prefix):
            how = "in the notebook's environment, and the worker gets it too"
        # An index's package of the module's name may be a stranger's.
        return f"{lack}. Look up its package, whose name may differ. Install that {how}."
    if isinstance(error, FileNotFoundError):
        try:
            where = f"it looked on {socket.gethostname()}, from {os.getcwd()}."
        except FileNotFoundError:
            where = "its working directory there has been deleted."
        advice = " There, only `/` separates folders." * ("\\" in str(error.filename))
        return f"This cell ran on the worker: {where}{advice}"
    if isinstance(error, OSError) and error.errno == errno.EROFS and files:
        return "In its sandbox, the worker can write only in the project, its mounts, `~` and /tmp."
    return ""


def _ask_about(module: str, files: ProjectFiles | None, channel: Channel) -> str:
    """What the notebook says of a module, if it is the user's own."""
    with (
        contextlib.suppress(KCoralError, KeyboardInterrupt),
        channel.calling(with_files=True) as can_ask,
    ):
        if can_ask and files:
            answer = channel.ask(ExplainModule(module)).message
            return "".join(answer.warnings) if isinstance(answer, rpc.Done) else ""
    return ""


class PathLiterals(ast.NodeTransformer):
    """Translates the notebook's paths in a cell's strings, where ours differ."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def visit_Module(self, node: ast.Module) -> ast.Module:
        for each in ast.walk(node) if self._context.path_map else ():
            if isinstance(each, ast.Constant) and isinstance(each.value, str):
                each.value = self._context.path_map.text(each.value)
        return node
