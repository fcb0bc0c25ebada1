import pytest

from tests.support import scenarios


@pytest.mark.parametrize("steps", scenarios.read("basics", "one_namespace"))
def test_same_answers(steps, stock, notebook):
    scenarios.compare(steps, stock, notebook)
