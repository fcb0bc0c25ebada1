import pytest

from tests.support import scenarios

QUICK = scenarios.read("basics")
FILES = "one_namespace", "folder", "language", "libraries", "objects", "library_objects"
SLOW = scenarios.read(*FILES, "workflows", marks=pytest.mark.system)


@pytest.mark.parametrize("steps", QUICK + SLOW)
def test_same_answers(steps, stock, sandboxed_server, open_notebook):
    scenarios.compare(steps, stock, open_notebook(sandboxed_server))


@pytest.mark.system
@pytest.mark.parametrize("steps", scenarios.read("objects", "library_objects"))
def test_objects_survive_a_save_between_any_two_cells(steps, stock, start_server, open_notebook):
    notebook = open_notebook(server := start_server("--device", "cpu"), "kcoral")
    notebook.run("%kcoral_connect --name kept")
    scenarios.compare(steps, stock, notebook, lambda: server.save("kept"))
