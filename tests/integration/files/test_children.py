"""A process that a remote cell starts has the project's modules and files."""

import pytest

LOAD = "def load(n):\n    return open('da' + 'ta/%d' % n + '.t' + 'xt').read()\n"


@pytest.fixture
def notebook(server, open_notebook):
    notebook = open_notebook(KCORAL_TOKEN=server.token, KCORAL_URL=server.url)
    files = {
        "pyproject.toml": "",
        ".gitignore": "data/\ngenerated.py",
        "rows.py": LOAD,
        "src/inner/__init__.py": "WHERE = 'src'",
        "scripts/generated.py": "WHERE = 'ignored'",
        "scripts/train.py": "import os, inner\n"
        "print(inner.WHERE, __import__('gener' + 'ated').WHERE, len(os.listdir('da' + 'ta')))",
    }
    for path, text in (files | {f"data/{n}.txt": f"row {n}" for n in range(3)}).items():
        (notebook.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (notebook.folder / path).write_text(text)
    return notebook


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_a_pool(method, notebook):
    cell = notebook.remote(
        "import multiprocessing, rows\n"
        f"with multiprocessing.get_context({method!r}).Pool(2) as pool:\n"
        "    print(pool.map(rows.load, range(3)))"
    )
    assert cell.stdout == "['row 0', 'row 1', 'row 2']\n"


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_module_that_only_the_child_imports(method, notebook):
    (notebook.folder / "generated.py").write_text("WHERE = 'ignored'")
    (notebook.folder / "rows.py").write_text("def load(end): return __import__('gen' + end).WHERE")
    cell = notebook.remote(
        "import multiprocessing, rows\n"
        f"with multiprocessing.get_context({method!r}).Pool(1) as pool:\n"
        "    print(pool.map(rows.load, ['erated']))"
    )
    assert cell.stdout == "['ignored']\n"


def test_a_script(notebook):
    notebook.run("import os, sys\nsys.path.append(os.path.abspath('src'))")  # As `pip install -e`.
    said = notebook.remote("!python scripts/train.py").stdout
    assert said.split() == ["src", "ignored", "3"], said


def test_the_users_own_sitecustomize_still_runs(notebook):
    (notebook.folder / "src/sitecustomize.py").write_text("print('customised')")
    command = "!ls src/sitecustomize.py >/dev/null; PYTHONPATH=$PYTHONPATH:src python -c 'pass'"
    assert notebook.remote(command).stdout.strip() == "customised"
