"""The times and the peak memory of one cell. Nothing here starts CUDA."""

import os
import re
import time
from pathlib import Path
from typing import Any

from kcoral_jupyter import accelerator, formatting
from kcoral_jupyter.display import notices
from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.timing import duration

_STARTED_GPU = (
    "This cell started the GPU, and the wall time includes that. Run it again for the device time."
)
_PROFILED = "The times include the profiler's own."


class Stopwatch:
    """Measures device, wall and CPU time and peak memory, from when it is made until `stop`."""

    def __init__(self, *, is_profiled: bool) -> None:
        self._figures: dict[str, str] = {}
        self._notes = [_PROFILED] if is_profiled else []
        self._gpu = gpu = accelerator.in_use()
        accelerator.wait(gpu)
        self._allocated_before = {index: gpu.memory_allocated(index) for index in _peaks(gpu)}
        for index in self._allocated_before:
            gpu.reset_peak_memory_stats(index)
        self._resident_before = _reset_host_peak()
        devices = accelerator.started_devices(gpu) if hasattr(gpu, "current_stream") else []
        self._stream = gpu.current_stream(devices[0]) if devices else None
        self._first = self._record_event()
        self._cpu, self._wall = _cpu_time(), time.perf_counter()

    def stop(self) -> None:
        gpu = accelerator.in_use()
        accelerator.wait(gpu)
        last = self._record_event()
        wall, cpu = time.perf_counter() - self._wall, _cpu_time() - self._cpu
        if last is not None:
            last.synchronize()
            self._figures["device time"] = duration(self._first.elapsed_time(last) / 1000)
        elif gpu and not self._gpu:
            self._notes.append(_STARTED_GPU)
        self._figures |= {"wall time": duration(wall), "CPU time": duration(cpu)}
        for index, peak in (peaks := _peaks(gpu)).items():
            label = "peak GPU memory" if list(peaks) == [0] else f"peak GPU {index} memory"
            self._figures[label] = _with_rise(peak, self._allocated_before.get(index, 0))
        if self._resident_before is not None:
            self._figures["peak host memory"] = _with_rise(_host_peak(), self._resident_before)

    def report(self) -> Notice:
        rows = [list(self._figures), list(self._figures.values())]
        notes = [notices.quiet(note) for note in self._notes]
        html = notices.grid(rows, labels="row") + "".join(note.html for note in notes)
        text = "\n".join([notices.columns(list(self._figures.items()), indent=""), *self._notes])
        return Notice(text, notices.boxed(html, notices.TEAL))

    def _record_event(self) -> Any:
        if self._stream is None:
            return None
        event = self._gpu.Event(enable_timing=True)
        event.record(self._stream)
        return event


def _peaks(gpu: Any) -> dict[int, int]:
    """The peak memory of each device that has had tensors since its counters were reset."""
    indices = range(gpu.device_count()) if hasattr(gpu, "max_memory_allocated") else ()
    return {index: peak for index in indices if (peak := gpu.max_memory_allocated(index))}


def _with_rise(peak: int, before: int) -> str:
    return f"{formatting.size(peak)} (+{formatting.size(max(peak - before, 0))})"


def _cpu_time() -> float:
    """The CPU seconds of all threads, and of the child processes that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _reset_host_peak() -> int | None:
    """Reset the process's peak memory, and return the bytes in use.

    Only Linux can reset it, and so tell a cell's own peak. Elsewhere this returns None.
    """
    try:
        Path("/proc/self/clear_refs").write_text("5")
        return _host_peak()
    except OSError:
        return None


def _host_peak() -> int:
    (kibibytes,) = re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
    return int(kibibytes) << 10
