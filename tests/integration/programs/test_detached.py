"""Jobs that outlive the terminal."""

import json
import os
import random
import signal
import subprocess

import pytest

from tests.support.notebook import BIN
from tests.support.server import command, eventually, is_gone


def cli(server, *words, token=None):
    env = {"KCORAL_URL": server.url, "KCORAL_TOKEN": token or server.token}
    return command(server.home / "laptop", *map(str, words), **env)


def detach(server, code, *flags):
    started = cli(server, "run", "python", "--detach", *flags, "--", "-c", code)
    assert started.returncode == 0 and len(started.stdout.split()) == 1, started
    return started.stdout.strip()


def test_output_code_and_files(sandboxed_server, tmp_path):
    server = sandboxed_server
    (tmp_path / "input").write_bytes(data := random.Random(0).randbytes(20 << 20))
    code = (
        "import os, shutil, sys; os.mkdir('made'); shutil.copy('input', 'made/é'); "
        "print('é', os.environ['KEY']); print('warned', file=sys.stderr); sys.exit(3)"
    )
    job = detach(server, code, "--send", tmp_path / "input", "-e", "KEY=secret")
    for verb, status in (("wait", 3), ("logs", 0)):
        ran = cli(server, verb, job.upper())
        assert (ran.returncode, ran.stdout, ran.stderr) == (status, "é secret\n", "warned\n")
    assert cli(server, "fetch", job, "--out", tmp_path / "out").returncode == 0
    assert os.listdir(tmp_path / "out") == ["made"]
    assert (tmp_path / "out/made/é").read_bytes() == data
    assert "exited with 3; 20.0 MiB kept" in cli(server, "sessions").stdout
    assert "You have no job" in cli(server, "logs", job, token=server.new_token("other")).stderr


@pytest.mark.system
def test_it_queues_is_followed_and_outlasts_a_restart(start_server, gate, tmp_path):
    server = start_server("--device", "cpu", "--num-workers", "1")
    first = detach(server, f"print('begun')\n{gate.code}print('ended')", "--name", "First")
    second = detach(server, "open('a', 'w'); open('b', 'w')", "--fetch", "b")
    third = detach(server, "print('never')", "-e", "KEY=hunter2")
    assert "queued in place 1" in cli(server, "logs", second).stderr
    assert "was cancelled" in cli(server, "release", third).stdout
    assert "has not ended" in cli(server, "fetch", first, "--out", tmp_path / "out").stderr
    env = os.environ | {"KCORAL_TOKEN": server.token, "KCORAL_URL": server.url}
    follow = [BIN / "kcoral-jupyter", "logs", "first", "--follow"]
    with subprocess.Popen(follow, env=env, stdout=subprocess.PIPE, text=True) as follower:
        assert follower.stdout.readline() == "begun\n"
        gate.open()
        assert follower.stdout.read() == "ended\n"
    assert cli(server, "wait", second).returncode == 0
    server.stop()
    token, server = server.token, start_server("--device", "cpu")
    server.token = token
    assert cli(server, "wait", first).stdout == "begun\nended\n"
    cli(server, "fetch", second, "--out", tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["b"]
    cancelled = cli(server, "wait", third)
    assert (cancelled.returncode, cancelled.stdout) == (1, "") and "released by" in cancelled.stderr
    stored = (each for each in (server.home / "sessions").rglob("*") if each.is_file())
    assert not any(b"hunter2" in each.read_bytes() for each in stored)


def test_what_ends_a_job_is_said(server, tmp_path):
    sleeping = "import time; open('so far', 'w'); print('begun'); time.sleep(600)"
    released = detach(server, sleeping)
    eventually(lambda: cli(server, "logs", released).stdout)
    cli(server, "release", released)
    missing = cli(server, "run", "shell", "--detach", "--", "no-such-tool").stdout.strip()
    for job, cause in (
        (released, "released by its owner"),
        (detach(server, sleeping, "--timeout", "1"), "timeout of 1 s"),
        (detach(server, "import os; os.kill(os.getppid(), 9)"), "SIGKILL"),
        (missing, "cannot run `no-such-tool`"),
    ):
        ran = cli(server, "wait", job)
        assert ran.returncode and cause in ran.stderr, ran
    cli(server, "fetch", released, "--out", tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["so far"]


def test_no_file_is_lost_or_copied(server, tmp_path):
    code = (
        "import os; os.symlink('a', 'link'); open('a', 'w').write('1'); open('z', 'w').write('2')\n"
        "for name in 'bc': open(name, 'wb').write(name.encode() * (65 << 20))\n"
        "print(os.stat('b').st_ino)"
    )
    job = detach(server, code, "--fetch", "typo", "--fetch", "a")
    ran = cli(server, "wait", job)
    assert ran.returncode == 1 and "Cannot fetch typo" in ran.stderr
    assert "Not kept: link" in ran.stderr
    pieces = (server.home / "sessions" / job / "worker").glob("result.*")
    assert int(ran.stdout) in [each.stat().st_ino for each in pieces]
    cli(server, "fetch", job, "--out", tmp_path / "out")
    got = {each.name: each.read_bytes() for each in (tmp_path / "out").iterdir()}
    assert got == {"a": b"1", "b": b"b" * (65 << 20), "c": b"c" * (65 << 20), "z": b"2"}


TRAINING = """
import os, random, signal, sys, time
signal.signal(signal.SIGINT, lambda *_: sys.exit())
os.mkdir('run')
open('run/é.pt', 'wb').write(random.Random(0).randbytes(20 << 20))
open('empty', 'w')
with open('config', 'a') as file: file.write(' changed')
print(os.getppid())
time.sleep(600)
"""


def begin_training(server, tmp_path, *flags):
    """Returns the job's id and its worker's, once it has written its checkpoint."""
    for name in ("data", "config"):
        (tmp_path / name).write_text(name)
        flags += "--send", tmp_path / name
    job = detach(server, TRAINING, "--fetch", "config", *flags)
    return job, int(eventually(lambda: cli(server, "logs", job).stdout))


def fetched(server, job, out):
    cli(server, "wait", job)
    ran = cli(server, "fetch", job, "--out", out)
    assert ran.returncode == 0, ran
    files = (each for each in out.rglob("*") if each.is_file())
    return {str(each.relative_to(out)): each.read_bytes() for each in files}


def assert_has_training(files):
    assert sorted(files) == ["config", "empty", "run/é.pt"] and files["config"] == b"config changed"
    assert files["run/é.pt"] == random.Random(0).randbytes(20 << 20)


@pytest.mark.parametrize("end", ["release", "kill"])
def test_a_job_that_is_cut_short_leaves_all_that_it_wrote(sandboxed_server, tmp_path, end):
    job, worker = begin_training(sandboxed_server, tmp_path)
    if end == "release":
        cli(sandboxed_server, "release", job)
    else:
        os.kill(worker, signal.SIGKILL)
    assert_has_training(fetched(sandboxed_server, job, tmp_path / "out"))


def test_a_killed_server_loses_no_file(start_server, tmp_path):
    server = start_server("--device", "cpu")
    job, worker = begin_training(server, tmp_path)
    done = detach(server, "open('a', 'w').write('1')")
    cli(server, "wait", done)
    server.process.kill()
    server.process.wait()
    eventually(lambda: is_gone(worker))
    # As if the kill had come between the storing of its result and the record of that.
    record = server.home / "sessions" / done / "session.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"job": {}}))
    token, server = server.token, start_server("--device", "cpu")
    server.token = token
    assert_has_training(fetched(server, job, tmp_path / "out"))
    assert fetched(server, done, tmp_path / "done") == {"a": b"1"}


def test_a_killed_job_of_a_release_that_recorded_no_inputs(server, tmp_path):
    job = detach(server, "import os; open('a', 'w').write('1'); os.kill(os.getppid(), 9)")
    cli(server, "wait", job)
    (server.home / "sessions" / job / "worker/inputs").unlink()
    assert fetched(server, job, tmp_path / "out") == {"a": b"1"}


@pytest.mark.parametrize("link", ["link", "../work", "../../files"])
def test_no_link_of_a_killed_job_is_followed(server, tmp_path, link):
    (private := tmp_path / "private/work").mkdir(parents=True)
    (private / "key").write_text("secret")
    code = f"""
import os
os.mkfifo('pipe'); os.symlink({str(private / "key")!r}, 'key')
if os.path.exists(link := os.path.abspath({link!r})): os.rename(link, link + '.old')
os.symlink({str(private.parent)!r}, link)
os.kill(os.getppid(), 9)
"""
    job = detach(server, code)
    assert "SIGKILL" in cli(server, "wait", job).stderr
    assert not fetched(server, job, tmp_path / "out")


def test_a_name_that_two_have_releases_neither(server, gate):
    jobs = [detach(server, gate.code, "--name", "twin") for _ in range(2)]
    refused = cli(server, "release", "twin")
    assert refused.returncode == 1 and all(job in refused.stderr for job in jobs)
    gate.open()
    assert [cli(server, "wait", job).returncode for job in jobs] == [0, 0]


def test_a_killed_server_keeps_no_secret_of_a_queued_job(start_server, gate):
    server = start_server("--device", "cpu", "--num-workers", "1")
    detach(server, gate.code)
    request = server.home / "sessions" / detach(server, "", "-e", "KEY=hunter2") / "worker/request"
    assert b"hunter2" in request.read_bytes()
    server.process.kill()
    server.process.wait()
    start_server("--device", "cpu")
    eventually(lambda: not request.exists())


def test_a_stopping_server_lets_a_job_run_and_be_heard_of(start_server, gate):
    server = start_server("--device", "cpu")
    job = detach(server, f"print('begun')\n{gate.code}exit(3)")
    server.process.terminate()
    env = os.environ | {"KCORAL_TOKEN": server.token, "KCORAL_URL": server.url}
    wait = [BIN / "kcoral-jupyter", "wait", job]
    with subprocess.Popen(wait, env=env, stdout=subprocess.PIPE, text=True) as waiting:
        assert waiting.stdout.readline() == "begun\n"
        gate.open()
        assert waiting.wait() == 3
    assert server.process.wait(60) == 0


def test_a_worker_that_fails_late_in_its_start(start_server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'kcoral_jupyter.worker' in sys.orig_argv: os.chdir = None"
    )
    server = start_server("--device", "cpu", PYTHONPATH=str(tmp_path))
    ran = cli(server, "wait", detach(server, ""))
    assert ran.returncode == 1 and "exited with status 1" in ran.stderr


def test_a_manifest(gpu_server, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    (tools / "ncu").write_text('#!/bin/sh\necho report >"$4"; shift 4; exec "$@"\n')
    (tools / "ncu").chmod(0o755)
    server = gpu_server("--workers-per-gpu", "4", PATH=f"{tools}:{os.environ['PATH']}")
    manifest = {
        "apiVersion": "gpu.scheduler.io/v1alpha1",
        "kind": "CUDAExperiment",
        "metadata": {"name": "add"},
        "spec": {
            "image": "cuda:12",
            "command": ["sh", "-c"],
            "arguments": ["echo $KCORAL_REPLICA on $CUDA_VISIBLE_DEVICES"],
            "numberOfGPUs": 2,
            "replicas": 2,
            "minimumMemory": "60Gi",
            "profilingEnabled": True,
        },
    }
    (path := tmp_path / "job.yaml").write_text(json.dumps(manifest))
    ran = cli(server, "submit", path)
    assert "Not used: spec.image." in ran.stderr
    said = [cli(server, "wait", job).stdout for job in ran.stdout.split()]
    assert said == ["0 on 0,1\n", "1 on 0,1\n"]
    cli(server, "fetch", "add-1", "--out", tmp_path / "out")
    assert (tmp_path / "out/capture.ncu-rep").read_text() == "report\n"
    text = path.read_text().replace("replicas", "replica")
    path.write_text(f"{text}\n---\n{text.replace('60Gi', '100Gi')}")
    ran = cli(server, "submit", path)
    assert "Document 2" in ran.stderr and "107.4 GB asked for" in ran.stderr and not ran.stdout
    assert "For 'replica', did you mean spec.replicas?" in ran.stderr
