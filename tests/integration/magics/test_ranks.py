"""`%%kcoral --ranks`, with real processes and gloo."""

import re

import pytest
import torch

from tests.support.server import eventually, is_gone

RANKS = "%%kcoral --ranks 2\n"
MODEL = """
import os, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
class Net(torch.nn.Linear): pass
torch.manual_seed(0)
model, X, y = Net(3, 1), torch.randn(8, 3), torch.randn(8, 1)
optimiser, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
def train(net, X, y):
    for _ in range(3):
        optimiser.zero_grad()
        (loss := (net(X) - y).square().mean()).backward()
        optimiser.step()
        losses.append(loss.item())
"""
WEIGHTS = "[round(each, 5) for each in model.weight[0].tolist()], len(losses)"
PIDS = "import os, time, torch.distributed as dist\nprint('pid', os.getpid())\ndist.barrier()\n"


def has_no_process_left(cell):
    pids = re.findall(r"pid (\d+)", cell.stdout)
    return len(pids) == 2 and all(is_gone(int(pid)) for pid in pids)


@pytest.mark.system
def test_the_notebooks_model_is_the_trained_one(server, open_notebook, kernel, stock):
    notebook = open_notebook(server, kernel)
    (notebook.folder / "shards.py").write_text("def of(rank): return slice(rank, None, 2)")
    (notebook.folder / "1.txt").write_text("one")
    notebook.run(MODEL + "original = model")
    cell = notebook.run(
        f"{RANKS}import shards, threading\nrank = int(os.environ['LOCAL_RANK'])\n"
        "model, lock = DDP(model), threading.Lock()\n"
        "train(model, X[shards.of(rank)], y[shards.of(rank)])\n"
        "print(open(f'{rank}.txt').read() if rank else dist.get_backend())\n"
        "display({'rank': rank})\nopen(f'out{rank}', 'w').close()\ndist.get_world_size()"
    )
    assert sorted(cell.stdout.splitlines()) == ["[rank 1] one", "[rank 1] {'rank': 1}", "gloo"]
    assert [each["text/plain"] for each in cell.shown] == ["{'rank': 0}", "2"]
    assert "`model` came back without its DistributedDataParallel" in cell.notices
    assert "Not back from rank 0: `lock`" in cell.notices
    assert (notebook.folder / "out1").exists()
    assert (
        notebook.run("model is original, rank, 'RANK' in os.environ").result == "(True, 0, False)"
    )
    stock.run(MODEL + "train(model, X, y)")
    again = f"train(model, X, y)\n{WEIGHTS}"
    assert notebook.run(again).result == stock.run(again).result


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("raise KeyError('of one')", "KeyError", "error of rank 1"),
        ("os.kill(os.getpid(), 9)", "RankDied", "Rank 1 was killed by SIGKILL"),
    ],
)
@pytest.mark.system
def test_when_one_rank_fails_all_end(notebook, fault, error, words):
    cell = notebook.fails(f"{RANKS}{PIDS}if dist.get_rank(): {fault}\ndist.barrier()", error)
    assert words in cell.traceback and has_no_process_left(cell)
    assert notebook.remote("1 + 1").result == "2"


@pytest.mark.system
def test_an_interrupt_keeps_what_rank_0_has_done(notebook):
    notebook.run("steps = []")
    cell = notebook.start(f"{RANKS}{PIDS}steps.append(1)\nprint('begun')\ntime.sleep(600)")
    notebook.wait_until(lambda: cell.stdout.count("begun") == 2)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt" and has_no_process_left(cell)
    assert notebook.run("steps").result == "[1]"


@pytest.mark.system
def test_rank_0_is_freed_from_a_collective_and_its_work_kept(notebook):
    notebook.run("steps = []")
    stuck = "print('begun')\ntime.sleep(600) if dist.get_rank() else dist.barrier()"
    cell = notebook.start(f"{RANKS}{PIDS}steps.append(1)\n{stuck}")
    notebook.wait_until(lambda: cell.stdout.count("begun") == 2)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt" and has_no_process_left(cell)
    uneven = "steps.append(2)\nif dist.get_rank() == 0: dist.barrier()"
    assert "Rank 1 had finished" in notebook.fails(RANKS + PIDS + uneven, "RuntimeError").traceback
    assert notebook.run("steps").result == "[1, 2]"


@pytest.mark.system
def test_rank_0_has_time_for_its_own_answer_to_an_interrupt(notebook):
    code = "try: print('begun'); time.sleep(600)\nexcept KeyboardInterrupt: time.sleep(3); x = 1"
    cell = notebook.start(RANKS + PIDS + code)
    notebook.wait_until(lambda: cell.stdout.count("begun") == 2)
    notebook.interrupt()
    assert has_no_process_left(notebook.finish(cell)) and notebook.run("x").result == "1"


@pytest.mark.system
def test_a_slow_hand_over_outlasts_another_ranks_error(notebook):
    code = """
import threading
class Slow:
    def __init__(self): self.lock = threading.Lock()  # So that its hook is used.
    def __reduce__(self):
        if not os.path.exists("pickling"):
            open("pickling", "w")
            time.sleep(4)
        return Slow, ()
if dist.get_rank():
    while not os.path.exists("pickling"): time.sleep(0.01)
    1 / 0
slow, trained = Slow(), [7]
"""
    notebook.fails(f"{RANKS}{PIDS}{code}", "ZeroDivisionError")
    assert notebook.run("trained").result == "[7]"


@pytest.mark.system
def test_ranks_read_files_that_have_yet_to_come(notebook):
    (data := notebook.folder / "data").mkdir()
    (notebook.folder / ".gitignore").write_text("data")
    for n in range(100):
        (data / str(n)).write_bytes(bytes([n]) * 100_000)
    read = "for n in range(100): assert open('dat' + f'a/{n}', 'rb').read() == bytes([n]) * 100_000"
    assert notebook.run(f"{RANKS}{read}\nn").result == "99"


@pytest.mark.system
def test_in_the_background_and_with_a_killed_worker(notebook, gate):
    notebook.run("class Step(list): pass\nsteps = Step()")
    code = f"%%kcoral --ranks 2 --background\n{PIDS}steps.append(1)\nprint('begun')\n{gate.code}"
    cell = notebook.run(code)
    notebook.wait_until(lambda: cell.stdout.count("begun") == 2)
    assert notebook.run("now = %kcoral_peek steps\nnow, type(now) is Step").result == "([1], True)"
    notebook.run("%kcoral_restart --discard")
    eventually(lambda: has_no_process_left(cell))
    gate.open()
    notebook.run(code)
    assert notebook.run("steps").result == "[1]"


@pytest.mark.system
def test_an_input_that_cannot_be_pickled_is_named(notebook):
    notebook.remote("import threading\nlock = threading.Lock()")
    said = notebook.fails("%%kcoral --ranks all\nlock", "CannotMove").traceback
    assert "Cannot give the ranks `lock`: lock is a thread lock" in said


@pytest.mark.system
def test_accelerate(notebook, stock):
    stock.run(MODEL + "train(model, X, y)")
    notebook.run(MODEL + "net = model")
    notebook.run(
        f"{RANKS}from accelerate import Accelerator\naccelerator = Accelerator()\n"
        "net, optimiser = accelerator.prepare(net, optimiser)\n"
        "shard = slice(accelerator.process_index, None, accelerator.num_processes)\n"
        "train(net, X[shard], y[shard])"
    )
    assert notebook.run(WEIGHTS).result == stock.run(WEIGHTS).result
    assert notebook.run("shard.step").result == "2"


@pytest.mark.system
def test_transformers_trainer(notebook):
    notebook.run(
        "import torch, transformers as t\n"
        "model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1))\n"
        "rows = [dict(input_ids=[1, 2, 3], labels=[1, 2, 3])] * 8\n"
        "before = model.lm_head.weight.detach().clone()"
    )
    cell = notebook.run(
        f"{RANKS}args = t.TrainingArguments('out', per_device_train_batch_size=2, use_cpu=True)\n"
        "trainer = t.Trainer(model, args, train_dataset=rows)\ntrainer.train().global_step"
    )
    assert cell.result == "6"
    assert notebook.run("torch.equal(before, model.lm_head.weight)").result == "False"
    assert (notebook.folder / "out/checkpoint-6/config.json").exists()


def test_each_rank_has_its_own_gpu(start_stand_in_server, open_notebook):
    notebook = open_notebook(start_stand_in_server())
    notebook.run("%kcoral_connect --gpus 2")
    notebook.remote("import torch\nweights = alias = torch.ones(2, device='cuda')")
    cell = notebook.run(
        "%%kcoral --ranks all\nweights += 1\n"
        "print(weights.device, torch.cuda.current_device(), torch.distributed.get_backend())"
    )
    assert sorted(cell.stdout.splitlines()) == ["[rank 1] cuda:1 1 nccl", "cuda:0 0 nccl"]
    assert notebook.remote("alias").result == "tensor([2., 2.], device='cuda:0')"
    assert "has 2" in notebook.fails("%%kcoral --ranks 3\npass", "UsageError").traceback


@pytest.mark.gpu
def test_nccl(start_server, open_notebook, stock):
    server = start_server("--device", "gpu")
    notebook = open_notebook(server)
    notebook.run(f"%kcoral_connect --gpus {min(torch.cuda.device_count(), 2)}")
    notebook.run(MODEL)
    notebook.remote("model.cuda(); X, y = X.cuda(), y.cuda()")
    notebook.run(
        "%%kcoral --ranks all\nshard = slice(dist.get_rank(), None, dist.get_world_size())\n"
        "assert dist.get_backend() == 'nccl'\ntrain(DDP(model), X[shard], y[shard])"
    )
    stock.run(MODEL + "train(model, X, y)")
    rounded = WEIGHTS.replace("5", "3")
    assert notebook.run(rounded).result == stock.run(rounded).result
