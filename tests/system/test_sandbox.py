import functools
import os
import platform
import socket
import zipfile
from pathlib import Path

import pytest

from tests.support.notebook import BIN
from tests.support.programs import require

TRY = """
import os, socket
def can(act, *args):
    try:
        act(*args)
    except OSError:
        return False
    return True
def can_read(path): return can(open, path) and bool(open(path, 'rb').read(1))
def can_write(path): return can(open, path, 'w')
def can_connect(path): return can(socket.socket(socket.AF_UNIX).connect, path)
"""


@pytest.fixture
def start_server(start_server):
    require("bwrap")
    return functools.partial(start_server, sandboxed=True)


def test_what_a_worker_sees(tmp_path, start_server, open_notebook, cleanup):
    home, data = tmp_path / "home", tmp_path / "dätä sets"
    for folder in (home, data):
        folder.mkdir()
        (folder / "file").write_text("content")
    listener = cleanup(socket.socket(socket.AF_UNIX))
    listener.bind(abstract := f"\0kcoral-test-{os.getpid()}")
    listener.listen()
    server = start_server(
        *("--sandbox-path", data, "--sandbox-env", "SHARED_KEY"),
        HOME=str(home),
        DATABASE="secret",
        TORCH_TOKEN="secret",
        PIP_INDEX_URL="https://me:secret@localhost",
        SHARED_KEY="meant",
    )
    assert "Sandbox: bubblewrap" in server.console
    notebook = open_notebook(server)
    other = open_notebook(server, KCORAL_TOKEN=server.new_token("other"))
    theirs = other.remote(
        "import os\nfor d in '.', '/tmp', '/dev/shm', os.environ['HOME']:\n"
        "    open(d + '/theirs', 'w').write('x'); print(os.path.abspath(d + '/theirs'))\n"
        "print(f'/proc/{os.getpid()}/cwd/theirs')"
    ).stdout.splitlines()
    pid, key = server.process.pid, server.home / "server/key.json"
    notebook.remote(TRY)
    checks = {f"can_read({str(path)!r})": False for path in (*theirs, home / "file", key)} | {
        f"can_read('/proc/{pid}/root{key}')": False,
        f"can_read('/proc/{pid}/environ')": False,
        f"can_read({str(data / 'file')!r})": True,
        f"can_write({str(data / 'file')!r})": False,
        f"can_write({str(BIN / 'new')!r})": False,
        "can_write('/usr/new')": False,
        "can_read('/etc/shadow')": False,
        "all(map(can_write, ['a', '/tmp/a', '/dev/shm/a', os.path.expanduser('~/a')]))": True,
        "'secret' in open('/proc/self/environ').read() + str(os.environ)": False,
        "os.environ['SHARED_KEY'] == 'meant'": True,
        f"can(socket.create_connection, ('127.0.0.1', {server.port}))": True,
    }
    if tuple(map(int, platform.release().split(".")[:2])) >= (6, 12) and has_landlock():
        checks |= {f"can(os.kill, {pid}, 0)": False, f"can_connect({abstract!r})": False}
    found = {check: notebook.remote(check).result == "True" for check in checks}
    assert found == checks


def test_a_worker_cannot_upset_the_server(start_server, open_notebook):
    server = start_server("--num-workers", "1")
    notebook = open_notebook(server)
    notebook.remote(
        TRY + "os.symlink('x' * 300, '../values')\nfor fd in range(3, 99): can(os.ftruncate, fd, 0)"
    )
    notebook.run("blob = __import__('os').urandom(500_000)")
    assert notebook.remote("len(blob)").result == "500000"
    notebook.run("%kcoral_disconnect")
    assert open_notebook(server).remote("1").result == "1"


def has_landlock():
    return "landlock_restrict_self" in Path("/proc/kallsyms").read_text()


def test_the_servers_home_stays_hidden_inside_a_folder_that_is_shown(
    tmp_path, start_server, open_notebook
):
    server = start_server("--sandbox-path", tmp_path)
    listing = open_notebook(server).remote(
        f"import os\nos.path.exists({str(server.home / 'server')!r})"
    )
    assert listing.result == "False"


def test_pip_installs_for_one_user_and_for_good(start_server, open_notebook):
    server = start_server()
    notebook = open_notebook(server)
    with zipfile.ZipFile(notebook.folder / "mine-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("mine.py", "answer = 42")
        wheel.writestr(
            "mine-1.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: mine\nVersion: 1\nRequires-Dist: numpy",
        )
        wheel.writestr("mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("mine-1.dist-info/RECORD", "")
    notebook.remote("%pip install --no-index mine-1-py3-none-any.whl")
    assert notebook.remote("import mine\nmine.answer").result == "42"
    assert "mine==1" in open_notebook(server).remote("!pip list --format freeze").stdout
    other = open_notebook(server, KCORAL_TOKEN=server.new_token("other"))
    other.fails("%%kcoral\nimport mine", "ModuleNotFoundError")
