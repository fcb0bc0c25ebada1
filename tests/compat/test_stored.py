"""What users stored with a release opens whole."""

import shutil

import pytest

from tests.compat import releases, values
from tests.support.server import Server, closed_port, command


@pytest.fixture
def upgraded(version, tmp_path, cleanup):
    """Today's server, on the home folder that the release left."""
    home = shutil.copytree(releases.recorded(version) / "home", tmp_path / "home")
    server = cleanup(Server(home, "--device", "cpu", "--keep-for", "36500d"))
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


def test_a_token_opens_its_saved_session(upgraded, open_notebook, kernel):
    _, listed = command(upgraded.home, "token", "list").stdout.splitlines()
    assert listed.split()[:2] == ["zoë", "vision"]
    notebook = open_notebook(None, kernel, KCORAL_TOKEN=upgraded.token)
    attached = notebook.run(f"%kcoral_connect {upgraded.url} --attach kept")
    assert "Not " not in attached.notices and "could not" not in attached.notices
    notebook.remote(values.CHECK)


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
