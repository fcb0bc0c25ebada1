"""The worker's steps for one remote cell, in order. The notebook's are in `notebook/cell.py`."""

import contextlib
import ctypes
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comm

from kcoral_jupyter.files import path_literals
from kcoral_jupyter.files.folder import Folder
from kcoral_jupyter.link import rpc
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.worker.measure.cell import Measurement
from kcoral_jupyter.worker.notebook import NotebookService

Reply = dict[str, Any]
_WANTS_TRACEBACK = re.compile(r"%(debug|tb)\b|\bpm\(|post_mortem|last_(traceback|value|exc)")
_LIBC = ctypes.CDLL(None)


class Cell:
    """One cell on the worker.

    The kernel calls `prepare`, runs the code in `running`, calls `record_set_up`, and whatever has
    happened, `finish`. From the first step on, the cell's options are in `worker.options`.
    """

    def __init__(self, worker: NotebookService, id: str, code: str) -> None:
        self._worker = worker
        self._sync = worker.sync
        self._id = id
        self._code = code
        self._usage = CellUsage()
        self._file_run = contextlib.ExitStack()
        self._measurement: Measurement | None = None
        self._set_up_code = ""

    # The steps

    def prepare(self, receipt: rpc.Receipt) -> None:
        """All that comes before the cell's code. If a step raises, the code does not run."""
        delta = self._receive_request(receipt)
        self._update_files()  # Before the values, which may import the project's modules.
        self._apply_inputs(delta)
        self._repeat_set_up_cells()
        self._analyse_code()
        self._refuse_after_failed_background_cell()
        strings = self._worker.prepare(self._usage)  # Fetches what the cell still lacks.
        self._detach_if_background(strings)
        self._await_gpu()
        self._begin()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the cell's code."""
        worker = self._worker
        with contextlib.ExitStack() as stack:
            if worker.options.both:
                self._set_up_code = worker.set_up.for_later(self._code)
                stack.enter_context(worker.set_up.first_run(self._code))
            stack.enter_context(worker.channel.running_code())
            stack.callback(worker.background.finish)
            yield

    def finish(self, reply: Reply) -> Reply:
        """Send the cell's results, and return its complete `execute_reply`."""
        worker = self._worker
        worker.finished_cell = self._id if reply["status"] == "ok" else ""
        worker.background.finish()
        _LIBC.fflush(None)
        with worker.channel.replying_on_failure():
            with self._file_run:
                self._report_measurement()
                self._sync.after_cell()
            self._watch_widget_callbacks()
            worker.hand_over()
        return reply | worker.background.for_reply

    # Before the code

    def _receive_request(self, receipt: rpc.Receipt) -> Reader:
        worker = self._worker
        worker.finished_cell = ""
        worker.background.for_reply = {}
        self._sync.replica.acknowledge(receipt.ack, receipt.refused)
        options, delta, _ = worker.channel.receive_cell()
        assert isinstance(options, rpc.RunCell)
        worker.options = options
        worker.packages.follow(options.catalog)
        return delta

    def _update_files(self) -> None:
        if files := self._worker.files:
            self._file_run.enter_context(files.running_cell())
            self._sync.context.warnings += files.bring_up_to_date()
            self._sync.context.arrived = [] if files.sync.absent.paths else None

    def _apply_inputs(self, delta: Reader) -> None:
        worker = self._worker
        variables = worker.environment.accept(
            worker.options.environment, self._sync.context.path_map
        )
        self._sync.process_state.give(variables)
        if worker.with_values:
            worker.receive(delta)

    def _repeat_set_up_cells(self) -> None:
        self._worker.set_up.add(self._worker.options.set_up)
        self._worker.set_up.run_pending()

    def _analyse_code(self) -> None:
        options = self._worker.options
        if options.is_partial_fetch:
            self._sync.results.shown_for_notebook.add(f"_{options.count}")
        self._usage = self._sync.read(self._code)
        self._usage.needs.update(options.inputs)
        self._usage.names.update(options.inputs)
        wants_traceback = bool(_WANTS_TRACEBACK.search(self._code))
        self._worker.drop_hidden_references(self._usage, keep_traceback=wants_traceback)

    def _refuse_after_failed_background_cell(self) -> None:
        if failures := self._worker.options.failures:
            self._worker.background.refuse_if_failed(failures, self._usage)

    def _detach_if_background(self, strings: list[str]) -> None:
        worker = self._worker
        if worker.options.background:
            files = worker.files
            folder = files.folder if files else Folder(self._sync.context.folder or Path.cwd())
            paths = path_literals.inside(folder, strings)
            worker.background.detach(self._usage, worker.options.count, paths)

    def _await_gpu(self) -> None:
        worker = self._worker
        worker.channel.await_lease()
        if worker.files:
            worker.children.publish(has_gpu=bool(worker.channel.gpus))

    def _begin(self) -> None:
        worker = self._worker
        self._sync.context.arrived = None
        worker.begun_cell = self._id
        worker.recovery.has_settings = True
        if worker.options.time or worker.options.profile:
            self._measurement = Measurement(self._sync.shell, self._code, worker.options)

    # After the code

    def record_set_up(self, reply: Reply) -> Reply:
        """Keep a `--both` cell that has run well, for later workers."""
        if self._worker.options.both and reply["status"] == "ok":
            self._worker.set_up.record(self._set_up_code)
            return reply | {rpc.SET_UP: self._set_up_code}
        return reply

    def _report_measurement(self) -> None:
        if self._measurement:
            for notice in self._measurement.finish():
                self._worker.notify(notice)

    def _watch_widget_callbacks(self) -> None:
        """The cell's functions may be a widget's callbacks, which run between cells."""
        names = self._usage.names_in_code
        if self._worker.with_values and names and comm.get_comm_manager().comms:
            self._sync.threads.give_identity(CellUsage(names=names))
