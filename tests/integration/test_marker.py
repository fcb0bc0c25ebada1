"""`# @kcoral`, with us and without."""

import re
import subprocess
import sys

import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager

from kcoral_jupyter.syntax import marker, split
from tests.support.notebook import BIN
from tests.support.paths import ROOT

MANUAL = (ROOT / "docs/editors.md").read_text()
CONNECT = re.search(r"```python\n(from importlib.*?)```", MANUAL, re.DOTALL)[1]


def transformed(cell):
    manager = TransformerManager()
    manager.cleanup_transforms.insert(1, marker.as_magic)
    return manager.transform_cell(cell)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("# @kcoral\n", ""),
        ("\n \n#@kcoral\n", ""),
        ("  #  @KCoral  \r\n", ""),
        ("# @kcoral\t-o a,b  # why \r\n", "-o a,b  # why"),
    ],
)
def test_spellings_of_the_marker(line, options):
    assert transformed(line + "x = 1") == transformed(f"%%kcoral {options}\nx = 1")
    assert split.magic_line(line + "x = 1") == options


@pytest.mark.parametrize(
    "comment",
    [
        *("## @kcoral", "# @ kcoral", "# @kcorral --time", "# @kcoral:", "# @kcoral--time"),
        *("# @kcoral: gpu", "# @kcoral(gpu)", "# @kcorral gpu", "# kcoral", "#KCoral --time"),
    ],
)
def test_a_misspelled_marker_is_a_near_miss(comment):
    assert marker.near_miss(f"{comment}\r\nx = 1").startswith(f"`{comment}` moves nothing")
    assert transformed(f"{comment}\nx = 1") == f"{comment}\nx = 1\n"


@pytest.mark.parametrize(
    "cell",
    [
        *("# %%kcoral", "# # @kcoral", "#@title Train", "# @coral", "# @kcoral_x"),
        *("# KCoral is fast", "# kcoral - a demo", "x\n# kcoral"),
        *("s = '''\n# @kcoral\n'''", "%%writefile a.py\n# @kcoral", "x\n# @kcoral marks a cell"),
    ],
)
def test_other_comments_are_left_alone(cell):
    assert transformed(cell + "\nx") == TransformerManager().transform_cell(cell + "\nx")
    assert not marker.near_miss(cell + "\nx")


def test_a_misplaced_marker_is_pointed_out(open_notebook):
    notebook = open_notebook()
    cell = notebook.run("# Train.\n# @kcoral\nimport os\nos.getpid()")
    assert cell.result == str(notebook.pid)
    assert "not on the first line, so this cell runs in the notebook" in cell.notices


def test_it_means_what_the_magic_does(server, open_notebook, kernel):
    notebook = open_notebook(server, kernel)
    pid = notebook.remote("import asyncio, os\nos.getpid()").result
    notebook.run("n, limit = 2, 30")
    assert notebook.run("\n#@KCoral --timeout {limit} \r\nos.getpid()\r\n").result == pid
    assert notebook.run("# @kcoral\nawait asyncio.sleep(0, n)").result == "2"
    timed = notebook.run("# @kcoral\n%%time\nm = n + 1\nos.getpid()")
    assert timed.result == pid and "Wall time" in timed.stdout
    assert "wall" in notebook.run("# @kcoral --time\nm").notices.lower()
    assert notebook.run("# @kcoral --both\nk = m + 1").status == "ok"
    assert notebook.run("k").result == "4"
    lines = [
        re.findall(
            r"line \d+|-> \d+.*", notebook.fails(f"{each}\nn\nn / 0", "ZeroDivisionError").traceback
        )
        for each in ("# @kcoral", "%%kcoral")
    ]
    assert lines[0] == lines[1] != []
    assert "--tiem" in notebook.fails("# @kcoral --tiem\nn = 5", "UsageError").traceback
    assert notebook.run("n").result == "2"


def test_it_is_a_comment_after_unloading(open_notebook):
    notebook = open_notebook()
    notebook.run("%unload_ext kcoral_jupyter")
    assert notebook.run("# @kcoral\nimport os\nos.getpid()").result == str(notebook.pid)


def write_notebook(path, *cells):
    cells = [nbformat.v4.new_code_cell(each) for each in cells]
    language = {"language_info": {"name": "python", "file_extension": ".py"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=language), path)


def test_ruff_checks_the_cell(tmp_path):
    write_notebook(path := tmp_path / "a.ipynb", CONNECT, "# @kcoral --time\nprint(misspelt)")
    command = [BIN / "ruff", "check", "--isolated", "--no-cache", "--select", "E,F", path]
    found = subprocess.run(command, capture_output=True, text=True).stdout
    assert "Undefined name `misspelt`" in found and "Found 1 error" in found


@pytest.mark.system
def test_the_exported_script_is_plain_python(tmp_path):
    write_notebook(path := tmp_path / "a.ipynb", CONNECT, "# @kcoral --time\nx = 6", "print(x * 7)")
    subprocess.run([BIN / "jupyter-nbconvert", "--to", "python", path], check=True)
    for flags in ([], ["-I", "-S"]):  # With us and IPython, and with neither.
        assert subprocess.check_output([sys.executable, *flags, tmp_path / "a.py"]) == b"42\n"


def test_the_manuals_connect_cell(server, open_notebook, stock):
    stock.run("import sys\nsys.modules['kcoral_jupyter'] = None")  # As if it were not installed.
    stock.run(CONNECT)
    where = "# @kcoral\nimport os\nos.getpid()"
    assert stock.run(where).result == str(stock.pid)
    ours = open_notebook(KCORAL_TOKEN=server.token)
    ours.run("%unload_ext kcoral_jupyter")
    ours.run(CONNECT.replace("ssh://gpubox", server.url))
    assert ours.run(where).result != str(ours.pid)


def test_the_manuals_connect_cell_in_the_proxy_kernel(server, open_notebook):
    notebook = open_notebook(None, "kcoral", KCORAL_TOKEN=server.token)
    cell = CONNECT.replace("ssh://gpubox", server.url)
    assert server.url in notebook.run(cell + "x = 1").notices
    assert notebook.run(cell + "x, shell is get_ipython()").result == "(1, True)"


@pytest.mark.parametrize(
    "cell",
    [
        CONNECT.replace('find_spec("kcoral_jupyter")', "wants_gpu"),
        CONNECT.replace('"ssh://gpubox"', "url"),
        CONNECT.replace("    from IPython", "    prepare()\n    from IPython"),
        "prepare()\n" + CONNECT,
        CONNECT + "(",
    ],
)
def test_a_connection_that_depends_on_code_is_left_to_the_worker(cell):
    assert split.split(cell) == [cell]
