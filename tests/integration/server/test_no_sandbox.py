"""A server whose bubblewrap does not work."""

import pytest

from kcoral_server import session_store
from kcoral_server.runner.spec_factory import NoSandbox, SpecFactory
from kcoral_server.settings import Settings
from tests.support.http import Http, calling, problem
from tests.support.server import broken_bubblewrap, command


@pytest.fixture
def start_broken(start_server, tmp_path):
    path = broken_bubblewrap(tmp_path)
    return lambda sandbox, *flags: start_server("--sandbox", sandbox, *flags, PATH=path)


def explains(text):
    return "bwrap: No permissions" in text and "`--sandbox none`" in text


def test_only_the_operator_is_served(start_broken, open_notebook, cleanup):
    server = start_broken("bubblewrap", "--http-port", "0")
    assert explains(server.console)
    env = {"KCORAL_URL": server.url, "KCORAL_TOKEN": server.token}
    assert explains(open_notebook(**env).fails("%kcoral_connect", "ConnectError").traceback)
    for words in ("run python -- -V", "run python --detach -- -V", "request --name mine"):
        refused = command(server.home / "laptop", *words.split(), **env)
        assert refused.returncode and explains(refused.stderr), refused
    assert explains(problem(cleanup(Http(server, "key")).post(calling("return 1")))[2])
    assert "refused" in server.console and not server.statuses()
    ran = command(server.home, "run", "python", "--", "-c", "print(1)", KCORAL_URL=server.url)
    assert ran.stdout == "1\n"


def test_a_session_from_when_none_was_chosen_is_not_restored(start_broken, open_notebook):
    """Not for the operator either: to restore its values is to run its owner's code."""
    server = start_broken("none")
    notebook = open_notebook(server)
    sees_keys = f"import os\nos.path.exists({str(server.home / 'server')!r})"
    assert notebook.remote(sees_keys).result == "True"
    server.stop()
    (session,) = (server.home / "sessions").iterdir()
    attach = f"%kcoral_connect {start_broken('bubblewrap').url} --attach {session.name}"
    for env in ({"KCORAL_TOKEN": server.token}, {"KCORAL_HOME": str(server.home)}):
        assert explains(open_notebook(**env).fails(attach, "ConnectError").traceback)


def test_a_node_refuses_by_itself(tmp_path, monkeypatch):
    """Its sandbox may have worked when the server asked."""
    monkeypatch.setenv("KCORAL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", broken_bubblewrap(tmp_path))
    specs = SpecFactory(Settings(sandbox=True))
    with pytest.raises(NoSandbox):
        specs.spec(session_store.new("alice"), None)
