"""Run by `test_ray`, in its namespace. These share one cluster, and each leaves it idle."""

import contextlib
import json
import re
import signal
from pathlib import Path

import pytest

from kcoral_jupyter import Client, Program
from tests.support import scenarios
from tests.support.http import Http, calling, uploading
from tests.support.ports import assert_forwards
from tests.support.programs import require
from tests.support.server import Server, broken_bubblewrap, command, eventually, is_gone
from tests.system.ray.two_nodes import Cluster

WHERE = "import os\nprint(os.environ['HOME'].split('/')[-4], os.environ['CUDA_VISIBLE_DEVICES'])"
SLEEP = "import os, time\nprint(os.getpid(), 'on')\ntime.sleep(600)"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("nodes"))) as started:
        yield started


@pytest.fixture(scope="module")
def ray_server(cluster, tmp_path_factory):
    flags = "--ray", cluster.address, "--workers-per-gpu", "3", "--num-workers", "1"
    flags += "--http-port", "0"
    with contextlib.closing(Server(tmp_path_factory.mktemp("server"), *flags)) as started:
        started.token = started.new_token("tests")
        yield started


@pytest.fixture
def server(ray_server, cluster):
    yield ray_server
    for each in sessions(ray_server):
        if each["status"] in ("queued", "active"):
            ray_server.ask("release", each["id"])
    eventually(lambda: not cluster.agents())


@pytest.fixture
def connect(server, open_notebook):
    def connect(flags="", kernel="python3"):
        notebook = open_notebook(kernel=kernel, KCORAL_TOKEN=server.token, KCORAL_URL=server.url)
        notebook.banner = notebook.run(f"%kcoral_connect {flags}").notices
        return notebook

    return connect


def sessions(server):
    return json.loads(server.ask("sessions", "--json").stdout)


def devices(server):
    listed = json.loads(server.ask("devices", "--json").stdout)
    return {(each["host"], each["index"]): each for each in listed}


def request(server, name, *flags, token=""):
    made = server.ask("request", "--name", name, *flags, token=token)
    assert made.returncode == 0, made.stderr


def newest(server):
    """Sessions by name. The tests share a server, which still lists those of earlier ones."""
    return {each["name"]: each for each in reversed(sessions(server))}


def release(server, *names):
    found = newest(server)
    for name in names:
        assert server.ask("release", found[name]["id"]).returncode == 0
    becomes(server, **dict.fromkeys(names, "released"))


def becomes(server, **statuses):
    def current():
        return {name: each["status"] for name, each in newest(server).items()}

    eventually(lambda: current().items() >= statuses.items())


def test_basics_give_the_same_answers(connect, stock, server):
    notebook = connect("--gpus 0")  # The cards are made up, so torch would be refused on one.
    for scenario in scenarios.read("basics"):
        scenarios.compare(*scenario.values, stock, notebook)
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_cells_files_interrupts_and_crashes(connect, server, kernel):
    notebook = connect("--gpu-shape simulated --gpus 2", kernel)
    assert notebook.remote(WHERE).stdout == "twin 0,1\n" and "Simulated" in notebook.banner
    assert " 0 B of RAM" not in notebook.banner
    assert notebook.remote("[name for name in os.environ if name.startswith('RAY')]").result == "[]"
    card = devices(server)["twin", 1]
    assert (card["arch"], card["memory_used"], card["slots_taken"]) == ("sm_90", 2 << 30, 3)

    (notebook.folder / "in.bin").write_bytes(content := bytes(range(256)) * 50_000)
    notebook.remote("open('out.bin', 'wb').write(open('in.bin', 'rb').read()[::-1])")
    notebook.run("%kcoral_fetch out.bin")
    assert (notebook.folder / "out.bin").read_bytes() == content[::-1]
    assert notebook.remote("for _ in range(600): print('x' * 9999)").stdout.count("x") == 600 * 9999

    cell = notebook.start_remote(SLEEP, "on")
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    crash = "import ctypes\ndef fall(): ctypes.string_at(0)\nfall()"
    said = notebook.fails(notebook.magic + crash, "WorkerDied").traceback
    assert "SIGSEGV" in said and "fall" in said
    notebook.run("%kcoral_restart")
    assert notebook.remote("import os\nos.path.getsize('out.bin')").result == str(len(content))


def test_a_detached_job(server, tmp_path):
    (tmp_path / "in").write_text("1")
    run = "run", "shell", "--detach", "--send", tmp_path / "in", "--url", server.url
    started = command(server.home, *run, "--", "sh", "-c", "cp in out; echo $CUDA_VISIBLE_DEVICES")
    job = started.stdout.strip()
    assert server.ask("wait", job).stdout.strip().isdecimal()
    server.ask("fetch", job, "--out", tmp_path / "got")
    assert (tmp_path / "got/out").read_text() == "1"


def test_a_program_over_http(server, cleanup):
    http = cleanup(Http(server, "stock"))
    program = calling("import os\nreturn os.environ['CUDA_VISIBLE_DEVICES']")
    blob = bytes(1 << 20)
    program["instructions"] += uploading(blob)["instructions"]
    for answer in (http.post(program, blob).json(), http.post(program).json()):
        assert answer["status"] == "COMPLETED"
        assert answer["results"]["value"]["value"] == str(answer["gpu_ids"][0])


def test_a_port_is_forwarded(connect):
    assert_forwards(connect())


def test_three_share_a_gpu_and_then_priority_decides(server):
    for name in "abcd":
        request(server, name, "--gpu-shape", "h1")
    becomes(server, a="active", b="active", c="active", d="queued")
    request(server, "urgent", "--gpu-shape", "H100", "--priority", "200")
    request(server, "other", "--gpu-shape", "s80")
    becomes(server, other="active", d="queued", urgent="queued")
    assert devices(server)["head", 0]["slots_taken"] == 3
    server.ask("release", sessions(server)[0]["id"])
    becomes(server, a="released", urgent="active", d="queued")


def test_cpu_slots_and_refusals(server, connect):
    for flags in ("--gpus", "3"), ("--gpu-shape", "A100"), ("--gpus", "2", "--gpu-shape", "H100"):
        said = server.ask("request", *flags).stderr
        assert "1 x H100" in said and "2 x Simulated" in said and "at most 2 on one node" in said
    assert connect("--gpus 0").remote(WHERE).stdout in ("head \n", "twin \n")
    request(server, "second", "--gpus", "0")
    request(server, "gpu")
    becomes(server, gpu="active", second="queued")


def test_a_program_takes_a_slot_or_borrows_its_owners_gpus(server, monkeypatch):
    monkeypatch.setenv("KCORAL_HOME", str(server.home))
    program = Program()
    module = program.upload(kind="module", source=f"def where(): exec({WHERE!r})")
    program.run(fn=program.get_function(module=module, name="where"), args=[])
    with Client(server.url) as client:
        assert client.execute(program, gpu_count=2).stdout == "twin 0,1\n"
        request(server, "notebook", "--gpus", "2")
        request(server, "behind", "--gpus", "2")
        becomes(server, notebook="active", behind="queued")
        assert client.execute(program, gpu_count=2).stdout == "twin 0,1\n"


def test_a_saved_session_is_restored_on_another_node(server, cluster, connect):
    notebook = connect("--gpu-shape H100 --name moving")
    notebook.remote(
        "import os, numpy\nbig = numpy.arange(1e6)\nos.makedirs('a/b')\n"
        "open('a/b/é', 'wb').write(bytes(5 << 20))\nos.symlink('/etc', 'a/link')"
    )
    (id,) = (each["id"] for each in sessions(server) if each["name"] == "moving")
    server.ask("release", id)
    eventually(lambda: not cluster.agents() and not cluster.agent_folders())
    notebook.run("%kcoral_connect --attach moving --gpu-shape s80")
    assert notebook.remote(WHERE).stdout.startswith("twin")
    found = notebook.remote("int(big[-1]), os.path.getsize('a/b/é'), os.readlink('a/link')")
    assert found.result == f"(999999, {5 << 20}, '/etc')"


def test_a_projects_copy_lasts_from_one_node_to_another(connect):
    notebook = connect("--gpu-shape H100")
    (notebook.folder / "data").write_text("1")
    notebook.remote("open('.state', 'w').write(open('data').read() + '2');")
    notebook.run("%kcoral_connect --gpu-shape s80")
    assert notebook.remote(WHERE).stdout.startswith("twin")
    cell = notebook.remote("open('.state').read(), open('data').read()")
    assert cell.result == "('12', '1')" and "Sent" not in cell.notices


def test_nothing_outlives_the_server(cluster, server, start_server, open_notebook):
    doomed = start_server("--ray", cluster.address, "--sandbox", "none")
    notebook = open_notebook(doomed)
    pid = int(notebook.start_remote(SLEEP, "on").stdout.split()[0])
    assert cluster.agent_folders()
    doomed.process.kill()
    eventually(lambda: is_gone(pid) and not cluster.agents() and not cluster.agent_folders())
    notebook.kill()
    request(server, "one", "--gpu-shape", "H100")
    request(server, "two", "--gpus", "2")
    becomes(server, one="active", two="active")


def test_sessions_outlast_rays_memory_monitor(server, cluster, connect):
    notebooks = [connect("--gpu-shape H100"), connect("--gpus 2")]
    for notebook in notebooks:
        notebook.remote("kept = 7")
    assert len(cluster.actors()) == 2
    with cluster.memory_is_full():
        eventually(lambda: not cluster.actors())
        request(server, "newcomer", "--gpu-shape", "H100")
        eventually(lambda: "Ray could not start a session" in server.console)
    becomes(server, newcomer="active")
    for notebook in notebooks:
        assert notebook.remote("kept").result == "7"
    with cluster.other_job("twin", 0.5) as states:
        assert states == ["PENDING"]


def test_whole_cards_keep_only_one_node_from_those_behind(server, cluster):
    """`wide` has two cards' worth free, in parts of its three cards. `twin` is nearer to free."""
    request(server, "small", "--gpu-shape", "s80")
    cluster.add("wide", 3, "L4")
    try:
        eventually(lambda: ("wide", 0) in devices(server))
        names = [f"part {number}" for number in range(7)]
        for name in names:
            request(server, name, "--gpu-shape", "L4")
            becomes(server, **{name: "active"})
        release(server, *names[1:3], *names[4:6])
        assert [devices(server)["wide", index]["slots_taken"] for index in range(3)] == [1, 1, 1]
        request(server, "whole", "--gpus", "2")
        request(server, "kept out", "--gpu-shape", "s80")
        request(server, "behind", "--gpu-shape", "L4")
        becomes(server, behind="active", whole="queued", **{"kept out": "queued"})
        assert cluster.demand() == [{"GPU": 2}]
        release(server, "small")
        becomes(server, whole="active", **{"kept out": "queued"})
        assert devices(server)["twin", 0]["slots_taken"] == 3
    finally:
        cluster.remove("wide")


def test_whole_cards_pass_over_a_node_that_other_jobs_use_in_part(server, cluster):
    cluster.add("shared", 8, "L4")
    try:
        eventually(lambda: ("shared", 0) in devices(server))
        with cluster.other_job("shared", *[0.51] * 8) as states:
            assert states == ["CREATED"] * 8
            request(server, "whole", "--gpus", "2")
            becomes(server, whole="active")
            assert devices(server)["twin", 0]["slots_taken"] == 3
    finally:
        cluster.remove("shared")


@pytest.mark.parametrize("second", ["MIG-00def", "MIG-GPU-0abc/0/0"])
def test_mig_slices_by_their_ids(server, cluster, connect, second):
    env = {"NVIDIA_FAKE_CARDS": "mig:sss", "CUDA_VISIBLE_DEVICES": f"MIG-02def,{second}"}
    cluster.add("mig", 2, "A100", cluster.nvml, env)
    try:
        eventually(lambda: ("mig", 100) in devices(server))
        for name in "abc":
            request(server, name, "--gpu-shape", "1g.10gb")
        becomes(server, a="active", b="active", c="active")
        assert connect("--gpu-shape 1g.10gb").remote(WHERE).stdout == "mig MIG-00def\n"
        assert [devices(server)["mig", index]["slots_taken"] for index in (102, 100)] == [3, 1]
    finally:
        cluster.remove("mig")
    eventually(lambda: not cluster.agents() and ("mig", 100) not in devices(server))
    becomes(server, a="failed", b="failed", c="failed")


def test_a_node_with_no_sandbox_runs_only_the_operators_code(
    server, cluster, start_server, tmp_path
):
    require("bwrap")
    scaling = start_server("--ray", cluster.address, "--scale-to", "A10=1", sandboxed=True)
    request(scaling, "early", "--gpu-shape", "A10", token=scaling.token)
    cluster.add("open", 1, "A10", env={"PATH": broken_bubblewrap(tmp_path)})
    try:
        becomes(scaling, early="failed")
        assert "on the node open, bubblewrap failed" in scaling.console
        eventually(lambda: "node joined host='open'" in server.console)
        refused = server.ask("request", "--gpu-shape", "A10", token=server.token).stderr
        assert "on the node open, bubblewrap failed" in refused and "--sandbox none" in refused
        for number in range(4):  # Ray spreads them, so one would go to the idle node.
            request(server, f"user {number}", token=server.token)
            becomes(server, **{f"user {number}": "active"})
        assert not devices(server)["open", 0]["slots_taken"]
        request(server, "own", "--gpu-shape", "A10")
        becomes(server, own="active")
        release(server, "own")
    finally:
        cluster.remove("open")


def test_a_broken_node_is_named(server, cluster, tmp_path):
    (tmp_path / "kcoral_server.py").write_text("raise ImportError('No module named kcoral_server')")
    cluster.add("bare", 1, "T4", tmp_path)
    eventually(lambda: "node cannot be used" in server.console)
    said = server.ask("request", "--gpu-shape", "T4").stderr
    assert "bare cannot be used" in said and "Install kcoral-jupyter" in said
    cluster.signal("bare", signal.SIGKILL)


def test_a_frozen_node_a_node_that_joins_and_a_killed_node(server, cluster, connect):
    notebook = connect("--gpus 2")
    cell = notebook.start_remote(SLEEP, "on")
    cluster.add("late", 2, "L4")
    eventually(lambda: "node joined host='late'" in server.console)

    cluster.signal("twin", signal.SIGSTOP)
    try:
        notebook.wait_until(lambda: cell.is_idle, patience=20)
        assert "The node twin was lost: it has not answered" in notebook.finish(cell).traceback
        assert notebook.remote(WHERE).stdout == "late 0,1\n"
    finally:
        cluster.signal("twin", signal.SIGCONT)
    eventually(lambda: not cluster.agents("twin"))

    notebook.remote("saved = bytearray(5 << 20)")
    notebook.run("%kcoral_save\n%kcoral_save")
    cell = notebook.start_remote(SLEEP, "on")
    cluster.signal("late", signal.SIGKILL)
    notebook.wait_until(lambda: cell.is_idle, patience=20)
    assert "The node late was lost: the connection to it broke" in notebook.finish(cell).traceback
    assert notebook.remote(WHERE).stdout == "twin 0,1\n"
    assert [each["status"] for each in sessions(server)[:3]] == ["active", "failed", "failed"]
    notebook.run(re.search(r"`(%kcoral_connect .*)`", cell.traceback)[1])
    assert notebook.remote("len(saved) >> 20").result == "5"
