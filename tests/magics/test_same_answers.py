import pytest

from tests.support import scenarios

FILES = "basics", "one_namespace", "language", "libraries", "folder"


@pytest.mark.parametrize("steps", scenarios.read(*FILES))
def test_same_answers(steps, stock, sandboxed_server, open_notebook):
    scenarios.compare(steps, stock, open_notebook(sandboxed_server))
