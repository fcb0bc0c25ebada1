"""torch.profiler around one cell: its top operations, and its trace."""

import contextlib
import itertools
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from kcoral_jupyter import accelerator, formatting
from kcoral_jupyter.display import notices
from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.timing import duration

_MOST_ROWS = 10
_WIDEST_NAME = 70
_NO_KERNELS = "No GPU kernel was traced. If the cell ran some, CUPTI is missing or not allowed."
_STARTED_GPU = "This cell started the GPU, so only the host was traced. Run it again for kernels."


class Operation(NamedTuple):
    """A host operation or a GPU kernel, with the total of its own time over all its calls."""

    seconds: float
    name: str
    calls: int


class Profiler:
    """Runs torch.profiler from when it is made until `stop`."""

    def __init__(self) -> None:
        try:
            from torch import profiler
        except ImportError:
            raise UsageError(
                "--profile needs torch on the worker. Install it with `%kcoral %pip install torch`."
            ) from None
        self._gpu = accelerator.in_use()
        # Tracing a device starts it.
        traced = profiler.supported_activities() if self._gpu else [profiler.ProfilerActivity.CPU]
        self._profile = profiler.profile(activities=traced)
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs each step to the cell's stderr.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            self._profile.start()

    def stop(self) -> None:
        self._profile.stop()

    def report(self) -> Notice:
        on_host, on_device = operations(self._profile.key_averages())
        tables = {"GPU kernel": on_device, "host operation": on_host}
        parts = [_table(title, found) for title, found in tables.items() if found]
        parts = parts or [notices.quiet("The cell ran no torch operation.")]
        if accelerator.in_use() and not self._gpu:
            parts.append(notices.quiet(_STARTED_GPU))
        elif self._gpu and not on_device:
            parts.append(notices.quiet(_NO_KERNELS))
        parts.append(notices.quiet(self._save_trace()))
        html = "".join(f'<div style="margin:4px 0">{part.html}</div>' for part in parts)
        return Notice("\n\n".join(part.text for part in parts), notices.boxed(html, notices.TEAL))

    def _save_trace(self) -> str:
        """Write the trace, and return a sentence that says how to get it."""
        try:
            path = self._claim_name()
        except OSError as error:
            return f"The trace could not be saved in the worker's folder: {error.strerror}."
        self._profile.export_chrome_trace(str(path))
        return f"The trace is `{path.name}`, in the working directory. Perfetto opens it."

    def _claim_name(self) -> Path:
        """Create an empty trace file, under a name that is not taken."""
        for number in itertools.count(1):
            path = Path(f"kcoral-trace-{number}.json")
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                break
        return path


def operations(averages: Any) -> tuple[list[Operation], list[Operation]]:
    """The host's operations and the device's, slowest first.

    Each has its own time only, so that nothing counts twice.
    """
    on_host, on_device = [], []
    for each in averages:
        if each.device_type.name == "CPU":
            on_host.append(Operation(each.self_cpu_time_total / 1e6, each.key, each.count))
        elif not each.is_user_annotation:  # Which spans the kernels that it encloses.
            on_device.append(Operation(each.self_device_time_total / 1e6, each.key, each.count))
    return sorted(on_host, reverse=True), sorted(on_device, reverse=True)


def _table(title: str, found: list[Operation]) -> Notice:
    total = sum(each.seconds for each in found)
    shown = found[:_MOST_ROWS]
    if rest := found[_MOST_ROWS:]:
        others = formatting.counted(len(rest), "other")
        seconds = sum(each.seconds for each in rest)
        shown.append(Operation(seconds, others, sum(each.calls for each in rest)))
    rows = [[title, "calls", "own time", "share"]]
    cells = [[*rows[0], ""]]
    for seconds, name, calls in shown:
        share = seconds / total if total else 0
        short = name if len(name) <= _WIDEST_NAME else f"{name[: _WIDEST_NAME - 1]}…"
        rows.append([short, f"{calls:,}", duration(seconds), f"{share:.0%}"])
        cells.append([*map(notices.plain, rows[-1]), notices.meter(share, 80)])
    return Notice(notices.columns(rows, indent=""), notices.grid(cells, (1, 2, 3), labels="row"))
