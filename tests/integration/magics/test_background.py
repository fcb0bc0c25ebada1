"""`%%kcoral --background`, and the magics that go with it."""

import os
import signal

import psutil
import pytest

from tests.support.server import eventually

BACKGROUND = "%%kcoral --background\n"


def start(notebook, code, gate, then="", flags=""):
    """Run a background cell, and return it once it has run `code` and stands at the gate."""
    source = f"%%kcoral --background {flags}\n{code}\nprint('begun')\n{gate.code}{then}"
    cell = notebook.run(source)
    notebook.wait_until(lambda: "begun" in cell.stdout or "Failed" in cell.notices)
    assert "begun" in cell.stdout, cell
    return cell


def waits(notebook, code, what):
    """Start a cell, and return it once it says that it waits for `what`."""
    cell = notebook.start(code)
    notebook.wait_until(lambda: "Waiting for background" in cell.notices or cell.is_idle)
    assert f"{what}. An interrupt" in cell.notices, cell
    return cell


def test_output_stays_under_its_cell(server, open_notebook, kernel, gate):
    notebook = open_notebook(server, kernel)
    cell = start(notebook, "x = 1", gate, "display('shown'); print('late'); x = 2; x + 40")
    assert "Running in the background" in cell.notices
    assert "Background" in notebook.run("%kcoral_status").notices
    assert notebook.run("%kcoral_peek [x, {x: 0}]").result == "[1, {1: 0}]"
    notebook.run("before = %kcoral_peek [x]")
    later = waits(notebook, notebook.magic + "x, before", "]")
    gate.open()
    assert notebook.finish(later).result == "(2, [1])" and not later.stdout
    assert cell.stdout == "begun\nlate\n" and "Done after" in cell.notices
    assert [each["text/plain"] for each in cell.shown] == ["'shown'", "42"]


SET_UP = """
import numpy as np, random
from pathlib import Path
class Net:
    def size(self): return 3
def train(): history.append(lr)
lr, shape, folder, net = 0.1, (2, 3), Path('.'), Net()
history, weights, other = [], np.zeros(4), [1]
holder, view = {'h': history}, weights[1:]
def report(): return len(history)
"""
TRAINING = "train(); weights += 1; loss = 5; shape, folder, net.size(), np.random.rand(), 'm.pt'"


def test_what_a_local_cell_waits_for(notebook, gate):
    notebook.run(SET_UP)
    start(notebook, TRAINING, gate)
    free = "lr, shape, folder.name, np.ones(1).size, Net().size(), other, random.random() < 1"
    assert notebook.run(free).result == "(0.1, (2, 3), '', 1, 3, [1], True)"
    for code, what in (
        ("history.append(0)", "`history`"),
        ("loss", "`loss`"),
        ("del loss", "`loss`"),
        ("holder", "`holder`"),
        ("view[0] = 7", "`view`"),
        ("report()", "`history`"),
        ("np.random.rand()", "the random numbers of `numpy`"),
        ("open('runs/m.pt')", "the file `m.pt`"),
    ):
        cell = waits(notebook, code, what)
        notebook.interrupt()
        assert notebook.finish(cell).error == "KeyboardInterrupt"
    cell = waits(notebook, "holder, view.tolist(), loss", "`loss`")
    gate.open()
    assert notebook.finish(cell).result == "({'h': [0.1]}, [1.0, 1.0, 1.0], 5)"


def test_importing_what_the_notebook_has_holds_nothing_up(notebook, gate):
    notebook.run("import json, numpy as np\nfrom math import sin as wave, tan")
    start(notebook, "import json, numpy as np\nfrom math import cos as wave, tan", gate)
    assert notebook.run("json.dumps(np.e > tan(0))").result == "'true'"
    cell = waits(notebook, "wave(0)", "`wave`")
    gate.open()
    assert notebook.finish(cell).result == "1.0"


def test_what_a_local_cell_has_used_too_early_is_named(notebook, gate):
    notebook.run("import os, numpy as np\nos.mkdir('out')\nnp.save('a', 0)\nnp.save('same', 0)")
    then = "np.save('a', 1); np.save('out/new', 1); np.save('unread', 1); np.set_printoptions(2)"
    cell = start(notebook, "", gate, then)
    early = "int(np.load('a.npy')), int(np.load('same.npy')), os.listdir('out')"
    assert notebook.run(early).result == "(0, 0, [])"
    assert "own objects" in notebook.run("%kcoral_peek np.ones(1).sum()").notices
    gate.open()
    said = notebook.run("%kcoral_wait").notices
    assert "wrote a.npy and out/new.npy after" in said and "numpy's precision" in said
    assert "wrote a.npy" in cell.notices
    notebook.run(f"{BACKGROUND}np.save('a', 2); np.set_printoptions(3)")
    assert "Run that cell again" not in notebook.run("%kcoral_wait").notices


def test_a_value_that_was_made_too_early_is_refused_once(notebook, gate):
    notebook.run("import numpy as np\nnp.save('a', 0); before = 1")
    start(notebook, "", gate, "np.save(chr(97), 1)")
    notebook.run("early = int(np.load('a.npy'))")
    gate.open()
    notebook.run("%kcoral_wait")
    notebook.run("before")
    assert "wrote a.npy" in notebook.fails("%%kcoral\nearly", "CannotMove").traceback
    assert notebook.run("early").result == "0"


def test_a_local_cell_waits_for_a_setting_that_it_depends_on(notebook, gate):
    notebook.run("import numpy as np")
    start(notebook, "", gate, "np.seterr(divide='ignore')")
    cell = notebook.start("np.geterr()['divide']")
    notebook.wait_until(lambda: "the settings of `numpy`" in cell.notices)
    gate.open()
    assert notebook.finish(cell).result == "'ignore'"


def test_a_later_local_binding_or_setting_wins(notebook, gate):
    notebook.run("import os\nsame, kept, gone, items = 1, 1, 1, [1]")
    then = "same = kept = gone = new = 2; items.append(2); os.putenv('A', '1'); seen = list(items)"
    start(notebook, "import random; random.seed(1); random.random()", gate, then)
    notebook.run("same = 1; new = 3; items = ['mine']; del gone\nif not same: kept = 4")
    assert notebook.run("same, new, items").result == "(1, 3, ['mine'])"
    notebook.run("from random import seed, random as draw\nseed(5)")
    gate.open()
    notebook.run("%kcoral_wait")
    expected = "(1, 2, 3, ['mine'], [1, 2], False, 0.6229016948897019)"
    assert (
        notebook.remote("same, kept, new, items, seen, 'gone' in dir(), draw()").result == expected
    )


def test_a_value_that_the_cell_cannot_reach_is_fetched_meanwhile(notebook, gate):
    notebook.remote(
        "import numpy as np\nlarge, used = np.ones(1 << 20), np.ones(1 << 20)\nboth = [used]"
    )
    notebook.run("step = 1")
    start(notebook, "used += step", gate, "used += step")
    notebook.run("step = 100")
    assert notebook.run("large[0] = 5\nint(large.sum())").result == "1048580"
    cell = waits(notebook, "float(both[0][0])", "`both`")
    gate.open()
    assert notebook.finish(cell).result == "3.0"
    assert notebook.remote("large[1] = 7\nfloat(large[0]), step").result == "(5.0, 100)"
    assert notebook.run("float(large[1])").result == "7.0"


def test_a_peek_is_a_copy(notebook, gate):
    notebook.run("import torch\nclass Net(torch.nn.Linear): pass\nnet, losses = Net(1, 1), []")
    notebook.run("alias = losses\ndef last(): return losses[-count:]")
    start(notebook, "losses += [1, 2, 3]; net.bias.data.fill_(4)", gate, "losses.append(9)")
    notebook.run("so_far = %kcoral_peek losses\nso_far.clear()\ncount = 2")
    assert notebook.run("%kcoral_peek alias, last(), losses[:count]").result == (
        "([1, 2, 3], [2, 3], [1, 2])"
    )
    cell = notebook.run("copy = %kcoral_peek net\ntype(copy) is Net, copy.bias.item()")
    assert cell.result == "(True, 4.0)"
    assert "NameError" in notebook.fails("%kcoral_peek nothing", "KCoralError").traceback
    assert (
        "thread lock" in notebook.attempt("%kcoral_peek __import__('_thread').allocate()").traceback
    )
    notebook.fails("%kcoral_peek x = 1", "UsageError")
    gate.open()
    assert notebook.run("losses, so_far").result == "([1, 2, 3, 9], [])"
    notebook.run("losses.append(10)")
    assert notebook.run("%kcoral_peek losses[-1]").result == "10"


def test_an_error_is_raised_once(server, open_notebook, kernel):
    notebook = open_notebook(server, kernel)
    failing = f"{BACKGROUND}partial = 1\nraise ValueError('diverged')"
    cell = notebook.run(failing)
    assert "diverged" in notebook.fails("%kcoral_wait", "ValueError").traceback
    assert cell.error == "ValueError" and "Failed after" in cell.notices
    assert notebook.run("%kcoral_wait\npartial").result == "1"
    for magic in {notebook.magic, ""}:
        notebook.run(failing)
        notebook.remote("def read(): return partial")
        assert "uses `partial`" in notebook.fails(f"{magic}read()", "ValueError").traceback
        assert notebook.run(f"{magic}read()").result == "1"
        notebook.run(failing)
        notebook.run(f"{magic}partial = 2")
        assert notebook.remote("partial").result == "2"
        notebook.fails("%kcoral_wait", "ValueError")


@pytest.mark.parametrize("magic", ["", "%%kcoral\n"])
def test_an_error_reaches_who_uses_its_files_or_its_objects(notebook, magic):
    notebook.run("open('model.pt', 'w').write('old')\nlosses = []\nalias = {'of': losses}")
    notebook.remote("len(alias)")
    for use, what in (("open('model.pt').read()", "model.pt"), ("alias['of']", "`alias`")):
        notebook.run(f"{BACKGROUND}losses.append(1)\n1 / 0\nopen('model.pt', 'w').write('new')")
        assert what in notebook.fails(magic + use, "ZeroDivisionError").traceback


def test_cancel_and_timeout(server, open_notebook, kernel, gate):
    notebook = open_notebook(server, kernel)
    cell = start(notebook, "steps = 1", gate, "steps = 2")
    waiting = waits(notebook, "%kcoral_wait", "]")
    notebook.interrupt()
    assert notebook.finish(waiting).error == "KeyboardInterrupt"
    assert notebook.run("%kcoral_peek steps").result == "1" and not cell.error
    assert notebook.run("%kcoral_cancel\nsteps").result == "1"
    assert "Cancelled after" in cell.notices
    assert "No cell" in notebook.run("%kcoral_cancel").notices
    cell = start(notebook, "pass", gate, flags="--timeout 1")
    notebook.fails("%kcoral_wait", "KeyboardInterrupt")
    assert "--timeout was 1 s" in cell.notices


def test_the_workers_death_and_a_restart(server, open_notebook, kernel, gate):
    notebook = open_notebook(server, kernel)
    cell = start(notebook, "import os; result = 1; print(os.getpid())", gate)
    os.kill(int(cell.stdout.split()[0]), signal.SIGKILL)
    notebook.wait_until(lambda: "Failed after" in cell.notices)
    notebook.fails("%kcoral_wait", "WorkerDied")
    start(notebook, "pass", gate)
    notebook.run("%kcoral_restart --discard")
    assert notebook.remote("1 + 1").result == "2"


def test_files_come_home_while_the_notebook_is_idle(notebook, gate):
    (notebook.folder / "in").write_text("1")
    start(notebook, "open('log', 'w').write(open('in').read())", gate, "open('out', 'w').close()")
    eventually(lambda: (notebook.folder / "log").exists())
    gate.open()
    eventually(lambda: (notebook.folder / "out").exists())
    assert (notebook.folder / "log").read_text() == "1"


@pytest.mark.system
def test_it_outlives_its_notebook(start_server, open_notebook, kernel, gate):
    server = start_server("--device", "cpu", "--grace", "2")
    first = open_notebook(server, kernel)
    first.run("%kcoral_connect --name night")
    cell = start(first, "import os; print(os.getpid())", gate, "x = 42; print('finished')")
    first.close()
    gate.open()
    eventually(lambda: not psutil.pid_exists(int(cell.stdout.split()[0])))
    second = open_notebook(server, kernel)
    assert "finished" in second.run("%kcoral_connect --attach night").stdout
    assert second.run("x").result == "42"


@pytest.mark.parametrize("end", ["x = 42", "x = 42; 1 / 0"])
@pytest.mark.system
def test_a_session_that_is_saved_while_the_laptop_sleeps(start_server, open_notebook, gate, end):
    notebook = open_notebook(start_server("--device", "cpu", "--grace", "2"))
    cell = start(notebook, "import os; print(os.getpid())", gate, f"y = 1; {end}")
    notebook.run("y = 2")
    laptop = psutil.Process(notebook.pid)
    laptop.suspend()
    try:
        gate.open()
        eventually(lambda: not psutil.pid_exists(int(cell.stdout.split()[0])))
    finally:
        laptop.resume()
    if "/" in end:
        assert notebook.attempt("x").reply["ename"] == "ZeroDivisionError"
    assert notebook.run("x, y").result == "(42, 2)"


def test_flags_that_do_not_combine(notebook):
    for flags in ("--background -o x", "--background --both", "--ranks all --both", "--ranks 0"):
        notebook.fails(f"%%kcoral {flags}\npass", "UsageError")
