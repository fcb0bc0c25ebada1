"""`%%kcoral --time` and `--profile`: what starts before a cell, and is reported after it."""

import contextlib
from typing import Any

from kcoral_jupyter import accelerator
from kcoral_jupyter.display import notices
from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.errors import describe
from kcoral_jupyter.link import rpc
from kcoral_jupyter.worker.measure.profiler import Profiler
from kcoral_jupyter.worker.measure.stopwatch import Stopwatch


class Measurement:
    """The profiler and the stopwatch of one cell, which start as this is made.

    They stop when the cell's result is about to be shown, which can take longer than the cell.
    """

    def __init__(self, shell: Any, code: str, run: rpc.RunCell) -> None:
        self._shell = shell
        self._code = code
        self._instruments: list[Profiler | Stopwatch] = []
        self._stops = contextlib.ExitStack()
        try:
            if run.profile:
                self._add(Profiler())
            if run.time:
                self._add(Stopwatch(is_profiled=run.profile))
        except BaseException:
            self._stops.close()
            raise
        self._start_display = shell.displayhook.start_displayhook
        shell.displayhook.start_displayhook = self._before_result

    def finish(self) -> list[Notice]:
        """Stop the instruments, and return their reports.

        A cell that failed gets no report, since the figures would count its traceback.
        """
        del self._shell.displayhook.start_displayhook
        succeeded = self._shell.last_execution_succeeded
        try:
            self._stops.close()
            return [each.report() for each in self._instruments if succeeded]
        except Exception as error:
            problem = notices.warning(f"The cell could not be measured: {describe(error)}")
            return [problem] if succeeded else []

    def _add(self, instrument: Profiler | Stopwatch) -> None:
        self._instruments.append(instrument)
        self._stops.callback(instrument.stop)

    def _before_result(self) -> None:
        """Stand in for IPython's `start_displayhook`, and stop if this is the cell's result."""
        running = self._shell.displayhook.exec_result
        is_last = self._shell.ast_node_interactivity.startswith("last")
        if is_last and running and running.info.raw_cell == self._code:
            # A late error of the device fails the cell from here.
            accelerator.wait(accelerator.in_use())
            self._stops.close()
        self._start_display()
