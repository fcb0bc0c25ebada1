"""One rank: a plain IPython shell that takes the worker's values and runs the cell.

Rank 0 then hands its changes over, as a notebook does after a local cell.
"""

import contextlib
import functools
import io
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from kcoral_jupyter import accelerator, interrupts, ipython_internals
from kcoral_jupyter.background import peek
from kcoral_jupyter.errors import KCoralError, as_content, describe
from kcoral_jupyter.files import access_hook
from kcoral_jupyter.link.chunks import Reader, of_file
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.namespace import results, set_up
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.namespace.unavailable import Side
from kcoral_jupyter.ranks import messages
from kcoral_jupyter.ranks.messages import INPUTS, RESULT, Assignment, Outcome

_LINGER = 5


def main(mailbox: int, own: int) -> None:
    """The arguments are the descriptors of the shared mailbox, and of this rank's connection."""
    signal.signal(signal.SIGINT, lambda *_: None)
    del sys.argv[1:]
    connection = Connection(own)
    tell = functools.partial(messages.tell, socket.socket(fileno=mailbox))
    rank = Rank(connection.recv(), tell)
    server = threading.Thread(target=rank.serve_peeks, args=[connection], daemon=True)
    server.start()
    tell("outcome", rank.run())
    # To exit at once could fail the others' last collective, and never to could leave one waiting.
    server.join(_LINGER)
    os.killpg(0, signal.SIGKILL)


class Rank:
    """The shell of one rank. `tell` sends the worker a message."""

    def __init__(self, assignment: Assignment, tell: Callable[..., None]) -> None:
        self._assignment = assignment
        self._tell = tell
        self._outcome = Outcome(assignment.rank)
        self._is_ready = threading.Event()
        os.chdir(assignment.cwd)
        sys.path[:] = assignment.path
        config = Config({"HistoryManager": {"enabled": False}})
        shell = self._shell = _Shell.instance(
            config=config, displayhook_class=_SilentResult, display_pub_class=_Displays
        )
        show = _print_display if assignment.rank else functools.partial(tell, "display")
        shell.display_pub.tell = show
        ipython_internals.patch_traceback_display(shell, self._on_error)
        self._sync = ShellSync(
            shell, is_worker=False, before_import=lambda _: None, explain_error=lambda _: ""
        )

    def run(self) -> Outcome:
        try:
            with interrupts.handled_by(self._on_interrupt):
                self._join_group()
                self._take_inputs()
                self._is_ready.set()
                self._run_cell()
        except (Exception, KeyboardInterrupt) as error:
            self._outcome.error = as_content(error)
        if self._assignment.rank == 0 and self._is_ready.is_set():
            self._tell("handing over", self._outcome)  # The others need not wait to hear an error.
            self._hand_over()
        return self._outcome

    def _on_interrupt(self) -> None:
        self._tell("interrupted", self._assignment.rank)
        raise KeyboardInterrupt

    def serve_peeks(self, connection: Connection) -> None:
        """Evaluate expressions for the worker. When that has gone, end, with all children."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                expression, data = connection.recv()
                connection.send(self._peek(expression, data) if self._is_ready.is_set() else None)
        os.killpg(0, signal.SIGKILL)

    def _peek(self, expression: str, data: bytes) -> bytes | KCoralError:
        context = self._sync.context
        table = self._sync.replica.table
        try:
            value = peek.evaluate(self._sync, expression, peek.load_given(data, context, table))
            return peek.pickled(value, context, table.shared_classes()).data
        except Exception as error:
            return KCoralError(describe(error))

    def _join_group(self) -> None:
        rank = self._assignment.rank
        ranks = self._assignment.ranks
        if self._assignment.has_gpu:
            torch.cuda.set_device(rank)
            self._sync.context.own_device = f"cuda:{rank}"
        store = torch.distributed.FileStore(str(self._assignment.folder / "store"), ranks)  # type: ignore[attr-defined]
        backend = "nccl" if self._assignment.has_gpu else "gloo"
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)

    def _take_inputs(self) -> None:
        assignment = self._assignment
        sync = self._sync
        namespace = self._shell.user_ns
        sync.context.keep_devices = True
        sync.context.mounts = assignment.mounts
        sync.attach_peer(Environment.here(), same_folder=True, folder=assignment.project)
        for code in assignment.set_up:  # The inputs may need what these register.
            quietly = contextlib.redirect_stdout(io.StringIO())
            with (
                contextlib.suppress(Exception),
                quietly,
                set_up.restoring_names(self._shell, False),
            ):
                set_up.execute(self._shell, code)
        sync.peer.settings.restart(leading=False)
        with access_hook.suspended(), open(assignment.folder / "inputs", "rb") as file:
            sync.replica.receive(Reader(of_file(file)), lambda name: "theirs")
        for name in assignment.hidden:
            sync.replica.names.unbind(name)

        def refuse(request: object) -> None:
            """Nothing more can come, so the cell is refused if it needs what is missing."""

        sync.replica.side = Side.RANK
        sync.before_cell(sync.read(assignment.code), refuse)
        if assignment.rank == 0:
            known = sync.replica.table.bindings.keys() & namespace.keys()
            namespace[INPUTS] = [namespace[name] for name in known]

    def _run_cell(self) -> None:
        shell = self._shell
        shell.execution_count = self._assignment.count
        shell.input_transformers_post.append(self._below_magic)
        ran = shell.run_cell(self._assignment.code, store_history=True)
        if not ran.success and not self._outcome.error:  # A magic's usage error has no traceback.
            self._outcome.error = as_content(ran.error_before_exec or ran.error_in_exec)
        elif ran.success:
            self._outcome.error = None
            if late := accelerator.late_error():
                raise late
        if ran.result is not None and self._assignment.rank == 0:
            shell.user_ns[RESULT] = ran.result
            self._outcome.shown = shell.display_formatter.format(ran.result)

    def _below_magic(self, lines: list[str]) -> list[str]:
        return lines if self._shell.displayhook.exec_result else ["\n", *lines]

    def _on_error(self, kind: type, error: BaseException, lines: list[str]) -> None:
        self._outcome.error = {"ename": kind.__name__, "evalue": str(error), "traceback": lines}

    def _hand_over(self) -> None:
        namespace = self._shell.user_ns
        replica = self._sync.replica
        for name, value in list(namespace.items()):
            if isinstance(value, torch.nn.parallel.DistributedDataParallel):
                namespace[name] = value.module
                if results.travels(self._shell, name, value) and name != RESULT:
                    note = f"`{name}` came back without its DistributedDataParallel wrapper."
                    self._outcome.notes += (note,)
        self._sync.after_cell()
        delta = replica.hand_over(CellUsage(names=set(replica.table.bindings)))
        with access_hook.suspended(), open(self._assignment.folder / "results", "wb") as file:
            file.writelines(delta.pieces())


class _Shell(InteractiveShell):  # type: ignore[misc]
    def enable_gui(self, gui: object = None) -> None:
        """matplotlib's inline backend calls this."""


class _SilentResult(DisplayHook):  # type: ignore[misc]
    """Records a cell's result, which the worker shows."""

    def __call__(self, result: Any = None) -> None:
        if result is not None and not self.quiet():
            self.fill_exec_result(result)


class _Displays(DisplayPublisher):  # type: ignore[misc]
    """Has the worker show what a rank displays."""

    tell: Callable[..., None]

    def publish(self, data: Any, metadata: Any = None, *_: Any, **options: Any) -> None:
        self.tell("publish", {"data": data, "metadata": metadata, **options})

    def clear_output(self, wait: bool = False) -> None:
        self.tell("clear_output", {"wait": wait})


def _print_display(method: str, options: dict[str, Any]) -> None:
    """A rank other than 0 shows only the text of a new display, among its labelled lines."""
    if method == "publish" and not options.get("update"):
        print(options["data"].get("text/plain", ""), file=sys.__stdout__)
