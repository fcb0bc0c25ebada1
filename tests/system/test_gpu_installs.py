"""Which build of torch a bare host gets. NVML is made up, and the wheels are mocks."""

import contextlib

import pytest

from tests.support.packages import LINUX, MAC, Made
from tests.support.paths import ROOT
from tests.support.sshd import WHEELHOUSE, Host, wheelhouse

BUILD = "import trainer\nfrom importlib import metadata\nmetadata.version('torch')"
LIBRARIES = (
    "from importlib import metadata\n"
    "sorted(p.name for p in metadata.distributions() if p.name.startswith('nvidia_nccl'))"
)


def torch(version, cuda=0, tag=LINUX):
    files = {
        "torch/__init__.py": "SAME_IN_EACH_BUILD = True",
        "torch/version.py": f"__version__ = {version!r}",
        "torch/_C.so": version + tag,
    }
    return Made("torch", files, version, [f"nvidia-nccl-cu{cuda}"] if cuda else [], tag)


@pytest.fixture
def connect(open_notebook, tmp_path):
    """Opens a Mac's notebook that has a version of torch, on a new host with such a card."""
    index = tmp_path / "index"
    site = tmp_path / "laptop" / "site-packages"
    site.mkdir(parents=True)
    for version, cuda in [("2.14.1", 13), ("2.14.1+cu126", 12), ("2.15.0", 13)]:
        torch(version, cuda).publish(index)
    for cuda in (12, 13):
        Made(f"nvidia_nccl_cu{cuda}", {"nvidia/nccl/libnccl.so.2": str(cuda)}).publish(index)
    for name, needs in [("trainer", "torch"), ("for_twelve", "nvidia-nccl-cu12")]:
        Made(name, "V = 1", needs=[needs]).publish(index).install(site)
    nvml = {"pynvml.py": (ROOT / "tests/support/fake_nvml.py").read_text()}
    Made("nvidia_ml_py", nvml, "99").publish(index).install(site)
    links = f"{WHEELHOUSE} {index}"

    def connect(version, driver, capability=90):
        torch(version, tag=MAC).install(site)
        card = {"NVIDIA_FAKE_DRIVER": driver, "NVIDIA_FAKE_CAPABILITY": capability}
        host = Host(tmp_path, **wheelhouse() | card | {"PIP_FIND_LINKS": links})
        stack.enter_context(host.running())
        notebook = open_notebook(PYTHONPATH=str(site), **host.env)
        assert "Simulated" in notebook.run("%kcoral_connect ssh://GpuBox").notices
        return notebook

    with contextlib.ExitStack() as stack:
        yield connect


@pytest.mark.parametrize(("driver", "capability"), [("550.54", 90), ("580.1", 70)])
def test_an_old_driver_or_card_gets_the_build_for_cuda_12(connect, driver, capability):
    notebook = connect("2.14.1", driver, capability)
    assert notebook.remote(BUILD).result == "'2.14.1+cu126'"
    assert notebook.remote(LIBRARIES).result == "['nvidia_nccl_cu12']"


def test_a_second_version_of_cuda_is_refused(connect):
    notebook = connect("2.14.1", "580.1")
    assert notebook.remote(BUILD).result == "'2.14.1'"
    said = notebook.fails("%%kcoral\nimport for_twelve", "ModuleNotFoundError").traceback
    assert "CUDA 12 and 13" in said
    assert notebook.remote(LIBRARIES).result == "['nvidia_nccl_cu13']"


def test_a_version_with_no_build_is_refused_and_the_users_repair_is_kept(connect):
    notebook = connect("2.15.0", "550.54")
    said = notebook.fails("%%kcoral\nimport torch", "ModuleNotFoundError").traceback
    assert "has no build for" in said and "%kcoral %pip install torch==2.14.1+cu126" in said
    assert notebook.remote(LIBRARIES).result == "[]"
    notebook.run("%kcoral %pip install torch==2.14.1+cu126")
    assert notebook.remote(BUILD).result == "'2.14.1+cu126'"
    assert notebook.remote(LIBRARIES).result == "['nvidia_nccl_cu12']"
