"""The CPUs and memory that a Slurm job asks for, and jobs on another cluster."""

import os
import shlex

import pytest

from kcoral_server.slurm import commands, job_size

TRACKED = "DefMemPerCPU = 256\nSelectTypeParameters    = CR_CORE_MEMORY"
NODES = """gpu|64|512000|gpu:a100:4(S:0-1)
gpu|24|100000|gpu:v100:4(S:0-1),tmp:100
gpu|2|1000|(null)
big|128|1000000|gpu:8"""


def size(options, settings=TRACKED, partition=""):
    partitions = f"PartitionName=gpu Default=YES {partition}\nPartitionName=big Default=NO"
    asked = job_size.given(shlex.split(options))
    found = job_size.size_options(asked, settings, partitions, NODES)
    return " ".join(found).replace("--cpus-per-task=", "-c")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--gres=gpu:1", "-c6 --mem=22500M"),
        ("--gres=gpu:a100:2 --ntasks=1", "-c16 --mem=65536M"),
        ("--gres=gpu --part big", "-c8 --mem=32768M"),
        ("-pbig -G 2 --mem-bind=local", "-c16 --mem=65536M"),
        ("-p big,gpu --gpus-per-node=1", "-c6 --mem=22500M"),
        ("--gpus=a100:1", "-c8 --mem=32768M"),
        ("-p big -G1 -c4", "--mem=32768M"),
        ("-p big -G1 --cpus-per-g 4", "--mem=32768M"),
        ("-p big -G1 -n 4", "--mem=32768M"),
        ("-p big -G1 --mem 0", "-c8"),
        ("-p big -G1 --mem-per-g=1G", "-c8"),
        ("-p big -G1 --mem-per-cpu 1G", "-c8"),
        ("-p big -G1 --mem-per-cpu 60g", "-c2"),
        ("-p big -G1 --exclusive", ""),
        ("-p big", "-c8 --mem=32768M"),
        ("-p none -G1", ""),
    ],
)
def test_the_users_options(options, expected):
    assert size(options) == expected


@pytest.mark.parametrize(
    ("variable", "expected"),
    [("SBATCH_MEM_PER_NODE", "-c8"), ("SBATCH_MEM_PER_GPU", "-c8"), ("SBATCH_EXCLUSIVE", "")],
)
def test_the_users_variables(monkeypatch, variable, expected):
    monkeypatch.setenv("SBATCH_PARTITION", "big")
    monkeypatch.setenv(variable, "1000")
    assert size("-G1") == expected


@pytest.mark.parametrize(
    ("settings", "partition", "expected"),
    [
        (TRACKED, "JobDefaults=DefCpuPerGPU=2,DefMemPerGPU=9000", ""),
        (TRACKED, "JobDefaults=DefCpuPerGPU=2 MaxMemPerCPU=4000", "--mem=8000M"),
        (f"{TRACKED}\nJobDefaults = DefMemPerGPU=9000", "", "-c8"),
        (TRACKED, "MaxCPUsPerNode=3 MaxMemPerNode=5000", "-c3 --mem=5000M"),
        (f"{TRACKED}\nMaxMemPerCPU = 1000", "MaxMemPerNode=UNLIMITED", "-c8 --mem=8000M"),
        (TRACKED, "DefMemPerCPU=8000", "-c8"),
        (TRACKED, "DefMemPerCPU=8000 MaxMemPerNode=20000", "-c2 --mem=20000M"),
        (TRACKED, "DefMemPerNode=64000", "-c8"),
        ("SelectTypeParameters = CR_CPU\nDefMemPerNode = UNLIMITED", "", "-c8"),
    ],
)
def test_the_sites_settings(settings, partition, expected):
    assert size("--gres=gpu:a100:1", settings, partition) == expected


@pytest.fixture
def mock(tmp_path, monkeypatch):
    """Makes a command from a shell script. Returns the file that lists all calls."""
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def make(name, script):
        record = f'echo {name} "$@" $SQUEUE_USERS $SCANCEL_STATE $SINFO_ALL >>{tmp_path}/calls'
        (tmp_path / name).write_text(f"#!/bin/sh\n{record}\n{script}")
        (tmp_path / name).chmod(0o755)
        return tmp_path / "calls"

    return make


@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        ("*--mem*", ["--cpus-per-task=8"]),
        ("*--cpus*", ["--mem=32768M"]),
        ("*--cpus*|*--mem*", []),
        ("*", ["--cpus-per-task=8", "--mem=32768M"]),
    ],
)
def test_what_the_site_refuses_is_left_out(mock, refused, expected):
    mock("scontrol", f"echo 'PartitionName=big Default=YES'; echo '{TRACKED}'")
    mock("sinfo", f"echo 'CLUSTER: far'; echo '{NODES}'")
    calls = mock("sbatch", f'case "$*" in {refused}) exit 1;; esac')
    assert job_size.with_size(["-G1", "-Mfar"]) == [*expected, "-G1", "-Mfar"]
    for call in calls.read_text().splitlines():
        assert call.startswith(("sbatch --test-only", "scontrol -M far", "sinfo -M far"))


def test_a_job_on_another_cluster(mock, monkeypatch):
    mock("sbatch", "echo '12;far'")
    job = commands.submit(["-M", "near,far"], "")
    for name in ("SQUEUE_USERS", "SCANCEL_STATE", "SINFO_ALL"):
        monkeypatch.setenv(name, "filter")
    mock("squeue", "echo 'CLUSTER: far'; echo 'PENDING|Resources|N/A|1:00'")
    mock("sinfo", "echo 'CLUSTER: far'; echo 10.0.0.7")
    calls = mock("scancel", "")
    assert commands.state_of(job).state == "PENDING"
    assert commands.address_of("node7", job) == "10.0.0.7"
    commands.cancel(job)
    _, queue, info, cancel = calls.read_text().splitlines()
    assert "-M far" in queue and "-j 12 " in queue and "-M far" in info
    assert cancel == "scancel -M far 12" and "filter" not in queue + info
