"""A job's CPUs and memory, on a real Slurm that counts memory and kills for it."""

import socket
import tempfile
from pathlib import Path

import pytest

from tests.support.notebook import BIN
from tests.support.slurm import Cluster
from tests.support.sshd import wheelhouse
from tests.system.test_slurm import CONNECT, login_node

pytestmark = pytest.mark.xdist_group("slurm")
HOST = socket.gethostname().partition(".")[0]
SETTINGS = {
    "SelectTypeParameters": "CR_CPU_Memory",
    "DefMemPerCPU": 64,
    "JobAcctGatherType": "jobacct_gather/linux",
    "JobAcctGatherFrequency": 1,
    "JobAcctGatherParams": "OverMemoryKill",
    "NodeName": f"node1 NodeHostname={HOST} NodeAddr=127.0.0.1 CPUs=8 RealMemory=8000 "
    "Gres=gpu:h100:2",
    "PartitionName": "gpu Nodes=node1 Default=YES\n"
    "PartitionName=small Nodes=node1 MaxCPUsPerNode=2 MaxMemPerCPU=700\n"
    "PartitionName=set Nodes=node1 DefCpuPerGPU=3 DefMemPerGPU=1500",
}


@pytest.fixture(scope="module")
def cluster():
    wheelhouse()
    with tempfile.TemporaryDirectory() as path, Cluster(Path(path), **SETTINGS).running() as made:
        yield made


@pytest.fixture
def notebook(cluster, tmp_path, open_notebook):
    filters = {"SQUEUE_PARTITION": "none", "SCANCEL_PARTITION": "none", "SINFO_PARTITION": "none"}
    host = login_node(cluster, tmp_path, PATH=f"{BIN}:{cluster.variables['PATH']}", **filters)
    yield open_notebook(**host.env)
    cluster.clear()


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ("", "cpu=4,mem=3600M"),
        ("--slurm '-p small'", "cpu=2,mem=1400M"),
        ("--slurm '-p set'", "cpu=3,mem=1500M"),
        ("--slurm '--cpus-per-gpu 2 --mem-per-gpu 1G'", "cpu=2,mem=1G"),
    ],
)
def test_a_jobs_size(cluster, notebook, options, size):
    notebook.run(f"{CONNECT} {options}")
    (job,) = cluster.jobs()
    assert f"TRES={size}" in cluster.run(f"scontrol show job {job}")


def test_a_kill_for_memory_names_the_option(notebook):
    notebook.run(f"{CONNECT} --slurm '--mem 600M'")
    # With cgroups, the kernel kills the largest process.
    cell = notebook.attempt("%%kcoral\nimport os\nos.kill(os.getpid(), 9)")
    assert "`--mem`" in cell.traceback
    # Without, Slurm ends the job.
    cell = notebook.attempt("%%kcoral\nimport time\nheld = b'1' * (700 << 20)\ntime.sleep(200)")
    assert "`--mem`" in cell.traceback + cell.notices + cell.stderr, cell
