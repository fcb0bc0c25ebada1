"""Programs that alias large values give plain Python's answers, through random faults.

Cells run on either side or in the background. Stop is pressed at random moments, and the session is
saved between cells. The right answers are those of the cells that ran.
"""

import random
import time

import pytest

from tests.support import tiers
from tests.support.pair import execute
from tests.support.random_programs import aliasing_program

# A statement runs whole or not at all, and is logged if it runs.
WHOLE = """
import contextlib, signal
@contextlib.contextmanager
def whole(log, number):
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    yield
    with open(log, "a") as file:
        print(number, file=file)
    signal.signal(signal.SIGINT, previous)
def show(x):
    return [len(x), *map(show, x[:1] + x[-2:])] if type(x) is list else x
def large(x):
    return x + list(range(300_000))
"""
WAYS = ["", "%%kcoral\n", "%%kcoral --background\n"]


def with_large_lists(code):
    name, is_new, value = code.partition(" = [")
    return f"{name} = large([{value})" if is_new else code


@pytest.mark.parametrize("seed", tiers.seeds(python=0, system=3, long=20))
def test_same_answers(seed, start_server, open_notebook, tmp_path):
    rng = random.Random(seed)
    notebook = open_notebook(server := start_server())
    notebook.run("%kcoral_connect --name kept")
    prelude, *codes = aliasing_program(rng)
    prelude += f"{WHOLE}a, b, c = map(large, [a, b, c])"
    codes = list(map(with_large_lists, codes))
    notebook.run(prelude)
    (log := tmp_path / "log").touch()
    cells, history = [], []
    for number, code in enumerate(codes):
        (way,) = rng.choices(WAYS, [4, 5, 1])
        if rng.random() < 0.15:
            notebook.attempt("%kcoral_wait")
            notebook.remote("pass")
            server.save("kept")
            history.append("# saved")
        history.append(way + code)
        source = f"{way}with whole({str(log)!r}, {number}):\n    {code}"
        cells.append(cell := notebook.start(source, stop_on_error=False))
        if rng.random() < 0.3:
            time.sleep(rng.uniform(0, 0.06))
            notebook.interrupt()
        history.append(f"# {notebook.finish(cell).error}")
        assert cell.error in ("", "KeyboardInterrupt"), "\n".join([*history, cell.traceback])
    notebook.attempt("%kcoral_wait")
    notebook.remote("pass")
    ran = log.read_text().split()
    assert len(ran) == len(set(ran)) > len(codes) / 2
    execute(prelude, plain := {})
    for number in sorted(map(int, ran)):
        right = execute(codes[number], plain)
        assert cells[number].stdout == right or cells[number].error, "\n".join(history)
    assert notebook.run(codes[-1]).stdout == execute(codes[-1], plain), "\n".join(history)
