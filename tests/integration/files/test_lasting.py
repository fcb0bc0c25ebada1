"""The worker's copy of a project lasts, and is safe with more than one notebook."""

import os

import pytest

from kcoral_jupyter.files.selection import BUDGET
from tests.support.files import MARKED, listing, with_budget
from tests.support.server import eventually
from tests.support.slowlink import SlowLink


def test_a_restarted_notebook_finds_its_checkpoint_and_data(server, notebook_in, cleanup):
    link = cleanup(SlowLink(server.port))
    data = {"data.txt": os.urandom(400_000).hex(), "edited": "1", "removed": ""} | MARKED
    first = notebook_in(data, server, url=link.url)
    first.remote("open('log', 'w').write('1');")
    with_budget(first, 0).remote("open('checkpoint', 'w').write('epoch 7');")
    first.close()
    (first.root / "edited").write_text("2")
    (first.root / "log").write_text("2")
    (first.root / "removed").unlink()
    sent = link.up
    second = notebook_in({}, server, url=link.url)
    assert "until needed: checkpoint" in second.banner
    code = "[open(name).read()[:7] for name in ('checkpoint', 'edited', 'log')]"
    assert second.remote(code).result == "['epoch 7', '2', '2']"
    assert "removed" not in listing(second) and "data.txt" in listing(second)
    assert link.up - sent < 100_000


def test_another_user_has_another_copy(start_server, notebook_in):
    server = start_server()
    with_budget(notebook_in({}, server), 0).remote("open('mine', 'w').write('x');")
    server.token = server.new_token("other")
    assert listing(notebook_in({}, server)) == "[]"


def test_two_notebooks_on_one_project(server, notebook_in):
    notebooks = [notebook_in({"count": "0"} | MARKED, server) for _ in range(2)]
    step = "n = int(open('count').read()) + 1\nwith open('count', 'w') as f: f.write(str(n))\ndel f"
    for turn in range(16):
        notebook = notebooks[turn % 2]
        cell = notebook.remote(step) if turn % 3 else notebook.run(step)
        assert "both" not in cell.notices and "not written" not in cell.notices
        assert (notebook.root / "count").read_text() == str(turn + 1)


def test_attaching_from_another_folder_harms_neither(start_server, notebook_in, kernel):
    server = start_server()
    owner = notebook_in({"only": "owner's", "same": "1", "differs": "owner's"} | MARKED, server)
    owner.run("%kcoral_connect --name shared")
    owner.remote("x = 1")
    guest = notebook_in(
        {"same": "1", "differs": "guest's"} | MARKED,
        None,
        kernel,
        name="guest",
        KCORAL_TOKEN=server.token,
    )
    guest.run(f"%kcoral_connect {server.url} --attach shared")
    assert guest.remote("open('only').read(), open('same').read()").result == """("owner's", '1')"""
    guest.fails(guest.magic + "open('differs')", "CannotMove")
    assert sorted(os.listdir(guest.root)) == ["differs", "pyproject.toml", "same"]
    assert (guest.root / "differs").read_text() == "guest's"
    owner.run("%kcoral_connect --attach shared")
    assert owner.remote("open('only').read() + open('differs').read()").result == repr(
        "owner's" * 2
    )


def test_emptying_the_copy_deletes_nothing_at_home(start_server, notebook_in):
    server = start_server()
    first = notebook_in({"a": "1"} | MARKED, server)
    first.remote("pass")
    first.close()
    (copy,) = server.home.glob("projects/*/*/*/*/a")
    copy.unlink()
    assert notebook_in({}, server).remote("open('a').read()").result == "'1'"


@pytest.mark.system
def test_a_copy_is_deleted_in_time_but_not_while_in_use(start_server, notebook_in):
    server = start_server("--keep-for", "1s")
    kept = notebook_in({"a": "1"} | MARKED, server, name="kept")
    gone = notebook_in({"b": "1"} | MARKED, server, name="gone")
    kept.remote("pass")
    gone.remote("pass")
    gone.close()
    eventually(lambda: not list(server.home.glob("projects/*/*/*/gone")))
    assert listing(kept) == "['a', 'pyproject.toml']"


def test_a_file_lost_between_sessions_survives_a_restart_too(start_server, notebook_in):
    server = start_server()
    first = notebook_in({"only": "1"}, server)
    first.remote("open('only');")
    first.close()
    next(server.home.glob("projects/*/*/*/*/only")).unlink()
    notebook_in({}, server).run("%kcoral_restart")
    assert (first.root / "only").read_text() == "1"


def test_a_mount_can_be_left_out_and_added_again(server, notebook_in, tmp_path):
    notebook = notebook_in({"../data/a": "1"}, server)
    for flags in ("--mount ../data", "--project .", "--mount ../data"):
        notebook.run(f"%kcoral_connect {flags}\n%kcoral_restart")
        cell = notebook.remote(f"open({str(tmp_path / 'data/a')!r}).read()")
        assert cell.result == "'1'" and "Deleted" not in cell.notices


def test_a_file_that_outgrows_the_budget_in_mid_cell(server, notebook_in, gate):
    notebook = notebook_in({}, server)
    code = f"open('log', 'w').write('1')\nprint('on')\n{gate.code}os.truncate('log', {BUDGET + 1})"
    cell = notebook.start_remote(code, "on")
    eventually((notebook.root / "log").exists)
    gate.open()
    notebook.finish(cell)
    notebook.run("%kcoral_restart --discard")
    assert notebook.run("import os\nos.path.getsize('log')").result == str(BUDGET + 1)


def test_a_forked_process_outlasts_a_notebook(start_server, notebook_in):
    first = notebook_in({"a": "1"}, server := start_server())
    first.run("%kcoral_connect --name forked")
    first.remote(
        "import multiprocessing\ndef load(n): return open(chr(n)).read()\n"
        "pool = multiprocessing.get_context('fork').Pool(1)"
    )
    second = notebook_in({}, None, KCORAL_TOKEN=server.token)
    second.run(f"%kcoral_connect {server.url} --attach forked")
    assert second.remote("pool.map(load, [97])").result == "['1']"
