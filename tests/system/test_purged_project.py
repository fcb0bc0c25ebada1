"""`notebooks/project` trains on, over tcp and ssh, while the server's copy is wiped and damaged."""

import shutil

import nbformat
import pytest

from tests.support.files import contents
from tests.support.notebook import BIN
from tests.support.paths import ROOT
from tests.support.sshd import Host

PROJECT = ROOT / "notebooks/project"


@pytest.fixture(params=["tcp", "ssh"])
def far_end(request, start_server, tmp_path):
    """A server's home, and the variables with which a notebook reaches it."""
    if request.param == "tcp":
        server = start_server("--device", "cpu", sandboxed=True)
        yield server.home, {"KCORAL_URL": server.url, "KCORAL_TOKEN": server.token}
        return
    home = tmp_path / "far"
    with Host(tmp_path, KCORAL_HOME=home, PATH=f"{BIN}:/usr/bin:/bin").running() as host:
        yield home, host.env | {"KCORAL_URL": "ssh://GpuBox"}


def test_the_laptops_files_stay_whole(far_end, open_notebook, tmp_path):
    home, env = far_end
    root = shutil.copytree(PROJECT, tmp_path / "p", ignore=lambda *_: ["runs"])
    originals = contents(root)
    cells = nbformat.read(root / "notebooks/train.ipynb", 4).cells
    connect, set_up, train, plot = (each.source for each in cells if each.cell_type == "code")
    notebook = open_notebook(folder=root / "notebooks", **env)
    notebook.run(connect)
    notebook.run(set_up)

    def wipe():
        shutil.rmtree(home / "projects", ignore_errors=True)

    def damage():
        for pattern in ("*.py", "*.csv", "*.pt"):
            for file in (home / "projects").rglob(pattern):
                file.write_text("junk")

    def purge_data():
        for folder in list((home / "projects").rglob("data")):
            shutil.rmtree(folder)

    epochs = 0
    for harm in (list, wipe, damage, purge_data):
        harm()
        assert f"Starting from epoch {epochs}\n" in notebook.run(train).stdout
        epochs += 40
    for harm in (purge_data, wipe):
        cell = notebook.start(train.replace("epochs=40", "epochs=10**9"))
        notebook.wait_until(lambda cell=cell: "Starting" in cell.stdout)
        harm()
        notebook.interrupt()
        notebook.finish(cell)
        assert originals.items() <= contents(root).items()
        assert f"Starting from epoch {epochs}\n" in notebook.run(train).stdout
        epochs += 40
    assert "['last.pt', 'loss.csv']" in str(notebook.run(plot).shown)
    assert originals.items() <= contents(root).items()
