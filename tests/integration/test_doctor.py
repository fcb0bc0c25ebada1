"""`kcoral-jupyter doctor`, on a CPU, on the stand-in and, under the `gpu` marker, on a card."""

import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import pexpect
import psutil
import pytest

from kcoral_jupyter.doctor import checks, runner
from kcoral_jupyter.doctor.checks import Check, Raises
from kcoral_jupyter.doctor.report import Report
from tests.support import cuda
from tests.support.notebook import BIN, PATIENCE
from tests.support.paths import ROOT
from tests.support.programs import require
from tests.support.server import closed_port, eventually, is_gone

CLI = BIN / "kcoral-jupyter"
NAMES = [check.name for check in checks.CHECKS]
KERNELS = ["CUDA C++ kernel", "Triton kernel"]
GPU_ONLY = ["build", "headers", "driver", "out of memory", *KERNELS]
NO_GPU = "No GPU was used, so this shows nothing about one."


class Doctor:
    """One run of the command, with a home and a temporary folder of its own."""

    def __init__(self, *flags, cli=CLI, **env):
        self._folder = tempfile.TemporaryDirectory()  # pytest's are too long for a Unix socket.
        own = dict.fromkeys(("HOME", "TMPDIR", "KCORAL_HOME"), self._folder.name)
        self.text = ""
        self.process = subprocess.Popen(
            [cli, "doctor", *flags],
            env=os.environ | own | {"COLUMNS": "2000"} | env,
            cwd=self._folder.name,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def read_until(self, name):
        while name not in self.rows:
            line = self.process.stdout.readline()
            assert line, self.text
            self.text += line

    def finish(self):
        self.text += self.process.stdout.read()
        assert "Traceback" not in self.text, self.text
        return self.process.wait()

    @property
    def rows(self):
        found = re.findall(r"^(passed|FAILED|skipped) +(.+?)  +(.*(?:\n .*)?)", self.text, re.M)
        return {name: f"{status} {detail}" for status, name, detail in found}

    def named(self, status):
        assert list(self.rows) == NAMES, self.text
        return [name for name, row in self.rows.items() if row.startswith(status)]

    def left_behind(self):
        return list(Path(self._folder.name).iterdir())

    def close(self):
        self.process.terminate()
        self.process.communicate()
        self._folder.cleanup()


@pytest.fixture
def doctor(cleanup):
    return lambda *flags, **options: cleanup(Doctor(*flags, **options))


@pytest.fixture
def run_checks(monkeypatch, tmp_path):
    """Runs chosen checks against a server, and returns a line for each but the connection."""

    def run(server, *chosen, timeout=PATIENCE):
        monkeypatch.setenv("KCORAL_TOKEN", server.token)
        monkeypatch.setenv("KCORAL_HOME", str(tmp_path / "client"))
        table = [checks.CONNECTION, *chosen]
        runner.run(server.url, timeout, report := Report(), table)
        return [f"{row.status.value} {row.detail}" for row in report.rows[1:]]

    return run


def assert_no_session_is_left(server):
    eventually(lambda: set(server.statuses().values()) == {"released"})
    eventually(lambda: not list(server.home.glob("sessions/*")))


@pytest.mark.system
def test_on_a_cpu_it_passes_and_claims_no_gpu(doctor):
    require("bwrap")
    run = doctor(CUDA_VISIBLE_DEVICES="", KCORAL_TOKEN="meant for another server")
    assert run.finish() == 0, run.text
    assert run.named("skipped") == GPU_ONLY
    assert re.search(r"32 MiB to cpu at [\d.]+ MiB/s, and from it at [\d.]+ MiB/s", run.text)
    assert run.text.endswith(f"8 passed, 0 failed, 6 skipped. {NO_GPU}\n")
    assert not run.left_behind()


@pytest.mark.system
def test_on_the_stand_in_only_the_kernels_fail(doctor):
    """The stand-in runs no device code. Here it accepts a launch and does nothing."""
    require("bwrap")
    run = doctor(cli=cuda.program("kcoral-jupyter"), **cuda.stand_in(CUDA_SIM_KERNELS="noop"))
    assert run.finish() == 1
    assert not run.named("skipped"), run.text
    assert re.fullmatch(r"FAILED The kernel gave wrong values.\s+Remedy: .+", run.rows[KERNELS[0]])
    assert "Stand-in GPU" in run.rows["driver"]
    assert "32 MiB to cuda" in run.rows["tensors"]
    assert not run.left_behind()
    assert run.named("FAILED") == KERNELS, run.text
    assert run.text.endswith("2 failed, 0 skipped, on the GPU that the driver row names.\n")


@pytest.mark.gpu
def test_on_a_card(doctor):
    run = doctor()
    assert run.finish() == 0, run.text
    assert set(run.named("skipped")) <= {"sandbox"}, run.text


def test_a_notebook_without_torch_checks_a_gpu_server(doctor, start_stand_in_server, tmp_path):
    server = start_stand_in_server()
    cli = tmp_path / "kcoral-jupyter"
    python = require(ROOT / "build/pythons/newest/bin/python")
    cli.write_text(f"#!{python}\nfrom kcoral_jupyter.cli import main\nraise SystemExit(main())")
    cli.chmod(0o755)
    source = f"{ROOT}:{ROOT / 'server'}"
    run = doctor("--url", server.url, cli=cli, KCORAL_TOKEN=server.token, PYTHONPATH=source)
    assert run.finish() == 1
    assert run.named("FAILED") == KERNELS, run.text
    assert run.named("skipped") == ["sandbox", "training", "local seeds"]
    assert run.rows["training"] == "skipped The notebook has no torch."
    assert server.token not in run.text
    eventually(lambda: set(server.statuses().values()) == {"released"})
    # The worker that restored the check's save was restarted, so that save stays until it expires.
    (left,) = (path for path in server.home.glob("sessions/*/worker/**/*") if path.is_file())
    assert left.name.startswith("values.kept")


@pytest.mark.system
def test_the_embedded_server_has_no_sandbox_and_saves_nothing(doctor):
    run = doctor(KCORAL_URL="local", CUDA_VISIBLE_DEVICES="")
    assert run.finish() == 0, run.text
    assert set(run.named("skipped")) == {"sandbox", "saved session", *GPU_ONLY}


@pytest.mark.system
def test_a_gpu_that_torch_cannot_use_fails_the_driver_row(gpu_server, run_checks):
    server = gpu_server("--device", "gpu")
    chosen = checks.BUILD, checks.DRIVER, checks.MEMORY, checks.SEEDS
    build, driver, memory, seeds = run_checks(server, *chosen)
    for row in (build, driver):
        assert re.match(r"FAILED .*cannot use .*Simulated .+ with driver 580.1.+%pip install", row)
    assert memory == "skipped It needs a GPU that torch can use."
    assert seeds == "skipped It needs a torch that can use the GPU."


@pytest.mark.system
def test_room_and_headers(gpu_server, run_checks, tmp_path):
    (tmp_path / "bin").mkdir()
    quota = tmp_path / "bin" / "quota"
    quota.write_text("#!/bin/sh\necho '/dev/home 900000 0 1000000'")
    quota.chmod(0o755)
    server = gpu_server(PATH=str(quota.parent), CC="")
    room, headers = run_checks(server, checks.ROOM, checks.HEADERS)
    assert re.fullmatch("FAILED .+ has 0.1 GB free for you, and needs 1 GB.", room)
    assert headers == "FAILED The worker has no C compiler."
    bare = "%kcoral import sysconfig; sysconfig.get_path = lambda name: '/none'"
    without = checks.HEADERS._replace(cells=[bare, *checks.HEADERS.cells])
    room, headers, missing = run_checks(gpu_server(CC="cc"), checks.ROOM, checks.HEADERS, without)
    assert room.startswith("passed") and headers.startswith("passed Triton has")
    assert missing == "FAILED The worker's Python has no /none/Python.h."


def test_an_allocator_that_could_fill_the_card_is_not_asked_to(start_server, run_checks):
    server = start_server("--device", "cpu", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    (row,) = run_checks(server, checks.MEMORY._replace(cells=checks.MEMORY.cells[1:]))
    assert row.startswith("skipped With expandable_segments")


@pytest.mark.system
def test_the_triton_check_passes_where_the_kernel_runs(start_server, run_checks):
    server = start_server("--device", "cpu", TRITON_INTERPRET="1")
    (row,) = run_checks(server, checks.TRITON._replace(cells=checks.TRITON.cells[1:]))
    assert row.startswith("passed Launched with Triton")


def test_an_unreachable_server_is_one_failed_row(doctor):
    run = doctor("--url", f"127.0.0.1:{closed_port()}")
    assert run.finish() == 1
    assert run.named("skipped") == NAMES[1:]
    assert "nothing is listening on that port" in run.rows["connection"]
    assert run.text.endswith(f"0 passed, 1 failed, 13 skipped. {NO_GPU}\n")


def test_a_temporary_server_that_cannot_start_is_one_failed_row(doctor, tmp_path):
    (tmp_path / "pynvml.py").write_text("raise ImportError('half installed')")
    run = doctor(PYTHONPATH=str(tmp_path))
    assert run.finish() == 1
    assert run.named("FAILED") == ["connection"]
    assert "did not start: ImportError: half installed" in run.rows["connection"]


def test_a_token_is_asked_for_and_never_shown(server, doctor, tmp_path):
    assert doctor("--url", f"{server.url}/{server.token}").finish() == 1
    run = doctor("--url", server.url)
    assert run.finish() == 1
    assert "A token is needed" in run.rows["connection"]
    env = os.environ | {"KCORAL_HOME": str(tmp_path)}
    words = ["doctor", "--url", server.url]
    with pexpect.spawn(str(CLI), words, env=env, timeout=PATIENCE, encoding="utf-8") as terminal:
        terminal.expect("Token for .*: ")
        terminal.sendline(server.token)
        terminal.expect("passed +connection")
        assert server.token not in terminal.before
        terminal.sendintr()
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 130


def test_checks_go_on_after_a_failure_or_a_dead_worker(server, run_checks):
    died, silent, passed = run_checks(
        server,
        Check("dies", "", ["%kcoral os.kill(os.getpid(), 9)"]),
        Check("does not raise", "", [Raises("%kcoral pass", "MemoryError")]),
        Check("works", "", ["%kcoral print(6 * 7)"]),
    )
    assert re.match("FAILED WorkerDied: .*SIGKILL", died)
    assert silent == "FAILED No MemoryError."
    assert passed == "passed 42"


def test_a_dead_notebook_ends_the_checks(start_server, run_checks):
    dies = Check("dies", "", ["os.kill(os.getpid(), 9)"])
    assert run_checks(start_server("--device", "cpu"), dies, checks.SEEDS) == [
        "FAILED The notebook's IPython kernel died.",
        "skipped The dies check did not finish.",
    ]


@pytest.mark.system
def test_a_worker_that_hangs_is_given_up(start_server, run_checks):
    server = start_server("--device", "cpu")
    hangs = Check("hangs", "", [f"%kcoral os.kill(os.getpid(), {signal.SIGSTOP.value})"])
    hung, rest = run_checks(server, hangs, checks.SEEDS, timeout=15)
    assert hung.startswith("FAILED A cell did not finish in 15s")
    assert rest == "skipped The hangs check did not finish."
    assert_no_session_is_left(server)


def test_a_session_that_is_saved_when_the_checks_end_is_removed(start_server, run_checks):
    server = start_server("--device", "cpu")
    cells = ["%kcoral kept = np.ones(1 << 20)", "print(run_command('release', session_name))"]
    (row,) = run_checks(server, Check("saves", "", cells))
    assert row.endswith("was released.")
    assert_no_session_is_left(server)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.system
def test_a_signal_leaves_no_process_and_no_file(doctor, number):
    run = doctor()
    run.read_until("sandbox")
    started = psutil.Process(run.process.pid).children(recursive=True)
    assert len(started) >= 3  # The server, the notebook and the worker.
    run.process.send_signal(number)
    assert run.finish() == 130
    eventually(lambda: all(is_gone(each.pid) for each in started))
    assert not run.left_behind()
