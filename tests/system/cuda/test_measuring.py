"""`--time`, `--profile` and `benchmark`. Where a figure is checked, its clock is simulated."""

import json
import re
from types import SimpleNamespace

import pytest

from kcoral_jupyter.cuda import driver
from kcoral_jupyter.timing import Timing, benchmark, duration
from kcoral_jupyter.worker.measure import profiler


def figures(cell):
    return dict(re.findall(r"(?m)^(\w.*?)  +(\d.*)$", cell.notices))


def test_time_on_a_cpu_worker(server, open_notebook, kernel):
    notebook = open_notebook(server, kernel)
    notebook.remote("runs = 0; len(b'x' * (400 << 20))")
    cell = notebook.run("%%kcoral --time\nruns += 1\nlen(b'x' * (200 << 20))\nruns")
    found = figures(cell)
    assert list(found) == ["wall time", "CPU time", "peak host memory"]
    assert re.search(r"\(\+(19|20)\d MiB\)", found["peak host memory"])
    assert (cell.result, cell.stdout, cell.stderr) == ("1", "", "")
    assert not notebook.fails("%%kcoral --time\n1 / 0", "ZeroDivisionError").notices
    after = notebook.remote("import sys; 'torch' in sys.modules")
    assert (after.result, after.notices) == ("False", "")
    notebook.remote("sys.modules['torch'] = None")
    assert "needs torch" in notebook.fails("%%kcoral --profile\nruns += 1", "UsageError").traceback


def test_profile(server, open_notebook, kernel):
    notebook = open_notebook(server, kernel)
    (notebook.folder / "kcoral-trace-1.json").write_text("mine")
    cell = notebook.run(
        "%%kcoral --profile --time\nimport torch\nx = torch.ones(20, 20)\n"
        "with torch.profiler.record_function('<b>step'):\n    y = x @ x @ x\ny"
    )
    assert re.search(r"aten::mm +2 ", cell.notices) and "wall time" in cell.notices
    assert "&lt;b&gt;step" in str(cell.messages) and not cell.stderr
    assert "`kcoral-trace-2.json`" in cell.notices
    events = json.loads((notebook.folder / "kcoral-trace-2.json").read_text())["traceEvents"]
    names = {event.get("name") for event in events}
    assert "aten::mm" in names and "aten::isfinite" not in names  # Which showing `y` calls.
    assert (notebook.folder / "kcoral-trace-1.json").read_text() == "mine"
    notebook.fails("%%kcoral --profile\n1 / 0", "ZeroDivisionError")
    assert "no torch operation" in notebook.run("%%kcoral --profile\npass").notices


def test_a_profile_counts_each_kernel_once():
    def average(key, device, is_user_annotation=False):
        times = {"self_cpu_time_total": 2e6, "self_device_time_total": 3e6, "count": 1}
        place = SimpleNamespace(name=device)
        return SimpleNamespace(
            key=key, device_type=place, is_user_annotation=is_user_annotation, **times
        )

    averages = [average("aten::mm", "CPU"), average("gemm", "CUDA"), average("step", "CUDA", True)]
    assert profiler.operations(averages) == ([(2, "aten::mm", 1)], [(3, "gemm", 1)])


def test_time_and_benchmark_on_a_simulated_device(simulated_server, open_notebook):
    notebook = open_notebook(simulated_server)
    first = notebook.run(
        "%%kcoral --time\nimport torch\nfrom metered_device import work\n"
        "work(5, takes=9 << 20, keeps=1 << 20)"
    )
    assert "started the GPU" in first.notices and "device time" not in figures(first)
    assert figures(first)["peak GPU memory"] == "9.0 MiB (+9.0 MiB)"
    found = figures(notebook.run("%%kcoral --time\nwork(7, takes=2 << 20); work(5)"))
    assert (found["device time"], found["peak GPU memory"]) == ("12 ms", "3.0 MiB (+2.0 MiB)")
    notebook.fails("%%kcoral --time\ntype(torch.sim).pending = 'late'\n1", "RuntimeError")

    notebook.remote(
        "import metered_device\nfrom kcoral_jupyter.timing import benchmark\n"
        "timing = benchmark(work, milliseconds=250)\nlog = metered_device.state.log[-8:]\n"
        "on_host = benchmark(torch.neg, torch.ones(1))"
    )
    assert notebook.run("set(timing.samples), timing.spread, on_host.device").result == (
        "({0.25}, 0.0, 'CPU')"
    )
    assert notebook.run("log").result.count("'flush 300 MiB',") == 2
    assert notebook.run("log[1:4]").result == "['event', 'work', 'event']"
    assert "Sim &lt;1&gt;" in notebook.run("timing").shown[0]["text/html"]


def test_benchmark_waits_for_work_that_one_devices_events_would_miss(
    simulated_server, open_notebook
):
    notebook = open_notebook(simulated_server)
    notebook.remote(
        "import torch\nfrom metered_device import state, work\n"
        "from kcoral_jupyter import benchmark\nwork(1, takes=1)\ntorch.sim.device_count = lambda: 2"
    )
    several = "benchmark(work, 1).device, state.finished == state.queued"
    assert notebook.remote(several).result == "('CPU', True)"


def test_benchmark_waits_for_a_gpu_that_another_library_started(monkeypatch):
    log = []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(driver, "started", lambda: [0])
    monkeypatch.setattr(driver, "synchronize", lambda: log.append("wait"))
    benchmark(log.append, "launch")
    assert log[-4:] == ["launch", "wait"] * 2


def test_benchmark_on_the_cpu_needs_no_torch(notebook):
    notebook.remote(
        "from kcoral_jupyter.timing import benchmark\ncalls = []\n"
        "timing = benchmark(lambda a, fn: calls.append((a, fn)), 1, fn=2)"
    )
    checks = "set(calls), len(calls) > len(timing.samples) + 1, timing.minimum <= timing.median"
    assert notebook.run(checks).result == "({(1, 2)}, True, True)"
    assert "&lt;lambda&gt;" in notebook.run("timing").shown[0]["text/html"]
    assert notebook.remote("import sys; 'torch' in sys.modules").result == "False"


def test_the_table():
    assert repr(Timing("f", "H100", (5e-6, 1e-6, 2e-6, 3e-6, 9.0), host=1e-6)).splitlines() == [
        "function  median  minimum  spread  on the host  runs",
        "f         3 µs    1 µs     3 µs    1 µs         5",
        "By device events on H100, with L2 flushed before each run.",
    ]
    assert list(map(duration, (0, 999.6e-6, 0.01234, 1234))) == [
        "0 ns",
        "1 ms",
        "12.3 ms",
        "1,234.00 s",
    ]


def test_what_cannot_be_benchmarked_is_refused():
    async def later():
        pass

    for fn, words in ((3, "not int"), (later, "coroutine"), (lambda: (yield), "generator")):
        with pytest.raises(TypeError, match=words):
            benchmark(fn)


@pytest.mark.gpu
def test_measuring_on_a_card(on_a_card):
    idle = on_a_card.run("%%kcoral --time --profile\nimport torch")
    assert "device time" not in idle.notices
    assert on_a_card.remote("torch.cuda.is_initialized()").result == "False"
    first = on_a_card.run("%%kcoral --time\nx = torch.ones(1024, 1024, device='cuda')")
    assert figures(first)["peak GPU memory"] == "4.0 MiB (+4.0 MiB)"
    cell = on_a_card.run("%%kcoral --time --profile --exclusive\ny = x @ x")
    assert "device time" in figures(cell) and re.search(r"GPU kernel +calls", cell.notices)
    on_a_card.remote("from kcoral_jupyter.timing import benchmark\nt = benchmark(torch.mm, x, x)")
    assert on_a_card.run("t.device != 'CPU', 0 < t.minimum <= t.median").result == "(True, True)"
