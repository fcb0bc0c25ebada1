"""Experiment trackers log to one place, whichever side a cell runs on."""

import random

import pytest

from tests.support import scenarios, tiers
from tests.support.fake_wandb import FakeWandb
from tests.support.notebook import Notebook

pytestmark = pytest.mark.system

MONITORED = """
import mlflow, threading
mlflow.set_tracking_uri("sqlite:///runs.db")
run_id = mlflow.start_run(log_system_metrics=True).info.run_id
"""
IS_MONITORED = "any(each.name == 'SystemMetricsMonitor' for each in threading.enumerate())"


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    """These reach the worker as a user's would: from the shell that starts the notebook."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "dryrun")  # Offline, but transformers does not say so.
    monkeypatch.setenv("WANDB_SILENT", "true")
    monkeypatch.setenv("WANDB_CONSOLE", "off")


@pytest.mark.parametrize("steps", scenarios.read("trackers"))
def test_same_answers(steps, stock, notebook):
    scenarios.compare(steps, stock, notebook)


def test_a_writer_and_an_mlflow_run_outlast_their_worker(start_server, open_notebook):
    notebook = open_notebook(server := start_server())
    notebook.run("%kcoral_connect --name kept")
    log = "writer.add_scalar('loss', 1, {0}); mlflow.log_metric('loss', 1, {0})"
    notebook.remote(
        "import mlflow, tensorboardX\nwriter = tensorboardX.SummaryWriter('tb')\n"
        f"run_id = mlflow.start_run().info.run_id\n{log.format(1)}"
    )
    server.save("kept")
    notebook.remote(log.format(2))
    notebook.run("%kcoral_restart")
    notebook.remote(log.format(3))
    cell = notebook.run(
        "from tensorboard.backend.event_processing.event_accumulator import EventAccumulator\n"
        "events = EventAccumulator('tb').Reload().Scalars('loss')\n"
        "metrics = mlflow.MlflowClient().get_metric_history(run_id, 'loss')\n"
        "[each.step for each in events + metrics], mlflow.get_run(run_id).info.status"
    )
    assert cell.result == "([1, 2, 3, 1, 2, 3], 'RUNNING')"


@pytest.mark.parametrize("starts_remote", [False, True])
def test_system_metrics_never_split_a_sqlite_store(notebook, starts_remote):
    one, other = notebook.magic * starts_remote, notebook.magic * (not starts_remote)
    started = notebook.run(one + MONITORED)
    logged = notebook.run(other + "mlflow.log_metric('loss', 1)")
    assert "system metrics stop" in started.notices + logged.notices
    assert notebook.run(one + IS_MONITORED).result == "False"
    history = "len(mlflow.MlflowClient().get_metric_history(run_id, 'loss'))"
    assert notebook.run(f"mlflow.end_run()\n{history}").result == "1"


def test_system_metrics_go_on_where_every_cell_is_remote(server, open_notebook):
    notebook = open_notebook(server, "kcoral")
    notebook.run(MONITORED)
    assert notebook.run(IS_MONITORED).result == "True"


def test_mlflow_refuses_an_address_that_the_worker_lacks(notebook):
    notebook.run("import mlflow, os\nmlflow.set_tracking_uri('http://me:rose-93@127.0.0.1:9')")
    cell = notebook.attempt("%%kcoral\nmlflow.log_metric('loss', 1)")
    assert cell.status == "error" and "--env MLFLOW_TRACKING_URI" in cell.notices
    assert "rose-93" not in cell.traceback
    notebook.run("mlflow.set_tracking_uri('http://127.0.0.1:9')")
    elsewhere = "os.environ['KCORAL_NOTEBOOK_HOST'] = 'another'"
    cell = notebook.fails(f"%%kcoral\n{elsewhere}\nmlflow.log_metric('loss', 1)", "CannotMove")
    assert "the notebook's own machine" in cell.traceback
    assert not (notebook.folder / "mlflow.db").exists()


@pytest.mark.parametrize("starts, uses", [("", "%%kcoral\n"), ("%%kcoral\n", "")])
def test_a_wandb_run_that_cannot_be_joined_is_refused(starts, uses, notebook):
    notebook.run(starts + "import wandb\nrun = wandb.init(config={'lr': 1})\nheld = {'run': run}")
    for code, words in {
        "if run: run.log({})": "`run`: run is a live wandb run",
        "held": 'held["run"] is a live wandb run',
        "if wandb.run: wandb.log({})": "wandb.run.log",
        "wandb.config.lr": "wandb.run.config",
        "wandb.finish()": "wandb.run.finish",
    }.items():
        traceback = notebook.fails(uses + code, "CannotMove").traceback
        assert words in traceback and "wandb.init" in traceback
    notebook.run(uses + "second = wandb.init(); wandb.log({'loss': 1})")
    assert (
        notebook.run(starts + "wandb.run.id != run.id, run._is_finished").result == "(True, True)"
    )


def test_a_shared_wandb_run_goes_on_on_the_worker(server, open_notebook, cleanup):
    service = cleanup(FakeWandb())
    notebook = open_notebook(server, WANDB_BASE_URL=service.url, WANDB_API_KEY="a1" * 20)
    notebook.run("%kcoral_connect --env WANDB_API_KEY")
    notebook.run("import wandb\nrun = wandb.init(id='one', mode='shared', config={'lr': 2})")
    notebook.run("run.log({'loss': 1})")
    notebook.remote("if run: wandb.log({'loss': wandb.config.lr})")
    notebook.run("%kcoral_restart")
    assert notebook.run("run.summary['loss'], wandb.run is run").result == "(2, True)"
    notebook.run("run.finish()")
    assert notebook.remote("wandb.run is None").result == "True"
    assert sorted((run, row["loss"]) for run, row in service.rows) == [("one", 1), ("one", 2)]


@pytest.mark.parametrize("seed", tiers.seeds(python=0, system=2, long=14))
@pytest.mark.parametrize("steps", scenarios.read("fine_tuning"))
def test_a_fine_tuning_with_random_cells_moved(
    steps, seed, server, open_notebook, cleanup, tmp_path
):
    rng = random.Random(seed)
    steps = [(head.replace("local", rng.choice(["local", "remote"])), code) for head, code in steps]
    services = cleanup(FakeWandb()), cleanup(FakeWandb())
    right, env = ({"WANDB_BASE_URL": each.url, "WANDB_API_KEY": "a1" * 20} for each in services)
    stock = cleanup(Notebook(scenarios.prepare(steps, tmp_path / "stock"), **right))
    moved = open_notebook(server, folder=scenarios.prepare(steps, tmp_path / "laptop"), **env)
    moved.run("%kcoral_connect --env WANDB_API_KEY")
    scenarios.compare(steps, stock, moved)
    losses = [[row.get("train/loss") for _, row in each.rows] for each in services]
    assert sorted(filter(None, losses[0])) == sorted(filter(None, losses[1])) != []
    assert len({run for run, _ in services[1].rows}) == 1


def test_a_restart_finishes_the_workers_own_wandb_run(server, open_notebook, kernel):
    notebook = open_notebook(server, kernel)
    notebook.remote("import wandb\nwandb.init()\nfor n in range(50): wandb.log({'marker': n})")
    notebook.run("%kcoral_restart")
    (log,) = notebook.folder.glob("wandb/offline-run-*/*.wandb")
    assert log.read_bytes().count(b"marker") >= 50
