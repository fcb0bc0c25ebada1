"""Today's programs on a released server."""

import pytest

from kcoral_jupyter import Client, Program


@pytest.fixture
def client(released, start_server, monkeypatch, tmp_path):
    server = start_server("--device", "cpu", cli=released / "kcoral-jupyter")
    monkeypatch.setenv("KCORAL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KCORAL_TOKEN", server.token)
    with Client(server.url) as connected:
        yield connected


def test_a_program_runs(client):
    program = Program()
    program.return_(key="x", value=program.upload(kind="bytes", value=b"1"))
    assert client.execute(program)["x"] == b"1"
