"""Other packages add codecs and settings, and an object of theirs never arrives as another."""

import pytest

LIBRARY = """
import threading
level = 0
current = None

class Locked:
    def __init__(self, size):
        self.size, self.lock = size, threading.Lock()

class Vanishing:
    def __reduce__(self):
        return type(None), ()

class Current:
    pass
"""
PLUGIN = """
def reduce(locked): return type(locked), (locked.size,)
def read(module): return {"level": module.level}
def write(module, values): module.level = values["level"]
"""
ENTRY_POINTS = """
[kcoral_jupyter.codecs]
gadgets.Locked = gadgets_kcoral:reduce
[kcoral_jupyter.settings]
gadgets = gadgets_kcoral
"""


@pytest.fixture
def notebook(tmp_path, start_server, open_notebook):
    (about := tmp_path / "site-packages/gadgets-1.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Name: gadgets\nVersion: 1\n")
    (about / "entry_points.txt").write_text(ENTRY_POINTS)
    about.with_name("gadgets.py").write_text(LIBRARY)
    about.with_name("gadgets_kcoral.py").write_text(PLUGIN)
    path = str(about.parent)
    return open_notebook(start_server(PYTHONPATH=path), PYTHONPATH=path)


def test_a_package_adds_a_codec_and_a_setting(notebook):
    assert notebook.remote("import sys\n'gadgets_kcoral' in sys.modules").result == "False"
    notebook.run("import gadgets\nlocked = gadgets.Locked(3)\nsetattr(gadgets, 'level', 2)")
    assert notebook.remote("locked.size += gadgets.level\nlocked.size").result == "5"
    assert notebook.run("locked.size").result == "5"


def test_no_object_arrives_as_another(notebook):
    notebook.run(
        "import gadgets\none, held = gadgets.Vanishing(), [gadgets.Vanishing()]\n"
        "vars(gadgets)['current'] = current = gadgets.Current()"
    )
    for name in ("one", "held", "current"):
        assert f"`{name}`" in notebook.fails(f"%%kcoral\n{name}", "CannotMove").traceback
