"""Shift+Tab in a notebook with the magics."""

import os
import re
import signal

import pytest

from tests.support.notebook import PATIENCE
from tests.support.slowlink import SlowLink

MODEL = '''import numpy as np
class Model:
    def fit(self, epochs=3):
        """Train the model."""
        return "in the source"
model = Model()
model.weights = np.random.default_rng(0).random(1_000_000)'''


def inspected(notebook, code, detail_level=0):
    """The help for the end of `code`, without colours, or None if there is none."""
    reply = notebook.client.inspect(code, detail_level=detail_level, reply=True, timeout=PATIENCE)
    content = reply["content"]
    assert content["status"] == "ok"
    return re.sub(r"\x1b\[[\d;]*m", "", content["data"]["text/plain"]) if content["found"] else None


def test_what_only_the_worker_has_is_described_and_stays_there(server, open_notebook, cleanup):
    link = cleanup(SlowLink(server.port))
    notebook = open_notebook(server, url=link.url)
    notebook.remote(MODEL)
    before = link.down
    for code in ("model.fit", "model.fit(", "%%kcoral\nloss = model.fit(2, "):
        text = inspected(notebook, code)
        assert "model.fit(epochs=3)" in text and "Train the model." in text
    assert "in the source" not in inspected(notebook, "model.fit")
    assert "in the source" in inspected(notebook, "model.fit", detail_level=1)
    assert re.search(r"Length: +1000000", inspected(notebook, "model.weights"))
    assert "evenly spaced" in inspected(notebook, "np.linspace(")
    assert inspected(notebook, "model.missing") is None
    assert link.down - before < 200_000
    assert "worker" in notebook.run("%kcoral_status").notices.partition("model")[2]


def test_the_side_with_the_newer_value_answers(notebook):
    notebook.run("import types\nsize = 'old'\nbox = types.SimpleNamespace(items=[1], gone=1)")
    notebook.remote(
        "import numpy as np\nsize = np.ones(500_000)\n"
        "box.items += [2, 3]\nbox.more = size\ndel box.gone"
    )
    assert re.search(r"Length: +500000", inspected(notebook, "size"))
    assert "[1, 2, 3]" in inspected(notebook, "box.items")
    assert inspected(notebook, "box.gone") is None
    notebook.run("size = 'newest'\nonly_here = 'local'")
    assert "newest" in inspected(notebook, "size")
    assert "local" in inspected(notebook, "only_here")
    notebook.run("del size")
    assert inspected(notebook, "size") is None
    assert "number of items" in inspected(notebook, "len(")
    assert inspected(notebook, "") is None


@pytest.mark.system
def test_no_outdated_copy_is_shown_if_the_worker_does_not_answer(notebook):
    notebook.run("import numpy\nvalues = numpy.zeros(500_000)\nbox = [values]")
    cell = notebook.remote("import os\nvalues[:] = 7 * len(box)\nos.getpid()")
    assert "7. 7. 7." in inspected(notebook, "values")
    assert "7., 7., 7." in inspected(notebook, "box")
    os.kill(int(cell.result), signal.SIGSTOP)
    try:
        assert inspected(notebook, "values").startswith("values: ndarray on the worker")
    finally:
        os.kill(int(cell.result), signal.SIGCONT)
    assert notebook.run("int(values[0])").result == "7"


def test_a_name_that_was_lost_with_the_worker_is_not_found(notebook):
    notebook.remote("import numpy\nlarge = numpy.ones(500_000)")
    notebook.fails(notebook.magic + "import os; os._exit(1)", "WorkerDied")
    assert inspected(notebook, "large") is None


def test_unloading_restores_the_kernels_own_inspection(notebook):
    notebook.run("%unload_ext kcoral_jupyter")
    owner = notebook.run("type(get_ipython().kernel.do_inspect.__self__).__name__")
    assert owner.result == "'IPythonKernel'"
    assert "number of items" in inspected(notebook, "len(")
