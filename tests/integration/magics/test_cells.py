"""A remote cell looks like a local one, in both kernels."""

import pytest

from tests.support.server import eventually, is_gone


@pytest.fixture
def notebook(server, open_notebook, kernel):
    return open_notebook(server, kernel)


def test_output_of_every_origin_keeps_its_order(notebook):
    cell = notebook.remote(
        "import ctypes, os, sys\nfrom IPython.display import display\n"
        "for i in range(20):\n"
        "    print('py', end=''); ctypes.CDLL(None).printf(b'c'); print('err', end='', "
        "file=sys.stderr)\n"
        "    os.write(2, b'fd'); display(i); os.system('printf child')\n"
        "'result'"
    )
    seen = "".join(
        m["content"].get("text") or m["content"]["data"]["text/plain"]
        for m in cell.messages
        if m["msg_type"] in ("stream", "display_data", "execute_result")
    )
    assert seen == "".join(f"pycerrfd{i}child" for i in range(20)) + "'result'"
    assert cell.stderr == "errfd" * 20
    (result,) = cell.of_kind("execute_result")
    assert result["content"]["execution_count"] == cell.reply["execution_count"]


def test_an_error_shows_the_users_lines_and_stops_run_all(notebook):
    notebook.run("def half(n):\n    return 1 / n")
    failing, queued = notebook.start(notebook.magic + "x = 0\nhalf(x)"), notebook.start("print(1)")
    notebook.finish(failing), notebook.finish(queued)
    assert (failing.error, queued.status) == ("ZeroDivisionError", "aborted")
    assert len(failing.of_kind("error")) == 1
    assert (
        f"In[{failing.reply['execution_count']}], line {2 + bool(notebook.magic)}"
        in failing.traceback
    )
    assert "return 1 / n" in failing.traceback
    assert "kcoral_" not in failing.traceback and "interactiveshell" not in failing.traceback
    assert notebook.run("x").result == "0"


def test_an_interrupt_keeps_the_state(notebook):
    cell = notebook.start_remote("import time\nkept = [1]\nprint('live')\ntime.sleep(600)", "live")
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    assert "time.sleep(600)" in cell.traceback
    assert notebook.remote("kept").result == notebook.run("kept").result == "[1]"


def test_misuse_fails_the_cell(notebook):
    for code, cause in {
        "%%kcoral --nope\n1": "--nope",
        "%%kcoral --timeout soon\n1": "'soon' is not a time",
        "%%kcoral -i 1x\n1": "'1x' is not a variable",
        "%kcoral_status now": "now",
        "%kcoral_send": "PATH",
        "%kcoral_fetch 'open": "quotation mark",
    }.items():
        assert cause in notebook.fails(code, "UsageError").traceback
    assert notebook.remote("1 + 1").result == "2"


def test_every_magic_has_help(notebook):
    for name in (
        "%%kcoral",
        "%kcoral",
        "%kcoral_connect",
        "%kcoral_status",
        "%kcoral_restart",
        "%kcoral_disconnect",
        "%kcoral_send",
        "%kcoral_fetch",
    ):
        (page,) = notebook.run(f"{name}?").reply["payload"]
        assert f"{name}" in page["data"]["text/plain"].partition("usage:")[2]


def test_a_package_missing_on_the_worker(notebook):
    cell = notebook.fails(notebook.magic + "import not_installed_anywhere", "ModuleNotFoundError")
    assert "the notebook has no package with it either" in cell.traceback
    assert "%pip install PACKAGE" in cell.traceback and "install not_" not in cell.traceback
    cell = notebook.fails(notebook.magic + "import winreg", "ModuleNotFoundError")
    assert "Python's own" in cell.traceback and "pip install" not in cell.traceback


def test_the_line_magic(notebook):
    notebook.run(
        "import numpy as np\nn = 1\nfor _i_ in range(3):\n    %kcoral n *= 2\nassert n == 8"
    )
    assert notebook.run("%kcoral {n: 'braces'}").result == "{8: 'braces'}"
    assert notebook.run("v = %kcoral np.ones(500_000) * n\nfloat(v.sum())").result == "4000000.0"


def test_input_and_getpass(notebook):
    cell = notebook.start(
        notebook.magic + "import getpass\ninput('a? ') + getpass.getpass('b? ')", allow_stdin=True
    )
    for prompt, password, typed in (("a? ", False, "é"), ("b? ", True, "2")):
        assert notebook.client.get_stdin_msg(timeout=60)["content"] == {
            "prompt": prompt,
            "password": password,
        }
        notebook.client.input(typed)
    assert notebook.finish(cell).result == "'é2'"
    notebook.fails(notebook.magic + "input()", "StdinNotImplementedError")
    cell = notebook.start(notebook.magic + "input()", allow_stdin=True)
    notebook.client.get_stdin_msg(timeout=60)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"


def test_breakpoint_and_post_mortem(notebook):
    def debug(code):
        cell = notebook.start(code, allow_stdin=True)
        for typed in ("p secret * 2", "c"):
            notebook.client.get_stdin_msg(timeout=60)
            notebook.client.input(typed)
        return notebook.finish(cell).stdout

    assert "42" in debug(notebook.magic + "def f(secret):\n    breakpoint()\n    return 1\nf(21)")
    notebook.fails(notebook.magic + "def g(secret):\n    1 / 0\ng(44)", "ZeroDivisionError")
    assert "88" in debug("%kcoral %debug")
    notebook.fails(notebook.magic + "g(1)", "ZeroDivisionError")
    notebook.fails("%kcoral %debug", "StdinNotImplementedError")
    notebook.fails(notebook.magic + "f(1)", "StdinNotImplementedError")


def test_a_late_thread_prints_under_its_own_cell(notebook):
    first = notebook.remote(
        "import concurrent.futures, threading\ngo = threading.Event()\n"
        "pool = concurrent.futures.ThreadPoolExecutor(1)\npool.submit(int).result()\n"
        "late = threading.Thread(target=lambda: (go.wait(), print('late')))\nlate.start()"
    )
    second = notebook.remote("go.set(); late.join(); pool.submit(print, 'mine').result()")
    notebook.wait_until(lambda: "late" in first.stdout)
    assert second.stdout == "mine\n"


def test_displays_are_cleared_and_updated(notebook):
    cell = notebook.remote(
        "from IPython.display import *\nh = display(1, display_id='x')\n"
        "clear_output(wait=True)\nh.update(2)"
    )
    kinds = [
        m["msg_type"] for m in cell.messages if m["msg_type"] not in ("status", "execute_input")
    ]
    assert kinds == ["display_data", "clear_output", "update_display_data"]
    assert cell.of_kind("update_display_data")[0]["content"]["transient"] == {"display_id": "x"}


def test_tqdm_is_one_bar_in_each_form(notebook):
    text = notebook.remote(
        "import tqdm\nfor _i_ in tqdm.tqdm(range(3), mininterval=0): pass"
    ).stderr
    assert text.count("\n") == 1 and text.count("\r") > 3 and "3/3" in text
    for module in ("notebook", "auto"):
        cell = notebook.remote(f"from tqdm.{module} import tqdm\nfor _i_ in tqdm(range(3)): pass")
        assert ["application/vnd.jupyter.widget-view+json" in data for data in cell.shown] == [True]
        assert "'value': 3.0" in str(cell.of_kind("comm_msg")) and not cell.stderr


def test_widgets_work_both_ways(notebook):
    cell = notebook.remote(
        "import ipywidgets as w\nslider, out, moves = w.IntSlider(), w.Output(), []\n"
        "def moved(change):\n    moves.append(change.new)\n    with out:\n"
        "        print('at', change.new)\n"
        "slider.observe(moved, 'value')\nslider"
    )
    model = cell.shown[0]["application/vnd.jupyter.widget-view+json"]["model_id"]
    content = {
        "comm_id": model,
        "data": {"method": "update", "state": {"value": 7}, "buffer_paths": []},
    }
    message = notebook.client.session.msg("comm_msg", content)
    notebook.client.shell_channel.send(message)
    moved = notebook.track(message["header"]["msg_id"])
    notebook.wait_until(lambda: moved.is_idle)
    assert moved.stdout == "at 7\n"
    assert moved.id in str(
        [m["content"] for m in moved.of_kind("comm_msg")]
    )  # `Output` captures it.
    assert notebook.run("moves").result == "[7]"
    image = notebook.remote("picture = w.Image(value=b'\\0\\1\\2')")
    assert [bytes(b) for m in image.of_kind("comm_open") for b in m["buffers"]] == [b"\0\1\2"]


def test_the_workers_names_complete(notebook):
    notebook.remote("import numpy\nenormous = numpy.ones(1_000_000)")
    for code, wanted in (("enorm", "enormous"), ("enormous.resha", "reshape")):
        reply = notebook.client.complete(notebook.magic + code, reply=True, timeout=60)["content"]
        assert (notebook.magic + code)[: reply["cursor_start"]].rpartition("\n")[2] + reply[
            "matches"
        ][0] in (wanted, f"enormous.{wanted}")
    assert "worker" in notebook.run("%kcoral_status").notices.partition("enormous")[2]


def test_pip_is_the_workers(notebook):
    assert "pip" in notebook.remote("%pip --version").stdout


def test_a_large_array_has_a_card_and_does_not_travel(notebook):
    cell = notebook.remote("import numpy as np\nnp.arange(4e6).reshape(2000, 2000)")
    assert (
        cell.result.startswith("array([[0.")
        and "2,000 \N{MULTIPLICATION SIGN} 2,000" in cell.shown[0]["text/html"]
    )
    assert "Fetched" not in cell.notices
    assert list(notebook.remote("np.arange(5)").shown[0]) == ["text/plain"]
    notebook.run("%config KCoral.cards = False")
    assert list(notebook.remote("np.arange(500)").shown[0]) == ["text/plain"]


def test_with_no_url_the_worker_is_in_the_folder_and_ends_with_the_kernel(open_notebook, kernel):
    notebook = open_notebook(kernel=kernel)
    (notebook.folder / "random.py").write_text("raise SystemExit")
    cell = notebook.remote("import os\nprint(os.getcwd(), os.getpid(), os.getppid(), sep='\\n')")
    folder, *pids = cell.stdout.splitlines()
    assert folder == str(notebook.folder) and int(pids[0]) != notebook.pid
    assert "CPU" in cell.notices or "GPU 0" in cell.notices
    notebook.kill()
    eventually(lambda: all(is_gone(int(pid)) for pid in pids))
