"""A session whose GPU torch or JAX cannot use. Here NVML is made up, and torch is for the CPU."""

import re
import shutil

import pytest

from tests.support import cuda
from tests.support.paths import ROOT

pytestmark = pytest.mark.system  # Each test starts a server and a worker that imports torch.

CHOOSE = 'device = "cuda" if torch.cuda.is_available() else "cpu"'
REMEDY = re.compile(r"`%kcoral %pip install torch==2\.\d+\.\d\+cu1\d\d .*--extra-index-url \S+`")
FAKE_NVML = ROOT / "tests/support/fake_nvml.py"


def refusal(notebook, code):
    return notebook.fails(f"%%kcoral\n{code}", "GpuUnusable").traceback


@pytest.mark.parametrize("spare", ["0", "1"])
def test_each_use_fails_and_the_remedy_runs(gpu_server, open_notebook, kernel, spare):
    server = gpu_server("--spare-workers", spare, NVIDIA_FAKE_DRIVER="550.54")
    notebook = open_notebook(server, kernel=kernel)
    said = refusal(notebook, f"import torch\n{CHOOSE}")
    assert "driver 550.54" in said and "+cu126" in said and REMEDY.search(said)
    for code in (
        "import torch\ntorch.ones(3).sum()",
        "from torch.nn import Linear",
        "__import__('tor' + 'ch').cuda.device_count()",
        "__import__('tor' + 'ch').accelerator.is_available()",
    ):
        assert REMEDY.search(refusal(notebook, code))
    assert notebook.remote("6 * 7").result == "42"
    cell = notebook.run("%kcoral %pip install torch --no-index --dry-run --no-deps")
    assert "already satisfied" in cell.stdout


def test_a_value_that_arrives_is_a_use(gpu_server, open_notebook):
    notebook = open_notebook(gpu_server())
    notebook.run(
        "import torch\nx = {'a': [torch.ones(3)]}\nmodel = torch.nn.Linear(3, 1)\n"
        "def draw(): return torch.rand(1)\n"
        "torch.manual_seed(0)\ntorch.nn.Module.draw = draw"
    )
    for code in ("x['a'][0] * 2", "x['a'][0] * 2", "list(model.parameters())", "draw()"):
        assert REMEDY.search(refusal(notebook, code))
    assert "pip" in notebook.run("%kcoral %pip --version").stdout


def test_a_tensor_alone_is_a_use(gpu_server, open_notebook):
    notebook = open_notebook(gpu_server())
    notebook.run("import torch\nx = torch.ones(3)")
    for _ in range(2):
        assert REMEDY.search(refusal(notebook, "x * 2"))
    assert notebook.remote("y = 6 * 7\ny").result == "42"


def test_a_script_does_not_fall_back(gpu_server, open_notebook):
    notebook = open_notebook(gpu_server())
    (notebook.folder / "train.py").write_text(f"import torch\n{CHOOSE}\nprint('on', device)")
    said = notebook.remote("!python train.py").stdout
    assert "GpuUnusable" in said and REMEDY.search(said) and "on cpu" not in said
    assert "on cpu" in notebook.remote("!CUDA_VISIBLE_DEVICES= python train.py").stdout


def test_a_session_without_a_gpu_is_untouched(gpu_server, open_notebook):
    notebook = open_notebook(gpu_server())
    hide = "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = ''"
    notebook.remote(hide)
    assert notebook.remote(f"import torch\n{CHOOSE}\ndevice").result == "'cpu'"
    notebook.run("%kcoral_connect --gpus 0 --name other")
    cell = notebook.remote("import torch\nhasattr(torch.cuda.is_available, '__wrapped__')")
    assert cell.result == "False"


def test_broken_libraries(gpu_server, open_notebook, tmp_path):
    (tmp_path / "extra" / "torch.py").write_text("raise ImportError('undefined: ncclCommShrink')")
    notebook = open_notebook(gpu_server())
    for _ in range(2):
        said = refusal(notebook, f"import torch\n{CHOOSE}")
        assert "ncclCommShrink" in said and "%pip install" in said


@pytest.mark.system
def test_jax_does_not_fall_back(gpu_server, open_notebook, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    notebook = open_notebook(gpu_server(NVIDIA_FAKE_DRIVER="550.54"))
    notebook.remote("import jax")
    for _ in range(2):
        assert "jax[cuda12]==" in refusal(notebook, "jax.numpy.ones(3)")
    notebook.remote("jax.config.update('jax_platforms', 'cpu')")
    assert notebook.remote("int(jax.numpy.ones(3).sum())").result == "3"


@pytest.fixture
def with_cuda_torch(start_server, open_notebook, tmp_path):
    """Opens a notebook whose worker has torch for CUDA 13, and a made-up NVML."""

    def open_with(has_driver=True, **variables):
        shutil.copy(FAKE_NVML, tmp_path / "pynvml.py")
        variables |= cuda.stand_in() if has_driver else {"PYTHONPATH": ""}
        variables["PYTHONPATH"] += f":{tmp_path}:{ROOT}:{ROOT / 'server'}"
        cli = cuda.program("kcoral-jupyter")
        return open_notebook(start_server("--device", "gpu", cli=cli, **variables))

    return open_with


@pytest.mark.system
def test_a_card_that_the_build_has_no_code_for(with_cuda_torch):
    said = refusal(with_cuda_torch(NVIDIA_FAKE_CAPABILITY="70"), "import torch")
    assert "code only for sm_75" in said and "+cu126" in said


@pytest.mark.system
@pytest.mark.parametrize(("driver", "remedy"), [("550.54", "+cu126"), ("580.1", "LD_LIBRARY_PATH")])
def test_a_driver_that_cuda_does_not_start_on(with_cuda_torch, driver, remedy):
    notebook = with_cuda_torch(has_driver=False, NVIDIA_FAKE_DRIVER=driver)
    for code in (f"import torch\n{CHOOSE}", "import torch"):
        said = refusal(notebook, code)
        assert "which does not start" in said and remedy in said


@pytest.mark.system
@pytest.mark.parametrize("driver", ["580.1", "535.1"])
def test_a_gpu_that_works_is_used_whatever_the_table_says(with_cuda_torch, driver):
    notebook = with_cuda_torch(NVIDIA_FAKE_DRIVER=driver)
    notebook.remote("import torch, cudasim")
    if driver == "580.1":
        assert notebook.remote("cudasim.contexts() is None").result == "True"
    cell = notebook.remote(
        "@torch.compile(backend='eager', fullgraph=True)\n"
        "def step(x): return x + torch.cuda.is_available()\n"
        f"{CHOOSE}\ndevice, step(torch.zeros(1)).item()"
    )
    assert cell.result == "('cuda', 1.0)"


def test_the_card_with_the_most_free_memory_is_taken(gpu_server, open_notebook):
    server = gpu_server(NVIDIA_FAKE_CARDS="used:78,used:10,used:1")
    code = "import os\nprint(os.environ['CUDA_VISIBLE_DEVICES'], end='')"
    assert [open_notebook(server).remote(code).stdout for _ in range(3)] == ["2", "1", "2"]
