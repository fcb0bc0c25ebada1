"""Links drop, workers crash and servers stop, with the magics and with the proxy kernel."""

import os
import re
import signal

import psutil
import pytest

from tests.support.files import with_budget
from tests.support.server import eventually, is_gone
from tests.support.slowlink import SlowLink


@pytest.fixture
def notebook(server, open_notebook, kernel):
    return open_notebook(server, kernel)


@pytest.fixture
def linked(server, open_notebook, kernel, cleanup):
    link = cleanup(SlowLink(server.port, bytes_per_second=40e6))
    return open_notebook(server, kernel, url=link.url), link


@pytest.mark.parametrize("fault", ["cut", "freeze"])
@pytest.mark.system
def test_a_cell_runs_on_while_the_link_is_down(linked, fault, gate, tmp_path):
    notebook, link = linked
    runs = tmp_path / "runs"
    cell = notebook.start_remote(
        f"print('begun')\n{gate.code}for i in range(3000): print(i)\n"
        f"print('x', file=open({str(runs)!r}, 'a'))\ni",
        "begun",
    )
    getattr(link, fault)()
    gate.open()
    notebook.wait_until(lambda: "is down" in cell.notices)
    eventually(runs.exists)
    link.mend()
    assert notebook.finish(cell).result == "2999"
    assert cell.stdout.split() == ["begun", *map(str, range(3000))] and runs.read_text() == "x\n"


def test_a_transfer_resumes_where_it_stopped(linked):
    notebook, link = linked
    content = os.urandom(60 << 20)
    (notebook.folder / "up.bin").write_bytes(content)
    for code, counter in (("%kcoral_send up.bin", "up"), ("%kcoral_fetch down.bin", "down")):
        cell = notebook.start(code)
        eventually(lambda counter=counter: getattr(link, counter) > 30 << 20)
        link.cut()
        link.mend()
        # A 12 MiB window may go twice, with its headers. Starting over would take 90 MiB.
        assert notebook.finish(cell).status == "ok" and getattr(link, counter) < 76 << 20
        notebook.remote("import shutil; shutil.copy('up.bin', 'down.bin')")
    assert (notebook.folder / "down.bin").read_bytes() == content


def test_an_interrupt_gives_the_notebook_back_with_the_link_down(linked, gate):
    notebook, link = linked
    notebook.run("log = []")
    cell = notebook.start_remote(f"log.append(1)\nprint('begun')\n{gate.code}", "begun")
    link.freeze()
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    if notebook.magic:
        assert notebook.run("unrelated = 2\nunrelated").result == "2"
        assert "`log`" in notebook.fails("log", "ConnectError").traceback
    link.mend()
    assert notebook.remote("log").result == notebook.run("log").result == "[1]"


def test_transfers_of_values_can_be_interrupted(server, open_notebook, cleanup):
    link = cleanup(SlowLink(server.port, bytes_per_second=30e6))
    notebook = open_notebook(server, url=link.url)
    notebook.run("import numpy as np\nx = np.arange(10_000_000)")
    for code, counter in (
        ("%%kcoral\nprint('ran'); x += 1", "up"),
        ("print('ran'); x += 1", "down"),
    ):
        cell = notebook.start(code)
        eventually(lambda counter=counter: getattr(link, counter) > 5 << 20)
        notebook.interrupt()
        assert (notebook.finish(cell).error, cell.stdout) == ("KeyboardInterrupt", "")
        notebook.run(code)
    assert notebook.remote("bool((x == np.arange(2, 10_000_002)).all())").result == "True"


def test_a_running_cell_is_rejoined(server, open_notebook, kernel, gate):
    first = open_notebook(server, kernel)
    session = re.search(r"Session +(\w+)", first.banner)[1]
    first.start_remote(f"print('begun')\n{gate.code}print('missed')\nanswer = [42]\n1 / 0", "begun")
    first.kill()
    second = open_notebook(None, kernel, KCORAL_TOKEN=server.token)
    cell = second.start(f"%kcoral_connect {server.url} --attach {session}")
    second.wait_until(lambda: "still running" in cell.notices)
    gate.open()
    assert "missed" in second.finish(cell).stdout and (cell.status, cell.error) == (
        "ok",
        "ZeroDivisionError",
    )
    assert second.run("answer").result == "[42]"
    stranger = open_notebook(None, kernel, KCORAL_TOKEN=server.new_token(f"stranger {session}"))
    assert (
        "no session"
        in stranger.fails(
            f"%kcoral_connect {server.url} --attach {session}", "ConnectError"
        ).traceback
    )


@pytest.mark.system
def test_a_session_outlives_a_port_forward(server, open_notebook, cleanup, gate):
    link = SlowLink(server.port)
    notebook = open_notebook(server, url=link.url)
    cell = notebook.start_remote(f"print('begun')\n{gate.code}x = 5", "begun")
    link.close()
    assert "--attach" in notebook.finish(cell).traceback
    gate.open()
    cleanup(SlowLink(server.port, listen_on=link.port))
    assert notebook.remote("x").result == "5"


def test_old_sessions_are_deleted(start_server, open_notebook):
    server = start_server("--keep-for", "1s")
    notebook = open_notebook(server)
    with_budget(notebook, 0).remote("open('left', 'w').write('1');")
    assert "Left on the server: left" in notebook.run("%kcoral_disconnect").notices
    eventually(lambda: not [*server.home.glob("sessions/*"), *server.home.glob("projects/*/*")])


@pytest.mark.parametrize(
    ("crash", "reason"),
    [
        ("ctypes.string_at(0)", "SIGSEGV"),
        ("os._exit(3)", "status 3"),
        ("os.kill(os.getpid(), 9)", "out of memory"),
    ],
)
def test_the_worker_dies(notebook, crash, reason, tmp_path):
    notebook.run(
        f"import ctypes, os, numpy\nruns = {str(tmp_path / 'runs')!r}\ndef crash():\n    {crash}"
    )
    notebook.remote("big = numpy.ones(1_000_000)")
    cell = notebook.fails(
        notebook.magic
        + "print('x', file=open(runs, 'a'), flush=True)\nprint('last words')\ncrash()",
        "WorkerDied",
    )
    assert reason in cell.traceback and "`big`" in cell.traceback and cell.stdout == "last words\n"
    assert ("in crash" in cell.traceback) == (reason == "SIGSEGV")
    assert notebook.remote("'runs' in dir()").result == str(bool(notebook.magic))
    assert (tmp_path / "runs").read_text() == "x\n"


def test_a_death_between_cells_names_what_is_outdated(server, open_notebook):
    notebook = open_notebook(server)
    notebook.run("import numpy, os\nx = numpy.zeros(1_000_000)")
    pid = int(notebook.remote("x += 1\nos.getpid()").result)
    os.kill(pid, signal.SIGKILL)
    said = eventually(lambda: notebook.run("y = 1").notices)
    assert "SIGKILL" in said and "older copy: `x`" in said
    notebook.fails("%%kcoral\nfloat(x.sum())", "CannotMove")
    assert notebook.remote("float(x.sum())").result == "0.0"


STUBBORN = (
    "import signal, time\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\nprint('deaf')\n"
    "time.sleep(600)"
)


def test_only_a_second_interrupt_kills(notebook):
    cell = notebook.start_remote(STUBBORN, "deaf")
    notebook.interrupt()
    notebook.wait_until(lambda: "Interrupt again" in cell.notices)
    assert not cell.is_idle
    notebook.interrupt()
    assert notebook.finish(cell).error == "WorkerDied"
    assert notebook.remote("1").result == "1"


def test_timeout_interrupts_and_then_kills(notebook):
    cell = notebook.attempt("%%kcoral --timeout 0.5\nimport time\nkept = 1\ntime.sleep(600)")
    assert cell.status == "error" and "--timeout of 0.5 s" in cell.notices
    assert notebook.remote("kept").result == "1"
    assert (
        "--timeout" in notebook.fails(f"%%kcoral --timeout 0.5\n{STUBBORN}", "WorkerDied").traceback
    )


@pytest.mark.system
def test_a_worker_that_holds_the_gil_is_not_taken_for_dead(start_server, open_notebook):
    notebook = open_notebook(start_server("--grace", "1s"))
    cell = notebook.remote("import ctypes\nctypes.PyDLL(None).sleep(10)")
    assert (cell.result, cell.notices) == ("0", "")


@pytest.mark.system
def test_a_notebook_that_holds_the_gil_does_not_blame_the_link(server, open_notebook):
    notebook = open_notebook(server)
    cell = notebook.run("import ctypes\nctypes.PyDLL(None).sleep(6)\n%kcoral 1")
    assert (cell.result, cell.notices) == ("1", "")


def test_a_stopping_server_lets_the_cell_finish(start_server, open_notebook, kernel, gate):
    server = start_server()
    busy, other = open_notebook(server, kernel), open_notebook(KCORAL_TOKEN=server.token)
    cell = busy.start_remote(f"print('begun')\n{gate.code}'finished'", "begun")
    server.process.terminate()
    eventually(lambda: "waiting for a running cell" in server.console)
    assert "stopping" in other.fails(f"%kcoral_connect {server.url}", "ConnectError").traceback
    gate.open()
    assert busy.finish(cell).result == "'finished'" and server.process.wait(60) == 0
    assert len(list(server.home.glob("sessions/*/worker/values"))) == 1


@pytest.mark.parametrize(
    "signals", [[signal.SIGKILL], [signal.SIGINT, signal.SIGTERM]], ids=["killed", "twice"]
)
@pytest.mark.system
def test_a_server_ends_under_a_cell(start_server, open_notebook, kernel, signals):
    server = start_server()
    notebook = open_notebook(server, kernel)
    cell = notebook.start_remote(
        "import ctypes, subprocess\nsubprocess.Popen(['sleep', '600'], start_new_session=True)\n"
        "print('begun')\nctypes.PyDLL(None).sleep(600)",
        "begun",
    )
    family = server.descendants()
    for number in signals:
        server.process.send_signal(number)
    assert notebook.finish(cell).error == "SessionEnded" and "stopped" in cell.traceback
    eventually(lambda: all(map(is_gone, family)))
    start_server(port=server.port)
    assert notebook.remote("1").result == "1"


def test_a_restarted_server_says_that_the_session_is_gone(
    start_server, open_notebook, cleanup, gate
):
    server = start_server()
    link = cleanup(SlowLink(server.port))
    notebook = open_notebook(server, url=link.url)
    cell = notebook.start_remote(f"print('begun')\n{gate.code}", "begun")
    server.process.kill()
    server.process.wait()
    start_server(port=server.port)
    assert "The session is gone" in notebook.finish(cell).traceback


def test_a_flood_arrives_whole_and_can_be_interrupted(notebook):
    cell = notebook.remote("for i in range(200_000): print(i, flush=True)")
    assert cell.stdout.split() == list(map(str, range(200_000))) and len(cell.messages) < 2000
    cell = notebook.start_remote("while True: print('flood' * 100)", "flood")
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"


@pytest.mark.system
def test_a_flood_towards_nobody_is_cut(start_server, open_notebook, cleanup, gate, tmp_path):
    server = start_server()
    link = cleanup(SlowLink(server.port))
    notebook, done = open_notebook(server, url=link.url), tmp_path / "done"
    cell = notebook.start_remote(
        f"print('begun')\n{gate.code}for i in range(4000): print('x' * 100_000)\nprint('end')\n"
        f"open({str(done)!r}, 'w');",
        "begun",
    )
    link.cut()
    gate.open()
    eventually(done.exists)
    assert psutil.Process(server.process.pid).memory_info().rss < 200 << 20
    link.mend()
    assert "of output was cut here" in notebook.finish(cell).stderr and cell.stdout.endswith(
        "x\nend\n"
    )


def test_a_full_disk_is_a_clear_error(notebook):
    (notebook.folder / "big.bin").write_bytes(bytes(20 << 20))
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, ({}, -1))"
    notebook.remote(limit.format(1 << 20))
    for code in ("%kcoral_send big.bin", notebook.magic + "open('big.bin')"):
        assert re.search(
            "Cannot write .*big.bin: File too large", notebook.fails(code, "CannotMove").traceback
        )
    notebook.remote(limit.format(-1))
    assert notebook.remote("len(open('big.bin').read())").result == str(20 << 20)


@pytest.mark.huge
def test_five_gib_go_both_ways(server, open_notebook):
    notebook = open_notebook(server)
    notebook.run("import numpy as np\nx = np.ones(5 << 30, np.uint8)")
    notebook.remote("x += 1")
    assert notebook.run("int(x.min()), int(x.max()), len(x) >> 30").result == "(2, 2, 5)"


def before_next_cell(code):
    """A remote cell that has `code` run as the next one reaches the worker's kernel."""
    return (
        "handlers = get_ipython().kernel.shell_handlers\n"
        "def once(*args, handlers=handlers, usual=handlers['execute_request']):\n"
        "    handlers['execute_request'] = usual\n"
        f"    {code}\n"
        "    return usual(*args)\n"
        "handlers['execute_request'] = once\n"
        "del handlers, once"
    )


def test_an_interrupt_just_as_a_cell_arrives(notebook):
    notebook.remote("import signal\nx = 1\n" + before_next_cell("signal.raise_signal(2)"))
    notebook.fails(notebook.magic + "x = 2", "KeyboardInterrupt")
    assert notebook.remote("x").result == "1"


def test_a_cell_that_the_workers_kernel_drops_is_an_error(notebook):
    notebook.remote("x = 1\n" + before_next_cell("raise RuntimeError"))
    notebook.fails(notebook.magic + "x = 2", "KeyboardInterrupt")
    assert notebook.remote("x").result == "1"


def test_the_reason_for_a_failed_hand_over_is_shown(notebook):
    cell = notebook.remote(
        "def fail():\n"
        "    del get_ipython().kernel._service.sync.after_cell\n"
        "    raise OSError('no room for results')\n"
        "get_ipython().kernel._service.sync.after_cell = fail\n"
        "x = 5"
    )
    assert "no room for results" in cell.notices
    assert notebook.run("x").result == "5"


def test_connecting_with_many_files_open(server, open_notebook):
    notebook = open_notebook(KCORAL_TOKEN=server.token)
    notebook.run(
        "import os, resource\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(7)[1]] * 2)\n"
        "held = [os.open(os.devnull, 0) for _ in range(1100)]"
    )
    notebook.run(f"%kcoral_connect {server.url}")
    assert notebook.remote("len(held)").result == "1100"


def test_an_error_on_the_connections_thread_ends_the_cell(server, open_notebook):
    notebook = open_notebook(server)
    notebook.remote("x = 5")
    cell = notebook.fails(
        "import sys\n"
        "buffer = sys.modules['kcoral_jupyter.link.replay'].ReplayBuffer\n"
        "def fail(self, packet, buffer=buffer, usual=buffer.accept):\n"
        "    if packet.number:\n"
        "        buffer.accept = usual\n"
        "        raise OSError('unforeseen')\n"
        "    return usual(self, packet)\n"
        "buffer.accept = fail\n"
        "del buffer, fail\n"
        "%kcoral 1",
        "SessionEnded",
    )
    assert "unforeseen" in cell.traceback
    assert notebook.remote("x").result == "5"


def test_loading_the_extension_on_the_worker_changes_nothing(notebook):
    notebook.remote("%load_ext kcoral_jupyter\nimport numpy\nx = numpy.ones((30, 30))")
    assert "text/html" in notebook.remote("x * 2").shown[-1]
    notebook.remote("%reload_ext kcoral_jupyter\nx += 1")
    assert notebook.run("int(x.sum())").result == "1800"
