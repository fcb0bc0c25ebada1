"""`%%kcoral --both`, and the hints that point to it."""

BOTH = "%%kcoral --both\n"
REGISTER = (
    "import codecs\n"
    "def find(name):\n    return codecs.lookup('utf-8') if name == 'mine' else None\n"
    "codecs.register(find)\n"
)
USE = "'a'.encode('mine')"


def test_it_runs_on_each_side_and_on_each_new_worker(start_server, open_notebook, kernel):
    notebook = open_notebook(server := start_server(), kernel)
    notebook.run("%kcoral_connect --name kept")
    notebook.run(BOTH + REGISTER + "print('set up')")
    assert notebook.run(USE).result == notebook.remote(USE).result == "b'a'"
    for replace_worker in (lambda: server.save("kept"), lambda: notebook.run("%kcoral_restart")):
        replace_worker()
        cell = notebook.remote(USE)
        assert (cell.result, cell.stdout) == ("b'a'", "")


def test_what_travels_happens_once(notebook):
    notebook.run("import logging, os, random, sys, numpy\ncount, seen = 0, []\nrandom.seed(1)")
    notebook.remote("big = numpy.zeros(1_000_000)")
    cell = notebook.run(
        BOTH + "count += 1; seen.append(random.random()); big[0] += 1\n"
        "os.environ['TRAIL'] = os.environ.get('TRAIL', '') + 'x'\n"
        "logging.getLogger('job').addHandler(logging.StreamHandler(sys.stdout))\ncount"
    )
    assert [data["text/plain"] for data in cell.shown] == ["1"]
    state = (
        "count, seen == [random.Random(1).random()], float(big.sum()), os.environ['TRAIL'], "
        "len(logging.getLogger('job').handlers)"
    )
    assert notebook.remote(state).result == notebook.run(state).result == "(1, True, 1.0, 'x', 1)"
    notebook.run("%kcoral_restart")
    assert notebook.remote(state).result == notebook.run(state).result == "(1, True, 1.0, 'x', 1)"


def test_running_it_again_undoes_nothing_that_came_later(start_server, open_notebook, kernel):
    notebook = open_notebook(server := start_server(), kernel)
    notebook.run("%kcoral_connect --name kept")
    notebook.run(BOTH + "import random, string\nrandom.seed(1); rate = 1; string.digits = '0'")
    notebook.remote("random.random(); rate = 2; string.digits = '1'")
    server.save("kept")
    second = "(r := random.Random(1)).random() and r.random()"
    cell = notebook.remote(f"rate, string.digits, random.random() == ({second})")
    assert cell.result == "(2, '1', True)"


def test_each_side_keeps_its_own_of_what_cannot_move(notebook):
    cell = notebook.run(BOTH + "import sqlite3\nlinks = {'db': (same := sqlite3.connect(''))}")
    assert 'Each side has its own `links["db"]`' in cell.notices
    query = "links['db'].execute('select 1').fetchone()"
    assert notebook.remote(query).result == notebook.run(query).result == "(1,)"
    notebook.run("%kcoral_restart")
    assert notebook.remote(query).result == "(1,)"


def test_a_class_that_it_registers_is_the_notebooks(notebook):
    notebook.run(
        BOTH + "import mimetypes\nclass Env:\n    made = 0\n"
        "    def __init__(self): Env.made += step\nmimetypes.suffix_map.setdefault('e', Env);"
    )
    notebook.run("step = 2")
    for made in (2, 4):
        notebook.remote("env = mimetypes.suffix_map['e']()")
        assert notebook.run("type(env) is Env, Env.made").result == f"(True, {made})"
        notebook.run("%kcoral_restart")


def test_a_new_worker_repeats_it_with_the_constants_that_it_had(server, open_notebook, kernel):
    notebook = open_notebook(server, kernel)
    notebook.run("mark = '|'")
    notebook.run(BOTH + "import csv\ncsv.register_dialect('mine', delimiter=mark)")
    notebook.run("%kcoral_restart\nmark = ';'")
    assert notebook.remote("csv.get_dialect('mine').delimiter, mark").result == "('|', ';')"


def test_a_loggers_filter_is_named_unless_both_sides_have_it(notebook):
    add = "import logging\nlogging.getLogger('{}').addFilter(lambda record: False)"
    notebook.run(BOTH + add.format("shared"))
    cell = notebook.remote("logging.getLogger('shared').error('hidden')")
    assert not cell.notices + cell.stderr
    notebook.run(add.format("own"))
    assert "`own`" in notebook.remote("1").notices


def test_a_failure_on_the_worker_stops_it(notebook):
    notebook.run("import os\nhere, seen = os.getpid(), []")
    notebook.fails(BOTH + "seen.append(1)\nassert os.getpid() == here", "AssertionError")
    notebook.run("%kcoral_restart")
    cell = notebook.remote("seen")
    assert (cell.result, cell.notices) == ("[]", "")


def test_errors_point_to_it(notebook):
    notebook.run(
        "import matplotlib, pandas, tqdm\ntqdm.tqdm.pandas()\nseries = pandas.Series([1])\n"
        "matplotlib.colormaps.register(matplotlib.colormaps['gray'], name='ash')"
    )
    assert "--both" in notebook.attempt("%%kcoral\nseries.progress_apply(abs)").notices
    assert "--both" in notebook.attempt("%%kcoral\nmatplotlib.colormaps['ash']").notices
    assert not notebook.attempt("%%kcoral\nseries.misspelt").notices
    notebook.remote("matplotlib.colormaps.register(matplotlib.colormaps['gray'], name='soot')")
    assert "--both" in notebook.attempt("matplotlib.colormaps['soot']").traceback


def test_it_may_await(notebook):
    code = "import asyncio\nloop = asyncio.get_running_loop(); n = await asyncio.sleep(0.01, 2)\n"
    assert notebook.run(f"{BOTH}{code}{REGISTER}await asyncio.sleep(0, n + 1)").result == "3"
    check = f"{USE}, n, loop is asyncio.get_running_loop()"
    assert notebook.run(check).result == notebook.remote(check).result == "(b'a', 2, True)"
    notebook.run("%kcoral_restart")
    assert notebook.remote(check).result == "(b'a', 2, True)"
