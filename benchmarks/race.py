"""The same work through each tool, each in a kernel of its own, taken in turn."""

import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from benchmarks.bench import MIB, Bench, fresh, seconds, touch_memory

SIZE = 256 * MIB
TCP, EMBEDDED, KERNEL = "%%kcoral over TCP", "%%kcoral, embedded", "KCoral GPU kernel"
STOCK, IPYPARALLEL, DASK, STREAM = "Stock kernel", "ipyparallel", "Dask", "Bare CURVE stream"
EMPTY, UP, AGAIN, DOWN = "An empty cell", "256 MiB up", "256 MiB again, unchanged", "256 MiB down"
Medians = dict[str, dict[str, float]]


@dataclass
class Runner:
    """Cells. `make` and `clear` are not timed. `down` brings home as `b` what `make` made."""

    setup: str = ""
    empty: str = ""
    up: str = ""
    again: str = ""
    make: str = ""
    down: str = ""
    clear: str = ""
    finish: str = ""
    kernel: str = "python3"
    url: str = ""


def _magic(url: str) -> Runner:
    read = "%%kcoral\nn = len(a)"
    setup = "%load_ext kcoral_jupyter\n%kcoral_connect"
    make = "%%kcoral\nb = a[::-1].copy()"
    return Runner(setup, "%%kcoral\npass", read, read, make, "n = len(b)", "del a, b", url=url)


RUNNERS = {
    STOCK: Runner(empty="pass"),
    KERNEL: Runner("%kcoral_connect", "pass", kernel="kcoral"),
    TCP: _magic(""),
    EMBEDDED: _magic("local"),
    IPYPARALLEL: Runner(
        "import ipyparallel as ipp\ncluster = ipp.Cluster(n=1, controller_ip='127.0.0.1', "
        "controller_location='127.0.0.1')\nview = cluster.start_and_connect_sync(activate=True)[0]",
        empty="%%px\npass",
        up="view.push({'a': a}, block=True)",
        make="%%px\nb = a[::-1].copy()",
        down="b = view.pull('b', block=True)",
        clear="del a, b\nview.execute('del a, b', block=True)\nview.client.purge_everything()",
        finish="cluster.stop_cluster_sync()",
    ),
    DASK: Runner(
        "import distributed\nclient = distributed.Client(n_workers=1, threads_per_worker=1, "
        "host='127.0.0.1', dashboard_address=None)",
        # Its fastest way: with no hashing, and straight to the worker.
        up="there = client.scatter(a, hash=False, direct=True)",
        make="made = client.submit(lambda a: a[::-1].copy(), there)\ndistributed.wait(made)",
        down="b = client.gather(made, direct=True)",
        clear="del a, b, there, made",
        finish="client.shutdown()",
    ),
    STREAM: Runner(
        f"import runpy\nstream = runpy.run_path({str(Path(__file__).with_name('stream.py'))!r})"
        "['Stream']()",
        up="stream.push(a)",
        down="b = stream.pull()",
        clear="del a, b",
    ),
}


def run(bench: Bench, rounds: int = 9, only: tuple[str, ...] = ()) -> Medians:
    """Seconds, by work and then by tool."""
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    field = []
    for name in only or RUNNERS:
        runner = RUNNERS[name]
        notebook = bench.kernel(runner.kernel, runner.url)
        notebook.run(runner.setup)
        field.append((name, runner, notebook))
    time.sleep(8)  # Workers are being started ahead.
    for _ in range(rounds * 4):
        for name, runner, notebook in field:
            if runner.empty:
                times[EMPTY][name] += [seconds(notebook.run, runner.empty) for _ in range(10)]
    for _ in range(rounds):
        for name, runner, notebook in field:
            if not runner.up:
                continue
            notebook.run(fresh("a", SIZE))
            steps = (UP, runner.up), (AGAIN, runner.again), ("", runner.make), (DOWN, runner.down)
            for work, code in steps:
                if code:
                    touch_memory()
                    times[work][name].append(seconds(notebook.run, code))
            notebook.run(runner.clear)
    for _, runner, notebook in field:
        notebook.run(runner.finish)
        notebook.close()
    return {
        work: {name: statistics.median(each) for name, each in times[work].items()}
        for work in (EMPTY, UP, AGAIN, DOWN)
    }
