"""What users stored with a release opens whole."""

import os
import re
import shutil

import pytest

from tests.compat import releases, values
from tests.support.files import MARKED, with_budget
from tests.support.server import Server, closed_port, command


@pytest.fixture
def upgraded(version, tmp_path, cleanup):
    """Today's server, on the home folder that the release left."""
    home, extra = (
        releases.copy_home(version, tmp_path / "home"),
        releases.folder_with_cupy(tmp_path),
    )
    server = cleanup(Server(home, "--device", "cpu", "--keep-for", "36500d", PYTHONPATH=extra))
    server.token = (releases.recorded(version) / "token.txt").read_text()
    return server


@pytest.fixture
def released_server(released, tmp_path, cleanup):
    """The release's own server, with a token that the release made."""
    home, cli = tmp_path / "server", released / "kcoral-jupyter"
    server = cleanup(Server(home, "--device=cpu", "--sandbox=none", port=closed_port(), cli=cli))
    server.token = command(home, "token", "create", "zoë", cli=cli).stdout.strip()
    return server


@pytest.fixture
def upgrade(cleanup):
    """Stops a server, and starts today's on the same home folder and port."""

    def upgrade_(old):
        old.stop()
        new = cleanup(Server(old.home, "--device=cpu", "--sandbox=none", port=old.port))
        new.token = old.token
        return new

    return upgrade_


@pytest.fixture
def attach(upgraded, open_notebook, kernel):
    """Opens a recorded session by its name, from a new and empty folder."""

    def attach_(name):
        notebook = open_notebook(None, kernel, KCORAL_TOKEN=upgraded.token)
        attached = notebook.run(f"%kcoral_connect {upgraded.url} --attach {name}")
        assert "Not " not in attached.notices and "could not" not in attached.notices
        return notebook

    return attach_


def test_a_token_opens_its_saved_session(upgraded, attach):
    _, listed = command(upgraded.home, "token", "list").stdout.splitlines()
    assert listed.split()[:2] == ["zoë", "vision"]
    attach("kept").remote(values.CHECK)


@releases.since("0.2.0")
def test_a_save_has_its_large_small_and_device_arrays(attach):
    attach("arrays").remote(values.CHECK_ARRAYS)


@releases.since("0.2.0")
def test_a_saved_session_has_its_projects_files(attach):
    read = attach("files").remote(f"print({{p: open(p).read() for p in {list(values.FILES)}}})")
    assert read.stdout == f"{values.FILES}\n"


@releases.since("0.2.0")
def test_a_finished_job_has_its_log_exit_code_and_files(upgraded, tmp_path):
    waited = upgraded.ask("wait", "job", token=upgraded.token)
    assert (waited.returncode, waited.stdout, waited.stderr) == (3, "époque 1\n", "warned\n")
    out = tmp_path / "fetched"
    assert upgraded.ask("fetch", "job", "--out", out, token=upgraded.token).returncode == 0
    files = [each for each in out.rglob("*") if each.is_file()]
    assert {each.relative_to(out).as_posix(): each.read_text() for each in files} == {
        "out/résumé.txt": "loss 0.25",
        "run.sh": "true",
    }
    assert [each.name for each in files if os.access(each, os.X_OK)] == ["run.sh"]


def test_a_kernelspec_starts(version, tmp_path, open_notebook, monkeypatch):
    (folder := tmp_path / "jupyter/kernels/old").mkdir(parents=True)
    shutil.copy(releases.recorded(version) / "kernel.json", folder)
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    assert open_notebook(kernel="old").run("6 * 7").result == "42"


def test_a_token_that_a_notebook_remembered_is_found(
    released, released_server, upgrade, open_notebook
):
    old = open_notebook(python=released / "python", KCORAL_URL=released_server.url)
    connecting = old.start("%kcoral_connect", allow_stdin=True)
    old.client.get_stdin_msg(timeout=60)
    old.client.input(released_server.token)
    assert old.finish(connecting).status == "ok"
    old.close()
    new = open_notebook(folder=old.folder, KCORAL_URL=upgrade(released_server).url)
    assert new.remote("6 * 7").result == "42"


@releases.since("0.2.0")
@pytest.mark.parametrize("is_saved", [False, True], ids=["new session", "saved session"])
def test_a_project_goes_on_from_its_copy(
    is_saved, version, released, released_server, upgrade, open_notebook, tmp_path
):
    """A copy's key has the inode of the laptop's folder, so no record can stand in for this."""
    (root := tmp_path / "project").mkdir()
    for name, text in ({"same": "0", "edited": "1", "deleted": "1"} | MARKED).items():
        (root / name).write_text(text)
    old = open_notebook(released_server, folder=root, python=released / "python")
    for run in (old.run, old.remote):
        assert run("__import__('kcoral_jupyter').__version__").result == repr(version)
    if is_saved:
        old.run("%kcoral_connect --name project")
    old.remote("both = [open(name).read() for name in ('same', 'edited', 'deleted')]")
    old.remote("open('came-home', 'w').write('loss');")
    with_budget(old, 0).remote("open('result', 'w').write('epoch 7');")
    if is_saved:
        old.kill()  # Its session stays open, so the server saves it as it stops.
    old.close()
    server = upgrade(released_server)
    assert (root / "came-home").exists() and not (root / "result").exists()
    (root / "edited").write_text("2")
    (root / "deleted").unlink()

    new = open_notebook(folder=root, KCORAL_URL=server.url, KCORAL_TOKEN=server.token)
    if is_saved:
        new.run("%kcoral_connect --attach project")
        assert new.remote("both").result == "['0', '1', '1']"
    read = "[open(name).read() for name in ('same', 'edited', 'came-home', 'result')]"
    for run in (new.remote, new.run):
        assert run(read).result == "['0', '2', 'loss', 'epoch 7']"
        assert run("import os\nos.path.exists('deleted')").result == "False"
    new.remote("open('edited', 'w').write('3');")
    assert new.run("open('edited').read()").result == "'3'"
    told = "".join(cell.notices for cell in new.cells.values())
    assert not re.search("conflict|changed (on )?both", told, re.IGNORECASE)


@releases.since("0.2.0")
def test_a_copy_keeps_its_alias_and_loses_its_credentials(
    version, released, released_server, upgrade, open_notebook, tmp_path
):
    for name, text in {
        "p/pyproject.toml": "",
        "p/id_rsa": "",
        "p/data/a": "1",
        "far/a": "2",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    root, connect = tmp_path / "p", f"%kcoral_connect --mount data={tmp_path}/far"
    old = open_notebook(released_server, folder=root, python=released / "python")
    old.run(connect)
    with_budget(old, 0).remote("open('result', 'w').write('epoch 7');")
    old.close()
    server = upgrade(released_server)
    assert list(server.home.rglob("id_rsa"))

    new = open_notebook(folder=root, KCORAL_URL=server.url, KCORAL_TOKEN=server.token)
    new.run(connect)
    assert new.remote("open('result').read(), open('data/a').read()").result == "('epoch 7', '2')"
    assert not list(server.home.rglob("id_rsa")) and (root / "id_rsa").exists()
    new.run("%kcoral_connect --project .")
    assert new.remote("open('data/a').read()").result == "'1'"
