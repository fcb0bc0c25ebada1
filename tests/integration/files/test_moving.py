"""What moves, what does not, and what the user is told."""

import os

import pytest

from kcoral_jupyter.files import selection
from tests.support.files import MARKED, listing, with_budget
from tests.support.programs import require
from tests.support.server import eventually


def test_an_unmarked_folder_sends_only_what_is_named(server, notebook_in, kernel, tmp_path):
    names = "named.txt", "other.txt", ".env", "data/.done", "data/a.txt", "../outside.txt"
    notebook = notebook_in(dict.fromkeys(names, "x"), server, kernel, HOME=str(tmp_path))
    (notebook.root / "link.txt").symlink_to(tmp_path / "outside.txt")
    (notebook.root / "disguise.txt").symlink_to(notebook.root / ".env")
    assert "~/prö ject: files go as cells need them" in notebook.banner
    told = notebook.remote(
        "names = 'named.txt', '.env', 'data', '../outside.txt', 'link.txt', 'disguise.txt', '.', ''"
    ).notices
    assert "Sent data/.done, data/a.txt and named.txt" in told
    assert "link.txt did not go" in told and "disguise.txt did not go" in told
    assert "`%kcoral_send .env`" in told and f"lacks {tmp_path / 'outside.txt'}" in told
    assert listing(notebook) == "['data/.done', 'data/a.txt', 'named.txt']"
    failed = notebook.fails(notebook.magic + "open('.env')", "FileNotFoundError")
    assert "ran on the worker" in failed.traceback


def test_a_project_prefetches_what_git_would_not_ignore(server, notebook_in, kernel, tmp_path):
    files = {
        "a.py": "12345", "a.log": "", "sub/keep.log": "", "sub/b.txt": "", "private/c": "",
        "venv/pyvenv.cfg": "", "n.ipynb": "", ".gitignore": "*.log\n",
        "sub/.gitignore": "!keep.log\nb.txt", ".kcoralignore": "\ufeffprivate/\r\n",
    }  # fmt: skip
    notebook = notebook_in(files | MARKED, server, kernel, HOME=str(tmp_path))
    assert "~/prö ject: 4 files (20 B) to send ahead" in notebook.banner
    assert listing(notebook) == "['a.py', 'pyproject.toml', 'sub/.gitignore', 'sub/keep.log']"
    assert (
        ".kcoralignore"
        in notebook.fails(notebook.magic + "open('private/c')", "FileNotFoundError").notices
    )
    (notebook.root / ".kcoralignore").write_text("*.py")
    assert listing(notebook) == "['private/c', 'pyproject.toml', 'sub/.gitignore', 'sub/keep.log']"


def test_the_smallest_go_ahead_and_no_copy_is_left_outdated(server, notebook_in):
    notebook = with_budget(notebook_in({"a": "1" * 60, "b": "1" * 50} | MARKED, server), 100)
    assert listing(notebook) == "['b', 'pyproject.toml']"
    (notebook.root / "b").write_text("2" * 101)
    assert listing(notebook) == "['pyproject.toml']"
    assert notebook.remote("open(chr(98)).read(1)").result == "'2'"


def test_past_the_limit_only_what_is_opened_goes(server, notebook_in):
    notebook = with_budget(notebook_in({"big/a": "1" * 300, "big/b": "2" * 500}, server), 100)
    cell = notebook.remote("open('big' + chr(47) + chr(98)).read(1)")
    assert cell.result == "'2'" and "`%kcoral_send big`" in cell.notices
    (notebook.root / "big/c").write_text("3" * 300)
    assert notebook.remote("import os\nsorted(os.listdir('big'))").result == "['a', 'b', 'c']"
    assert listing(notebook) == "['big/b']"
    assert "big/*" in notebook.fails("%%kcoral\nos.scandir('big')", "CannotMove").traceback
    notebook.run("%kcoral_send big")
    assert listing(notebook) == "['big/a', 'big/b', 'big/c']"


def test_a_pattern_sends_only_what_it_matches(server, notebook_in):
    notebook = notebook_in({"a.csv": "", "tax.pdf": ""}, server)
    notebook.remote("import glob, pathlib")
    code = "at = chr(42) + 'vsc'[::-1]\nglob.glob(at), len(list(pathlib.Path().glob(at)))"
    assert notebook.remote(code).result == "(['a.csv'], 1)"
    assert listing(notebook) == "['a.csv']"


def test_results_come_home_while_the_cell_runs(server, notebook_in, kernel, gate):
    notebook = notebook_in({}, server, kernel)
    log = notebook.root / "runs/1/log"
    cell = notebook.start_remote(
        "import os\nos.makedirs('runs/1')\nopen('.hidden', 'w').close()\n"
        "with open('runs/1/log', 'w') as log:\n    print(1, file=log, flush=True)\n"
        "    print('on')\n"
        f"    exec({gate.code!r})\n    print(2, file=log)",
        "on",
    )
    eventually(lambda: log.exists() and log.read_text() == "1\n")
    with open(log) as follower:
        assert follower.read() == "1\n"
        gate.open()
        assert "Fetched runs/1/log" in notebook.finish(cell).notices
        assert follower.read() == "2\n"
    assert os.listdir(notebook.root) == ["runs"]


def test_past_the_budget_files_stay_and_come_when_needed(server, notebook_in):
    notebook = with_budget(notebook_in({}, server), 100)
    told = notebook.remote("for n in 1, 2, 3: open(f'w{n}', 'w').write(str(n) * 101)").notices
    assert "until needed: w1, w2 and w3" in told and not os.listdir(notebook.root)
    assert notebook.run("open(chr(119) + '1').read(1)").result == "'1'"
    assert notebook.run("import os\nos.path.getsize(chr(119) + '2')").result == "101"
    assert sorted(os.listdir(notebook.root)) == ["w1", "w2"]
    assert "w3" in notebook.run("%kcoral_disconnect").notices


def test_a_file_that_a_workers_thread_appends_to_is_current(server, notebook_in, gate, tmp_path):
    notebook = notebook_in({}, server)
    notebook.remote(
        "import threading\ndef train():\n"
        f"    exec({gate.code!r})\n    with open('log', 'a') as log: log.write('1')\n"
        f"    open({str(tmp_path / 'done')!r}, 'w').close()\n"
        "open('log', 'w').write('0'); threading.Thread(target=train).start()"
    )
    assert notebook.run("open('log').read()").result == "'0'"
    gate.open()
    eventually((tmp_path / "done").exists)
    assert notebook.run("open('gol'[::-1]).read()").result == "'01'"


def test_by_hand(server, open_notebook, kernel):
    notebook = open_notebook(server, kernel)
    folder = notebook.folder
    (folder / "größe 1").mkdir()
    (folder / "größe 1" / "a.txt").write_bytes(b"\xef\xbb\xbfa\r\n")
    (folder / ".env").write_text("x")
    notebook.run('name = ".e" + "nv"\nif name:\n    %kcoral_send "größe 1" {name}')
    assert listing(notebook) == "['.env', 'größe 1/a.txt']"
    assert "Already up to date" in notebook.run("%kcoral_send größe*").notices
    notebook.remote("open('.made', 'w').write('done');")
    assert not (folder / ".made").exists()
    notebook.run("%kcoral_fetch .made")
    assert (folder / ".made").read_text() == "done"
    for code, error in (
        ("%kcoral_send ../x", "UsageError"),
        ("%kcoral_send /etc/passwd", "UsageError"),
        ("%kcoral_fetch ../../x", "UsageError"),
        ("%kcoral_fetch nothing", "CannotMove"),
    ):
        assert code.split()[1] in notebook.fails(code, error).traceback
    notebook.remote("os.symlink('/etc/passwd', 'way out')")
    assert "outside" in notebook.fails("%kcoral_fetch 'way out'", "CannotMove").traceback


def test_when_both_copies_changed_neither_is_touched(notebook):
    path = notebook.folder / "w.txt"
    path.write_text("first")
    with_budget(notebook, 0).remote("open('w.txt', 'w').write('theirs');")
    path.write_text("mine")
    assert "w.txt changed both" in notebook.remote("unrelated = 1").notices
    for code in (
        "open('w.txt')",
        "%%kcoral\nopen('w.txt')",
        "%%kcoral\nopen('txt.w'[::-1])",
        "%kcoral_fetch w.txt",
        "%kcoral_send w.txt",
    ):
        assert "w.txt" in notebook.fails(code, "CannotMove").traceback
    assert path.read_text() == "mine"
    notebook.run("%kcoral_fetch --force w.txt")
    assert path.read_text() == "theirs"


def test_a_file_that_the_worker_never_had_is_not_replaced(notebook):
    (notebook.folder / "ab").write_text("precious")
    cell = notebook.remote("import ctypes\nctypes.CDLL(None).creat(bytes([97, 98]), 0o600);")
    assert "ab changed both" in cell.notices
    notebook.fails("open('ab')", "CannotMove")
    assert (notebook.folder / "ab").read_text() == "precious"


@pytest.mark.parametrize(
    "ending",
    ["%kcoral_restart", "%%kcoral\nopen('w.txt', 'w').write('newer'); import os; os._exit(1)"],
)
def test_files_outlive_a_worker(notebook, ending):
    notebook.remote("open('w.txt', 'w').write('old');")
    notebook.run("open('w.txt').read()")
    notebook.remote("with open('w.txt', 'w') as f: f.write('newer')")
    notebook.attempt(ending)
    assert notebook.run("open('w.txt').read()").result == "'newer'"


def test_an_edit_reaches_a_copy_that_no_cell_names(notebook):
    (notebook.folder / "ab").write_text("old")
    notebook.run("%kcoral_send ab")
    (notebook.folder / "ab").write_text("newer")
    assert notebook.remote("open(bytes([97, 98])).read()").result == "'newer'"


def test_leaving_the_folder_is_pointed_out(notebook):
    notebook.run("%cd ..")
    assert "left the project" in notebook.remote("pass").notices


def test_choosing_the_project_and_mounts(server, notebook_in, kernel, tmp_path):
    files = {"sibling/a": "a", "../data set/b": "b", "../there/c": "c", "big/c": "never sent"}
    notebook = notebook_in(files, server, kernel, cwd="here")
    data = tmp_path / "data set"
    notebook.run(f'%kcoral_connect --project .. --mount "{data}" --mount ../big={tmp_path}/there')
    code = f"[open(p).read() for p in ('../sibling/a', {str(data / 'b')!r}, '../big/c')]"
    cell = notebook.remote(code)
    assert cell.result == "['a', 'b', 'c']" and "did not go" not in cell.notices
    assert "Fetched" in notebook.remote(f"open({str(data / 'new')!r}, 'w').write('n')").notices
    assert (data / "new").read_text() == "n"
    for flags in ("--project nowhere", "--project ../sibling", "--mount nowhere", "--mount .=x"):
        assert flags in notebook.fails(f"%kcoral_connect {flags}", "UsageError").traceback


def test_an_editable_package_imports(server, notebook_in, kernel, tmp_path):
    files = {"src/birds/__init__.py": "N = 2", "../elsewhere/fish.py": "", "lib/loose.py": ""}
    path = os.pathsep.join([f"{tmp_path}/prö ject/src", f"{tmp_path}/elsewhere"])
    notebook = notebook_in(files | MARKED, server, kernel, cwd="notebooks", PYTHONPATH=path)
    assert notebook.remote("import birds\nbirds.N").result == "2"
    for module, hint in (
        ("birds.wings", "is yours"),
        ("fish", "--mount"),
        ("loose", "sys.path"),
        ("no_such_library", "pip install PACKAGE"),
    ):
        told = notebook.fails(f"{notebook.magic}import {module}", "ModuleNotFoundError").traceback
        assert hint in told and ("pip install" in told) == ("pip" in hint)


def test_a_copy_of_a_memory_map_is_pointed_out(notebook):
    notebook.remote("import numpy\nmaps = [numpy.memmap('m.bin', 'f4', 'w+', shape=3)]")
    assert "`maps` holds a memory map" in notebook.run("maps[0][:] = 7").notices
    notebook.remote("maps[0].flush()")
    assert notebook.run("numpy.fromfile('m.bin', 'f4').tolist()").result == "[7.0, 7.0, 7.0]"


@pytest.mark.system
def test_in_the_sandbox_nothing_outside_is_lost_in_silence(sandboxed_server, notebook_in, tmp_path):
    require("bwrap")
    notebook = notebook_in({"../outside/a.csv": "", "../b.csv": ""}, sandboxed_server)
    assert notebook.remote("import os\nos.getcwd()").result == repr(str(notebook.root))
    cell = notebook.remote(
        f"import glob\nglob.glob('{tmp_path}/outside/*.csv'), glob.glob('../*.csv')"
    )
    assert cell.result == "([], [])" and f"--mount {tmp_path}/outside" in cell.notices
    assert f"lacks {tmp_path}/*.csv" in cell.notices
    assert (
        "can write only in" in notebook.fails("%%kcoral\nos.mkdir('/results')", "OSError").traceback
    )
    assert "worker only: /tmp/m.pt" in notebook.remote("open('/tmp/m.pt', 'w').close()").notices


def test_a_full_disk_fails_only_the_cells_that_need_the_file(server, notebook_in):
    notebook = notebook_in({"big": "old", "small": "1"} | MARKED, server)
    limit = "__import__('resource').setrlimit(1, ({}, -1))"  # No file may be larger.
    notebook.remote(limit.format(100_000))
    (notebook.root / "big").write_text("x" * 200_000)
    (notebook.root / "small").write_text("2")
    cell = notebook.remote("open('small').read()")
    assert cell.result == "'2'" and "big was not written on the worker" in cell.notices
    assert "big" not in listing(notebook)
    assert "the worker's big" in notebook.fails("%%kcoral\nopen('big')", "CannotMove").traceback
    notebook.remote(limit.format(-1))
    assert notebook.remote("len(open('big').read())").result == "200000"


def test_the_real_budget_holds(notebook):
    cell = notebook.remote(f"open('made.bin', 'wb').truncate({selection.BUDGET + 1});")
    assert "until needed: made.bin" in cell.notices and not os.listdir(notebook.folder)


def test_a_rename_past_the_budget_keeps_the_file_at_home(server, notebook_in):
    notebook = with_budget(notebook_in({"big": "1" * 200}, server), 100)
    notebook.remote("import os\nos.rename('big', 'moved')")
    assert os.listdir(notebook.root) == ["moved"]


def test_a_read_through_a_link_to_the_project(server, notebook_in, tmp_path):
    notebook = with_budget(notebook_in({"out": "old"}, server), 0)
    (tmp_path / "work").symlink_to(notebook.root)
    notebook.remote("open('out', 'w').write('new');")
    assert (
        notebook.run(f"open({str(tmp_path / 'work')!r} + chr(47) + 'tuo'[::-1]).read()").result
        == "'new'"
    )


def test_the_executable_bit_moves(server, notebook_in):
    notebook = notebook_in({"a.sh": "echo a", "b.sh": "echo b"} | MARKED, server)
    notebook.remote("!chmod +x a.sh")
    assert os.access(notebook.root / "a.sh", os.X_OK)
    (notebook.root / "b.sh").chmod(0o755)
    assert notebook.remote("!./b.sh").stdout.strip() == "b"


def test_a_hidden_folder_by_hand(notebook):
    notebook.remote("import os\nos.makedirs('.cache/x')\nopen('.cache/x/a', 'w').write('1');")
    notebook.run("%kcoral_fetch .cache")
    assert (notebook.folder / ".cache/x/a").read_text() == "1"


def test_a_deletion_wins_a_conflict_by_force(server, notebook_in):
    notebook = with_budget(notebook_in({"a": "1", "b": "1"}, server), 0)
    edit = f"open({str(notebook.root / 'b').encode()!r}, 'w').write('2')"  # As the user might.
    notebook.remote(f"import os\nopen('a', 'w').write('2'); os.remove('b'); {edit}")
    (notebook.root / "a").unlink()
    notebook.run("%kcoral_send --force a\n%kcoral_fetch --force b")
    assert (listing(notebook), os.listdir(notebook.root)) == ("[]", [])


def test_a_key_or_a_plain_listing_sends_no_folders_content(server, notebook_in):
    notebook = notebook_in({"private/diary": ""}, server)
    assert notebook.remote("flags = {'private': 1}\nflags['private']\n!ls").stdout.split() == [
        "private"
    ]
    assert listing(notebook) == "[]"


def test_a_database_that_is_open_on_both_sides_is_pointed_out(notebook):
    code = "import sqlite3\n{0} = sqlite3.connect('d.db')\n"
    code += "{0}.executescript('pragma journal_mode=wal; create table {0} (x)');"
    notebook.run(code.format("here"))
    assert "d.db has been open on both sides" in notebook.remote(code.format("there")).notices


def test_a_map_that_was_made_before_connecting(server, notebook_in):
    notebook = notebook_in({"m": "00"}, None, KCORAL_TOKEN=server.token, KCORAL_URL=server.url)
    notebook.run("import numpy\nmapped = numpy.memmap('m', 'u1', 'r+')\nmapped[0] = 49")
    assert notebook.remote("open('m').read()").result == "'10'"
    notebook.run("mapped[1] = 50")
    assert notebook.remote("open('m').read()").result == "'12'"
