"""What runs on a node, and what the server makes of its probe. No Ray runs here."""

import os
import shutil
import subprocess
import sys
from collections import Counter

import msgspec
import pytest
import zmq

from kcoral_jupyter.errors import KCoralError
from kcoral_server.ray.handshake import AgentConfig, NodeInfo
from kcoral_server.ray.nodes import Node
from kcoral_server.settings import Settings
from tests.support import fake_nvml
from tests.support.server import eventually


@pytest.fixture
def probed(tmp_path, monkeypatch):
    """Gives a node that has these cards of the fake NVML, and `count` GPUs in Ray."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    shutil.copy(fake_nvml.__file__, tmp_path / "pynvml.py")

    def probe(cards, count, **env):
        answer = subprocess.check_output(
            [sys.executable, "-m", "kcoral_server.ray", "survey"],
            input=AgentConfig(b"", Settings()).encode(),
            env={**os.environ, "PYTHONPATH": str(tmp_path), "NVIDIA_FAKE_CARDS": cards, **env},
        )
        node = Node("id", "box", 1, count, "")
        node.update(msgspec.json.decode(answer, type=NodeInfo))
        return node

    return probe


def test_an_agent_that_no_server_has_reached_ends_with_its_actor(tmp_path):
    command = [sys.executable, "-m", "kcoral_server.ray", "serve", "127.0.0.1"]
    env = {**os.environ, "KCORAL_HOME": str(tmp_path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as agent:
        agent.stdin.write(AgentConfig(zmq.curve_keypair()[0], Settings()).encode() + b"\n")
        agent.stdin.flush()
        assert b"tcp://127.0.0.1:" in agent.stdout.readline() and list(tmp_path.glob("seats/*"))
        agent.stdin.close()
        eventually(lambda: not list(tmp_path.glob("seats/*")))
        assert agent.stdout.read() == b""


def test_slices_that_ray_was_given(probed):
    node = probed("mig:sss", 2, CUDA_VISIBLE_DEVICES="MIG-02def,MIG-00def,MIG-01def")
    assert [gpu.index for gpu in node.gpus] == [102, 100]
    assert node.gpu("MIG-00def").cuda_name == "MIG-00def"
    assert node.fits(1, "1g.10gb") and not node.fits(2, "")


def test_slices_by_their_older_ids(probed):
    node = probed("mig:sss", 2, CUDA_VISIBLE_DEVICES="MIG-GPU-0abc/2/0, MIG-00def")
    assert [node.gpu(name).index for name in ("MIG-GPU-0abc/2/0", " MIG-00def")] == [102, 100]


@pytest.mark.parametrize(
    "loads, count, expected",
    [
        ([3, 3, 2], 1, 0),
        ([3, 3, 3], 1, 1),
        ([0, 3, 0], 2, 0),
        ([1, 1, 1], 2, 2),
        ([3, 0, 2], 2, 2),
        ([3, 0, 2], 3, 5),
    ],
)
def test_the_slots_in_a_requests_way(loads, count, expected):
    node = Node("id", "box", 1, 3, "H100")
    taken = Counter(dict(zip(node.gpus, loads, strict=True)))
    assert node.slots_to_free(count, 2 * (count == 1), taken) == expected


def test_a_mig_card_that_ray_counts_as_one_gpu(probed):
    node = probed("mig:-ss,ok", 2)
    assert [node.gpu(word).cuda_name for word in "01"] == ["MIG-01def", "GPU-1abc"]


def test_a_card_that_cannot_be_read(probed):
    node = probed("ok,lost,ok", 3)
    assert node.info.warnings == ["GPU 1 is left out, as NVML cannot read it (GPU is lost)"]
    assert node.gpu("2").cuda_name == "GPU-2abc"
    assert node.fits(2, "") and not node.fits(3, "")
    with pytest.raises(KCoralError, match="on box cannot use the device 1"):
        node.gpu("1")


@pytest.mark.parametrize("cards", ["", "ok,ok"])
def test_numbers_stay_where_they_agree_or_nvml_knows_none(probed, cards):
    node = probed(cards, 2, CUDA_VISIBLE_DEVICES="1,0")
    assert [node.gpu(word).cuda_name for word in "01"] == ["0", "1"]
    assert node.fits(2, "") and not node.info.warnings
