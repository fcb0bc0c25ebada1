import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from textwrap import dedent

import ml_dtypes
import numpy as np
import pytest

from kcoral_jupyter import (
    Client,
    KCoralError,
    Program,
    ProtocolError,
    RemoteExecutionError,
    TransportError,
)
from tests.support.paths import ROOT
from tests.support.server import closed_port, eventually, is_gone
from tests.support.slowlink import SlowLink

GATE = """
import os, time
def gate(folder, name):
    open(f"{folder}/{name} began", "w").close()
    while not os.path.exists(f"{folder}/{name} may end"):
        time.sleep(0.01)
    return os.environ["CUDA_VISIBLE_DEVICES"]
"""


def call(program, source, *args, key="value", cpu_only=False):
    """Add a call of the last function in `source`, and return its value under `key`."""
    name = source.rpartition("def ")[2].partition("(")[0]
    module = program.upload(kind="module", source=dedent(source))
    function = program.get_function(module=module, name=name, cpu_only=cpu_only)
    program.return_(key=key, value=program.run(fn=function, args=list(args)))
    return program


def test_the_manuals_first_example(server, client, monkeypatch, capsys):
    monkeypatch.setenv("KCORAL_URL", server.url)
    manual = ROOT / "docs" / "programs.md"
    exec(manual.read_text().split("```python\n")[1].partition("```")[0], {})
    assert capsys.readouterr().out == "COMPLETED\n[1. 2. 3. 4.]\n"


def test_tensors_arrive_on_the_device_and_return_as_they_were(start_stand_in_server, connect):
    import torch

    dtypes = ["bool", "uint8", "int16", "int64", "float16", "float64", ml_dtypes.bfloat16]
    arrays = [np.arange(6).reshape(2, 3).T.astype(t) for t in [*dtypes, ml_dtypes.float8_e5m2]]
    arrays.append(np.array(2.5))
    program = Program()
    program.return_(key="empty", value=program.upload(kind="tensor", value=np.zeros((0, 2))))
    sent = [program.upload(kind="tensor", value=array) for array in arrays]
    call(program, "def f(*tensors): return tensors", *sent, key="same")
    strided = torch.arange(6.0, requires_grad=True).bfloat16()[::2]
    x = program.upload(kind="tensor", value=strided)
    program.return_(key="before", value=x)
    call(program, "def f(x): return str(x.device), x.zero_()", x)
    result = connect(start_stand_in_server()).execute(program, gpu_count=2)
    assert (result.error, sorted(result.gpu_ids)) == (None, [0, 1])
    for array, back in zip(arrays, result["same"], strict=True):
        assert (back.dtype, back.shape, back.tobytes()) == (
            array.dtype,
            array.shape,
            array.tobytes(),
        )
        assert back.flags.writeable
    assert result["empty"].shape == (0, 2)
    assert result["before"].astype(float).tolist() == [0, 2, 4]
    assert (result["value"][0], result["value"][1].tolist()) == ("cuda:0", [0, 0, 0])


def test_a_program_on_a_gpu(start_cuda_server, connect):
    client, program = connect(start_cuda_server()), Program()
    x = program.upload(kind="tensor", value=np.arange(4, dtype="float32"))
    call(program, "def f(): return 1", key="aside", cpu_only=True)
    call(program, "def f(x): return x.is_cuda, x + 1", x)
    call(program, "def f(x): x[(x + 9).long()]", x, key="out of bounds")
    result = client.execute(program)
    assert (result["value"][0], result["value"][1].tolist()) == (True, [1, 2, 3, 4])
    assert (result.error["instruction_op"], "CUDA" in result.error["message"]) == ("run", True)
    assert client.target()["arch"].startswith("sm_")


def test_values_and_output_are_as_in_a_script(client):
    value = {"big": 2**80, "text": "é\ud800", "dict": {"bytes": 0}, "list": [None, True, 1.0]}
    source = (
        "\ufeffimport asyncio, dataclasses, inspect, os, sys\r\n"
        "@dataclasses.dataclass\r\nclass Box:\r\n    x: 'int'\r\n"
        "def f(value, data):\r\n"
        "    print('é'); sys.stdout.buffer.write(b'raw '); os.system('echo child; echo no >&2')\r\n"
        "    asyncio.run(asyncio.sleep(0))\r\n"
        "    return value, data, inspect.getsource(f)[:6], 'FORCE_COLOR' in os.environ\r\n"
    )
    program = Program()
    call(program, source, value, program.upload(kind="bytes", value=bytearray(b"\0\xff")))
    result = client.execute(program)
    assert (result.error, f"{result.status}", result.completed) == (None, "COMPLETED", True)
    assert repr(result["value"]) == repr([value, b"\0\xff", "def f(", False])
    assert (result.stdout, result.stderr) == ("é\nraw child\n", "no\n")
    assert result.elapsed_ms >= result.lease_held_ms + result.lease_wait_ms > 0


def test_output_is_whole_up_to_its_limit(server, connect, cleanup):
    client = connect(server, cleanup(SlowLink(server.port, bytes_per_second=20e6)).url)
    source = "import sys\ndef f(): print('é' * 4_000_000, file=sys.stderr); print('x' * 6_000_000)"
    result = client.execute(call(Program(), source), output_limit_bytes=6_000_001)
    assert (len(result.stdout), result.stdout_truncated) == (6_000_001, False)
    assert (len(result.stderr), result.stderr_truncated) == (3_000_000, True)


def test_files_and_folders(client, tmp_path):
    tree = tmp_path / "tré e"
    (tree / "sub").mkdir(parents=True)
    (tree / ".hidden").write_bytes(b"h\r\n")
    (tree / "sub" / "it's.bin").write_bytes(data := os.urandom(300_000))
    program = Program()
    program.upload_folder(tree, path="in")
    own = program.upload_file(blob=b"WORD = 'out.txt'", path="./own.py")
    source = """
        import os, own
        def f():
            os.mkdir("in/empty"), os.symlink("in", "link")
            return own.WORD
    """
    call(program, source)
    program.return_file(key="file", path=own)
    program.return_folder(key="folder", path="in")
    program.return_file(key="linked", path="link/.hidden")
    result = client.execute(program)
    assert (result.error["kind"], result["value"]) == ("serialization", "out.txt")
    assert "symbolic link" in result.error["message"]
    assert result["file"].read_bytes() == b"WORD = 'out.txt'"
    assert result["folder"].directories == ("empty", "sub")
    saved = result["folder"].save(tmp_path / "back")
    assert (saved / "sub" / "it's.bin").read_bytes() == data
    assert (saved / ".hidden").read_bytes() == b"h\r\n"
    assert (saved / "empty").is_dir()


@pytest.mark.parametrize(
    ("source", "kind", "op", "words", "in_traceback"),
    [
        ("def f(:", "parse", "upload", "SyntaxError", "def f(:"),
        ("# def f():", "parse", "get_function", "no name 'f'", ""),
        ("def f(): return 1 / 0", "engine", "run", "ZeroDivisionError", "return 1 / 0"),
        ("def f(): return [b'', {1}]", "serialization", "return", "value[1] is of type set", ""),
        ("def f(): raise SystemExit(3)", "runtime", "run", "SystemExit: 3", "in f"),
        (
            "import ctypes\ndef f(): ctypes.string_at(0)",
            "runtime",
            "run",
            "SIGSEGV",
            "line 2, in f",
        ),
    ],
)
def test_a_failure_is_data(client, source, kind, op, words, in_traceback):
    program = call(Program(), "def f(): return print('so far') or 7", key="early")
    call(call(program, source), "def f(): print('too far')", key="late")
    result = client.execute(program)
    assert (result.status, result.results, result.stdout) == ("FAILED", {"early": 7}, "so far\n")
    error = result.error
    assert (error["kind"], error["instruction_op"]) == (kind, op)
    assert error["instruction_index"] == 4 + ["upload", "get_function", "run", "return"].index(op)
    assert words in error["message"]
    assert in_traceback in error["traceback"]
    assert "kcoral_jupyter" not in error["traceback"]


def test_each_program_is_fresh_and_leaves_nothing(client):
    source = "import os\ndef f(): open('x', 'x').close(); return os.getcwd()"
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(client.execute, [call(Program(), source)] * 3))
    assert len({each.request_id for each in results}) == 3
    assert all(each.completed and not os.path.exists(each["value"]) for each in results)


@pytest.mark.parametrize("prelude", ["pass", "signal.signal(signal.SIGINT, signal.SIG_IGN)"])
def test_a_timeout_raises(client, prelude):
    program = call(Program(), f"import signal, time\ndef f(): {prelude}; time.sleep(600)")
    with pytest.raises(KCoralError, match="timed out") as caught:
        client.execute(program, timeout_seconds=0.3)
    assert (caught.value.status_code, caught.value.kind) == (504, "timeout")


def test_an_interrupt_ends_the_program(start_server, connect):
    server = start_server("--device", "cpu")
    client = connect(server)

    def press():
        eventually(lambda: any(server.home.rglob("endless began")))
        workers.extend(server.descendants())
        os.kill(os.getpid(), signal.SIGINT)

    workers = []
    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        client.execute(call(Program(), GATE, ".", "endless"), timeout_seconds=60)
    eventually(lambda: workers and all(map(is_gone, workers)))


def test_programs_take_turns_except_while_cpu_only(gpu_server, connect, capsys):
    server = gpu_server("--gpus", "1")
    client, told = connect(server), []

    def folder_at(name):
        return eventually(lambda: next(server.home.rglob(f"{name} began"), None)).parent

    def let_end(name):
        (folder_at(name) / f"{name} may end").touch()

    first = call(Program(), GATE, ".", "compile", key="aside", cpu_only=True)
    call(first, GATE, ".", "measure")
    with ThreadPoolExecutor() as pool:
        compiling = pool.submit(client.execute, first)
        folder = folder_at("compile")
        other = pool.submit(client.execute, call(Program(), GATE, ".", "other"))
        folder_at("other")
        let_end("compile")
        eventually(lambda: told.append(capsys.readouterr().err) or "".join(told))
        assert not (folder / "measure began").exists()
        assert client.health()["load"]["requests_in_progress"] == 2
        let_end("other")
        let_end("measure")
    assert "Waiting for the GPU: a program" in "".join(told)
    assert compiling.result()["value"] == other.result()["value"] == "1"
    assert compiling.result().lease_wait_ms > 0
    assert (client.target(), client.health()["gpu_count"]) == ({"arch": "sm_90a"}, 1)


def test_remote_functions(client):
    @client.function(timeout=60)
    def gather(first, /, *rest, data: np.ndarray = b"raw", source=GATE, **named) -> Path:
        import math

        text = """a
        b"""
        return [math.sqrt(first), rest, data, source, named, text]

    arguments = {"self": {"$ref": "gather"}, "z": [1], "a": None}
    local = gather(4, 5, [6], **arguments)
    local[1] = list(local[1])
    assert repr(gather.remote(4, 5, [6], **arguments)) == repr(local)
    with pytest.raises(RemoteExecutionError, match="ValueError") as caught:
        gather.remote(-1)
    assert "math.sqrt(first)" in caught.value.result.error["traceback"]


def test_a_cpu_server_says_what_it_lacks(client):
    health = client.health()
    assert (health["status"], health["gpu_count"], health["target"]) == ("ok", 0, {})
    assert health["versions"]["numpy"] == np.__version__
    with pytest.raises(ProtocolError, match="no GPU"):
        client.target()
    with pytest.raises(KCoralError, match="has 0 GPUs") as caught:
        client.execute(Program(), gpu_count=1)
    assert (caught.value.status_code, caught.value.kind) == (400, "parse")


def test_connection_errors(server, connect, monkeypatch):
    absent = connect(server, f"http://127.0.0.1:{closed_port()}")
    for attempt in (absent.health, lambda: absent.execute(Program(), gpu_count=1)):
        with pytest.raises(TransportError, match="nothing is listening"):
            attempt()
    client = connect(server)
    monkeypatch.delenv("KCORAL_TOKEN")
    with pytest.raises(KCoralError, match="token is needed") as caught:
        client.execute(Program())
    assert caught.value.status_code == 401


def test_an_embedded_server_keeps_out_of_our_folder(connect, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    program = Program()
    program.return_file(key="x", path=program.upload_file(blob=b"1", path="x"))
    with Client() as client:
        assert [client.execute(program)["x"].read_bytes() for _ in range(2)] == [b"1", b"1"]
    assert not any(here.iterdir())


def test_a_remote_function_follows_autoreload(open_notebook):
    notebook = open_notebook()
    text = "import os\ndef f():\n    import os\n    return len(os.sep.strip()) + 1\n"
    (notebook.folder / "own.py").write_text(text)
    notebook.run("%load_ext autoreload\n%autoreload 2\nimport own, kcoral_jupyter")
    call = "own.f(), kcoral_jupyter.Client('local').function()(own.f).remote()"
    assert notebook.run(call).result == "(2, 2)"
    (notebook.folder / "own.py").write_text(text.replace("+ 1", "+ 100"))
    assert notebook.run(call).result == "(101, 101)"
