import json
import os
import signal
import subprocess

import jupyter_kernel_test
import nbformat
import pexpect
import pytest

from tests.support import scenarios
from tests.support.notebook import BIN
from tests.support.server import closed_port, command, eventually, is_gone


@pytest.fixture
def notebook(server, open_notebook):
    return open_notebook(server, "kcoral")


def control(notebook, kind, **content):
    message = notebook.client.session.msg(kind, content)
    notebook.client.control_channel.send(message)
    reply = notebook.client.get_control_msg(timeout=60)
    assert reply["parent_header"]["msg_id"] == message["header"]["msg_id"]
    return reply["content"]


class TestProtocol(jupyter_kernel_test.KernelTests):
    kernel_name, language_name, file_extension = "kcoral", "python", ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('oops', file=sys.stderr)"
    completion_samples = ({"text": "zi", "matches": {"zip"}},)
    complete_code_samples = ("1", "def f(x):\n  return x*2\n\n\n")
    incomplete_code_samples = ("print('''hello", "def f(x):\n  x*2")
    invalid_code_samples = ("import = 7q",)
    code_page_something = "zip?"
    code_generate_error = "raise ValueError"
    code_execute_result = ({"code": "1+2+3", "result": "6"},)
    code_display_data = (
        {
            "code": "from IPython.display import HTML, display; display(HTML('<b>a</b>'))",
            "mime": "text/html",
        },
    )
    code_history_pattern, supported_history_operations = "1?2*", ("tail", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"


class TestWelcome(jupyter_kernel_test.IopubWelcomeTests):
    kernel_name, support_iopub_welcome = "kcoral", True


@pytest.mark.parametrize("steps", scenarios.read("basics"))
@pytest.mark.system
def test_same_answers(steps, stock, notebook):
    scenarios.compare(steps, stock, notebook)


def test_with_no_server_the_first_cell_says_why(open_notebook, server):
    notebook = open_notebook(
        kernel="kcoral", KCORAL_URL=f"127.0.0.1:{closed_port()}", KCORAL_TOKEN=server.token
    )
    assert notebook.client.complete("pri", reply=True, timeout=60)["content"]["matches"] == []
    first, second = notebook.start("1"), notebook.start("2")
    assert "nothing is listening" in notebook.finish(first).traceback
    assert notebook.finish(second).status == "aborted"
    assert notebook.run(f"%kcoral_connect {server.url}\n1 + 1").result == "2"


def test_a_notebook_written_for_the_magic_runs_unchanged(open_notebook, server):
    notebook = open_notebook(kernel="kcoral", KCORAL_TOKEN=server.token)
    (notebook.folder / "tools.py").write_text("N = 2")
    notebook.run(
        f"import os, threading, tools\nurl, lock = {server.url!r}, threading.Lock()\ndef f():\n"
        "    return tools.N"
    )
    moved = notebook.run("%load_ext kcoral_jupyter\n%kcoral_connect {url}\nprint(os.getcwd())")
    assert moved.stdout.startswith(str(server.home)) and "lock is a thread lock" in moved.notices
    assert (
        notebook.run("%%kcoral -o y\nimport asyncio\nawait asyncio.sleep(0)\ny = f()\ny").result
        == "2"
    )
    assert notebook.run("%%kcoral\n%%time\ny + 1").result == "3"
    assert (
        notebook.run("text = '''\n%kcoral_restart\n'''\ntext").result == "'\\n%kcoral_restart\\n'"
    )
    notebook.run("%kcoral_disconnect")
    assert notebook.run("y").result == "2"
    assert "`y`" in notebook.run("%kcoral_restart").notices
    notebook.fails("y", "NameError")


def test_restart_and_shutdown_free_the_worker(notebook):
    old = int(notebook.run("import os; x = 1; os.getpid()").result)
    notebook.manager.restart_kernel()
    notebook.client.wait_for_ready(60)
    assert notebook.fails("x", "NameError").reply["execution_count"] == 1
    new = int(notebook.run("import os; os.getpid()").result)
    notebook.close()
    eventually(lambda: is_gone(old) and is_gone(new))


def test_a_subshell_runs_while_a_cell_does(notebook):
    subshell = control(notebook, "create_subshell_request")["subshell_id"]
    waiting = notebook.start_remote(
        "import threading\ngate = threading.Event()\nprint('waiting')\ngate.wait()", "waiting"
    )
    message = notebook.client.session.msg(
        "execute_request", {"code": "gate.set(); print('aside')", "silent": False}
    )
    message["header"]["subshell_id"] = subshell
    notebook.client.shell_channel.send(message)
    assert notebook.finish(notebook.track(message["header"]["msg_id"])).stdout == "aside\n"
    assert notebook.finish(waiting).result == "True"
    assert control(notebook, "list_subshell_request")["subshell_id"] == [subshell]


@pytest.mark.parametrize(
    "first", ["1", "%kcoral_restart", "%kcoral_connect local", "__import__('os')._exit(1)"]
)
@pytest.mark.system
def test_the_debugger_stops_at_a_breakpoint(notebook, first):
    def debug(name, **arguments):
        reply = control(
            notebook,
            "debug_request",
            type="request",
            seq=len(notebook.cells) + 1,
            command=name,
            arguments=arguments,
        )
        assert reply["success"], reply
        return reply.get("body")

    def stopped():
        events = (
            m["content"] for cell in notebook.cells.values() for m in cell.of_kind("debug_event")
        )
        return [event["body"] for event in events if event["event"] == "stopped"]

    code = "def f(a):\n    return a + 1\nf(41)"
    debug("initialize", clientID="test", adapterID="", pathFormat="path", linesStartAt1=True)
    debug("attach")
    path = debug("dumpCell", code=code)["sourcePath"]
    debug("setBreakpoints", source={"path": path}, breakpoints=[{"line": 2}], sourceModified=False)
    debug("configurationDone")
    notebook.run("x = 1")
    said = notebook.attempt(first)
    assert "debugpy" not in said.notices + said.traceback
    cell = notebook.start(code)
    notebook.wait_until(stopped)
    thread = stopped()[0]["threadId"]
    top = debug("stackTrace", threadId=thread)["stackFrames"][0]
    assert (top["name"], top["source"]["path"]) == ("f", path)
    assert [each["source"] for each in debug("debugInfo")["breakpoints"]] == [path]
    debug("continue", threadId=thread)
    assert notebook.finish(cell).result == "42"


def test_requests_in_flight_are_answered_when_the_worker_dies(notebook):
    cell = notebook.start_remote("import os, time\nprint(os.getpid())\ntime.sleep(600)", "\n")
    asked = notebook.track(notebook.client.complete("pri"))
    control(notebook, "list_subshell_request")
    subprocess.run(["kill", "-9", cell.stdout.strip()], check=True)
    assert notebook.finish(cell).error == "WorkerDied" and notebook.finish(asked).status == "ok"


def test_every_message_has_one_session(notebook):
    cell = notebook.run("print(1); display(2); 3")
    assert len({message["header"]["session"] for message in cell.messages}) == 1


def test_curve_keys_in_the_connection_file(open_notebook):
    notebook = open_notebook(kernel="kcoral", options={"transport_encryption": "required"})
    assert notebook.manager.get_connection_info()["curve_secretkey"]
    assert notebook.run("6 * 7").result == "42"


@pytest.mark.system
def test_an_entry_for_one_machine(server, tmp_path, monkeypatch):
    for name, value in (
        ("JUPYTER_DATA_DIR", tmp_path),
        ("KCORAL_TOKEN", server.token),
        ("KCORAL_URL", "local"),
    ):
        monkeypatch.setenv(name, str(value))
    assert (
        command(tmp_path, "install-kernel", "--url", server.url, "--name", "Lab Box").returncode
        == 0
    )
    assert "Another kernel" in command(tmp_path, "install-kernel", "--name", "python3").stderr
    text = (tmp_path / "kernels/lab-box/kernel.json").read_text()
    assert json.loads(text)["display_name"] == "KCoral GPU (Lab Box)" and "kcoral1_" not in text
    assert (tmp_path / "kernels/lab-box/logo-64x64.png").exists()

    cells = [
        nbformat.v4.new_code_cell("n = 1", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell("import os; print(n, os.getcwd())"),
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "in.ipynb")
    subprocess.run(
        [
            BIN / "papermill",
            "in.ipynb",
            "out.ipynb",
            "-k",
            "lab-box",
            "-l",
            "python",
            "-p",
            "n",
            "5",
        ],
        cwd=tmp_path,
        check=True,
    )
    outputs = nbformat.read(tmp_path / "out.ipynb", 4).cells[-1].outputs
    assert "".join(each.text for each in outputs).startswith(f"5 {server.home}")

    console = pexpect.spawn(
        str(BIN / "jupyter-console"),
        ["--kernel=lab-box", "--simple-prompt"],
        cwd=tmp_path,
        timeout=90,
        encoding="utf-8",
    )
    console.expect(r"In \[1\]")
    console.sendline("6 * 7")
    console.expect(r"(?s)Out\[1\].*42.*In \[2\]")
    console.sendeof()
    console.expect("really want to exit")
    console.sendline("y")
    console.expect(pexpect.EOF)


def test_the_debugger_stays_on_if_the_worker_dies_as_it_is_asked(notebook):
    def request(name, **arguments):
        return {"type": "request", "seq": 1, "command": name, "arguments": arguments}

    def debug(name, **arguments):
        return control(notebook, "debug_request", **request(name, **arguments)).get("body")

    pid = int(notebook.run("import os; os.getpid()").result)
    debug("debugInfo")
    debug("initialize", clientID="test", adapterID="", pathFormat="path", linesStartAt1=True)
    debug("attach")
    path = debug("dumpCell", code="1")["sourcePath"]
    debug("setBreakpoints", source={"path": path}, breakpoints=[{"line": 1}], sourceModified=False)
    right = debug("debugInfo")
    debug("setBreakpoints", source={"path": path}, breakpoints=[{"line": 2}], sourceModified=False)
    os.kill(pid, signal.SIGSTOP)
    client = notebook.client
    client.control_channel.send(client.session.msg("debug_request", request("debugInfo")))
    control(notebook, "kernel_info_request")  # The proxy has now passed the earlier one on.
    os.kill(pid, signal.SIGKILL)
    reply = client.get_control_msg(timeout=60)["content"]
    assert reply["success"] and right["isStarted"]
    assert reply["body"] == right | {
        "breakpoints": [{"source": path, "breakpoints": [{"line": 2}]}]
    }
