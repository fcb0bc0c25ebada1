"""A `device` that a Mac has made."""

import pytest

USES = """layer = torch.nn.Linear(2, 2).to({0})
x = torch.ones(2).to({0}) + torch.zeros(2, device={0})
buffer = io.BytesIO(); torch.save(torch.ones(2), buffer); buffer.seek(0)
layer(x + torch.load(buffer, map_location={0})).device.type"""
MADE_AT_HOME = """import argparse, io, torch
device, real = 'mps', torch.device('mps')
args = argparse.Namespace(run=[torch.device('mps', 0)], steps=0)"""


def check(notebook, wanted):
    notebook.run(MADE_AT_HOME)
    assert '`args.run[0]` says "mps"' in notebook.remote("args.steps").notices
    assert "mps" not in notebook.remote("args.steps").notices
    for device in ("device", "real", "args.run[0]", "'mps'"):
        assert notebook.remote(USES.format(device)).result == repr(wanted)
    notebook.remote("args.steps += 1\nkept = [real]")
    assert notebook.remote(USES.format("kept[0]")).result == repr(wanted)
    assert notebook.run("device, args.run[0].type, args.steps").result == "('mps', 'mps', 1)"


def test_it_means_the_workers_gpu(notebook):
    check(notebook, "cuda")


def test_it_means_the_cpu_of_a_worker_with_no_gpu(server, open_notebook):
    check(open_notebook(server), "cpu")


@pytest.mark.parametrize("code", ["", "'mps' if torch.backends.mps.is_available() else 'cpu'"])
def test_other_cells_pay_nothing(server, open_notebook, code):
    notebook = open_notebook(server)
    notebook.run(MADE_AT_HOME)
    notebook.remote("torch.ones(1, device=device)")
    assert notebook.remote(f"{code}\ntorch._C._len_torch_function_stack()").result == "0"
