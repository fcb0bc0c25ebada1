"""A cell that would read a value whose change was lost with its worker fails, once."""

import os
import re
import signal

import pytest

from tests.support.server import eventually

SET_UP = """
import os, numpy as np
w, other, intact = np.zeros(1 << 20), np.zeros(1 << 20), np.ones(3)
view = w[:5]
def first(): return int(w[0])
"""


@pytest.fixture
def server(start_server):
    return start_server()


def change(notebook):
    """Change two values on the worker, and return its process's id."""
    notebook.run(SET_UP)
    return int(notebook.remote("w += 5; other += 1; os.getpid()").result)


def kill_while_idle(notebook, server, pid):
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: "The worker" in notebook.run("intact").notices)


@pytest.mark.parametrize("magic", ["", "%%kcoral\n"])
@pytest.mark.parametrize("reader", ["int(w[0])", "int(view[0])", "first()"])
def test_the_first_cell_to_read_it_fails(notebook, server, magic, reader):
    kill_while_idle(notebook, server, change(notebook))
    code = f"{magic}open('ran', 'w').close()\n{reader}"
    assert "older copy, run this cell again" in notebook.fails(code, "CannotMove").traceback
    assert not (notebook.folder / "ran").exists()
    assert notebook.run(code).result == notebook.run("int(w[0] + view[0])").result == "0"
    assert "`other`" in notebook.fails("other.sum()", "CannotMove").traceback


def test_the_error_says_how_to_get_the_save(notebook, server):
    pid = change(notebook)
    notebook.run("%kcoral_save")
    kill_while_idle(notebook, server, pid)
    said = notebook.fails("np.save('weights', w)", "CannotMove").traceback
    notebook.run(re.search(r"`(%kcoral_connect --attach \w+)`", said)[1])
    assert notebook.run("int(w[0]), int(other[0])").result == "(5, 1)"


def test_an_assignment_or_a_choice_ends_the_doubt(notebook, server):
    kill_while_idle(notebook, server, change(notebook))
    notebook.run("other = np.ones(2)")
    assert notebook.run("other.size").result == "2"
    change(notebook)
    notebook.run("%kcoral_restart --discard")
    assert notebook.run("first()").result == "0"


@pytest.mark.parametrize(
    ("before", "remote", "reader"),
    [
        ("w", "w += 5", "_[0]"),
        ("open('cfg.py', 'w').close(); import cfg; cfg.w = w; del w", "cfg.w += 5", "cfg.w[0]"),
        ("import threading; log = []", "threading.Timer(99, log.append, [1]).start()", "len(log)"),
    ],
)
def test_other_ways_to_a_lost_change(notebook, server, before, remote, reader):
    notebook.run(f"{SET_UP}\n{before}")
    pid = int(notebook.remote(f"{remote}; print(os.getpid())").stdout)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: "The worker" in notebook.run("intact;").notices)
    notebook.fails(reader, "CannotMove")
    assert notebook.run(f"int({reader})").result == "0"
