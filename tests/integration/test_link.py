"""Several things at once on the link, and each of them given up at an awkward moment."""

import os
import signal

import psutil
import pytest

from tests.support.ports import ECHO, echoed, forward
from tests.support.server import eventually
from tests.support.slowlink import SlowLink


@pytest.fixture
def slowly(server, open_notebook, cleanup):
    link = cleanup(SlowLink(server.port, 0.0, 10e6))
    return link, open_notebook(server, url=link.url)


def test_output_and_a_peek_overtake_a_file_that_a_cell_has_written(slowly, gate):
    link, notebook = slowly
    size = 60 << 20
    write = f"with open('big.bin', 'wb') as file:\n    file.write(os.urandom({size}))\n"
    notebook.run(f"%%kcoral --background\nimport os\nstep = 7\n{write}{gate.code}")
    eventually(lambda: link.down > 2 << 20)
    assert notebook.run("%kcoral_peek step").result == "7"
    assert link.down < size
    gate.open()
    assert notebook.run("len(open('big.bin', 'rb').read())").result == str(size)


def test_a_cancelled_cell_still_delivers_its_last_checkpoint(slowly):
    _, notebook = slowly
    cell = notebook.run(
        "%%kcoral --background\nimport os, pathlib, time\n"
        "try:\n    print('begun'); time.sleep(600)\n"
        "finally:\n    pathlib.Path('last.pt').write_bytes(os.urandom(20 << 20))"
    )
    notebook.wait_until(lambda: "begun" in cell.stdout)
    notebook.run("%kcoral_cancel")
    assert (notebook.folder / "last.pt").stat().st_size == 20 << 20
    assert notebook.remote("1 + 1").result == "2"
    assert "Cancelled after" in cell.notices


@pytest.mark.system
def test_a_fetch_beside_a_background_cell_hears_of_the_workers_death(slowly, gate):
    link, notebook = slowly
    too_large_to_follow = "file.write(os.urandom(60 << 20)); file.truncate(260 << 20)"
    code = f"import os\nwith open('big.bin', 'wb') as file:\n    {too_large_to_follow}\nos.getpid()"
    pid = int(notebook.remote(code).result)
    notebook.run(f"%%kcoral --background\n{gate.code}__import__('no_such_' + 'module')")
    before = link.down
    cell = notebook.start("len(open('big.bin', 'rb').read())")
    eventually(lambda: link.down > before + (2 << 20))
    gate.open()
    eventually(lambda: link.down > before + (20 << 20))
    os.kill(pid, signal.SIGKILL)
    assert "was killed by SIGKILL" in notebook.finish(cell).traceback
    assert notebook.remote("1 + 1").result == "2"


@pytest.mark.system
def test_an_idle_notebook_goes_on_acknowledging_a_port(start_server, open_notebook):
    """The server keeps all that is not acknowledged."""
    server = start_server()
    notebook = open_notebook(server)
    here = forward(notebook, f"%kcoral_forward {notebook.remote(ECHO).result}")
    data = os.urandom(40 << 20)
    echoed(here, data)
    for _ in range(250):
        assert echoed(here, b"x") == b"xbye"
    before = psutil.Process(server.process.pid).memory_info().rss
    for _ in range(3):
        assert echoed(here, data) == data + b"bye"
    assert psutil.Process(server.process.pid).memory_info().rss < before + (60 << 20)


def test_a_finalizer_on_the_io_thread_does_not_wait_for_the_notebook(server, open_notebook):
    notebook = open_notebook(server)
    (notebook.folder / "far").mkdir()
    (notebook.folder / "far/f.x").write_text("here")
    here = forward(notebook, f"%kcoral_forward {notebook.remote(ECHO).result}")
    cell = notebook.start_remote(
        """
import gc, os, threading
name, ran = bytes.fromhex("6661722f662e78").decode(), threading.Event()
class Cycle:
    def __init__(self):
        self.me = self
    def __del__(self):
        if threading.current_thread().name == "kcoral link":
            os.path.exists(name)
            ran.set()
        else:
            Cycle()
gc.set_threshold(1, 1, 1)
Cycle()
print("begun")
ran.wait()
gc.set_threshold(700, 10, 10)
print("collected")
open(name).read()
""",
        "begun",
    )
    notebook.wait_until(lambda: echoed(here, b"x") and "collected" in cell.stdout)
    assert notebook.finish(cell).result == "'here'"


def test_a_peek_at_a_large_array(notebook):
    notebook.remote("import numpy as np\nc = np.asfortranarray(np.arange(2e5).reshape(400, 500))")
    assert notebook.run("copy = %kcoral_peek c\nfloat(copy[1, 2])").result == "502.0"
