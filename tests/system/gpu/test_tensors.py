"""GPU tensors: on CUDA, and on a device that shows no storages, as lazy backends do not."""

import pytest


@pytest.fixture(params=["stand-in", "wrapped", pytest.param("card", marks=pytest.mark.gpu)])
def notebook(request, start_stand_in_server, gpu_server, start_server, open_notebook):
    if request.param == "wrapped":
        notebook = open_notebook(gpu_server("--device", "cpu"))
        notebook.remote("import torch, wrapped_device\ngpu = 'sim'")
    else:
        is_real = request.param == "card"
        notebook = open_notebook(
            start_server("--device", "gpu") if is_real else start_stand_in_server()
        )
        notebook.remote("import torch\ngpu = 'cuda'")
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


def test_a_write_that_torch_does_not_see_is_fetched(start_stand_in_server, open_notebook):
    notebook = open_notebook(start_stand_in_server())
    notebook.remote("import ctypes, torch\nt = torch.zeros(2, dtype=torch.uint8, device='cuda')")
    notebook.run("t")
    notebook.remote("ctypes.CDLL(None).cudaMemsetAsync(ctypes.c_void_p(t.data_ptr()), 7, 1, None);")
    assert notebook.run("t.tolist()").result == "[7, 0]"
    notebook.remote("del t")
    assert notebook.remote("torch.cuda.memory_allocated()").result == "0"


def test_a_cpu_device_variable_is_pointed_out_once(gpu_server, open_notebook):
    notebook = open_notebook(gpu_server())
    notebook.run("device = 'cpu'")
    assert '`device` says "cpu"' in notebook.remote("device").notices
    notebook.run("device = 'c' + 'pu'")
    assert not notebook.remote("device").notices
    notebook.run("import argparse, torch\nargs = argparse.Namespace(run=[torch.device('cpu')])")
    assert '`args.run[0]` says "cpu"' in notebook.remote("args").notices
    notebook.run("config, words = {'trainer': {'accelerator': 'cpu'}}, ['cpu']")
    told = notebook.remote("config, words").notices
    assert '`config["trainer"]["accelerator"]` says' in told and "words" not in told


def test_reading_one_layer_copies_only_that_off_the_gpu(start_stand_in_server, open_notebook):
    def bytes_to_host():
        return int(notebook.remote("import cudasim\ncudasim.counters()['d2h_bytes']").result)

    notebook = open_notebook(start_stand_in_server())
    layers = "torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(16)])"
    notebook.remote(f"import torch\nmodel = {layers}.cuda()")
    notebook.run("len(model)")
    total = notebook.remote("model[3].weight.cpu().sum().item()").result
    before = bytes_to_host()
    assert notebook.run("model[3].weight.sum().item()").result == total
    assert 1 << 20 <= bytes_to_host() - before <= 2 << 20
