"""A secret goes only by name, and is never shown or stored."""

import json

import pytest

from tests.support.server import command

SECRET = "tiger-4417-lily"
READ = "import os\nlen(os.environ.get('hub_token'.upper(), ''))"


def test_one_that_a_cell_set_stays_and_that_is_said_once(notebook):
    notebook.run(f"import os\nos.environ['HUB_TOKEN'] = '{SECRET}'")
    cell = notebook.remote(READ + "  # 'HUB_TOKEN'")
    assert cell.result == "0" and SECRET not in cell.notices
    assert "`HUB_TOKEN` looks like a secret" in cell.notices and "--env HUB_TOKEN" in cell.notices
    assert not notebook.remote(READ).notices


@pytest.mark.parametrize("naming", ["os.environ['HUB_TOKEN'];", "!test -n $HUB_TOKEN"])
def test_a_remote_cell_names_it(naming, server, open_notebook, kernel):
    notebook = open_notebook(server, kernel, HUB_TOKEN=SECRET)
    assert notebook.remote(READ).result == "0"
    notebook.remote(naming)
    assert notebook.remote(READ).result == str(len(SECRET))


def test_a_function_that_a_remote_cell_calls_names_it(notebook):
    notebook.run(
        f"import os\nos.environ.update(HUB_TOKEN='{SECRET}', OTHER_KEY='other-9-secret')\n"
        "def log_in():\n    return len(os.environ['HUB_TOKEN'])"
    )
    assert notebook.remote("log_in()").result == str(len(SECRET))
    source = notebook.remote("import linecache\nlinecache.getlines(log_in.__code__.co_filename)")
    assert "log_in" in source.result and "other-9" not in source.result


def test_env_sends_it_to_this_worker_and_the_next(server, open_notebook, kernel):
    notebook = open_notebook(server, kernel, HUB_TOKEN=SECRET)
    notebook.remote("import os\nfirst = os.getpid()")
    notebook.run("%kcoral_connect --env HUB_TOKEN")
    assert notebook.remote("first == os.getpid()").result == "True"
    assert notebook.remote(READ).result == str(len(SECRET))
    notebook.run("%kcoral_restart")
    assert notebook.remote(READ).result == str(len(SECRET))


@pytest.mark.parametrize("words", [f"HUB_TOKEN={SECRET}", SECRET, "hunter22", "KCORAL_TOKEN"])
def test_env_takes_only_names_and_repeats_no_value(words, notebook):
    refused = notebook.attempt(f"%kcoral_connect --env {words}")
    assert refused.status == "error" and "--env" in refused.traceback
    assert SECRET not in refused.traceback and "hunter22" not in refused.traceback


def test_one_that_a_remote_cell_sets_comes_home(notebook):
    notebook.remote(f"import os\nos.environ['HUB_TOKEN'] = '{SECRET}'")
    assert notebook.run(READ).result == str(len(SECRET))


def test_a_failure_for_want_of_one_says_how_to_send_it(server, open_notebook):
    notebook = open_notebook(server, HUB_TOKEN=SECRET)
    cell = notebook.fails("%%kcoral\nimport os\nos.environ['hub_token'.upper()]", "KeyError")
    assert "--env HUB_TOKEN" in cell.notices


def test_none_is_saved_and_the_restored_worker_has_it_again(start_server, open_notebook, kernel):
    notebook = open_notebook(server := start_server(), kernel, HUB_TOKEN=SECRET)
    notebook.run("%kcoral_connect --name kept --env HUB_TOKEN")
    notebook.remote(
        "import os\nos.environ['DB_PASSWORD'] = 'rose-93-thorn'\n"
        "header = {'key': os.environ['HUB_TOKEN']}\ndef one():\n    return 1"
    )
    server.save("kept")
    stored = b"".join(file.read_bytes() for file in server.home.rglob("*") if file.is_file())
    assert b"def one" in stored and SECRET.encode() not in stored and b"rose-93" not in stored
    cell = notebook.remote(f"{READ}, len(os.environ['db_password'.upper()]), one()")
    assert cell.result == f"({len(SECRET)}, 13, 1)"
    assert "header cannot be saved, as it holds the secret in $HUB_TOKEN" in cell.notices


def test_an_installed_kernel_keeps_only_the_name(server, open_notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "data"))
    flags = "--name", "gpu", "--env", "HUB_TOKEN"
    assert command(tmp_path, "install-kernel", *flags, HUB_TOKEN=SECRET).returncode == 0
    spec = (tmp_path / "data/kernels/gpu/kernel.json").read_text()
    assert "--env=HUB_TOKEN" in json.loads(spec)["argv"] and SECRET not in spec
    assert open_notebook(server, "gpu", HUB_TOKEN=SECRET).run(READ).result == str(len(SECRET))


def test_none_is_saved_in_a_modules_data(start_server, open_notebook):
    notebook = open_notebook(server := start_server(), "kcoral", HUB_TOKEN=SECRET)
    (notebook.folder / "conf.py").write_text("KEYS = {}")
    notebook.run("%kcoral_connect --name kept")
    notebook.run("import conf, os\nconf.KEYS['hub'] = os.environ['HUB_TOKEN']")
    server.save("kept")
    assert not any(SECRET.encode() in file.read_bytes() for file in server.home.rglob("values"))
    assert "Not saved: conf.KEYS holds the secret in $HUB_TOKEN" in notebook.run("1").notices


def test_a_variable_that_becomes_one_still_goes_by_name(notebook):
    for url in ("sqlite://", "postgres://me:rose@db/runs"):
        notebook.run(f"import os\nos.environ['DB_URL'] = '{url}'")
        assert notebook.remote("os.environ['DB_URL']").result == repr(url)
        assert notebook.run("os.environ['DB_URL']").result == repr(url)


def test_one_that_was_named_for_a_server_does_not_go_to_the_next(start_server, open_notebook):
    notebook = open_notebook()
    notebook.run(f"%kcoral_connect\nimport os\nos.environ['HUB_TOKEN'] = '{SECRET}'")
    notebook.remote("os.environ['HUB_TOKEN'];")
    other = start_server()
    notebook.run(f"os.environ['KCORAL_TOKEN'] = '{other.token}'")
    notebook.run(f"%kcoral_connect {other.url}")
    assert notebook.remote(READ).result == "0"


def test_none_travels_with_what_a_module_takes_from_the_clock(server, open_notebook):
    notebook = open_notebook(server, HUB_TOKEN=SECRET)
    (notebook.folder / "conf.py").write_text(
        "import os, time\nheld = os.environ.get('nekot_buh'[::-1].upper())\nPID = os.getpid()\n"
        "STAMP = time.time_ns()\nHEADERS = held, STAMP\nAPI_KEY = PID, STAMP\n"
    )
    notebook.run("import conf\nstamp = conf.STAMP")
    look = "conf.STAMP == stamp, conf.HEADERS[0], conf.API_KEY[0] == conf.PID"
    assert notebook.remote(look).result == "(True, None, True)"


def test_no_data_travels_with_what_a_module_takes_from_chance(notebook):
    (notebook.folder / "cases.py").write_text(
        "import os, random, time\ndef load(day=0): return [os.getpid()]\nALL = load()\n"
        "STAMP = time.time_ns()\nTODAY = load(STAMP)\nDRAWN = random.sample(load(), 1)\n"
        "FIRST = ALL[STAMP % 1 :]\nLATER = time.time()\nLATER = load()\n"
    )
    notebook.run("import cases\nstamp = cases.STAMP")
    look = "cases.STAMP == stamp, cases.TODAY + cases.DRAWN + cases.FIRST + cases.LATER"
    pid = notebook.remote("__import__('os').getpid()").result
    assert notebook.remote(look).result == f"(True, [{pid}, {pid}, {pid}, {pid}])"
