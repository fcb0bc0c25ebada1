"""Whatever happens to the server's copy, the laptop's files stay whole."""

import os
import shutil
import signal

import pytest

from tests.support.files import MARKED, contents, copy_of, unseen, with_budget
from tests.support.server import eventually, is_gone
from tests.support.slowlink import SlowLink

FILES = {"src/model.py": "x = 1", "notes.md": "uncommitted", "data/a": "1"} | MARKED
READ = "[open(name).read() for name in ('src/model.py', 'notes.md', 'data/a')]"
TRAINING = """
import multiprocessing, os
with multiprocessing.get_context('fork').Pool(1) as pool:
    pool.map(os.path.getsize, ['data/a', 'notes.md'])
os.makedirs('runs'); open('runs/log', 'w').close(); del pool
"""
WHOLE = "['x = 1', 'uncommitted', '1']"


def overwrite_all(folder):
    for path in contents(folder):
        (folder / path).write_text("junk")


HARMS = {
    # A running worker may make its record again before the folder above that has gone.
    "all projects": lambda home, copy: shutil.rmtree(home / "projects", ignore_errors=True),
    "the copy": lambda home, copy: shutil.rmtree(copy),
    "a folder": lambda home, copy: shutil.rmtree(copy / "data"),
    "a file": lambda home, copy: (copy / "notes.md").unlink(),
    "content": lambda home, copy: overwrite_all(copy),
    "content and record": lambda home, copy: overwrite_all(home / "projects"),
    "moved away": lambda home, copy: (home / "projects").rename(home / "old"),
}


@pytest.mark.parametrize("is_saved", [False, pytest.param(True, marks=pytest.mark.system)])
@pytest.mark.parametrize("harm", HARMS)
def test_damage_is_mended(harm, is_saved, start_server, notebook_in):
    notebook = notebook_in(FILES, server := start_server())
    notebook.run("%kcoral_connect --name n")
    notebook.remote("import tqdm\nkept = [list(tqdm.trange(1))]")  # Its thread stays.
    copy = copy_of(notebook)
    if is_saved:
        server.save("n")
    HARMS[harm](server.home, copy)
    assert notebook.run(READ).result == WHOLE
    assert notebook.remote(f"{READ}, kept").result == f"({WHOLE}, [[0]])"
    assert contents(notebook.root) == FILES


@pytest.mark.parametrize("harm", ["all projects", "content"])
def test_a_save_gets_the_modules_that_it_needs(harm, start_server, notebook_in):
    notebook = notebook_in(
        {"birds.py": "class Bird: wings = 2"}, server := start_server(), "kcoral"
    )
    notebook.run("%kcoral_connect --name n\nimport birds\nbird = birds.Bird()")
    copy = copy_of(notebook)
    server.save("n")
    HARMS[harm](server.home, copy)
    assert notebook.run("bird.wings").result == "2"


def test_a_wipe_in_the_sandbox_keeps_the_values(start_server, notebook_in, kernel):
    notebook = notebook_in(FILES, server := start_server(sandboxed=True), kernel)
    notebook.remote("big = bytearray(4 << 20)")
    shutil.rmtree(server.home / "projects")
    assert notebook.remote(f"{READ}, len(big)").result == f"({WHOLE}, {4 << 20})"
    assert contents(notebook.root) == FILES


@pytest.mark.system
def test_a_sandboxed_session_that_cannot_be_saved_keeps_its_worker(start_server, notebook_in):
    notebook = notebook_in(FILES, server := start_server(sandboxed=True))
    notebook.remote("big = bytearray(4 << 20)")
    for name in ("projects", "sessions"):
        shutil.rmtree(server.home / name)
    assert "%kcoral_restart" in notebook.run("size = len(big)").notices
    assert notebook.run("size").result == str(4 << 20) and contents(notebook.root) == FILES


@pytest.mark.parametrize("harm", ["all projects", "the copy", "a folder", "a file"])
def test_a_purge_during_a_cell_deletes_nothing(harm, start_server, notebook_in, gate):
    notebook = notebook_in(FILES, server := start_server())
    copy = copy_of(notebook)
    cell = notebook.start_remote(f"{TRAINING}print('on')\n{gate.code}", "on")
    HARMS[harm](server.home, copy)
    gate.open()
    assert notebook.finish(cell).status == "ok"
    assert FILES.items() <= contents(notebook.root).items()
    assert notebook.remote(READ).result == WHOLE


@pytest.mark.parametrize(
    "code",
    [
        "import multiprocessing, os\n"
        f"multiprocessing.get_context('fork').Pool(1).apply(os.remove, [{unseen('data/a')}])",
        f"import os; os.system('rm ' + {unseen('data/?')})",
        "import ctypes, os; ctypes.CDLL(None).unlink(os.path.join('data', chr(97)).encode())\n"
        "os.mkdir('data/new'); open('data/new/b', 'w').close()",
    ],
    ids=["fork", "program", "C code that replaces"],
)
def test_any_code_of_the_session_deletes(code, server, notebook_in):
    notebook = notebook_in(FILES, server)
    notebook.remote(f"{code};")
    assert not (notebook.root / "data/a").exists()


@pytest.mark.parametrize(
    "left",
    [
        "import multiprocessing\npool = multiprocessing.get_context('spawn').Pool(1)",
        "import concurrent.futures as c\npool = c.ThreadPoolExecutor(); pool.submit(int)\n!true",
    ],
    ids=["processes", "threads"],
)
@pytest.mark.parametrize("is_anothers", [False, True])
def test_an_idle_pool_explains_no_purge(left, is_anothers, server, notebook_in):
    copy = copy_of(notebook := notebook_in(FILES, server))
    (notebook_in({}, server) if is_anothers else notebook).remote(left)
    for path in ("notes.md", "data/a"):
        (copy / path).unlink()
    (copy / "src/model.py").write_text("junk")
    notebook.remote("pass")
    assert contents(notebook.root) == FILES


def test_a_change_that_no_code_explains_is_the_users_to_settle(server, notebook_in, gate):
    copy = copy_of(notebook := notebook_in(FILES, server))
    cell = notebook.start_remote(f"print('on')\n{gate.code}", "on")
    (copy / "notes.md").write_text("junk")
    gate.open()
    assert "no cell is known to have written" in notebook.finish(cell).notices
    notebook.fails(notebook.magic + READ, "CannotMove")
    notebook.run("%kcoral_send --force notes.md")
    assert contents(notebook.root) == FILES and notebook.remote(READ).result == WHOLE


@pytest.mark.parametrize(
    "code",
    [
        "import ctypes; ctypes.CDLL(None).truncate('notes.md'.encode(), 2)",
        f"import os; os.system('truncate -s 2 ' + {unseen('notes.md')})",
        "import os, threading\n"
        f"threading.Timer(0.3, os.truncate, [{unseen('notes.md')}, 2]).start()",
        "import os; os.system('(sleep 0.3; truncate -s 2 notes.md) &')",
        "import asyncio, os\n"
        f"asyncio.get_running_loop().call_later(0.3, os.truncate, {unseen('notes.md')}, 2)",
    ],
    ids=["C", "program", "thread", "orphan", "callback"],
)
def test_any_code_of_the_session_makes_results(code, server, notebook_in):
    copy = copy_of(notebook := notebook_in(FILES, server))
    notebook.remote(f"{code};")
    eventually(lambda: (copy / "notes.md").read_text() == "un")
    assert notebook.run("open('notes.md').read()").result == "'un'"


def test_a_foreign_file_is_left_alone(server, notebook_in):
    copy = copy_of(notebook := notebook_in(FILES, server))
    (copy / "copied in").write_text("theirs")
    assert "which no cell made" in notebook.remote("pass").notices
    notebook.run("import os; os.listdir()")
    assert contents(notebook.root) == FILES
    notebook.run("%kcoral_fetch 'copied in'")
    assert (notebook.root / "copied in").read_text() == "theirs"


@pytest.mark.parametrize("magic", ["", "%%kcoral\n"])
def test_a_lost_result_fails_the_cell_that_reads_it_once(magic, server, notebook_in):
    notebook = with_budget(notebook_in({"w": "old"}, server), 0, limit=100)
    notebook.remote("open('w', 'w').write('new');")
    shutil.rmtree(copy_of(notebook))
    assert "has lost it" in notebook.fails(f"{magic}open('w').read()", "CannotMove").traceback
    assert notebook.run(f"{magic}open('w').read()").result == "'old'"


def test_a_second_notebooks_alias_is_its_own(server, notebook_in, tmp_path):
    first = notebook_in(FILES | {"../there/a": "theirs"}, server)
    first.remote(READ)
    second = notebook_in({}, server)
    second.run(f"%kcoral_connect --mount data={tmp_path}/there")
    for _ in range(2):
        assert second.remote("open('data/a').read()").result == "'theirs'"
        assert first.remote(READ).result == WHOLE
    assert contents(first.root) == FILES


def test_a_worker_killed_in_mid_upload_reverts_nothing(server, notebook_in):
    notebook = notebook_in({"a": "1", "b": "1"} | MARKED, server)
    notebook.remote(
        "import os, kcoral_jupyter.files.writer as writer\n"
        "writer._set_time = lambda *_: os._exit(1)"
    )
    (notebook.root / "a").write_text("2")
    notebook.fails("%%kcoral\npass", "WorkerDied")
    (notebook.root / "a").write_text("1")
    assert notebook.remote("open('a').read()").result == "'1'"
    assert (notebook.root / "a").read_text() == "1"


@pytest.mark.parametrize("side", ["worker", "notebook"])
def test_a_killed_transfer_leaves_no_draft(side, start_server, notebook_in, cleanup, tmp_path):
    link = cleanup(SlowLink((server := start_server()).port, bytes_per_second=2e6))
    notebook = notebook_in({}, server, url=link.url)
    pid = int(notebook.remote("import os; print(os.getpid())").stdout)
    (notebook.root / "up").write_bytes(os.urandom(8 << 20))
    code = "open('up')" if side == "worker" else "open('down', 'wb').write(os.urandom(8 << 20))"
    notebook.start(notebook.magic + code)
    eventually(lambda: list(tmp_path.rglob(".kcoral-*")))
    if side == "worker":
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: is_gone(pid))
    else:
        notebook.kill()
    assert os.listdir(notebook.root) == ["up"]
    notebook_in({}, server).remote("pass")
    assert not list((server.home / "projects").rglob(".kcoral-*"))


def test_a_crash_after_a_slow_purge_keeps_its_result(start_server, notebook_in):
    notebook = notebook_in(FILES, server := start_server())
    notebook.remote("import os")
    (record,) = server.home.glob("projects/*/*/record")
    shutil.rmtree(record)
    record.touch()  # So that the worker's first attempt to make it again fails.
    notebook.remote("pass")
    record.unlink()
    notebook.fails("%%kcoral\nopen('last', 'w').write('words'); os._exit(1)", "WorkerDied")
    assert notebook.run("open('last').read()").result == "'words'"


def test_the_workers_own_threads_explain_nothing(server, notebook_in):
    notebook = notebook_in(FILES, server)
    notebook.run("import os\nbig = os.urandom(4 << 20)")
    notebook.remote("len(big); open('result', 'w').write('good');")  # The upload cache has a pool.
    (copy_of(notebook) / "result").write_text("junk")
    assert notebook.remote("open('result').read()").result == "'good'"
