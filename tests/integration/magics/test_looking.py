"""Local cells that look at large values, and what the notices say of those."""

import pytest

from tests.support.slowlink import SlowLink

MODEL = """import types, torch
torch.manual_seed(0)
model = torch.nn.Sequential(*[torch.nn.Linear(700, 700) for _ in range(6)])
model.config = types.SimpleNamespace(hidden_size=700)"""
LOOKS = [
    "model",
    "model;",
    "model.training",
    "print(model)\nn = model[0].in_features\nprint(f'{n} {model.config.hidden_size:5}', end='!')",
    "display(model[1]); model[1].bias.data[:2]",
    "_",
    "if model.training:\n    print(model.config.hidden_size * 2)",
    "model.nope",
    "x = model[9]",
]


@pytest.fixture
def link(server, cleanup):
    return cleanup(SlowLink(server.port))


@pytest.mark.system
def test_looking_at_a_model_gives_the_same_output_and_leaves_it_there(
    server, link, open_notebook, stock
):
    notebook = open_notebook(server, url=link.url)
    notebook.remote(MODEL)
    stock.run(MODEL)
    for look in LOOKS:
        before = link.down
        ours, theirs = notebook.attempt(look), stock.attempt(look)
        assert (ours.stdout, ours.shown, ours.error) == (theirs.stdout, theirs.shown, theirs.error)
        assert link.down - before < 100_000 or look in ("model;", "x = model[9]"), look
        notebook.remote(MODEL)


def test_a_fetched_part_is_named_and_changes_in_place(notebook):
    notebook.remote(MODEL)
    cell = notebook.run("model[2].weight.data.fill_(3);")
    assert cell.notices == "Fetched `model[2].weight` (1.9 MiB).\n"
    assert notebook.remote("model[2].weight.max().item()").result == "3.0"
    assert "__kcoral" not in notebook.run("dir()").result


@pytest.mark.system
def test_notices_count_shared_and_cached_bytes_once_and_skip_figures(notebook):
    cell = notebook.remote(
        MODEL + "\nopt = torch.optim.SGD(model.parameters())\nimport matplotlib.pyplot as plt\n"
        "fig, ax = plt.subplots(); ax.imshow(torch.rand(600, 600));"
    )
    assert cell.notices.count("MiB") == 1 and "fig" not in cell.notices
    notebook.run("import os; data = os.urandom(3 << 20)")
    assert "Sent `data` (3.0 MiB)." in notebook.remote("len(data)").notices
    notebook.run("%kcoral_restart")
    assert "Sent" not in notebook.remote("len(data)").notices


def test_a_copy_that_was_left_unchecked_outlives_its_worker(notebook):
    notebook.run("rows = [str(i) * 9 for i in range(50_000)]")
    notebook.remote("len(rows)")
    assert "both" in notebook.run("%kcoral_status").notices.partition("rows")[2].splitlines()[0]
    crash = notebook.fails("%%kcoral\nimport os; os._exit(1)", "WorkerDied")
    assert "may be older if a remote cell changed it: `rows`" in crash.traceback
    assert notebook.run("len(rows)").result == notebook.remote("len(rows)").result == "50000"


def test_a_widgets_callback_may_change_an_unchecked_value(notebook):
    made = notebook.run(
        "import comm\nrows = [str(i) * 9 for i in range(50_000)]\n"
        "button = comm.create_comm(); button.on_msg(lambda _: rows.append('pressed'))"
    )
    notebook.remote("len(rows)")
    content = {"comm_id": made.of_kind("comm_open")[0]["content"]["comm_id"], "data": {}}
    notebook.client.shell_channel.send(notebook.client.session.msg("comm_msg", content))
    assert notebook.remote("rows[-1]").result == "'pressed'"


def test_a_disconnect_fetches_all_names_at_once(notebook):
    notebook.remote("\n".join(f"v{n} = bytes([{n}]) * 20_000" for n in range(150)))
    notebook.run(
        "from kcoral_jupyter.notebook.session import Session as S\n"
        "calls, call = [], S.exchange\nS.exchange = lambda *a: calls.append(1) or call(*a)"
    )
    notebook.run("%kcoral_disconnect")
    assert notebook.run("len(calls) < 5, v149[0], len(v0)").result == "(True, 149, 20000)"


@pytest.mark.system
def test_the_result_of_a_look_lasts_as_a_local_one_does(notebook):
    notebook.run("[10, 20]")
    notebook.remote("import torch\nbig = torch.arange(3e6) + 4")
    notebook.run("big")
    notebook.remote("pass")
    notebook.run("%kcoral_disconnect")
    assert notebook.run("print(_ is big)").stdout == "True\n"


def test_a_result_that_is_lost_is_not_replaced_by_an_older_one(notebook):
    notebook.run("[10, 20]")
    notebook.remote("[30, 40]")
    notebook.run("%kcoral_restart")
    assert "its worker has ended" in notebook.fails("_[0]", "CannotMove").traceback


def test_a_shown_value_leaves_the_users_own_underscore_alone(notebook):
    notebook.remote("big = [bytes(9 << 20), 1]")
    notebook.run("_, b = 1, 2")
    for show in (lambda: notebook.run("big[1]"), lambda: notebook.remote("7")):
        show()
        assert notebook.run("print(_)").stdout == "1\n"


def test_a_print_of_local_things_beside_a_large_value_stays_local(notebook):
    notebook.remote("import numpy as np\nbig = np.zeros(2_000_000)")
    cell = notebook.run("import sys\nprint(big.shape, sys.argv[0])")
    assert cell.stdout == "(2000000,) " + notebook.run("print(sys.argv[0])").stdout
