"""After a fault at any step of an exchange, the answers are plain Python's or the user is told.

A cell runs once or not at all, and the right answers are those of the cells that ran.
"""

import contextlib
import itertools
import random
import re

import numpy as np
import pytest

from kcoral_jupyter.errors import ConnectError, WorkerDied
from kcoral_jupyter.link import streams
from kcoral_jupyter.link.environment import Environment
from tests.support import in_memory

NAMES = "A", "B", "log", "n"
START = "A = np.zeros(280_000); B = np.ones(280_000); log = []; n = 0"
STATEMENTS = [
    "A += {k}", "B *= {k}", "A = B + {k}", "B = np.full(280_000, {k}.)", "A[{k}] = n", "B = A",
    "log.append(float(A.sum()))", "log.append(float(B.sum()))", "n += {k}", "log = log + [n]",
]  # fmt: skip
# The acknowledgement of the fetch is in the upload that follows it.
FETCH_THEN_UPLOAD = [
    ("remote", START),
    ("local", "log.append(float(A.sum()))"),
    ("local", "B = np.full(280_000, 3.)"),
    ("remote", "n = float(B.sum())"),
    ("remote", "A += 1"),
]


def random_program(seed):
    rng = random.Random(seed)
    codes = [rng.choice(STATEMENTS).format(k=k) for k in range(2, 8)]
    return [(rng.choice(["local", "remote"]), code) for code in [START, *codes]]


MORE = [pytest.param(random_program(seed), marks=pytest.mark.system) for seed in (0, 1, 2)]
each_program = pytest.mark.parametrize("program", [FETCH_THEN_UPLOAD, *MORE])


@pytest.fixture(scope="module")
def shells():
    return in_memory.new_shell(), in_memory.new_shell()


@pytest.fixture
def at_every_step(shells, tmp_path, monkeypatch):
    """Yields a new notebook for each step of a run, to which `fault` happens at that step."""
    monkeypatch.chdir(tmp_path)  # Or every test module would be synced, as one of the user's.
    monkeypatch.setattr(streams, "WINDOW", streams.CHUNK)  # So that senders wait for credit.
    monkeypatch.setattr(Environment, "here", lambda: in_memory.HERE)

    def notebooks(fault):
        for chosen in itertools.count(1):

            def before_step(step, chosen=chosen):
                if step == chosen:
                    fault(notebook)  # noqa: B023

            notebook = in_memory.Notebook(shells, tmp_path, before_step)
            with contextlib.closing(notebook):
                notebook.namespace["np"] = np
                yield notebook
            if notebook.link.steps < chosen:
                assert chosen > 20
                return

    return notebooks


def summary(namespace, names=NAMES):
    return {name: (np.sum(namespace[name]), np.size(namespace[name])) for name in names}


def plain(codes, names=NAMES):
    namespace = {"np": np}
    for code in codes:
        exec(code, namespace)
    return summary(namespace, names)


def run_through(notebook, program, after_interrupt=lambda: None):
    for where, code in program:
        before = len(notebook.ran)
        try:
            getattr(notebook, where)(code)
            assert notebook.ran[before:] == [code]
        except KeyboardInterrupt:
            after_interrupt()
            notebook.remote("pass")  # By now the cell has run, or never will.
            assert notebook.ran[before:].count(code) <= 1
            if START not in notebook.ran:
                notebook.remote(START)


def check_both_sides(notebook):
    notebook.link.stop_faults()
    notebook.remote("A, B, log, n")
    notebook.local("A, B, log, n")
    right = plain(notebook.ran)
    assert summary(notebook.namespace) == right
    assert summary(notebook.link.worker.service.sync.shell.user_ns) == right


@each_program
def test_an_interrupt(at_every_step, program):
    for notebook in at_every_step(in_memory.Notebook.interrupt):
        run_through(notebook, program)
        check_both_sides(notebook)


@each_program
def test_a_cut_link_and_a_user_who_gives_up_waiting(at_every_step, program):
    def cut(notebook):
        notebook.link.silence = 10

    def work_alone_and_then_reconnect():
        for name in NAMES:
            with contextlib.suppress(ConnectError, NameError, KeyboardInterrupt):
                if name in notebook.namespace and not notebook.sync.absent_and_outdated()[1]:
                    notebook.local(name)
                    assert summary(notebook.namespace, [name]) == plain(notebook.ran, [name])
        notebook.link.silence = 0

    for notebook in at_every_step(cut):
        run_through(notebook, program, work_alone_and_then_reconnect)
        check_both_sides(notebook)


@each_program
def test_a_killed_worker(at_every_step, program):
    for notebook in at_every_step(lambda notebook: notebook.link.kill()):
        try:
            for where, code in program:
                known = list(notebook.ran)
                getattr(notebook, where)(code)
        except WorkerDied as error:
            told = re.findall(r"`(\w+)`", str(error))
            rest = [name for name in NAMES if name in notebook.namespace and name not in told]
            outcomes = [plain(ran, rest * (START in ran)) for ran in (known, notebook.ran)]
            assert summary(notebook.namespace, rest) in outcomes, error
            notebook.remote(START)
            check_both_sides(notebook)
