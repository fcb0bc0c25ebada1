"""`benchmark`: how long one call takes, on the GPU's own clock if it runs there."""

import contextlib
import functools
import inspect
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kcoral_jupyter import accelerator, formatting
from kcoral_jupyter.display import notices

_WARM_UP_SECONDS = 0.025
_MEASURED_SECONDS = 0.2
_FEWEST_RUNS = 5
_MOST_RUNS = 1000
_FLUSHED_BYTES = 256 << 20


@dataclass(frozen=True, repr=False)
class Timing:
    """What `benchmark` found. All times are in seconds."""

    name: str
    device: str
    """The GPU whose events gave the samples, or "CPU" for the wall clock."""
    samples: tuple[float, ...]
    host: float | None = None
    """On a GPU, the median time that the call itself took to return."""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def minimum(self) -> float:
        return min(self.samples)

    @property
    def spread(self) -> float:
        """The range of the middle half of the samples."""
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return high - low

    def __repr__(self) -> str:
        return f"{notices.columns(self._rows(), indent='')}\n{self._footnote()}"

    def _repr_html_(self) -> str:
        rows = [list(map(notices.plain, row)) for row in self._rows()]
        rows[1][1] = f"<b>{rows[1][1]}</b>"
        table = notices.grid(rows, right=range(1, len(rows[0])), labels="row")
        return notices.boxed(table + notices.quiet(self._footnote()).html, notices.TEAL)

    def _rows(self) -> list[list[str]]:
        times = {"median": self.median, "minimum": self.minimum, "spread": self.spread}
        if self.host is not None:
            times["on the host"] = self.host
        return [
            ["function", *times, "runs"],
            [self.name, *map(duration, times.values()), f"{len(self.samples):,}"],
        ]

    def _footnote(self) -> str:
        if self.host is None:
            return "By the host's wall clock, with no cache flushed."
        note = f"By device events on {self.device}, with L2 flushed before each run."
        if self.host > self.median:
            note += " The call takes longer on the host, and the median leaves some of that out."
        return note


def benchmark(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> Timing:
    """Time `fn(*args, **kwargs)`, which is called many times, after a warm-up.

    If torch has started a GPU, each run is timed with events on the current stream, after the L2
    cache has been flushed. If it has not, if the arguments' arrays are all on the host, or if the
    work may be on several GPUs, each run is timed by the wall clock, until all GPUs are idle.
    """
    if not callable(fn):
        raise TypeError(
            f"benchmark needs a function, not {type(fn).__name__}. "
            "Write `benchmark(f, x)`, and not `benchmark(f(x))`."
        )
    call = functools.partial(fn, *args, **kwargs)
    _check_it_ran(call())  # This may compile, or start the GPU, so it is no guide to the rest.
    gpu = accelerator.in_use()
    devices = _devices([*args, *kwargs.values()])
    if hasattr(gpu, "current_stream"):
        indices = {each.index or 0 for each in devices if str(each) != "cpu"}
        if not devices:
            indices = set(accelerator.devices_with_memory(gpu)) or {gpu.current_device()}
        if len(indices) == 1:
            return _by_events(_name(fn), call, gpu, indices.pop())
    return _by_wall_clock(_name(fn), call, gpu)


def duration(seconds: float) -> str:
    """`duration(0.00123) == "1.23 ms"`"""
    for unit, scale in (("ns", 1e9), ("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:,.2f} s"


def _by_wall_clock(name: str, call: Callable[[], object], gpu: Any) -> Timing:
    """Time each run on the host, until every device in use is idle."""
    driver = accelerator.cuda_driver()
    has_device = gpu or (driver and driver.started())

    def run() -> float:
        start = time.perf_counter()
        call()
        if has_device:
            accelerator.wait(gpu)
        return time.perf_counter() - start

    return Timing(name, "CPU", tuple(run() for _ in range(_warm_up(run))))


def _by_events(name: str, call: Callable[[], object], gpu: Any, index: int) -> Timing:
    """Time each run with a pair of events on the current stream of device `index`.

    The host does not wait between runs. It queues each while the device is still flushing.
    """
    torch = sys.modules["torch"]
    device = torch.device(accelerator.available(), index)
    stream = gpu.current_stream(device)
    properties = gpu.get_device_properties(device)
    scratch = _flush_buffer(device, getattr(properties, "L2_cache_size", 0))

    def run() -> tuple[Any, Any, float]:
        start, end = gpu.Event(enable_timing=True), gpu.Event(enable_timing=True)
        scratch.zero_()
        start.record(stream)
        before = time.perf_counter()
        call()
        host = time.perf_counter() - before
        end.record(stream)
        return start, end, host

    count = _warm_up(lambda: (run(), gpu.synchronize(device)))
    runs = [run() for _ in range(count)]
    gpu.synchronize(device)
    samples = tuple(start.elapsed_time(end) / 1000 for start, end, _ in runs)
    return Timing(name, properties.name, samples, statistics.median(host for *_, host in runs))


def _flush_buffer(device: Any, cache_size: int) -> Any:
    """A tensor to clear before each run. Where memory is short, twice the size of L2 will do."""
    torch = sys.modules["torch"]
    least = 2 * cache_size or _FLUSHED_BYTES
    for size in (max(least, _FLUSHED_BYTES), least):
        with contextlib.suppress(torch.OutOfMemoryError):
            return torch.empty(size // 4, dtype=torch.int32, device=device)
    raise torch.OutOfMemoryError(
        f"benchmark needs {formatting.size(least)} on {device} to flush the L2 cache between runs, "
        "and that much is not free. Delete some tensors, or time the cell with `%%kcoral --time`."
    )


def _warm_up(run: Callable[[], object]) -> int:
    """Run for a short while, and return how many runs there is time to measure."""
    start = time.perf_counter()
    count = 0
    while (spent := time.perf_counter() - start) < _WARM_UP_SECONDS or not count:
        run()
        count += 1
    return min(max(round(_MEASURED_SECONDS * count / spent), _FEWEST_RUNS), _MOST_RUNS)


def _check_it_ran(result: object) -> None:
    """Raise if a call only made a coroutine or a generator."""
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        result.close()
        raise TypeError(
            f"The function only returns a {type(result).__name__}, so a call does none of its "
            "work. Benchmark a function that runs it to its end."
        )


def _devices(values: list[Any]) -> list[Any]:
    """Where the arguments that are arrays or tensors are."""
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    on_host = ["cpu" for each in values if isinstance(each, array)]
    return [each.device for each in values if accelerator.is_tensor(each)] + on_host


def _name(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))
