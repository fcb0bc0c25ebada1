"""Today's programs on a released server."""

import pytest

from kcoral_jupyter import Client, KCoralError, Program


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


@pytest.mark.parametrize("version", ["0.1.0"], indirect=True)
def test_a_library_is_refused_by_a_release_without_them(client, version):
    program = Program()
    program.upload(kind="library", value=b"")
    with pytest.raises(KCoralError, match=f"{version}, which lacks library uploads"):
        client.execute(program)
