"""Which devices a server offers, and how it names them to its workers."""

import importlib.util
import json
import shutil
import sys

import pytest

from kcoral_jupyter import Client, Program
from kcoral_jupyter.cuda import cell
from kcoral_jupyter.errors import UsageError
from kcoral_server.scheduling.scheduler import SlotRequest
from kcoral_server.scheduling.slots import Slots
from tests.support import fake_nvml
from tests.support.programs import require

VISIBLE = "import os\nprint(repr(os.environ.get('CUDA_VISIBLE_DEVICES')))"


@pytest.fixture
def machine(monkeypatch):
    """Gives a copy of the module `devices` that sees these cards of the fake NVML."""
    monkeypatch.setitem(sys.modules, "pynvml", fake_nvml)

    def with_cards(cards, visible=None):
        monkeypatch.setenv("NVIDIA_FAKE_CARDS", cards)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
        if visible is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        spec = importlib.util.find_spec("kcoral_jupyter.devices")
        devices = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(devices)
        return devices

    return with_cards


def unreadable(number, why):
    return f"GPU {number} is left out, as NVML cannot read it ({why})"


@pytest.mark.parametrize(
    "cards, visible, indices, served, warning",
    [
        ("ok,ok", None, None, {0: "0", 1: "1"}, ""),
        ("ok,ok", " 1", None, {1: "1"}, ""),
        ("ok,ok", "0", [1], {1: "1"}, ""),
        ("ok,ok", "GPU-1a", None, {1: "GPU-1abc"}, ""),
        ("garbled,ok", None, None, {0: "0", 1: "1"}, ""),
        ("denied,ok", None, None, {1: "GPU-1abc"}, unreadable(0, "Insufficient Permissions")),
        ("ok,lost", None, [0, 1], {0: "GPU-0abc"}, unreadable(1, "GPU is lost")),
        ("lost,ok", None, [1], {1: "GPU-1abc"}, ""),
        ("ok,mig:s-s", None, None, {0: "GPU-0abc", 110: "MIG-10def", 112: "MIG-12def"}, ""),
        ("ok,mig:s-s", None, [1], {110: "MIG-10def", 112: "MIG-12def"}, ""),
        ("ok,mig:s-s", None, [112], {112: "MIG-12def"}, ""),
        ("ok,mig:s-s", "MIG-12def", None, {112: "MIG-12def"}, ""),
        ("ok,mig:s-s", "MIG-GPU-1abc/2/0", None, {112: "MIG-12def"}, ""),
        ("ok,mig:s-s", "GPU-1abc", None, {110: "MIG-10def", 112: "MIG-12def"}, ""),
        ("mig:xs", None, None, {101: "MIG-01def"}, unreadable(100, "Unknown Error")),
        (
            "mig:,ok", None, None, {1: "GPU-1abc"},
            "GPU 0 is left out, as it has MIG on and no slices",
        ),
        (
            "ok,ok", "MIG-gone,1", None, {1: "GPU-1abc"},
            "CUDA_VISIBLE_DEVICES names MIG-gone, which NVML does not list or cannot read",
        ),
        ("lost", None, None, {}, f"No GPU was found: {unreadable(0, 'GPU is lost')}"),
        ("ok", "-1", None, {}, "No GPU was found: CUDA_VISIBLE_DEVICES hides them all"),
        ("", "0", None, {}, "No GPU was found: the NVIDIA driver reports none"),
    ],
)  # fmt: skip
def test_what_is_served(machine, cards, visible, indices, served, warning):
    gpus, said = machine(cards, visible).choose("auto", indices)
    assert ({gpu.index: gpu.cuda_name for gpu in gpus}, said) == (served, warning)


@pytest.mark.parametrize(
    "cards, visible, indices, complaint",
    [
        ("mig:s", None, [101], "There is no GPU 101. This machine has GPU 100: Simulated"),
        ("lost,ok", None, [0], "No GPU was found: GPU 0 is left out"),
        ("denied", None, None, "Permissions.. To serve the CPU"),
        ("ok", "", None, "hides them all. Name some with --gpus"),
    ],
)
def test_what_is_refused(machine, cards, visible, indices, complaint):
    with pytest.raises(UsageError, match=complaint):
        machine(cards, visible).choose("gpu", indices)


def test_a_name_that_does_not_decode(machine):
    (gpu,), _ = machine("garbled").choose("gpu", None)
    assert (str(gpu), gpu.arch) == ("GPU 0: NVIDIA GPU, 80.0 GiB", "sm_90")


@pytest.mark.parametrize("job", ["", "a program"])
def test_a_request_for_several_gpus_gets_no_slice(machine, job):
    slots = Slots(machine("mig:ss,ok,ok").discover().gpus, 1, 1)
    two, three = (SlotRequest("alice", "default", count, job=job) for count in (2, 3))
    assert not slots.choices(three)
    assert slots.take(two, slots.choices(two))
    assert [gpu.index for gpu in slots.gpus_of(two)] == [1, 2]


@pytest.mark.parametrize(
    "visible, arch",
    [("1", "sm_90a"), ("GPU-1abc,GPU-0abc", "sm_90a"), ("MIG-00def", "sm_80"), ("7", ""), ("", "")],
)
def test_the_architecture_to_compile_for(machine, monkeypatch, visible, arch):
    monkeypatch.setattr(cell, "devices", machine("mig:s,ok", visible))
    assert cell._own_arch() == arch


@pytest.fixture
def run_program(monkeypatch):
    """Gives the value of `CUDA_VISIBLE_DEVICES` in a program, and its `gpu_ids`."""

    def run(server, **options):
        monkeypatch.setenv("KCORAL_TOKEN", server.token)
        program = Program()
        program.upload(kind="module", source=VISIBLE)
        with Client(server.url) as client:
            result = client.execute(program, **options)
        return result.stdout.strip(), result.gpu_ids

    return run


@pytest.mark.system
def test_slices_beside_a_lost_card(gpu_server, open_notebook, run_program):
    require("bwrap")
    server = gpu_server(NVIDIA_FAKE_CARDS="lost,mig:-ss,used:78,used:79", sandboxed=True)
    warning = unreadable(0, "GPU is lost")
    assert f"Warning: {warning}." in server.console and "on the CPU" not in server.console
    listed = json.loads(server.ask("devices", "--json").stdout)
    assert [(d["index"], d["uuid"], d["arch"], d["memory_used"]) for d in listed] == [
        (111, "MIG-11def", "sm_80", 2 << 20),
        (112, "MIG-12def", "sm_80", 3 << 20),
        (2, "GPU-2abc", "sm_90", 78 << 30),
        (3, "GPU-3abc", "sm_90", 79 << 30),
    ]
    assert run_program(server) == ("'MIG-11def'", (111,))
    assert run_program(server, gpu_count=2) == ("'GPU-2abc,GPU-3abc'", (2, 3))
    notebook = open_notebook(server)
    assert "MIG 1g.10gb, 2.0 MiB of 10.0 GiB in use\n" in notebook.banner
    assert warning in notebook.banner
    assert notebook.remote(VISIBLE).stdout == "'MIG-11def'\n"
    refused = notebook.fails("%kcoral_connect --gpus 3", "ConnectError")
    assert "A MIG slice can only be used alone" in refused.traceback


def test_torch_uses_a_card_that_is_named_by_uuid(start_stand_in_server, open_notebook, run_program):
    uuid = "GPU-00000000-0000-0000-0000-000000000002"
    server = start_stand_in_server(CUDA_VISIBLE_DEVICES=uuid)
    assert run_program(server) == (repr(uuid), (1,))
    notebook = open_notebook(server)
    assert "GPU 1" in notebook.banner and "0% busy" in notebook.banner
    code = "import torch\nprint(torch.cuda.device_count(), torch.ones(3).cuda().sum().item())"
    assert notebook.remote(code).stdout == "1 3.0\n"


@pytest.fixture
def no_cards(tmp_path, monkeypatch):
    """The variables that give a process an NVML with no card."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvml").mkdir()
    shutil.copy(fake_nvml.__file__, tmp_path / "nvml/pynvml.py")
    return {"PYTHONPATH": str(tmp_path / "nvml"), "NVIDIA_FAKE_CARDS": ""}


@pytest.mark.parametrize("visible", [None, "1"])
def test_ones_own_server_hides_no_other_makers_gpu(open_notebook, no_cards, visible):
    notebook = open_notebook(**no_cards, **{"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert "any other device that torch finds" in notebook.run("%kcoral_connect").notices
    assert notebook.remote(VISIBLE).stdout == f"{visible!r}\n"
    notebook.run("%kcoral_connect --gpus 0")
    assert notebook.remote(VISIBLE).stdout == "''\n"


def test_a_shared_server_hides_what_it_does_not_list(start_server, open_notebook, no_cards):
    notebook = open_notebook(start_server(**no_cards, CUDA_VISIBLE_DEVICES="1"))
    assert "other device" not in notebook.banner
    assert notebook.remote(VISIBLE).stdout == "''\n"
