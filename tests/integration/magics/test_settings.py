"""The state of the process follows the cells, also to a new or a restored worker."""

import pytest

from tests.support import scenarios
from tests.support.notebook import Notebook

SCENARIOS = scenarios.read("settings")


@pytest.fixture
def compare(tmp_path, cleanup, open_notebook):
    def run(steps, server, between, kernel="python3"):
        here = scenarios.prepare(steps, tmp_path / "stock")
        moved = open_notebook(server, kernel, folder=scenarios.prepare(steps, tmp_path / "moved"))
        moved.run("%kcoral_connect --name kept")
        scenarios.compare(steps, cleanup(Notebook(here)), moved, lambda: between(moved))

    return run


@pytest.mark.parametrize("steps", SCENARIOS)
@pytest.mark.system
def test_with_one_worker(steps, compare, start_server):
    compare(steps, start_server("--device", "cpu", sandboxed=True), lambda notebook: None)


@pytest.mark.system
@pytest.mark.parametrize("steps", SCENARIOS)
def test_with_a_new_worker_for_each_cell(steps, compare, start_server):
    server = start_server("--device", "cpu", sandboxed=True)
    compare(steps, server, lambda notebook: notebook.run("%kcoral_restart"))


@pytest.mark.system
@pytest.mark.parametrize("steps", SCENARIOS)
def test_with_a_save_between_any_two_cells(steps, compare, start_server):
    server = start_server("--device", "cpu", sandboxed=True)
    compare(steps, server, lambda notebook: server.save("kept"), "kcoral")


def test_what_was_set_before_the_extension_was_loaded(server, tmp_path, cleanup):
    notebook = cleanup(Notebook(tmp_path / "n", KCORAL_TOKEN=server.token, KCORAL_URL=server.url))
    notebook.run("import os, string\nstring.digits = '01'\nos.environ['EARLY'] = 'yes'")
    notebook.run("%load_ext kcoral_jupyter")
    assert notebook.remote("string.digits, os.getenv('early'.upper())").result == "('01', 'yes')"


def test_variables_that_describe_the_machine_stay(notebook):
    before = notebook.remote("import os\nos.getenv('HOME'), os.getenv('HF_HOME')").result
    notebook.run("os.environ.update(HOME='/laptop', HF_HOME='/laptop', CUDA_VISIBLE_DEVICES='7')")
    cell = notebook.remote("os.getenv('HOME'), os.getenv('HF_HOME')")
    assert cell.result == before and "`HF_HOME` describes a machine" in cell.notices
    assert notebook.remote("os.getenv('CUDA_VISIBLE_DEVICES') == '7'").result == "False"


def test_an_assignment_that_cannot_travel_is_named(notebook):
    notebook.run("import string, threading\nstring.guard = threading.Lock()")
    told = notebook.remote("string").notices
    assert "Each side keeps its own `string.guard`" in told and "--both" in told


def test_a_cell_that_reads_an_assignment_that_cannot_travel_fails(notebook):
    notebook.run(
        "import textwrap, threading\n"
        "def locked():\n    lock = threading.Lock()\n    return lambda text: lock and word\n"
        "word, textwrap.fill = 'mine', locked()"
    )
    for code in "textwrap.fill('a')", "from textwrap import fill":
        said = notebook.fails(notebook.magic + code, "CannotMove").traceback
        assert "`textwrap.fill`" in said and "thread lock" in said and "--both" in said
    assert notebook.remote("textwrap.dedent(' a')").result == "'a'"
    notebook.run("%%kcoral --both\ntextwrap.fill, own = locked(), locked()")
    notebook.run("word = 'ours'")
    assert notebook.remote("textwrap.fill('a'), own('a')").result == "('ours', 'ours')"


def test_a_magic_mock_stays_on_its_side_untouched(notebook):
    notebook.remote(
        "import string\nfrom unittest import mock\n"
        "fake = mock.patch('string.capwords', return_value='fake').start()"
    )
    assert "is a MagicMock" in notebook.fails("string.capwords('a')", "CannotMove").traceback
    assert "fake" in notebook.run("%kcoral_status").notices
    assert notebook.remote("mock.patch.stopall()\nfake.mock_calls").result == "[]"
    assert notebook.run("string.capwords('a')").result == "'A'"


def test_a_part_that_stays_behind_is_named_once_and_kept(notebook):
    notebook.run(
        "import threading\nclass Job:\n"
        "    def __init__(self): self.lock, self.done = threading.Lock(), 0\n"
        "    def __getstate__(self): return {'done': 0}\n"
        "jobs = {'first': Job()}; jobs['first'].done = 5; lock = jobs['first'].lock"
    )
    cell = notebook.remote("jobs['first'].done += 1")
    assert '`jobs["first"].lock` is a thread lock, so it stayed behind' in cell.notices
    assert notebook.run("jobs['first'].done, jobs['first'].lock is lock").result == "(6, True)"
    notebook.run("other = Job()")
    assert not notebook.remote("other.done").notices
