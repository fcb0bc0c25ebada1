"""The worker has the notebook's variables, time zone and encoding, and each process its own."""

import pytest

from tests.support import scenarios
from tests.support.notebook import Notebook


def reading(name):
    """Code that reads a variable without naming it."""
    return f"import os\nos.environ.get({name.lower()!r}.upper())"


@pytest.mark.parametrize("steps", scenarios.read("environment"))
def test_same_answers(steps, stock, notebook):
    scenarios.compare(steps, stock, notebook)


def test_a_variable_goes_although_the_shell_had_that_value(start_server, open_notebook):
    notebook = open_notebook(start_server(THERE="1"), HERE="1", UNUSED="1")
    notebook.run("import os\nos.environ.update({'here'.upper(): '1'})")
    assert notebook.remote(reading("HERE")).result == "'1'"
    assert not notebook.remote(reading("UNUSED")).shown
    notebook.remote("os.environ['there'.upper()] = '1'")
    assert notebook.run(reading("THERE")).result == "'1'"


def test_a_variable_goes_that_was_set_before_the_extension_was_loaded(server, tmp_path, cleanup):
    variables = {"KCORAL_TOKEN": server.token, "KCORAL_URL": server.url, "EARLY": "1"}
    notebook = cleanup(Notebook(tmp_path / "notebook", **variables))
    notebook.run("%env EARLY=1")
    notebook.run("%load_ext kcoral_jupyter")
    assert notebook.remote(reading("EARLY")).result == "'1'"


def test_a_librarys_variable_for_its_process_stays(server, open_notebook, tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    (library / "helper.py").write_text("import os\nos.environ.update(_PORT='1', WANDB_SERVICE='2')")
    notebook = open_notebook(server, PYTHONPATH=str(library))
    notebook.run("import helper")
    assert not notebook.remote(reading("_PORT")).shown
    assert not notebook.remote(reading("WANDB_SERVICE")).shown


def test_a_trackers_variable_goes_from_the_shell(server, open_notebook, kernel, tmp_path):
    folder = tmp_path / "project"
    notebook = open_notebook(server, kernel, folder=folder, MLFLOW_TRACKING_URI=f"{folder}/runs")
    assert (
        notebook.remote(reading("MLFLOW_TRACKING_URI") + "== os.path.abspath('runs')").result
        == "True"
    )


@pytest.mark.parametrize("zone", ["IST-5:30", None])
def test_the_worker_has_the_notebooks_zone(
    zone, start_server, open_notebook, kernel, tmp_path, cleanup
):
    variables = {"TZ": zone} if zone else {}
    notebook = open_notebook(start_server(TZ="EST5"), kernel, **variables)
    code = (
        "import os, time\ntime.ctime(0), time.mktime(time.gmtime(0)), os.environ.get('tz'.upper())"
    )
    right = cleanup(Notebook(tmp_path / "stock", **variables)).run(code).result
    assert notebook.remote(code).result == right


def test_text_files_have_the_notebooks_encoding(server, open_notebook, kernel):
    notebook = open_notebook(server, kernel, LC_ALL="C", PYTHONUTF8="0", folder=None)
    code = "import pathlib\nopen('a', 'w').encoding, pathlib.Path('a').open().encoding"
    assert notebook.remote(code).result == "('ANSI_X3.4-1968', 'ANSI_X3.4-1968')"
    assert notebook.remote("open('a', encoding='latin-1').encoding").result == "'latin-1'"
