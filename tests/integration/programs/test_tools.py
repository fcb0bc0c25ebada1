import contextlib
import os
import signal
import subprocess
import time

import pytest

from kcoral_jupyter import cli
from kcoral_server.sessions.outbox import AWAY
from kcoral_server.settings import MAX_BUFFERED_OUTPUT
from tests.support.notebook import BIN, PATIENCE
from tests.support.programs import require
from tests.support.server import Server, eventually, is_gone
from tests.support.slowlink import SlowLink

# Each takes its arguments as the real one does, notes its options, and runs the program.
STAND_INS = {
    "ncu": """
        [ "$1 $2 $3" = "--config-file 0 --export" ] || exit 9
        echo "$5 $6" > "$4"; shift 6; exec "$@"
    """,
    "run-iket": """
        [ "$1 $3 $4" = "--output-dir profile --" ] || exit 9
        mkdir "$2" "$2/pass" && echo timeline > "$2/pass/trace"; shift 4; exec "$@"
    """,
    "compute-sanitizer": 'echo "checking with $2"; shift 2; exec "$@"',
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its PATH has the stand-ins, and the usual commands."""
    tools = tmp_path_factory.mktemp("tools")
    for name, script in STAND_INS.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}")
        (tools / name).chmod(0o755)
    home, path = tmp_path_factory.mktemp("server"), f"{tools}{os.pathsep}{os.defpath}"
    with contextlib.closing(Server(home, "--device", "cpu", PATH=path)) as started:
        started.token = started.new_token("tests")
        yield started


@pytest.fixture
def start(server, tmp_path):
    def start_(*args, on=server, stdout=subprocess.PIPE, **env):
        env = {"KCORAL_URL": on.url, "KCORAL_TOKEN": on.token, **env}
        return subprocess.Popen(
            [BIN / "kcoral-jupyter", "run", *args],
            env={**os.environ, "KCORAL_HOME": str(tmp_path / "home"), **env},
            cwd=tmp_path,
            stdout=stdout,
            stderr=subprocess.PIPE,
        )

    return start_


@pytest.fixture
def run(start):
    def run_(*args, **options):
        process = start(*args, **options)
        stdout, stderr = process.communicate(timeout=PATIENCE)
        return process.returncode, stdout, stderr.decode()

    return run_


def test_a_script_with_its_folder(run, tmp_path):
    folder = tmp_path / "expé riment"
    (folder / "__pycache__").mkdir(parents=True)
    (folder / ".env").write_text("")
    (folder / "check.py").write_bytes(
        b"\xef\xbb\xbfimport os, sys\r\n"
        b"print(sys.argv[1:], sorted(os.listdir(sys.path[0])), *map(os.getenv, 'AB'))\r\n"
        b"print('KCORAL_TOKEN' in os.environ, file=sys.stderr)\r\n"
        b"sys.stdout.buffer.write(bytes(range(256)) * 2000)\r\n"
        b"os.makedirs('made/empty'); open('made/.\xc3\xa9', 'w').write('kept'); sys.exit(3)\r\n"
    )
    code, stdout, stderr = run(
        "python", "--send", f"{folder.name}/", "--env", "A=x=y z", "-e", "B", "--fetch", "made",
        "--out", "new/out", "--", f"{folder.name}/check.py", "--", "it's", "--help", B="here",
    )  # fmt: skip
    first = b"""['--', "it's", '--help'] ['.env', 'check.py'] x=y z here\n"""
    assert (code, stdout) == (3, first + bytes(range(256)) * 2000)
    assert stderr == "False\nkcoral-jupyter: Saved to new/out.\n"
    assert (tmp_path / "new/out/made/.é").read_text() == "kept"
    assert (tmp_path / "new/out/made/empty").is_dir()


def test_what_was_made_before_a_timeout_is_fetched(run, tmp_path):
    flags = ["shell", "--timeout", "2s", "--fetch", "made", "--out", "out", "--", "sh", "-c"]
    code, _, stderr = run(*flags, "echo so far > made; sleep 600")
    assert code == 1 and "timed out" in stderr
    assert (tmp_path / "out/made").read_text() == "so far\n"


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (["--", "sh", "-c", "sleep 600 & kill -9 $$"], 137, ""),
        (["--", "no-such-tool"], 1, "`no-such-tool`: it is not installed"),
        (["--send", "crlf.sh", "--", "./crlf.sh"], 1, "CRLF"),
        (["--send", "absent", "--", "true"], 1, "Cannot send absent"),
        (["--fetch", "x", "--out", "o", "--", "true"], 1, "Cannot fetch x"),
        (["--fetch", "x", "--out", "o", "--", "ln", "-s", "..", "x"], 1, "symbolic link"),
        (["--fetch", "x", "--out", ".", "--", "true"], 1, "already exists"),
        (["--timeout", "0.3", "--", "sleep", "600"], 1, "timed out"),
        (["--output-limit-bytes", "2", "--", "sh", "-c", "echo abc >&2"], 0, "abkcoral-jupyter"),
    ],
)
def test_how_a_command_ends(run, tmp_path, args, code, words):
    (tmp_path / "crlf.sh").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    (tmp_path / "crlf.sh").chmod(0o755)
    status, stdout, stderr = run("shell", *args)
    assert (status, stdout) == (code, b"")
    assert words in stderr
    assert "Traceback" not in stderr


@pytest.mark.parametrize(
    ("prelude", "number"),
    [("", signal.SIGINT), ("trap '' INT;", signal.SIGINT), ("", signal.SIGTERM)],
)
def test_output_is_live_and_a_signal_stops_the_tool(server, start, prelude, number):
    process = start("shell", "--", "sh", "-c", f"{prelude} echo started; exec sleep 600")
    assert process.stdout.readline() == b"started\n"
    workers = server.descendants()
    process.send_signal(number)
    assert process.communicate(timeout=PATIENCE) == (b"", b"")
    assert process.returncode == 128 + number
    eventually(lambda: all(map(is_gone, workers)))


def test_what_cannot_travel_is_left_out_of_a_fetched_folder(run, tmp_path):
    script = "mkdir b; cd b; echo x > lib.1; ln -s lib.1 lib; mkfifo pipe; touch $(printf '\\351')"
    code, _, stderr = run("shell", "--fetch", "b", "--out", "o", "--", "sh", "-c", script)
    assert code == 1 and stderr.count("Not fetched") == 3 and "b/lib is a symbolic link" in stderr
    assert {each.name: each.read_text() for each in (tmp_path / "o/b").iterdir()} == {
        "lib.1": "x\n"
    }


@pytest.mark.system
def test_a_suspended_client_misses_no_output(start):
    size = MAX_BUFFERED_OUTPUT * 3 // 2
    script = f"echo on; yes {'x' * 999} | head -c {size}"
    process = start("shell", "--", "sh", "-c", script, PYTHONUNBUFFERED="1")
    assert os.read(process.stdout.fileno(), 3) == b"on\n"
    process.send_signal(signal.SIGSTOP)
    time.sleep(AWAY + 5)
    process.send_signal(signal.SIGCONT)
    stdout, _ = process.communicate(timeout=PATIENCE)
    assert (process.returncode, len(stdout)) == (0, size)


@pytest.mark.system
def test_a_slow_reader_does_not_use_up_the_timeout(start):
    process = start("shell", "--timeout", "3s", "--", "head", "-c", "300000", "/dev/zero")
    os.read(process.stdout.fileno(), 1)
    time.sleep(4)
    assert process.communicate(timeout=PATIENCE) == (bytes(299_999), b"")
    assert process.returncode == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_to_a_full_disk(run):
    with open("/dev/full", "wb") as full:
        code, _, stderr = run("shell", "--", "echo", "hi", stdout=full)
    assert code == 1
    assert stderr == "kcoral-jupyter: Cannot write the tool's stdout: No space left on device.\n"


def test_profilers(run, tmp_path):
    program = ["--", "echo", "--", "ran"]
    assert run("ncu", "--out", "a", "--", "--set", "full", *program)[:2] == (0, b"-- ran\n")
    assert (tmp_path / "a/capture.ncu-rep").read_text() == "--set full\n"
    assert run("run-iket", "--out", "b", "--", "profile", *program)[:2] == (0, b"-- ran\n")
    assert (tmp_path / "b/pass/trace").read_text() == "timeline\n"
    checked = run("compute-sanitizer", "--", "--tool", "racecheck", "false")
    assert checked == (1, b"checking with racecheck\n", "")


@pytest.mark.gpu
@pytest.mark.system
def test_the_real_sanitizer_runs_a_kernel(run, start_server):
    require("compute-sanitizer")
    code = "import torch; print(torch.ones(2, device='cuda').sum().item())"
    status, stdout, _ = run("compute-sanitizer", "--", "python", "-c", code, on=start_server())
    assert (status, b"2.0" in stdout, b"ERROR SUMMARY" in stdout) == (0, True, True)


@pytest.mark.parametrize(("gib", "is_cached"), [("1", True), ("0", False)])
def test_a_second_run_sends_what_changed(run, start_server, cleanup, tmp_path, gib, is_cached):
    server = start_server("--cache-dir", str(tmp_path / "cache"), "--cache-gib", gib)
    link = cleanup(SlowLink(server.port))
    (tmp_path / "data").mkdir()
    for index in range(20):
        (tmp_path / "data" / str(index)).write_bytes(os.urandom(20_000 if index else 2_000_000))
    for word in (b"first", b"second"):
        (tmp_path / "data" / "word").write_bytes(word)
        before = link.up
        args = "--port", str(link.port), "--send", "data", "--", "cat", "data/word", "data/0"
        code, stdout, stderr = run("shell", *args, on=server)
        assert (code, stdout) == (0, word + (tmp_path / "data" / "0").read_bytes())
        assert f"override KCORAL_URL, so this goes to {link.url}" in stderr
    assert (link.up - before < 200_000) == is_cached


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("python script.py", "Put `--`"),
        ("python --", "Put `--`"),
        ("python -- -ui script.py", "no standard input"),
        ("python -- -", "no standard input"),
        ("shell --fetch x -- true", "go together"),
        ("shell --fetch ../x --out o -- true", "'..'"),
        ("shell --timeout 0 -- true", "positive"),
        ("shell --env CUDA_VISIBLE_DEVICES=1 -- true", "set by the worker"),
        ("shell --env NOT_SET_HERE -- true", "not set here"),
        ("shell --url local --port 1 -- true", "either with --url"),
        ("shell --host localhost:1 -- true", "--host takes"),
        ("ncu -- -- true", "needs --out"),
        ("ncu --out o -- true", "second `--`"),
        ("ncu --out o -- --exp=x -- true", "Leave out --exp"),
        ("run-iket --out o -- -- true", "`profile`"),
    ],
)
def test_bad_arguments(capsys, line, words):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", *line.split()])
    assert words in capsys.readouterr().err
