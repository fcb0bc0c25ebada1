"""Which builds a machine gets."""

import platform

import pytest

from kcoral_jupyter.devices import Gpu
from kcoral_jupyter.hosts.packages.worker.gpu_builds import Builds, choose

CARDS = {"K80": 37, "P100": 60, "V100": 70, "T4": 75, "H100": 90, "B200": 100, "RTX 5090": 120}


def machine(card, driver):
    return [Gpu(0, "GPU-0", card, 0, f"sm_{CARDS[card]}", f"{driver}.1.2")]


@pytest.fixture(autouse=True)
def processor(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")


@pytest.mark.parametrize(
    ("version", "card", "driver", "build"),
    [
        ("2.14.1", "H100", 580, "2.14.1"),
        ("2.14.1+cpu", "T4", 595, "2.14.1"),
        ("2.14.1", "H100", 550, "2.14.1+cu126"),
        ("2.14.1", "V100", 580, "2.14.1+cu126"),
        ("2.11.0", "RTX 5090", 570, "2.11.0+cu128"),
        ("2.10.0", "V100", 535, "2.10.0"),
        ("2.10.0", "P100", 535, "2.10.0+cu126"),
        ("2.7.1", "B200", 580, "2.7.1+cu128"),
        ("2.6.0", "T4", 470, "2.6.0+cu118"),
        ("2.31.0", "B200", 700, "2.31.0"),
        ("3.0.0", "H100", 700, "3.0.0"),
    ],
)
def test_the_build_suits_the_driver_and_the_card(version, card, driver, build):
    ways = choose({"torch": version}, {}, {}, machine(card, driver))
    assert ways[0].pins == {"torch": build} and not ways[0].uv_options
    assert "torch" not in ways[0].refusals
    label = build.partition("+")[2]
    backend = next((way.uv_options for way in ways if way.uv_options), None)
    if label:
        assert backend == [f"--torch-backend={label}"]
    else:  # The error that is shown, which is the last, must not be about PyTorch's index.
        assert backend is None and not ways[-1].pins


@pytest.mark.parametrize(
    ("version", "card", "driver", "line"),
    [
        ("2.16.0", "H100", 550, "torch==2.14.1+cu126 torchvision==0.29.1+cu126 --extra-index-url"),
        ("2.15.0", "V100", 580, "torch==2.14.1+cu126 torchvision==0.29.1+cu126"),
        ("2.14.1", "RTX 5090", 575, "torch==2.13.0+cu129 torchvision==0.28.0+cu129"),
        ("2.6.0", "B200", 580, "torch==2.14.1+cu130"),
        ("2.13.0", "K80", 470, "torch==2.7.1+cu118"),
        ("2.13.0", "T4", 418, "Update the driver"),
    ],
)
def test_a_version_with_no_build_is_refused_with_the_newest_that_has(version, card, driver, line):
    (way,) = choose({"torch": version, "torchvision": "0.1"}, {}, {}, machine(card, driver))
    assert line in way.refusals["torch"] and card in way.refusals["torch"]


def test_on_arm_an_early_torch_from_pypi_has_no_cuda(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    for version, build in [("2.9.1", "2.9.1+cu130"), ("2.11.0", "2.11.0")]:
        assert choose({"torch": version}, {}, {}, machine("H100", 580))[0].pins["torch"] == build


@pytest.mark.parametrize(
    ("others", "build", "extra"),
    [
        ({"jax": "0.10.2"}, "2.13.0", "cuda13"),
        ({"jax": "0.6.2"}, "2.13.0+cu126", "cuda12"),
        ({"tensorflow": "2.21.0"}, "2.13.0+cu126", "cuda12"),
        ({"cupy-cuda12x": "14.0.0"}, "2.13.0+cu126", "cuda12"),
        ({"cupy-cuda13x": "14.0.0"}, "2.13.0", "cuda13"),
    ],
)
def test_frameworks_agree_on_one_cuda(others, build, extra):
    way = choose({"torch": "2.13.0", **others}, {}, {}, machine("H100", 580))[0]
    assert (way.pins["torch"], way.extras["jax"]) == (build, extra)


def test_what_is_installed_decides():
    notebook = {"torch": "2.13.0", "jax": "0.10.2"}
    way = choose(notebook, {"jax-cuda12-plugin": "0.10.2"}, {}, machine("H100", 580))[0]
    assert way.pins == {"torch": "2.13.0+cu126"}
    (way,) = choose(notebook, {"torch": "2.13.0"}, {}, machine("H100", 580))
    assert way.extras["jax"] == "cuda13" and not way.conflict(["nvidia-nccl-cu13"])
    assert "CUDA 12 and 13" in way.conflict(["tensorflow", "nvidia-nccl-cu12"])


@pytest.mark.parametrize("gpus", [machine("H100", 580), machine("V100", 535), []])
def test_the_users_build_is_kept_and_torchvision_follows_it(gpus):
    chosen = {"torch": "2.14.1+cu126"}
    ways = choose({"torch": "2.16.0", "torchvision": "0.31.0"}, chosen, chosen, gpus)
    assert [way.uv_options for way in ways] == [[], ["--torch-backend=cu126"]]
    for way in ways:
        assert way.pins == {**chosen, "torchvision": "0.29.1+cu126"} and not way.refusals


def test_a_build_for_another_machine_is_replaced_with_its_libraries():
    installed = {"torch": "2.13.0", "nvidia-nccl-cu13": "2", "nvidia-cudnn-cu13": "9"}
    way = choose({"torch": "2.13.0"}, installed, {}, machine("V100", 580))[0]
    resolved = ["torch", "nvidia-nccl-cu12", "nvidia-cudnn-cu12"]
    assert way.pins == {"torch": "2.13.0+cu126"} and not way.conflict(resolved)
    assert way.stale(resolved, installed) == {"nvidia-nccl-cu13", "nvidia-cudnn-cu13"}


def test_xgboost_makes_do_with_the_nccl_of_torch():
    (way,) = choose({"torch": "2.13.0"}, {"torch": "2.13.0"}, {}, machine("H100", 580))
    resolved = ["xgboost", "nvidia-nccl-cu12"]
    assert way.left_out(resolved) == {"nvidia-nccl-cu12"} and not way.conflict(resolved)
    assert not way.stale(resolved, ["nvidia-nccl-cu13"])


def test_nothing_is_chosen_without_a_gpu():
    assert choose({"torch": "2.16.0", "jax": "0.10.2"}, {}, {}, []) == [Builds()]
