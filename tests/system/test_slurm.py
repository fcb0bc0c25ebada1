"""`slurm://` against a real Slurm, behind an sshd."""

import os
import shlex
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from tests.support.notebook import BIN
from tests.support.ports import assert_forwards, forward
from tests.support.server import closed_port, command, eventually
from tests.support.slurm import Cluster
from tests.support.sshd import Host, wheelhouse

pytestmark = pytest.mark.xdist_group("slurm")
CONNECT = "%kcoral_connect slurm://GpuBox"
JOB_ID = "import os\nprint(os.environ['SLURM_JOB_ID'])"


@pytest.fixture(scope="module")
def daemons():
    wheelhouse()
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)).running() as cluster:
        yield cluster


@pytest.fixture
def cluster(daemons):
    yield daemons
    daemons.clear()


def login_node(cluster, folder, **variables):
    host = Host(folder, **cluster.variables | variables)
    host.configure(f"ProxyCommand {shlex.join([*cluster.enter, *host.daemon, '-i'])}")
    return host


@pytest.fixture
def host(cluster, tmp_path):
    """A login node that has our command."""
    return login_node(cluster, tmp_path, PATH=f"{BIN}:{cluster.variables['PATH']}")


def test_from_an_empty_home_past_the_time_limit(cluster, open_notebook, tmp_path):
    notebook = open_notebook(**login_node(cluster, tmp_path, **wheelhouse()).env)
    notebook.run(f"{CONNECT} --gpus 1 --gpu-shape H100 --duration 1m")
    assert cluster.jobs("%b %l") == ["gres:gpu:h100:1 1:00"]
    (first,) = cluster.jobs()
    cell = notebook.remote(
        "import numpy, pandas\nframe = pandas.DataFrame(numpy.ones((4_000_000, 2)))\n"
        "pandas.__version__"
    )
    assert cell.result == repr(version("pandas"))
    commands = [" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])]
    assert not [each for each in commands if "kcoral1_" in each and str(tmp_path) in each]
    cell = notebook.attempt(
        "%%kcoral\nimport time\nsteps = 0\nwhile True:\n    time.sleep(0.1)\n    steps += 1"
    )
    assert "time is up" in cell.stderr + cell.notices + cell.traceback
    eventually(lambda: not cluster.jobs())
    assert "JobState=COMPLETED" in cluster.run(f"scontrol show job {first}")
    cell = notebook.remote(f"{JOB_ID}\nint(frame[0].sum()), steps > 0")
    assert cell.result == "(4000000, True)" and [cell.stdout.strip()] == cluster.jobs() != [first]
    notebook.run("%kcoral_disconnect")
    eventually(lambda: not cluster.jobs())


def test_the_queue(cluster, host, open_notebook, kernel):
    blocker = cluster.run("sbatch --parsable --gres=gpu:2 --wrap 'sleep 600'")
    notebook = open_notebook(kernel=kernel, **host.env)
    cell = notebook.start(CONNECT)
    notebook.wait_until(lambda: "waits in the queue (Resources)" in cell.notices)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    eventually(lambda: cluster.jobs() == [blocker])

    cell = notebook.start(CONNECT)
    notebook.wait_until(lambda: "waits in the queue" in cell.notices)
    (waiting,) = set(cluster.jobs()) - {blocker}
    psutil.Process(notebook.pid).children()[0].kill()
    cluster.run(f"scancel {blocker}")
    assert notebook.finish(cell).status == "ok"
    assert notebook.remote(JOB_ID).stdout.strip() == waiting
    notebook.close()
    eventually(lambda: not cluster.jobs())


def test_options_and_set_up_lines(cluster, host, open_notebook):
    (host.home / ".bashrc").write_text('module() { export LOADED="$2 in $SLURM_JOB_ID"; }\n')
    notebook = open_notebook(**host.env)
    for options, cause in (
        ("--gpus 3", "node configuration is not available"),
        ("--gpu-shape a100", "It has: h100"),
        ('--slurm "--partition=none"', "invalid partition"),
        ('--setup "modul load cuda"', "modul: command not found\n    A --setup line failed"),
        ("--attach nobody", "no session 'nobody'"),
    ):
        assert cause in notebook.fails(f"{CONNECT} {options}", "ConnectError").traceback
    notebook.run(
        f"""{CONNECT} --gpus 2 --slurm "-c 3 --comment 'a b'" --setup "module load cuda" """
    )
    (job,) = cluster.jobs()
    assert cluster.jobs("%b %C %k") == ["gres:gpu:2 3 a b"]
    assert notebook.remote("import os\nos.environ['LOADED']").result == f"'cuda in {job}'"
    assert_forwards(notebook)
    assert forward(notebook, f"%kcoral_forward {(port := closed_port())}") == port
    notebook.run(f"{CONNECT} --slurm '--comment other' --name second")
    assert cluster.jobs("%k") == ["other"]
    notebook.remote("x = 1")
    notebook.kill()
    cluster.clear()
    open_notebook(**host.env).run(f"{CONNECT} --attach second")
    assert cluster.jobs("%k") == ["other"]


def test_set_up_lines_reach_no_command_line_or_public_file(
    cluster, host, open_notebook, tmp_path, monkeypatch
):
    # The shells that run the lines last only a moment, so each lists the commands for itself.
    listing = tmp_path / "commands"
    line = f"export KEY=hunter2é; cat /proc/[0-9]*/cmdline >>{listing}; echo listed >>{listing}"
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    flags = "--url", "slurm://GpuBox", "--name", "lab", "--setup", line
    assert command(tmp_path, "install-kernel", *flags).returncode == 0
    notebook = open_notebook(kernel="lab", **host.env)
    assert notebook.remote("import os\nlen(os.environ['KEY'])").result == "8"
    commands = listing.read_bytes()
    assert commands.count(b"listed\n") == 2 and b"hunter2" not in commands
    files = [each for each in tmp_path.rglob("*") if each.is_file()]
    holding = [each for each in files if b"hunter2" in each.read_bytes()]
    assert {each.name for each in holding} == {"kernel.json", "job.json", "set-up"}
    assert not any(each.stat().st_mode & 0o077 for each in holding)


def test_a_job_is_found_again(cluster, host, open_notebook):
    first = open_notebook(**host.env)
    first.run(f"{CONNECT} --name night")
    first.remote("import threading\nlock = threading.Lock()\nx = 42")
    jobs = cluster.jobs()
    psutil.Process(first.pid).children()[0].kill()
    assert first.remote("lock.locked()").result == "False"
    first.kill()
    second = open_notebook(**host.env)
    second.run(f"{CONNECT} --attach Night")
    assert second.remote("x, lock.locked()").result == "(42, False)"
    assert cluster.jobs() == jobs


def test_a_job_idles_out_while_the_laptop_sleeps(cluster, host, open_notebook, kernel):
    notebook = open_notebook(kernel=kernel, **host.env)
    notebook.run(f"{CONNECT} --idle 4s")
    notebook.remote("import numpy\nlarge = numpy.ones(8_000_000)")
    laptop = psutil.Process(notebook.pid)
    laptop.suspend()
    laptop.children()[0].kill()
    try:
        eventually(lambda: not cluster.jobs())
    finally:
        laptop.resume()
    assert notebook.remote("int(large.sum())").result == "8000000"


def test_a_cancelled_job_is_saved(cluster, host, open_notebook):
    notebook = open_notebook(**host.env)
    notebook.run(CONNECT)
    cell = notebook.start_remote(
        "import numpy, time\nlarge = numpy.ones(8_000_000)\nprint('begun')\ntime.sleep(600)",
        "begun",
    )
    cluster.clear()
    assert notebook.finish(cell).status == "error"
    assert notebook.remote("int(large.sum())").result == "8000000"


def test_on_the_login_node_itself(cluster, tmp_path):
    (tmp_path / "cells.ipy").write_text(
        "%load_ext kcoral_jupyter\n%kcoral_connect slurm://\n"
        "%kcoral import os; print('job', os.environ['SLURM_JOB_ID'])\n"
    )
    env = (
        os.environ | cluster.variables | {"HOME": str(tmp_path), "KCORAL_HOME": str(tmp_path / "k")}
    )
    ipython = [*cluster.enter, BIN / "ipython", "cells.ipy"]
    done = subprocess.run(ipython, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split("job ")[-1].strip().isdecimal(), done
    eventually(lambda: not cluster.jobs())
