"""GPU tensors, on a simulated device and, under the `gpu` marker, on a real one."""

import pytest


@pytest.fixture(
    params=["simulated_device", "wrapped_device", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def notebook(request, gpu_server, start_server, open_notebook):
    is_real = request.param == "cuda"
    notebook = open_notebook((start_server if is_real else gpu_server)("--device", "gpu"))
    notebook.remote(
        "import torch\n"
        + ("gpu = 'cuda'" if is_real else f"__import__({request.param!r}); gpu = 'sim'")
    )
    notebook.kind = request.param
    return notebook


def test_tensors_come_home_on_the_cpu_and_stay_on_the_gpu(notebook):
    notebook.remote(
        "big = torch.arange(1e6).to(gpu)\nrow = big[:3]\n"
        "deep = {'a': [torch.tensor([1.5, 1e30], dtype=torch.bfloat16).to(gpu)]}"
    )
    assert notebook.run("print(row, deep, big.device)").stdout == (
        "tensor([0., 1., 2.]) {'a': [tensor([1.5000e+00, 1.0003e+30], dtype=torch.bfloat16)]} cpu\n"
    )
    notebook.run("big[1] = -1")
    assert (
        notebook.remote("row += 1\nrow.cpu().tolist(), big.device.type == gpu").result
        == "([1.0, 0.0, 3.0], True)"
    )
    assert notebook.run("big[:4].tolist()").result == "[1.0, 0.0, 3.0, 3.0]"
    notebook.run("host = row.numpy()")
    notebook.remote("print(host)")
    notebook.run("host[0] = 9")
    assert notebook.remote("host.tolist()").result == "[9.0, 0.0, 3.0]"
    assert "text/html" in notebook.remote("big.cpu().reshape(1000, 1000).to(gpu)").shown[0]


def test_a_model_is_trained_there_and_looked_at_here(notebook):
    notebook.run("model = torch.nn.Linear(2, 1, bias=False)\ntorch.nn.init.ones_(model.weight);")
    step = "opt.zero_grad(); model(torch.ones(1, 2).to(gpu)).sum().backward(); opt.step()\n"
    notebook.remote(
        "model.to(gpu)\nopt = torch.optim.SGD(model.parameters(), 0.25, foreach=False)\n" + step
    )
    assert (
        notebook.run("print(model)\nmodel.weight.tolist(), model.weight.grad.tolist()").result
        == "([[0.75, 0.75]], [[1.0, 1.0]])"
    )
    notebook.run("model.eval()\nmodel.load_state_dict({'weight': torch.full((1, 2), 2.0)})")
    assert (
        notebook.remote(step + "model.weight.device.type == gpu, model.training").result
        == "(True, False)"
    )
    notebook.run("model.weight.data = model.weight.data * 2")
    assert notebook.remote(step + "model.weight.device.type == gpu").result == "True"
    assert notebook.run("model.weight.tolist()").result == "[[3.25, 3.25]]"


def test_state_from_a_local_step_joins_its_parameter(notebook):
    notebook.remote(
        "p = torch.ones(2).to(gpu).requires_grad_()\np.grad = torch.ones(2).to(gpu)\n"
        "opt = torch.optim.SGD([p], 0.25, momentum=0.5, foreach=False)"
    )
    notebook.run("opt.step()")
    notebook.remote("opt.step()")
    assert (
        notebook.run("p.tolist(), opt.state[p]['momentum_buffer'][0].item()").result
        == "([0.375, 0.375], 1.5)"
    )


def test_tensors_stay_on_the_gpu_when_a_local_cell_moves_them_about(notebook):
    notebook.remote("a, held = torch.ones(2).to(gpu), {'b': torch.ones(2).to(gpu)}")
    notebook.run("renamed = a; del a; held['n'] = 1")
    notebook.remote("pass")
    assert notebook.remote("renamed.device.type == held['b'].device.type == gpu").result == "True"


def test_a_write_that_torch_does_not_see_is_fetched(gpu_server, open_notebook):
    notebook = open_notebook(gpu_server())
    notebook.remote(
        "import ctypes, torch, simulated_device\nt = torch.zeros(2, dtype=torch.uint8).to('sim')"
    )
    notebook.run("t")
    notebook.remote("ctypes.memset(t.data_ptr(), 7, 1);")
    assert notebook.run("t.tolist()").result == "[7, 0]"
    notebook.remote("del t")
    assert notebook.remote("len(simulated_device.allocated)").result == "0"


def test_a_cpu_device_variable_is_pointed_out_once(gpu_server, open_notebook):
    notebook = open_notebook(gpu_server())
    notebook.run("device = 'cpu'")
    assert '`device` says "cpu"' in notebook.remote("device").notices
    notebook.run("device = 'c' + 'pu'")
    assert not notebook.remote("device").notices


def test_a_seed_reaches_the_gpu_each_time_it_is_set(gpu_server, open_notebook):
    notebook = open_notebook(gpu_server())
    notebook.remote("import torch\nfrom simulated_device import Backend")
    for code, seeds in (
        ("torch.manual_seed(7)", [7]),
        ("torch.rand(1)", []),
        ("torch.manual_seed(7); torch.rand(1)", [7]),
    ):
        notebook.run(code)
        assert notebook.remote("print(Backend.seeds); Backend.seeds.clear()").stdout == f"{seeds}\n"


def test_device_faults(gpu_server, open_notebook, kernel):
    notebook = open_notebook(gpu_server(), kernel)
    notebook.remote(
        "import torch\nfrom simulated_device import Backend, allocated\n"
        "large, small = torch.ones(1 << 20).to('sim'), torch.ones(9).to('sim')"
    )
    failed = notebook.fails(
        notebook.magic
        + (
            "def train():\n    batch = large + 1\n"
            "    raise torch.OutOfMemoryError('out of memory')\ntrain()"
        ),
        "OutOfMemoryError",
    )
    assert "The largest on the GPU: `large` (4.0 MiB) and `small`" in failed.traceback
    assert notebook.remote("len(allocated)").result == "2"
    late = notebook.fails(notebook.magic + "Backend.pending = 'launch failed'", "RuntimeError")
    assert "launch failed" in late.traceback and "%kcoral_restart" not in late.traceback
    broken = notebook.fails(
        notebook.magic + "Backend.pending, Backend.sticky = 'illegal address', True", "RuntimeError"
    )
    assert "%kcoral_restart" in broken.traceback
    notebook.run("%kcoral_restart")
    assert notebook.remote("1").result == "1"


@pytest.mark.gpu
def test_real_cuda_faults(start_server, open_notebook):
    notebook = open_notebook(start_server("--device", "gpu"))
    assert notebook.remote("import torch\ntorch.cuda.is_initialized()").result == "False"
    failed = notebook.fails(
        "%%kcoral\nt = torch.ones(9, device='cuda')\ntorch.empty(1 << 42, device='cuda')",
        "OutOfMemoryError",
    )
    assert "`t`" in failed.traceback
    failed = notebook.attempt("%%kcoral\nbad = t[torch.tensor([99], device='cuda')]")
    assert failed.status == "error" and "%kcoral_restart" in failed.traceback
    notebook.run("%kcoral_restart")
    assert notebook.remote("torch.ones(1, device='cuda').item()").result == "1.0"
