"""Windows' Python as the notebook, and a Linux server over tcp://. `test_windows.py` runs this."""

import base64
import contextlib
import io
import json
import signal
import socket
import zipfile

import pytest

from tests.support.notebook import PATIENCE, Notebook
from tests.support.server import closed_port, eventually
from tests.system.windows.laptop import Laptop, on_windows

COMMAND = "-c", "from kcoral_jupyter.cli import main; raise SystemExit(main())"
FOR_EVER = "import time\nprint('began', flush=True)\nwhile True: time.sleep(0.01)"


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    with contextlib.closing(Laptop(tmp_path_factory.mktemp("laptop"))) as made:
        yield made


def make_project(folder):
    project = folder / "My Pröject"
    (project / "data/raw set").mkdir(parents=True)
    (project / ".gitignore").write_text("raw set\n")
    (project / "pyproject.toml").touch()
    (project / "data/a.csv").write_bytes(b"1,2\r\n")
    (project / "data/raw set/b.csv").write_text("3,4")
    (project / "own.py").write_text("def double(x): return 2 * x")
    return project


def reaching(server):
    return {"KCORAL_URL": server.url, "KCORAL_TOKEN": server.token}


@pytest.fixture(scope="module", params=["server", "sandboxed_server"])
def magics(request, laptop, tmp_path_factory):
    """A stock kernel with the magics."""
    project = make_project(tmp_path_factory.mktemp("magics"))
    env = reaching(request.getfixturevalue(request.param))
    with contextlib.closing(Notebook(project, python=laptop.python, **env)) as notebook:
        notebook.run("import os, sys\nfrom os.path import join as early_join")
        notebook.run("assert sys.platform == 'win32'\n%load_ext kcoral_jupyter")
        yield notebook


@pytest.fixture(scope="module")
def proxy(laptop, server, tmp_path_factory):
    project = make_project(tmp_path_factory.mktemp("proxy"))
    with contextlib.closing(Notebook(project, "kcoral", laptop.python, **reaching(server))) as made:
        yield made


# Plain IPython

SESSION = f"""
import sys
import numpy as np
%load_ext kcoral_jupyter
grid = np.arange(6).reshape(2, 3)
%kcoral import own; there = sys.platform, own.double(grid), open("data/a.csv").read()
print(sys.platform, there[0], there[1].tolist(), there[2].strip())
%kcoral with open("data/new.txt", "w") as file: file.write("written there")
print(open("data/new.txt").read())
for cell in ("1 / 0", {FOR_EVER!r}):
    error = get_ipython().run_cell("%%kcoral\\n" + cell).error_in_exec
    print("raised", type(error).__name__)
%kcoral print("alive", grid.sum())
"""


def test_plain_ipython_with_ctrl_c(laptop, server, tmp_path):
    project = make_project(tmp_path)
    (project / "session.ipy").write_text(SESSION)
    arguments = "-u", "-m", "IPython", "--colors=nocolor", "session.ipy"
    with laptop.start(*arguments, cwd=project, **reaching(server)) as ipython:
        lines = []
        for line in ipython.stdout:
            lines.append(line.strip())
            if lines[-1] == "began":
                ipython.send_signal(signal.SIGINT)  # Wine makes a console's Ctrl+C of it.
        wanted = [
            "win32 linux [[0, 2, 4], [6, 8, 10]] 1,2",
            "written there",
            "ZeroDivisionError: division by zero",
            "raised ZeroDivisionError",
            "raised KeyboardInterrupt",
            "alive 15",
        ]
        assert [line for line in lines if line in wanted] == wanted, (lines, ipython.stderr.read())


# The magics in a kernel


def test_values_go_both_ways(magics):
    magics.run("import numpy as np\nclass Box: pass\nbox = Box()\nbox.big = np.ones(1 << 19)")
    magics.remote("box.big += 1\nbox.system = sys.platform\ndef triple(x): return 3 * x")
    assert magics.run("print(box.system, box.big.mean(), triple(2))").stdout == "linux 2.0 6\n"
    assert "1 / 0" in magics.fails("%%kcoral\n1 / 0", "ZeroDivisionError").traceback


@pytest.mark.parametrize(
    "made",
    [
        "os.path.join('data', 'a.csv')",
        "os.path.join('.', 'data', 'raw set', 'b.csv')",
        "os.path.join(os.getcwd(), 'data', 'raw set', 'b.csv')",
        "os.getcwd().lower() + '\\\\data/a.csv'",
        "Path('data/a.csv').resolve().as_posix()",
        "glob.glob('data/*/*.csv')[0]",
        "str(Path('data', 'a.csv'))",
        "Path('data', 'raw set', 'b.csv')",
        "Path.cwd() / 'data' / 'a.csv'",
    ],
)
def test_a_path_opens_there_and_comes_home_as_it_was(magics, made):
    magics.run(f"import glob\nfrom pathlib import Path\npath = {made}")
    magics.remote("found = {path: (os.path.basename(path), open(path).read())}")
    magics.run("assert found == {path: (os.path.basename(path), open(path).read())}, found")


def test_a_path_to_what_is_not_there_yet(magics):
    magics.run("folder = os.path.join('runs', 'first')\nlog = f'{folder}/log.txt'")
    magics.remote("os.makedirs(folder)\nwith open(log, 'w') as file: file.write('done')")
    assert magics.run("print(open(log).read())").stdout == "done\n"
    assert (magics.folder / "runs/first/log.txt").read_text() == "done"


def test_a_path_of_the_workers_comes_home_as_windows_spells_it(magics):
    magics.run("from pathlib import Path\nsent = Path('own.py').resolve()")
    magics.remote("made = [os.path.abspath('data/raw set'), str(sent), Path('data').resolve()]")
    magics.run(
        "assert made == [os.path.abspath('data/raw set'), str(sent), Path('data').resolve()]"
    )


def test_what_is_no_path_stays_as_it_is(magics):
    texts = [r"data\d+", r"data\.csv", r".\.", r"\alpha", r"CORP\a.smith", "data\\n", "data/loss"]
    magics.run(f"texts = {texts!r}\ncommand = f'grep {{os.getcwd()}}\\\\data \\\\d'")
    assert magics.remote("print(texts)\nback = texts.copy()").stdout == f"{texts}\n"
    assert magics.remote("print(command.replace(os.getcwd(), ''))").stdout == "grep /data \\d\n"
    assert magics.run("print(back)").stdout == f"{texts}\n"


def test_a_backslash_in_a_remote_cells_own_path_is_explained(magics):
    cell = magics.fails("%%kcoral\nopen(r'data\\a.csv')", "FileNotFoundError")
    assert "only `/` separates folders" in cell.traceback + cell.notices + cell.stderr


def test_os_path_is_each_sides_own(magics):
    magics.run("import os.path as osp\nfrom os import listdir\nfrom os.path import isdir, join")
    joined = "print(osp.join('a', 'b'), join('a', 'b'), early_join('a', 'b'), isdir('data'))"
    assert magics.remote(joined).stdout == "a/b a/b a/b True\n"
    assert magics.remote("print(listdir('data/raw set'))").stdout == "['b.csv']\n"
    magics.remote("import posixpath\nfrom os.path import normpath")
    joined = "print(posixpath.join('a', 'b'), normpath('a/b'))"
    assert magics.run(joined).stdout == "a/b a\\b\n"


def test_edits_and_deletions_go_both_ways(magics):
    magics.run("with open('notes.txt', 'w') as file: file.write('one')")
    magics.remote("with open('notes.txt', 'a') as file: file.write(' two')")
    magics.run("with open('notes.txt', 'a') as file: file.write(' three')")
    assert magics.remote("print(open('notes.txt').read())").stdout == "one two three\n"
    magics.remote("os.remove('notes.txt')")
    assert not (magics.folder / "notes.txt").exists()


@pytest.mark.parametrize("name", ["12:30.log", "data\\typed.log"])
def test_a_name_that_windows_refuses_is_reported(magics, name):
    cell = magics.remote(f"with open({name!r}, 'w') as file: file.write('x')")
    assert "Windows does not allow that name" in cell.notices
    magics.remote(f"os.remove({name!r})")
    assert not list(magics.folder.rglob("*.log"))


# The proxy kernel


def test_the_proxy_runs_cells_with_the_projects_files(proxy):
    code = "import own, sys\nprint(sys.platform, own.double(2), open({!r}).read())"
    typed = on_windows(proxy.folder / "data/raw set/b.csv")
    assert proxy.run(code.format(typed)).stdout == "linux 4 3,4\n"
    proxy.run("with open('data/new.txt', 'w') as file: file.write('written there')")
    assert (proxy.folder / "data/new.txt").read_text() == "written there"
    proxy.fails("1 / 0", "ZeroDivisionError")


def test_an_interrupt_stops_the_proxys_cell(proxy):
    cell = proxy.start_remote(FOR_EVER, until="began")
    proxy.interrupt()
    assert proxy.finish(cell).error == "KeyboardInterrupt"


def test_an_interrupt_ends_the_proxys_wait_for_input(proxy):
    cell = proxy.start("input('Name: ')", allow_stdin=True)
    assert proxy.client.get_stdin_msg(timeout=PATIENCE)["content"]["prompt"] == "Name: "
    proxy.interrupt()
    assert proxy.finish(cell).error == "KeyboardInterrupt"
    assert proxy.run("1 + 1").result == "2"


FRONT_END = """
import os
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(kernel_name="kcoral")
assert client.execute("%kcoral_connect --name orphan", reply=True)["content"]["status"] == "ok"
print("port", manager.hb_port)
os._exit(0)
"""


def test_the_proxy_ends_with_its_front_end(laptop, server, tmp_path):
    (tmp_path / "front_end.py").write_text(FRONT_END)
    with laptop.start("-u", "front_end.py", cwd=tmp_path, **reaching(server)) as front_end:
        said = next((line for line in front_end.stdout if line.startswith("port")), "")
        assert front_end.wait(PATIENCE) == 0 and said, front_end.stderr.read()
        port = int(said.split()[1])

    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port))

    eventually(is_closed)
    assert "orphan" in server.statuses(server.token)


# What needs Linux or macOS


def test_with_no_url_a_cell_says_what_to_do(laptop, kernel, tmp_path, cleanup):
    notebook = cleanup(Notebook(tmp_path / "notebook", kernel, laptop.python))
    if notebook.magic:
        notebook.run("%load_ext kcoral_jupyter")
    cell = notebook.attempt(notebook.magic + "1")
    assert cell.status == "error" and len(cell.traceback.splitlines()) == 1, cell
    assert "Windows cannot run one" in cell.traceback and "ssh://HOST" in cell.traceback


@pytest.mark.parametrize(
    "command", ["server", "token create me", "serve-over-ssh", "doctor", "devices"]
)
def test_a_command_that_needs_a_server_here_says_so(laptop, tmp_path, command):
    ran = laptop.run(*COMMAND, *command.split(), cwd=tmp_path)
    assert (ran.returncode, ran.stdout) == (1, "")
    assert "Windows" in ran.stderr and len(ran.stderr.splitlines()) == 1, ran.stderr


def test_commands_reach_a_server(laptop, server, tmp_path):
    (tmp_path / "script.py").write_text("import sys\nopen('out.txt', 'w').write(sys.platform)")
    words = "run python --send script.py --fetch out.txt --out results -- script.py"
    ran = laptop.run(*COMMAND, *words.split(), cwd=tmp_path, **reaching(server))
    assert ran.returncode == 0, ran.stderr
    assert next((tmp_path / "results").rglob("out.txt")).read_text() == "linux"
    ran = laptop.run(*COMMAND, "devices", "--url", f"127.0.0.1:{closed_port()}", cwd=tmp_path)
    assert ran.returncode == 1 and len(ran.stderr.splitlines()) == 1, ran.stderr


def test_what_ssh_would_send_to_a_host(laptop, tmp_path):
    code = (
        "import json\n"
        "from kcoral_jupyter.hosts.launchers import askpass, host_program, release, ssh\n"
        "print(json.dumps([release.describe_laptop(), *release.wheel()]))"
    )
    ran = laptop.run("-c", code, cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    described, name, content = json.loads(ran.stdout)
    assert (described["python"], described["versions"]["numpy"]) == ("3.11", "1.26.4")
    assert name.endswith("-py3-none-any.whl")
    files = zipfile.ZipFile(io.BytesIO(base64.b64decode(content))).namelist()
    assert {"kcoral_jupyter/hosts/bootstrap/start.py", "kcoral_server/server.py"} <= set(files)
