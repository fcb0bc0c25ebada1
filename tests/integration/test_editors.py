"""Editors' hidden requests, in the shapes that VS Code, Spyder and JupyterLab's inspector give."""

import ast

import pytest

from kcoral_jupyter.syntax.editor_requests import Purpose, purpose
from tests.support.notebook import PATIENCE
from tests.support.slowlink import SlowLink

VALUES = """import numpy as np
big = np.random.default_rng(0).random(1_000_000)
other, table = big + 1, {'weights': big + 2}
outdated[:] = 7
small = 3"""
TYPES = """def _VSCODE_getVariable(names):
    import builtins as _VSCODE_builtins
    _VSCODE_builtins.print({name: type(globals()[name]).__name__ for name in names})
_VSCODE_rwho_ls = %who_ls
_VSCODE_getVariable(_VSCODE_rwho_ls)
del _VSCODE_getVariable, _VSCODE_rwho_ls"""
ON_A_THREAD = """def __jupyter_exec_background__():
    from threading import Thread
    output = display({{'text/plain': ''}}, raw=True, display_id=True)
    def answer():
        __import__('time').sleep(0.05)  # It reads after the request's own code has ended.
        {}
        output.update({{'text/plain': repr(found)}}, raw=True)
    Thread(target=answer, daemon=True).start()
__jupyter_exec_background__()
del __jupyter_exec_background__"""
DESCRIPTIONS = ON_A_THREAD.format("found = {n: repr(v)[:40] for n, v in globals().items()}")
INSPECTOR = """def _jupyterlab_variableinspector_dict_list():
    names = get_ipython().run_line_magic('who_ls', '')
    sizes = [eval(name).nbytes for name in names if type(eval(name)).__name__ == 'ndarray']
    return {name: str(eval(name))[:40] for name in names}
def _jupyterlab_variableinspector_deletevariable(name):
    exec('del ' + name, globals())"""

UNKNOWN_VIEW = """def _variables():
    import json, sys
    rows = {}
    for name, value in list(globals().items()):
        if not name.startswith('_') and sys.getsizeof(value):
            rows[name] = type(value).__name__
    return json.dumps(rows)
print(_variables())
del _variables"""


@pytest.fixture
def linked(server, open_notebook, cleanup):
    """A notebook whose worker has 32 MB of values. `fetched()` is what has come since, in MB."""
    link = cleanup(SlowLink(server.port))
    notebook = open_notebook(server, url=link.url)
    notebook.run("import numpy as np\noutdated = np.zeros(1_000_000)")
    notebook.remote(VALUES)
    before = link.down
    notebook.fetched = lambda: (link.down - before) // 1_000_000
    return notebook


def hidden(notebook, code, **options):
    cell = notebook.attempt(code, store_history=False, **options)
    assert cell.status == "ok", cell
    return cell


def from_thread(notebook, code):
    cell = hidden(notebook, code)
    notebook.wait_until(lambda: any(each["text/plain"] for each in cell.shown))
    return ast.literal_eval(cell.result)


def completions(notebook, text):
    call = f"found = get_ipython().kernel.do_complete({text!r}, {len(text)})['matches']"
    return " ".join(from_thread(notebook, ON_A_THREAD.format(call)))


def test_views_say_where_values_are_and_fetch_nothing(linked):
    hidden(linked, INSPECTOR)
    generic = "print({k: type(v).__name__ for k, v in globals().items() if not k.startswith('_')})"
    for view in (
        ast.literal_eval(hidden(linked, TYPES).stdout),
        ast.literal_eval(hidden(linked, TYPES, silent=True).stdout),
        ast.literal_eval(hidden(linked, generic).stdout),
        ast.literal_eval(hidden(linked, "_jupyterlab_variableinspector_dict_list()").result),
        ast.literal_eval(hidden(linked, UNKNOWN_VIEW).stdout),
        from_thread(linked, DESCRIPTIONS),
    ):
        assert view["big"] == view["outdated"] == "ndarray on the worker"
        assert view["table"] == "dict on the worker" and view["small"] in ("int", "3")
    assert "ndarray on the worker" in hidden(linked, "%whos").stdout
    assert linked.fetched() == 0
    assert linked.remote("int(outdated[0]), big.size").result == "(7, 1000000)"
    assert linked.run("int(outdated.sum()), type(big).__name__").result == "(7000000, 'ndarray')"


def test_completion_asks_the_worker_and_fetches_nothing(linked):
    assert "shape" in completions(linked, "total = other.sum() + big[0]\nbig.sh")
    assert "weights" in completions(linked, "table['we")
    assert "shape" in completions(linked, "# @kcoral --time\noutdated.sh")
    assert linked.fetched() == 0


def test_opening_or_deleting_one_value_moves_no_other(linked):
    viewer = (
        "def _VSCODE_getDataFrame(rows):\n    import builtins\n    builtins.print(rows.sum())\n"
    )
    cell = hidden(linked, viewer + "_VSCODE_getDataFrame(outdated)")
    assert (cell.stdout, cell.notices) == ("7000000.0\n", "")  # It reads only the first output.
    hidden(linked, INSPECTOR)
    hidden(linked, "_jupyterlab_variableinspector_deletevariable('big')")
    assert linked.remote("'big' in dir()").result == "False"
    assert linked.fetched() < 9


@pytest.mark.parametrize(
    "code",
    [
        "print(outdated.sum())  # _VSCODE_getVariable",
        "print(globals()['outdated'].sum(), end='__jupyter_exec_background__'[:0] + '\\n')",
        "print(*[v.sum() for k, v in globals().items() if k == 'outdated' and type(v)])",
        "def do_complete(): print(outdated.sum())\ndo_complete()",
        "[print(f'{outdated.sum()}') for k in globals().copy() if type(k) and k in ['small']]",
    ],
)
def test_a_programs_code_gets_true_values_without_history(linked, code):
    assert hidden(linked, code).stdout == "7000000.0\n"


@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        ("[type(x).__name__ for x in items]", None),
        ("[type(globals()[name]) for name in ['big']]", None),
        ("[str(v) for k, v in globals().items() if k == 'big' and type(v)]", None),
        ("kinds = {k: type(v) for k, v in globals().items()}", None),
        ("sum(v.nbytes for v in globals().values() if type(v) is not int)", None),
        ("print([type(v) for v in globals().values()]); del big", None),
        ("%who_ls ndarray", None),
        ("%%kcoral\nprint([type(v) for v in globals().values()])", None),
        ("# @kcoral\nprint([type(v) for v in globals().values()])", None),
        (UNKNOWN_VIEW, Purpose.OVERVIEW),
        ("%who_ls", Purpose.OVERVIEW),
        ("_rwho_ls = %who_ls\nprint(_rwho_ls)", Purpose.OVERVIEW),
        ("import pydev_jupyter_vars", Purpose.OVERVIEW),
        (INSPECTOR, Purpose.OVERVIEW),
        ("print(_VSCODE_DataFrameImport._VSCODE_getDataFrameInfo(df))", Purpose.ONE_VALUE),
        ("get_ipython().kernel.do_inspect('%time x\\n!ls', 1)", Purpose.COMPLETION),
    ],
)
def test_purposes(code, wanted):
    assert purpose({"code": code, "store_history": False}) is wanted
    assert purpose({"code": code, "store_history": True}) is None


def test_user_expressions_get_true_values(linked):
    asked = {"total": "int(outdated.sum())", "size": " big.size", "bad": "1 +"}
    found = hidden(linked, "", silent=True, user_expressions=asked).reply["user_expressions"]
    assert found["total"]["data"]["text/plain"] == "7000000"
    assert found["size"]["data"]["text/plain"] == "1000000"
    assert found["bad"]["status"] == "error"


def test_a_thread_of_the_users_never_meets_a_stand_in(linked):
    linked.run(
        "import threading\ngo, seen = threading.Event(), []\n"
        "def watch(): go.wait(); seen.append(type(outdated).__name__)\n"
        "watcher = threading.Thread(target=watch); watcher.start()"
    )
    linked.remote("outdated[:] = 8")
    hidden(linked, "_VSCODE_view = go.set(), watcher.join()")
    assert linked.run("seen").result == "['ndarray']"


CACHING = """class Report:
    kept = None
    def __repr__(self):
        if self.kept is None:
            self.kept, self.text = big, f'{big}'[:2]
        return self.text"""


def test_a_view_runs_no_code_that_would_meet_a_stand_in(linked):
    linked.run(CACHING)
    linked.run("reports, plain = [], [1]\nreport = Report.__new__(Report)\nreports.append(report)")
    linked.remote("big[:] = 1")
    view = from_thread(linked, DESCRIPTIONS)
    assert (view["report"], view["plain"]) == ("Report using the worker's values", "[1]")
    assert linked.run("repr(report), int(report.kept.sum())").result == "('[1', 1000000)"


def test_a_stand_in_that_was_kept_cannot_be_used(linked):
    hidden(linked, "_VSCODE_view = 1\nkept = [big]")
    for use in ("print(kept[0])", "kept[0] == 0", "1 if kept[0] else 0", "f'{kept}'"):
        assert "has kept it" in linked.fails(use, "TypeError").traceback
    assert from_thread(linked, DESCRIPTIONS)["kept"] == "[ndarray on the worker]"


def test_nothing_waits_for_a_background_cell(server, open_notebook, kernel, gate):
    notebook = open_notebook(server, kernel)
    notebook.run("losses, rate = [1], 0.1\nalias = {'losses': losses}")
    notebook.start(f"# @kcoral --background\nlosses.append(rate)\n{gate.code}1 / 0")
    view = notebook.attempt(TYPES, store_history=False)
    if kernel == "kcoral":
        assert view.status == "aborted"
    else:
        types = ast.literal_eval(view.stdout)
        assert (types["losses"], types["rate"]) == ("list on the worker", "float")
        assert types["alias"] == "dict on the worker"
        assert "append" in completions(notebook, "losses.app")
        reply = notebook.client.inspect("losses", reply=True, timeout=PATIENCE)["content"]
        assert reply["data"]["text/plain"].startswith("losses: list on the worker")
    gate.open()
    notebook.wait_until(lambda: any("Failed" in each.notices for each in notebook.cells.values()))
    notebook.attempt(TYPES, store_history=False)
    notebook.fails("losses", "ZeroDivisionError")  # The view has not used the error up.
    assert notebook.run("losses").result == "[1, 0.1]"


def test_the_proxy_kernel_answers_from_the_worker(server, open_notebook):
    notebook = open_notebook(server, "kcoral")
    notebook.run("import numpy\nbig = numpy.ones(3)")
    assert ast.literal_eval(hidden(notebook, TYPES).stdout)["big"] == "ndarray"
    assert "shape" in completions(notebook, "big.sh")
    notebook.client.execute("_VSCODE_missing", store_history=False)  # It aborts no cell.
    assert notebook.run("1").reply["execution_count"] == 3


def test_spyders_view(server, open_notebook):
    notebook = open_notebook(server)
    notebook.run("%unload_ext kcoral_jupyter")
    notebook.run(
        "type(get_ipython())._get_current_namespace = lambda self: dict(self.user_ns)\n"
        "%load_ext kcoral_jupyter"
    )
    notebook.remote("import numpy\nbig, small = numpy.ones(1_000_000), 3")
    view = "get_ipython()._get_current_namespace()"
    cell = notebook.run(f"[{view}[name] for name in ('big', 'small')]")
    assert cell.result == "[ndarray on the worker, 3]"
