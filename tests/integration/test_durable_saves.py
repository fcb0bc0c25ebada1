"""A save is durable, or it is not called one: crashes, full disks and upgrades."""

import json
import os
import re
import signal

import pytest

from tests.support.server import command, eventually, is_gone, limit_files

BIG = "import numpy\nsmall, big = [1], numpy.ones(1_000_000)\n"
GLOBALS = """\
import numpy as np
class Scale:
    def __init__(self): self.by = 2
    def __setstate__(self, state): self.by = int(np.sum([state['by']]))
class Key:
    def __init__(self, n): self.n = n
    def __hash__(self): return int(np.abs(self.n)) * z_scale.by
    def __eq__(self, other): return self.n == other.n
    def __setstate__(self, state): self.n = np.int64(state['n']) * z_scale.by // 2
z_scale = Scale()
a_table = {Key(3): 'found'}
"""


def worker_pid(notebook):
    return int(notebook.remote("print(__import__('os').getpid())").stdout)


def crash(notebook):
    """Kill the worker under a cell. Returns the error's text, and the magic that it offers."""
    text = notebook.fails(notebook.magic + "__import__('os')._exit(9)", "WorkerDied").traceback
    offer = re.search(r"`(%kcoral_connect --attach \w+)`", text)
    return text, offer and offer[1]


def saves(server):
    return sorted(path.name for path in server.home.glob("sessions/*/worker/*") if path.is_file())


def test_a_crash_costs_only_what_came_after_the_save(server, open_notebook, kernel):
    notebook = open_notebook(server, kernel)
    notebook.remote(BIG + "import threading\nlock = threading.Lock()")
    saved = notebook.run("%kcoral_save").notices
    assert "was saved (7.6 MiB)" in saved and "Not saved: lock is a thread lock" in saved
    assert notebook.remote("big += 1\nlater = big * 2\nlock.locked()").result == "False"
    text, offer = crash(notebook)
    assert "`big`, `later` and `lock`" in text or "`big`, `later`, `lock`" in text
    assert "Lost with it, unless saved:" in text
    notebook.run("small = 'newer'")
    assert "From the save of" in notebook.run(offer).notices
    assert notebook.remote("float(big[0]), small, 'later' in dir()").result == (
        "(1.0, 'newer', False)"
    )


def test_a_save_changes_no_later_answer(notebook):
    notebook.run("import numpy, random\ncfg = {'lr': 1}\nbig = numpy.zeros(1_000_000)")
    notebook.remote("held = [cfg, big]\nbig += 1\nrandom.seed(1)")
    notebook.run("cfg['lr'] = 2\n%kcoral_save\n%kcoral_save\ncfg['lr'] += 1")
    assert notebook.remote("big += 1\nheld[0], sorted(n for n in dir() if 'kept' in n)").result == (
        "({'lr': 3}, [])"
    )
    same = (
        "held[0] is cfg, held[1] is big, int(big[0]), random.random() == random.Random(1).random()"
    )
    assert notebook.run(same).result == "(True, True, 2, True)"


def test_recovered_values_keep_their_ties_to_the_notebooks(notebook):
    notebook.run(
        "import numpy\nclass Run: pass\ncfg = {'lr': 1}\n"
        "model = Run(); model.weights = numpy.zeros(1_000_000)\nview = model.weights[:2]"
    )
    notebook.remote(
        "model.weights += 5\nrun = Run(); run.parts = cfg, model, numpy.ones(1_000_000)"
    )
    notebook.run("%kcoral_save")
    notebook.remote("model.weights += 1")
    text, offer = crash(notebook)
    assert "older copy: `model` and `view`" in text
    notebook.run("cfg['lr'] = 2")
    assert "replaces the notebook's `model`" in notebook.run(offer).notices
    ties = "isinstance(run, Run), run.parts[0] is cfg, run.parts[1] is model, view.tolist(), cfg"
    for side in (notebook.remote, notebook.run):
        assert side(ties).result == "(True, True, True, [5.0, 5.0], {'lr': 2})"


def test_a_local_optimiser_steps_the_recovered_model(start_cuda_server, open_notebook):
    notebook = open_notebook(start_cuda_server())
    notebook.run(
        "import torch\nmodel = torch.nn.Linear(600, 600, bias=False); model.weight.data.fill_(1)\n"
        "opt = torch.optim.SGD(model.parameters(), lr=0.5)"
    )
    step = "model.weight.grad = torch.ones_like(model.weight); opt.step()\n"
    notebook.remote(f"model.cuda()\n{step}")
    notebook.run("%kcoral_save")
    notebook.remote(step * 4)
    notebook.run(crash(notebook)[1])
    cell = notebook.remote(f"{step}model.weight.device.type, model.weight.cpu()[0, 0].item()")
    assert cell.result == "('cuda', 0.0)"


def test_a_backup_outlasts_other_work_and_a_second_crash(notebook):
    notebook.run("import numpy\nclass Run: pass\nweights = numpy.zeros(1_000_000)")
    notebook.remote("weights += 5\nrun = Run(); run.big = numpy.ones(1_000_000)")
    notebook.run("%kcoral_save")
    crash(notebook)
    notebook.remote("other = numpy.full(1_000_000, 7)")
    notebook.run("%kcoral_save")
    notebook.run(crash(notebook)[1])
    assert notebook.run("int(weights[0]), int(other[0]), len(run.big)").result == "(5, 7, 1000000)"


def test_an_older_copy_in_a_newer_save_does_not_hide_the_trained_one(notebook):
    notebook.run("import numpy\nweights = numpy.zeros(1_000_000)")
    notebook.remote("weights[:] += 5")
    notebook.run("%kcoral_save")
    crash(notebook)
    notebook.run("%kcoral weights[0]\n%kcoral_save")
    _, offer = crash(notebook)
    assert re.search("Not taken from .*: `weights`,", notebook.run(offer).notices)
    assert notebook.run(f"del weights\n{offer}\nint(weights[0])").result == "5"


def test_work_since_the_crash_is_not_overwritten_and_the_save_stays(notebook):
    notebook.run("import numpy\nw, v = numpy.zeros(1_000_000), numpy.zeros(1_000_000)")
    notebook.remote("w += 5; v += 5")
    notebook.run("%kcoral_save")
    _, offer = crash(notebook)
    notebook.remote("w[:] += 100; v[0]")
    assert re.search("Not taken from .*: `w`,", notebook.run(offer).notices)
    assert notebook.run("int(w[0]), int(v[0])").result == "(100, 5)"
    notebook.run(f"del w\n{offer}")
    assert notebook.run("int(w[0])").result == "5"


def test_a_new_notebook_gets_the_values_as_they_were_at_the_save(server, open_notebook, kernel):
    first, second = open_notebook(server), open_notebook(server, kernel)
    first.remote("import numpy\nw, lr, big = 'trained', 1, numpy.zeros(1_000_000)")
    first.run("lr = 2; big[0] = 2\n%kcoral_save")
    session = crash(first)[1].split()[-1]
    second.run("w = 'fresh'")
    assert (
        "replaces the notebook's `w`" in second.run(f"%kcoral_connect --attach {session}").notices
    )
    assert second.run("w, lr, int(big[0])").result == "('trained', 2, 2)"


def test_a_copy_that_is_newer_than_the_save_stays(notebook):
    notebook.remote("import numpy\nw = numpy.zeros(1_000_000)")
    notebook.run("%kcoral_save\n%kcoral w[:] += 1")
    notebook.run("w[0]")
    notebook.remote("w[:] += 1")
    notebook.run(crash(notebook)[1])
    assert notebook.run("int(w[0])").result == "1"


def test_the_offer_holds_after_other_sessions(server, open_notebook):
    notebook = open_notebook(KCORAL_TOKEN=server.token)
    notebook.run(f"%kcoral_connect {server.url}")
    notebook.remote(BIG)
    notebook.run("%kcoral_save")
    _, offer = crash(notebook)
    notebook.run(f"%kcoral_disconnect\n%kcoral 1\n{offer}")
    assert notebook.run("len(big)").result == "1000000"
    refused = notebook.fails("%%kcoral\n%kcoral_save", "UsageError")
    assert "Put it in a local cell" in refused.traceback


def test_a_seed_outlasts_the_worker_though_the_notebook_lacks_its_library(notebook):
    notebook.remote("import numpy\nnumpy.random.seed(0)")
    notebook.remote("numpy.random.rand();")
    notebook.run("%kcoral_restart")
    assert notebook.remote("round(numpy.random.rand(), 4)").result == "0.7152"
    assert notebook.run("round(numpy.random.rand(), 4)").result == "0.6028"


def test_a_save_that_lacks_a_value_leaves_the_one_that_has_it(notebook):
    notebook.remote(BIG + "import threading\nrun = {'w': big * 2}")
    notebook.run("%kcoral_save")
    notebook.remote("run['lock'] = threading.Lock()")
    notebook.run("%kcoral_save\n%kcoral_save")
    notebook.run(crash(notebook)[1])
    assert notebook.run("list(run)").result == "['w']"


def test_a_worker_that_dies_as_it_restores_leaves_the_save(start_server, open_notebook, tmp_path):
    notebook = open_notebook(server := start_server(), "kcoral")
    (once := tmp_path / "once").touch()
    notebook.run(
        "%kcoral_connect --name mine\nimport io, os\n"
        f"def make():\n    if os.path.exists({str(once)!r}):\n"
        f"        os.unlink({str(once)!r}); os._exit(9)\n    return 42\n"
        "class Fatal(io.BytesIO):\n    def __reduce_ex__(self, _): return make, ()\nx = [Fatal()]"
    )
    server.save("mine")
    notebook.fails("x", "WorkerDied")
    assert notebook.run("x").result == "[42]"


def test_a_loop_in_the_kernel_can_save(server, open_notebook):
    notebook = open_notebook(server, "kcoral")
    code = "import os\nfor epoch in range(3):\n    if epoch == 2: os._exit(9)\n    %kcoral_save"
    text = notebook.fails(code, "WorkerDied").traceback
    notebook.run(re.search(r"`(%kcoral_connect .*)`", text)[1])
    assert notebook.run("epoch").result == "1"


def test_the_embedded_server_says_that_it_keeps_nothing(open_notebook):
    assert "keeps no sessions" in open_notebook().fails("%kcoral_save", "KCoralError").traceback


def test_a_restored_save_is_kept_until_a_newer_one(start_server, open_notebook, kernel):
    notebook = open_notebook(server := start_server(), kernel)
    notebook.run("%kcoral_connect --name mine")
    notebook.remote(BIG)
    server.save("mine")
    notebook.run(crash(notebook)[1])
    assert notebook.remote("big += 1\nlen(big)").result == "1000000"
    before = [name for name in saves(server) if name.startswith("values")]
    notebook.run("%kcoral_save")
    after = [name for name in saves(server) if name.startswith("values")]
    assert len(before) == len(after) == 1 and before != after


def test_a_failed_restore_can_be_tried_again(start_server, open_notebook, kernel, tmp_path):
    (tmp_path / "lib").mkdir()
    (module := tmp_path / "lib/shapes.py").write_text("class Box: pass")
    notebook = open_notebook(server := start_server(PYTHONPATH=search_path(module)), kernel)
    notebook.run("%kcoral_connect --name mine")
    notebook.remote("box = __import__('shapes').Box(); box.size = bytearray(2 << 20)")
    server.save("mine")
    module.rename(hidden := module.with_suffix(".gone"))
    said = notebook.remote("1").notices
    assert "Not restored: box needs the package `shapes`" in said
    hidden.rename(module)
    notebook.run(re.search(r"`(%kcoral_connect .*)`", said)[1])
    assert notebook.remote("len(box.size) >> 20").result == "2"


def search_path(module):
    return os.pathsep.join(filter(None, [str(module.parent), os.environ.get("PYTHONPATH")]))


def test_hooks_may_use_the_notebooks_globals(start_server, open_notebook, kernel):
    notebook = open_notebook(server := start_server(), kernel)
    notebook.run("%kcoral_connect --name mine")
    notebook.remote(GLOBALS)
    server.save("mine")
    for first in ("1", "%kcoral_connect --name other"):
        assert "Not restored" not in notebook.run(first).notices
        assert notebook.remote("a_table[Key(3)]").result == "'found'"


def test_an_object_that_never_arrived_whole_is_lost_and_not_left_empty(notebook):
    notebook.remote(
        "import os\nhome = os.getpid()\nclass Key:\n"
        "    def __hash__(self): return 1 // (os.getpid() == home)\n"
        "table = {Key(): 1}\nalias = [table]"
    )
    assert "Lost with it: `alias` and `table`" in notebook.run("%kcoral_restart").notices
    notebook.fails("table", "NameError")


@pytest.mark.system
def test_an_idle_session_keeps_its_worker_while_the_disk_is_full(start_server, open_notebook):
    notebook = open_notebook(server := start_server("--idle-timeout", "3s"))
    limit_files(pid := worker_pid(notebook), 1 << 20)
    notebook.remote(BIG)
    eventually(lambda: "save failed" in server.console)
    cell = notebook.remote("big += 1\nprint(__import__('os').getpid())")
    assert int(cell.stdout) == pid and "could not be saved, so it stays open" in cell.notices
    assert "was not saved, and goes on" in notebook.fails("%kcoral_save", "KCoralError").traceback
    limit_files(pid)
    eventually(lambda: is_gone(pid))
    assert notebook.run("int(big[0])").result == "2"


def test_a_forced_end_saves_what_fits(start_server, open_notebook, kernel):
    notebook = open_notebook(server := start_server(), kernel)
    notebook.run("%kcoral_connect --name mine")
    notebook.remote(BIG + "middle = numpy.ones(200_000)")
    limit_files(worker_pid(notebook), 4 << 20)
    server.save("mine")
    cell = notebook.remote("small, len(middle)")
    assert cell.result == "([1], 200000)" and "`big` did not fit on the disk" in cell.notices
    assert "It was saved" not in cell.notices and "did not fit" in server.console


def test_a_kill_in_mid_save_is_no_save(start_server, open_notebook, kernel):
    notebook = open_notebook(server := start_server(), kernel)
    notebook.run("%kcoral_connect --name mine")
    notebook.remote(BIG + "import os\nvars(os).update(fsync=lambda _: os.kill(os.getpid(), 9))")
    server.save("mine")
    notebook.hear_of_end()
    said = notebook.remote("1").notices
    assert "were not saved" in said and "SIGKILL" in said and "It was saved" not in said
    assert "`big`" in said and not [name for name in saves(server) if "kcoral" in name]


def test_a_cell_that_is_sent_during_a_failing_save_fails(start_server, open_notebook, kernel, gate):
    notebook = open_notebook(server := start_server(), kernel)
    notebook.run("%kcoral_connect --name mine")
    dies = f"lambda _: exec({gate.code!r}) or os.kill(os.getpid(), 9)"
    notebook.remote(BIG + f"import os\nvars(os).update(fsync={dies})")
    server.ask("release", "mine", token=server.token)
    eventually(lambda: "saving" in server.console)
    cell = notebook.start(notebook.magic + "print('ran')")
    notebook.wait_until(lambda: "is being saved" in cell.notices)
    gate.open()
    said = notebook.finish(cell).traceback
    assert (cell.error, cell.stdout) == ("SessionEnded", "")
    assert "were not saved" in said and "SIGKILL" in said and "`big`" in said
    assert notebook.remote("1").result == "1"


def test_a_session_that_ended_on_a_full_disk_can_be_attached(start_server, open_notebook):
    first = open_notebook(server := start_server(), "kcoral")
    first.run("%kcoral_connect --name mine\nx = 41")
    limit_files(server.process.pid, 0)
    assert server.ask("release", "mine", token=server.token).returncode == 0
    eventually(lambda: not server.descendants() and server.statuses()["mine"] == "released")
    limit_files(server.process.pid)
    second = open_notebook(KCORAL_TOKEN=server.token)
    second.run(f"%kcoral_connect {server.url} --attach mine")
    assert second.run("x + 1").result == "42"


def test_an_upgrade_is_invisible_to_an_idle_notebook(start_server, open_notebook, kernel):
    notebook = open_notebook(server := start_server(), kernel)
    notebook.run("%kcoral_connect --name mine")
    notebook.remote(BIG)
    server.stop()
    again = start_server(port=server.port)
    (kept,) = [each for each in json.loads(again.ask("sessions", "--json").stdout) if each["name"]]
    assert kept["kept_bytes"] > 8_000_000 and kept["kept_until"] > kept["submitted"]
    assert re.search(r"mine .* released; 7.\d MiB kept until 20", again.ask("sessions").stdout)
    cell = notebook.remote("small, len(big)")
    assert (cell.result, cell.notices, cell.stderr) == ("([1], 1000000)", "", "")


def test_a_cell_that_is_sent_during_the_save_runs_once(start_server, open_notebook, kernel, gate):
    notebook = open_notebook(server := start_server(), kernel)
    notebook.run("%kcoral_connect --name mine")
    notebook.remote(f"import os\nn = 0\nvars(os).update(fsync=lambda _: exec({gate.code!r}))")
    server.ask("release", "mine", token=server.token)
    eventually(lambda: "saving" in server.console)
    cell = notebook.start(notebook.magic + "n += 1\nn")
    notebook.wait_until(lambda: "is being saved" in cell.notices)
    gate.open()
    assert notebook.finish(cell).result == notebook.run("n").result == "1"


@pytest.mark.system
def test_a_backup_outlasts_a_killed_server(start_server, open_notebook, kernel):
    notebook = open_notebook(server := start_server(), kernel)
    notebook.remote(BIG + "%env MODE=fast")
    notebook.run("%kcoral_save")
    os.kill(server.process.pid, signal.SIGKILL)
    server.process.wait()
    start_server(port=server.port)
    cell = notebook.attempt(notebook.magic + "1")
    notebook.run(re.search(r"`(%kcoral_connect .*)`", cell.notices + cell.traceback)[1])
    assert notebook.remote("len(big), __import__('os').environ['MODE']").result == (
        "(1000000, 'fast')"
    )


def test_a_token_made_again_does_not_inherit_sessions(start_server, open_notebook):
    server = start_server()
    server.token = server.new_token("Ann")
    open_notebook(server, "kcoral").run("%kcoral_connect --name mine\nx = 1")
    server.save("mine")
    assert command(server.home, "token", "revoke", "Ann").returncode == 0
    other = open_notebook(KCORAL_TOKEN=server.new_token("Ann"))
    refused = other.fails(f"%kcoral_connect {server.url} --attach mine", "ConnectError")
    assert "You have no session 'mine'" in refused.traceback


@pytest.mark.parametrize("victim", ["worker", pytest.param("server", marks=pytest.mark.system)])
def test_an_attach_names_as_lost_only_what_does_not_come_back(
    start_server, open_notebook, kernel, victim
):
    notebook = open_notebook(server := start_server(), kernel)
    notebook.run("%kcoral_connect --name mine\nimport numpy\nweights = numpy.zeros(1_000_000)")
    notebook.remote(BIG + "weights += 5")
    notebook.run("%kcoral_save")
    notebook.remote("later = big * 2")
    if victim == "worker":
        os.kill(pid := worker_pid(notebook), signal.SIGKILL)
        eventually(lambda: is_gone(pid))
    else:
        server.process.kill()
        server.process.wait()
        start_server(port=server.port)
    said = notebook.run("%kcoral_connect --attach mine").notices
    assert re.search("From the save of .*`big`.*`weights`", said)
    assert said.endswith("Lost with it: `later`.\n") and said.count("Lost") == 1
    assert not re.search("older copy|--attach|new session", said)
    assert notebook.run("len(big), int(weights[0])").result == "(1000000, 5)"
