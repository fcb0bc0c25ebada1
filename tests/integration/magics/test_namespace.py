"""What moves, what the user is told of it, and where the promise is loud about its limits."""

import os
import re

import pytest

from tests.support.slowlink import SlowLink

MIB = 1 << 20


def test_only_what_changed_moves(server, open_notebook, cleanup):
    link = cleanup(SlowLink(server.port))
    notebook = open_notebook(server, url=link.url)

    def traffic(run, code):
        before = link.up + link.down
        cell = run(code)
        return cell, link.up + link.down - before

    notebook.run("import numpy as np\nx, unrelated = np.random.rand(4_000_000), np.ones(4_000_000)")
    cell, moved = traffic(notebook.remote, "y = x * 2")
    assert 28e6 < moved < 33e6
    assert cell.notices == "Sent `x` (30.5 MiB). On the worker until needed: `y` (30.5 MiB).\n"
    cell, moved = traffic(notebook.remote, "x.sum(), y.sum()")
    assert moved < 16 << 10 and not cell.notices
    notebook.run("x[5] = 7")
    assert MIB < traffic(notebook.remote, "print(x[5])")[1] < 1.1 * MIB
    assert traffic(notebook.run, "def later():\n    return y")[1] < 16 << 10
    status = notebook.run("%kcoral_status").notices
    for name, where in (("x", "both"), ("y", "worker"), ("unrelated", "notebook")):
        assert re.search(rf"{name} +ndarray +30.5 MiB +{where}$", status, re.M)
    assert notebook.run("later().sum()").notices == "Fetched `y` (30.5 MiB).\n"
    notebook.remote("y[-1] = 0")
    assert traffic(notebook.run, "assert y[-1] == 0")[1] < 1.1 * MIB


def test_a_slow_transfer_shows_its_progress(server, open_notebook, cleanup, kernel):
    link = cleanup(SlowLink(server.port, bytes_per_second=3e6))
    notebook = open_notebook(server, kernel, url=link.url)
    (notebook.folder / "big.bin").write_bytes(os.urandom(9 * MIB))
    assert re.search(
        r"Sending \[#+ +\] .* of 9.0 MiB, .* MiB/s", notebook.run("%kcoral_send big.bin").notices
    )


def test_the_flags_add_to_what_is_found(notebook):
    notebook.run("import sys, numpy as np\nhidden = 5")
    cell = notebook.run(
        "%%kcoral -i hidden -o big\n"
        "big = np.ones(1_000_000) * getattr(__import__('__main__'), 'hidden')"
    )
    assert "Fetched `big`" in cell.notices
    assert "`nope`" in notebook.fails("%%kcoral -i nope\n1", "UsageError").traceback


def test_what_cannot_move_is_named_with_its_path(notebook):
    make = (
        "import threading, types\n{} = {{'writer': types.SimpleNamespace(lock=threading.Lock())}}"
    )
    notebook.run(make.format("cfg") + "\ndef use():\n    return cfg")
    culprit = 'Cannot send `cfg`: cfg["writer"].lock is a thread lock. Create it in a %%kcoral cell'
    refused = notebook.fails("%%kcoral\nprint('ran')\ncfg", "CannotMove")
    assert culprit in refused.traceback and not refused.stdout
    assert culprit in notebook.fails("%%kcoral\nuse()", "NameError").traceback
    assert "will not find `cfg`" in notebook.remote("globals().get('c' + 'fg')").notices
    notebook.remote(make.format("there"))
    refused = notebook.fails("print('ran')\nthere", "CannotMove")
    assert 'there["writer"].lock is a thread lock' in refused.traceback and not refused.stdout
    notebook.run("del cfg['writer'].lock")
    assert notebook.remote("list(cfg), list(there)").result == "(['writer'], ['writer'])"


def test_an_old_copy_never_shows_when_the_new_cannot_come(notebook):
    notebook.run(
        "import threading, types\nbox = types.SimpleNamespace(n=1)\nalias = [box]\ndef look():\n"
        "    return box.n"
    )
    notebook.remote("box.n, box.lock = 2, threading.Lock()")
    assert "box.lock is a thread lock" in notebook.fails("box.n", "CannotMove").traceback
    assert ".lock is a thread lock" in notebook.fails("alias", "CannotMove").traceback
    notebook.fails("look()", "NameError")
    notebook.remote("del box.lock")
    assert notebook.run("look(), alias[0].n").result == "(2, 2)"


def test_a_value_whose_package_the_worker_lacks(notebook, tmp_path):
    (tmp_path / "laptop_only.py").write_text("class Thing: pass")
    notebook.run(
        f"import sys; sys.path.append({str(tmp_path)!r})\nimport laptop_only\n"
        "thing = laptop_only.Thing()"
    )
    refused = notebook.fails("%%kcoral\nthing", "CannotMove")
    assert "`thing`" in refused.traceback and "%kcoral_install laptop_only" in refused.traceback


@pytest.mark.parametrize("size", [10, 1_000_000])
@pytest.mark.system
def test_backward_across_the_sides_says_so(notebook, size):
    notebook.remote(f"import torch\nw = torch.ones({size}, requires_grad=True)\nthere = w * 2")
    assert "graphs do not cross" in notebook.fails("there.sum().backward()", "CannotMove").traceback
    notebook.run("here = (w * 3).sum()")
    assert (
        "graphs do not cross" in notebook.fails("%%kcoral\nhere.backward()", "CannotMove").traceback
    )


@pytest.mark.parametrize("value", ["[0]", "numpy.zeros(1_000_000)", "numpy.zeros(2_000_000)"])
def test_a_change_on_both_sides_at_once(notebook, value, tmp_path):
    flag = repr(str(tmp_path / "flag"))
    notebook.run(
        f"import numpy, os, threading, time\nshared = {value}\n"
        f"def meddle(it):\n    while not os.path.exists({flag}): time.sleep(0.01)\n"
        f"    it[0] = 1\n    os.remove({flag})\n"
        "threading.Thread(target=meddle, args=[shared]).start()"
    )
    notebook.remote(
        f"open({flag}, 'w').close()\nwhile os.path.exists({flag}): time.sleep(0.01)\nshared[0] = 2"
    )
    assert "`shared` changed on both sides" in notebook.fails("shared[0]", "CannotMove").traceback
    assert notebook.run("int(shared[0])").result == "2"


def test_neither_out_nor_a_traceback_keeps_a_tensor(server, open_notebook, kernel):
    notebook = open_notebook(server, kernel)
    notebook.remote("import torch, weakref\nt = torch.ones(10)\nprobe = weakref.ref(t)\nt")
    notebook.fails(notebook.magic + "def f(x):\n    1 / 0\nf(t)", "ZeroDivisionError")
    assert notebook.remote("del t\nprobe() is None").result == "True"
    notebook.remote("torch.ones(1_000_000)")
    assert notebook.remote("print(len(_))").stdout == "1000000\n"
    notebook.remote("pass")
    assert "no longer kept" in notebook.fails(notebook.magic + "_", "CannotMove").traceback


def test_a_local_del_frees_the_worker_at_once(notebook, tmp_path):
    mark = tmp_path / "freed"
    notebook.remote(
        "import numpy, pathlib, weakref\nbig = numpy.ones(1_000_000)\n"
        f"weakref.finalize(big, pathlib.Path({str(mark)!r}).touch);"
    )
    notebook.run("big")
    notebook.remote("big += 1")
    assert "Fetched" not in notebook.run("del big").notices
    assert mark.exists()


def test_a_word_in_a_string_fetches_nothing_and_is_never_outdated(notebook):
    notebook.run(
        "import numpy as np, sys\nbig = np.zeros(1 << 20)\n"
        "exec('def look(name): return __import__(\"sys\")._getframe(1).f_globals[name][0]', "
        "vars(library := type(sys)('library')))\nsys.modules['library'] = library"
    )
    notebook.remote("big += 1")
    assert "Fetched" not in notebook.run("title = str.upper('big')").notices
    notebook.fails("library.look('big')", "KeyError")
    assert notebook.run("big;\nint(library.look('big'))").result == "1"


def test_showing_a_list_does_not_conflict_with_a_widgets_callback(notebook):
    cell = notebook.remote(
        "import ipywidgets\nlabels, button = [], ipywidgets.Button()\n"
        "button.on_click(lambda _: labels.append('cat'))\nbutton"
    )
    notebook.run("labels")
    model = cell.shown[0]["application/vnd.jupyter.widget-view+json"]["model_id"]
    click = {"comm_id": model, "data": {"method": "custom", "content": {"event": "click"}}}
    notebook.client.shell_channel.send(message := notebook.client.session.msg("comm_msg", click))
    clicked = notebook.track(message["header"]["msg_id"])
    notebook.wait_until(lambda: clicked.is_idle)
    assert notebook.run("labels").result == notebook.remote("labels").result == "['cat']"
