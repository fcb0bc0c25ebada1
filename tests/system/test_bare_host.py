"""`ssh://` to an account with an empty home, on a host that has only Python."""

import os
import subprocess
import sys
from importlib.metadata import version

import psutil
import pytest

from tests.support.notebook import BIN
from tests.support.server import closed_port
from tests.support.sshd import WHEELHOUSE, Host, wheelhouse

CONNECT = "%kcoral_connect ssh://GpuBox"


@pytest.fixture
def host(tmp_path):
    with Host(tmp_path, **wheelhouse()).running() as host:
        yield host


def test_one_line_is_the_whole_set_up(host, open_notebook, kernel):
    notebook = open_notebook(kernel=kernel, **host.env)
    cell = notebook.run(CONNECT)
    assert "Downloading uv" in cell.notices and "was installed on the host" in cell.notices
    assert "(installed at first use)" in cell.notices and "Activate" not in cell.notices
    assert "Installed pandas" not in notebook.remote("pass").notices
    cell = notebook.remote(
        "print('begun')\nimport sys, pandas\nprint(pandas.__version__, sys.prefix)"
    )
    assert f"Installed pandas {version('pandas')} on the worker" in cell.notices
    assert cell.stdout.startswith(f"begun\n{version('pandas')} {host.home}/.cache/kcoral-jupyter/")
    said = str([each["content"] for each in cell.messages if each["msg_type"] != "execute_input"])
    assert said.index("Installed pandas") < said.index("begun")
    made = {str(path.relative_to(host.home)) for path in host.home.glob("*/*")}
    assert made <= {".cache/kcoral-jupyter", ".local/share"}
    assert "Imported package" not in notebook.run("%kcoral_status").notices

    second = open_notebook(kernel=kernel, **host.env)
    cells = second.run(CONNECT), second.remote("import pandas")
    said = "".join(cell.notices for cell in cells).replace("(installed at first use)", "")
    assert "nstall" not in said


def test_another_release_on_the_hosts_path_is_passed_over(open_notebook, tmp_path):
    (programs := tmp_path / "programs").mkdir()
    (programs / "kcoral-jupyter").write_text("#!/bin/sh\necho 0.2.0\n")
    (programs / "kcoral-jupyter").chmod(0o755)
    with Host(tmp_path, PATH=f"{programs}:/usr/bin:/bin", **wheelhouse()).running() as host:
        notebook = open_notebook(**host.env)
        assert "is not used: it has kcoral-jupyter 0.2.0" in notebook.run(CONNECT).notices
        assert "/.cache/kcoral-jupyter/" in notebook.remote("import sys\nsys.prefix").result


def test_a_dropped_tunnel_is_opened_again_though_versions_differ(host, open_notebook):
    notebook = open_notebook(**host.env)
    notebook.run(CONNECT)
    notebook.remote("import os\nos.x = 1")
    (record,) = host.home.glob(".cache/kcoral-jupyter/*/envs/*/release.json")
    record.write_text('{"release": "another"}')
    (tunnel,) = psutil.Process(notebook.pid).children()
    tunnel.kill()
    assert notebook.remote("os.x").result == "1"


def test_a_value_brings_its_package(host, open_notebook):
    notebook = open_notebook(**host.env)
    notebook.run(CONNECT)
    notebook.run(
        "from sklearn.linear_model import LinearRegression\n"
        "model = LinearRegression().fit([[0], [1]], [1, 3])"
    )
    cell = notebook.remote("round(float(model.predict([[2]])[0]))")
    assert cell.result == "5"
    assert f"Installed scikit-learn {version('scikit-learn')}" in cell.notices
    assert notebook.remote("import scipy\nscipy.__version__").result == repr(version("scipy"))


def test_the_projects_module_is_not_taken_for_a_package(host, open_notebook):
    notebook = open_notebook(**host.env)
    (notebook.folder / "bs4.py").write_text("mine = True")
    notebook.run(CONNECT)
    cell = notebook.remote("import bs4\nbs4.mine")
    assert cell.result == "True" and "Install" not in cell.notices
    cell = notebook.fails("%%kcoral\nimport pexpect, playwright", "ModuleNotFoundError")
    assert f"playwright {version('playwright')} could not be installed" in cell.traceback
    said = notebook.fails("%%kcoral\nimport on_neither_side", "ModuleNotFoundError").traceback
    assert "in the notebook's environment" in said and "pip install" not in said


def test_an_interrupt_and_two_notebooks_at_once(host, open_notebook):
    first, second = (open_notebook(**host.env) for _ in range(2))
    cell = first.start(CONNECT)
    first.wait_until(lambda: "Prepared" in cell.notices or cell.is_idle)
    first.interrupt()
    assert first.finish(cell).error == "KeyboardInterrupt"
    cells = [(each, each.start(CONNECT)) for each in (first, second)]
    assert [each.finish(cell).status for each, cell in cells] == ["ok", "ok"]
    assert sum("was installed on the host" in cell.notices for _, cell in cells) == 1
    cells = [
        (each, each.start("%%kcoral\nimport pandas as pd\nlen(pd.Series([1]))"))
        for each, _ in cells
    ]
    assert [each.finish(cell).result for each, cell in cells] == ["1", "1"]


def test_a_host_with_no_index(open_notebook, tmp_path):
    wheelhouse()
    index = f"http://me:hunter2@127.0.0.1:{closed_port()}/simple"
    with Host(tmp_path, PIP_CONFIG_FILE="/dev/null", PIP_INDEX_URL=index).running() as host:
        notebook = open_notebook(**host.env)
        said = notebook.fails(CONNECT, "ConnectError").traceback
        assert "could not get uv" in said and "--index-url" in said and "hunter2" not in said
        said = notebook.fails(f"{CONNECT} --find-links {WHEELHOUSE}", "ConnectError").traceback
        assert "could not reach a package index" in said and "hunter2" not in said


def test_an_environment_of_the_users_changes_only_when_asked(host, open_notebook, kernel, tmp_path):
    python = tmp_path / "own" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    unpack = (
        "import base64, pathlib, sys; from kcoral_jupyter.hosts.launchers.release import wheel; "
        "name, content = wheel(); pathlib.Path(name).write_bytes(base64.b64decode(content))"
    )
    subprocess.run([sys.executable, "-c", unpack], cwd=tmp_path, check=True)
    pip = [python, "-m", "pip", "--isolated", "install", "-q", "--no-index", "--no-compile"]
    subprocess.run([*pip, "-f", WHEELHOUSE, *tmp_path.glob("*.whl")], check=True)
    notebook = open_notebook(kernel=kernel, **host.env)
    notebook.run(f"{CONNECT} --python {python}")
    cell = notebook.fails(notebook.magic + "import bs4", "ModuleNotFoundError")
    assert "%kcoral_install beautifulsoup4" in cell.traceback
    if notebook.magic:
        notebook.run("import tqdm")
        assert ["tqdm", version("tqdm"), "none"] in [
            line.split() for line in notebook.run("%kcoral_status").notices.splitlines()
        ]
        assert f"tqdm {version('tqdm')}" in notebook.run("%kcoral_install TQDM").notices
    assert f"beautifulsoup4 {version('beautifulsoup4')}" in notebook.run("%kcoral_install").notices
    assert notebook.remote("import bs4\nbs4.__version__").result == repr(version("beautifulsoup4"))
    assert "already has" in notebook.run("%kcoral_install bs4").notices


def test_doctor_says_once_why_torch_cannot_be_installed(host, tmp_path):
    env = os.environ | host.env | {"KCORAL_HOME": str(tmp_path / "laptop"), "COLUMNS": "2000"}
    command = [BIN / "kcoral-jupyter", "doctor", "--url", "ssh://GpuBox"]
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    (failed,) = (line for line in run.stdout.splitlines() if line.startswith("FAILED"))
    assert "driver" in failed and "could not be installed on the worker" in failed
    assert "Remedy" not in run.stdout and "Making an environment" in run.stderr
