"""What Slurm is asked for, and how its answers are read."""

import os

import pytest

from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.link.admin import Resources
from kcoral_server.slurm.commands import JobState, sbatch_options, state_of
from kcoral_server.slurm.compute_node import time_to_save

TYPES = ["a100", "a100_80gb", "nvidia_h100"]


@pytest.mark.parametrize(
    ("resources", "extra", "expected"),
    [
        (Resources(), "", ["--gres=gpu:1"]),
        (Resources(gpus=0, duration=61), "", ["--time=2"]),
        (Resources(gpus=2, shape="H100"), "", ["--gres=gpu:nvidia_h100:2"]),
        (Resources(shape="a100"), "-A 'my lab'", ["--gres=gpu:a100:1", "-A", "my lab"]),
        (Resources(), "--gpus-per-node=4", ["--gpus-per-node=4"]),
        (Resources(), "--gres-flags=x", ["--gres=gpu:1", "--gres-flags=x"]),
        (Resources(), "--gres=lscratch:50 -p a", ["--gres=gpu:1,lscratch:50", "-p", "a"]),
        (Resources(gpus=2), "--gres tmp:5,gpu:4", ["--gres=tmp:5,gpu:4"]),
    ],
)
def test_options(resources, extra, expected):
    options = sbatch_options(resources, extra, TYPES)
    assert options[options.index("--export=ALL") + 1 :] == expected


@pytest.mark.parametrize("shape", ["100", "v100"])
def test_a_shape_must_match_one_type(shape):
    with pytest.raises(KCoralError, match="a100, a100_80gb, nvidia_h100"):
        sbatch_options(Resources(shape=shape), "", TYPES)


def test_time_left():
    texts = "0:59", "1:02:03", "2-00:00:01", "UNLIMITED"
    assert [JobState(time_left=each).seconds_left for each in texts] == [59, 3723, 172801, None]
    assert list(map(time_to_save, (60, 3600, 86400))) == [20, 360, 600]


@pytest.mark.parametrize(
    ("said", "is_alive"), [("Socket timed out", True), ("Invalid job id", False)]
)
def test_a_job_outlives_a_busy_controller(tmp_path, monkeypatch, said, is_alive):
    (tmp_path / "squeue").write_text(f"#!/bin/sh\necho {said} >&2; exit 1")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert state_of("1").is_alive == is_alive
