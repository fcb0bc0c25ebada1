"""Results come home whole, and destroy nothing on their way."""

import os
import shutil
import sqlite3

import pytest

from tests.support.files import MARKED, contents, copy_of, listing, unseen, with_budget
from tests.support.server import eventually
from tests.support.slowlink import SlowLink

# Moves


@pytest.mark.parametrize(
    "code",
    [
        "os.rename('a', '.hidden')",
        "os.rename('a', 'private')",
        "shutil.move('a', OUTSIDE)",
        "os.rename('a', 'b'); shutil.move('b', OUTSIDE)",
        "!mv a {OUTSIDE}",
        "!mkdir .cache; mv a .cache",
    ],
)
def test_a_move_out_of_sight_keeps_the_old_name(code, server, notebook_in, tmp_path):
    files = {"a": "only", ".kcoralignore": "private"}
    notebook = notebook_in(files, server)
    notebook.remote(f"import os, shutil\nOUTSIDE = {str(tmp_path / 'far')!r}\nopen('a');")
    assert "stays here under its old name" in notebook.remote(code).notices
    assert notebook.remote("os.path.exists('a')").result == "False"
    assert contents(notebook.root) == files


@pytest.mark.parametrize("code", ["os.rename('d', 'e')", "!mv d e"])
def test_a_move_is_a_rename(code, server, notebook_in):
    notebook = with_budget(notebook_in({"d/big": "1" * (2 << 20)}, server), 0, limit=1 << 30)
    inode = (notebook.root / "d/big").stat().st_ino
    assert "Moved d/big to e/big" in notebook.remote(f"import os\n{code}").notices
    assert os.listdir(notebook.root) == ["e"] and (notebook.root / "e/big").stat().st_ino == inode


def test_the_old_name_goes_once_the_new_one_is_home(server, notebook_in):
    notebook = with_budget(notebook_in({"a": "1"}, server), 0, limit=100)
    notebook.remote("import os\nos.rename('a', 'b'); open('b', 'a').write('2');")
    assert contents(notebook.root) == {"a": "1"}
    assert notebook.run("import os\nos.path.exists('a')").result == "False"
    assert contents(notebook.root) == {"b": "12"}


# Whole files

HALF = "file = open('best.pt', 'wb'); file.write(b'the head of another one'); file.flush()\n"


def test_a_result_that_is_reported_with_a_request_comes_during_the_cell(server, notebook_in, gate):
    notebook = notebook_in({"far/f.x": "input"}, server)
    cell = notebook.start_remote(
        "import time\nlate = open('late', 'w')\nopen('early', 'w').close()\nprint('on')\n"
        f"{gate.code}late.close()\nopen(bytes.fromhex('6661722f662e78').decode()).read()\n"
        "time.sleep(600)",
        "on",
    )
    eventually((notebook.root / "early").exists)
    gate.open()
    eventually((notebook.root / "late").exists)
    notebook.interrupt()
    assert notebook.finish(cell).reply["ename"] == "KeyboardInterrupt"


@pytest.mark.parametrize("flags", ["", " --background"])
def test_an_open_file_never_replaces_a_finished_one(flags, server, notebook_in, gate):
    notebook = notebook_in({"best.pt": "good"}, server)
    other = notebook_in({}, server)
    code = f"{HALF}open('seen', 'w').close()\n{gate.code}file.write(b'!'); file.close(); del file"
    cell = notebook.start(f"%%kcoral{flags}\n{code}")
    eventually((notebook.root / "seen").exists)
    other.remote("pass")
    assert "still being written" in other.fails("open('best.pt')", "CannotMove").traceback
    assert (notebook.root / "best.pt").read_text() == "good"
    gate.open()
    notebook.finish(cell)
    eventually(lambda: (notebook.root / "best.pt").read_text() == "the head of another one!")


def test_a_file_that_a_crash_cut_short_stays_on_the_server(server, notebook_in):
    notebook = notebook_in({"best.pt": "good"}, server)
    notebook.fails(f"%%kcoral\nimport os\n{HALF}os._exit(1)", "WorkerDied")
    notebook.remote("pass")
    notebook.run("import os; os.listdir()\n%kcoral_disconnect")
    assert contents(notebook.root) == {"best.pt": "good"}


def test_the_head_of_a_file_that_stays_is_taken_back(server, notebook_in, gate):
    notebook = with_budget(notebook_in({}, server), 100)
    cell = notebook.start(f"%%kcoral\n{HALF}{gate.code}file.write(bytes(200)); file.close()")
    eventually((notebook.root / "best.pt").exists)
    gate.open()
    assert "until needed: best.pt" in notebook.finish(cell).notices
    assert not os.listdir(notebook.root)


@pytest.mark.parametrize("text", ["other", "one more"])
def test_a_hard_linked_snapshot_survives(text, server, notebook_in, tmp_path):
    notebook = notebook_in({"a": "one"}, server)
    (tmp_path / "snapshot").hardlink_to(notebook.root / "a")
    notebook.remote(f"import os\nopen('t', 'w').write({text!r}); os.replace('t', 'a')")
    assert ((notebook.root / "a").read_text(), (tmp_path / "snapshot").read_text()) == (text, "one")


def test_an_open_database_sees_the_other_sides_change(server, notebook_in):
    notebook = notebook_in({}, server)
    with sqlite3.connect(notebook.root / "d.db") as database:
        database.execute("create table t as select 1 as x")
    database.close()
    bump = "_ = {0}.execute('update t set x = x + 1'); {0}.commit(); del _\n"
    read = "{0}.execute('select x from t').fetchone()[0]"
    notebook.run("import sqlite3\nhere = sqlite3.connect('d.db')\n" + read.format("here"))
    notebook.remote("there = sqlite3.connect('d.db')\n" + bump.format("there") + "there.close()")
    assert notebook.run(read.format("here")).result == "2"


# Current files


def test_a_second_notebook_sees_an_undone_edit(server, notebook_in):
    first, second = (notebook_in({"cfg.py": "lr = 1"} | MARKED, server) for _ in range(2))
    for notebook, text in ((second, "lr = 1"), (first, "lr = 2"), (second, "lr = 1")):
        (notebook.root / "cfg.py").write_text(text)
        assert notebook.remote("!cat cfg.py").stdout == text


def test_a_mount_that_is_made_again(server, notebook_in, tmp_path):
    notebook = notebook_in({"../data/a": "old", "../data/b": ""}, server)
    notebook.run("%kcoral_connect --mount ../data")
    read = f"import os\n[open(e).read() for e in os.scandir({str(tmp_path / 'data')!r}) if e.name]"
    notebook.remote(read)
    for text in ("new", "newer"):
        shutil.rmtree(tmp_path / "data")
        (tmp_path / "data").mkdir()
        (tmp_path / "data/a").write_text(text)
        assert notebook.remote(read).result == repr([text])


def test_a_file_that_is_edited_by_another_name(server, notebook_in, tmp_path):
    notebook = notebook_in({"a": "1"}, server)
    notebook.remote("open('a');")
    (tmp_path / "outside").hardlink_to(notebook.root / "a")
    (tmp_path / "outside").write_text("2")
    assert notebook.remote("open('a').read()").result == "'2'"
    notebook.remote("import os\nos.link('a', 'b')")
    notebook.remote("open('b', 'w').write('3');")
    assert contents(notebook.root) == {"a": "3", "b": "3"}


def test_a_saved_session_leaves_no_stale_file(start_server, notebook_in, gate):
    notebook = notebook_in({"log": "start"}, server := start_server())
    notebook.run("%kcoral_connect --name n")
    copy = copy_of(notebook)
    later = gate.code + "open('log', 'w').write('done')"
    notebook.remote(f"import threading\nthreading.Thread(target=exec, args=[{later!r}]).start()")
    gate.open()
    eventually(lambda: (copy / "log").read_text() == "done")
    server.save("n")
    assert notebook.run(f"open({unseen('log')}).read()").result == "'done'"


def test_a_saved_notebook_hears_of_anothers_result(start_server, notebook_in):
    first = notebook_in({"w": "old"}, server := start_server())
    first.run("%kcoral_connect --name n\n%kcoral open('w');")
    server.save("n")
    with_budget(notebook_in({}, server), 0, limit=100).remote("open('w', 'w').write('new');")
    assert first.run("open('w').read()").result == "'new'"


@pytest.mark.parametrize("is_embedded", [False, True])
@pytest.mark.parametrize(
    "copy",
    [
        "!cp -r model final",
        "import shutil; shutil.copytree('model', 'final')",
        "import shutil; shutil.unpack_archive(shutil.make_archive('z', 'zip', 'model'), 'final')",
        "import subprocess; subprocess.run('cp -r model final', shell=True)",
    ],
)
def test_a_copy_waits_for_the_background_cell(copy, is_embedded, server, notebook_in, gate):
    notebook = notebook_in({"model/w": "old", "notes": "free"}, None if is_embedded else server)
    save = f"open(os.path.join('model', {unseen('w')}), 'w').write('new')"
    notebook.run(f"%%kcoral --background\n{gate.code}{save}")
    assert notebook.run("!cat notes").stdout == "free"
    cell = notebook.start(copy)
    notebook.wait_until(lambda: "since this cell uses `model`" in cell.notices or cell.is_idle)
    gate.open()
    assert notebook.finish(cell).status == "ok"
    assert (notebook.root / "final/w").read_text() == "new"


def test_hidden_results_come_home_but_not_what_would_run(server, notebook_in):
    data = ["run/.hydra/config.yaml", "z.zarr/.zarray", "run/.done"]
    others = ["run/.git/hooks/post-checkout", "run/.envrc", ".vscode/tasks.json", ".state"]
    notebook = notebook_in({}, server)
    notebook.remote(
        f"from pathlib import Path\nfor path in map(Path, {data + others}):\n"
        "    path.parent.mkdir(parents=True, exist_ok=True); path.touch()"
    )
    notebook.run("import os; list(os.walk('.'))")
    assert sorted(contents(notebook.root)) == sorted(data)
    assert not (notebook.root / "run/.git").exists()


@pytest.mark.parametrize("budget", [0, 100])
@pytest.mark.parametrize("writer", ["", "%%kcoral\n"])
def test_the_latest_run_is_the_same_one(writer, budget, server, notebook_in):
    notebook = with_budget(notebook_in(MARKED, server), budget, limit=100)
    notebook.run(
        f"{writer}import glob, os, time\nfor name in 'cab':\n    os.makedirs(f'runs/{{name}}')\n"
        "    open(f'runs/{name}/w', 'w').write('1'); time.sleep(0.02)"
    )
    order = "[path[-1] for path in sorted(glob.glob('runs/*'), key=os.path.getmtime)]"
    for magic in ("", "%%kcoral\n"):
        notebook.run(f"{magic}open('runs/c/w');")
        assert notebook.run(magic + order).result == "['c', 'a', 'b']"


# Links and changes of kind


def test_a_folder_becomes_a_link_and_back(server, notebook_in):
    notebook = notebook_in({"data/a": "1"} | MARKED, server)
    read = "import os\nopen('data/a').read(), os.path.islink('data')"
    notebook.remote(read)
    (notebook.root / "data").rename(notebook.root / "v1")
    (notebook.root / "data").symlink_to("v1")
    assert notebook.remote(read).result == "('1', True)"
    notebook.remote("os.remove('data'); os.mkdir('data'); open('data/a', 'w').write('2');")
    assert notebook.run(read).result == "('2', False)"
    assert (notebook.root / "v1/a").read_text() == "1"


def test_outputs_on_a_bigger_disk(server, notebook_in, tmp_path):
    notebook = notebook_in({"../disk/old": "1"} | MARKED, server)
    (notebook.root / "outputs").symlink_to(tmp_path / "disk")
    assert listing(notebook) == "['pyproject.toml']"
    code = "import os\nos.makedirs('outputs', exist_ok=True)\n"
    cell = notebook.remote(code + "open('outputs/new', 'w').write(open('outputs/old').read() * 2)")
    assert "both" not in cell.notices and (notebook.root / "outputs").is_symlink()
    assert contents(tmp_path / "disk") == {"old": "1", "new": "11"}


@pytest.mark.parametrize("code", ["!rm -rf outputs", "!mv outputs old"])
def test_removing_a_link_leaves_the_bigger_disk_alone(code, server, notebook_in, tmp_path):
    notebook = notebook_in({"../disk/run/w": "1"} | MARKED, server)
    (notebook.root / "outputs").symlink_to(tmp_path / "disk")
    (notebook.root / "latest").symlink_to("outputs/run")
    assert notebook.remote("open('latest/w').read()").result == "'1'"
    notebook.remote(code)
    assert not (notebook.root / "outputs").exists() and contents(tmp_path / "disk") == {
        "run/w": "1"
    }


def test_a_folder_goes_with_its_caches(server, notebook_in):
    notebook = notebook_in({"m/w": "", "m/.cache/x": "", "m/.ipynb_checkpoints/y": ""}, server)
    notebook.remote("import os, shutil\nshutil.rmtree('m')")
    assert not os.listdir(notebook.root)
    notebook.remote("os.mkdir('m')")


def test_outputs_on_the_servers_bigger_disk(server, notebook_in, tmp_path):
    notebook = notebook_in({"outputs/old": "1"} | MARKED, server)
    notebook.remote(f"!mv outputs {tmp_path}/scratch && ln -s {tmp_path}/scratch outputs")
    cell = notebook.remote("open('outputs/new', 'w').write('2'); open('outputs/old').read()")
    assert (cell.result, cell.notices) == ("'1'", "")
    assert contents(notebook.root / "outputs") == {"old": "1"}


@pytest.mark.parametrize(("magic", "kept"), [("send", {"a": "mine"}), ("fetch", {"a/b": "theirs"})])
def test_force_settles_a_change_of_kind(magic, kept, server, notebook_in):
    notebook = with_budget(notebook_in({}, server), 0, limit=100)
    notebook.remote("import os\nos.mkdir('a'); open('a/b', 'w').write('theirs');")
    shutil.rmtree(notebook.root / "a")
    (notebook.root / "a").write_text("mine")
    notebook.fails("%%kcoral\nopen('a')", "CannotMove")
    notebook.run(f"%kcoral_{magic} --force a")
    assert contents(notebook.root) == kept
    assert listing(notebook) == repr(list(kept))


def test_local_files_open_while_the_link_is_frozen(server, notebook_in, cleanup):
    link = cleanup(SlowLink(server.port))
    notebook = notebook_in({"sent": "1", "never": "2"}, server, url=link.url)
    notebook.remote("open('sent');")
    link.freeze()
    code = "open('new', 'w').write('3'), open('never').read(), open('sent').read()"
    assert notebook.run(code).result == "(1, '2', '1')"
    link.mend()
    assert notebook.remote("open('new').read()").result == "'3'"


def test_a_local_thread_is_not_given_an_old_result(server, notebook_in, gate):
    copy = copy_of(notebook := notebook_in({"m": "old"}, server))
    later = gate.code + "open('m', 'w').write('new')"
    notebook.remote(f"import threading\nthreading.Thread(target=exec, args=[{later!r}]).start()")
    gate.open()
    eventually(lambda: (copy / "m").read_text() == "new")
    code = "from concurrent.futures import ThreadPoolExecutor\n"
    notebook.fails(f"{code}ThreadPoolExecutor().submit(open, {unseen('m')}).result()", "CannotMove")
