"""A notebook and a server of different protocols refuse each other, in one line that says why."""

import msgspec
import pytest

from kcoral_jupyter import Client, Program, TransportError, __version__
from kcoral_jupyter.link import packets
from kcoral_jupyter.link.tokens import Token
from tests.support.server import raw_client


def is_explained(text, other, older):
    words = other, __version__, f"Upgrade the {older}", "`pip install .`"
    return any(all(word in line for word in words) for line in text.splitlines())


def test_a_released_notebook_is_told_to_upgrade(released, version, server, open_notebook):
    notebook = open_notebook(python=released / "python", KCORAL_TOKEN=server.token)
    told = notebook.fails(f"%kcoral_connect {server.url}", "ConnectError").traceback
    assert is_explained(told, version, "notebook")


def test_a_released_server_is_refused(
    released, version, start_server, open_notebook, monkeypatch, tmp_path
):
    server = start_server("--device", "cpu", cli=released / "kcoral-jupyter")
    notebook = open_notebook(KCORAL_TOKEN=server.token)
    told = notebook.fails(f"%kcoral_connect {server.url}", "ConnectError").traceback
    assert is_explained(told, version, "server")

    monkeypatch.setenv("KCORAL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KCORAL_TOKEN", server.token)
    program = Program()
    program.return_(key="x", value=program.upload(kind="bytes", value=b"1"))
    with Client(server.url) as client, pytest.raises(TransportError) as refusal:
        client.execute(program)
    assert is_explained(str(refusal.value), version, "server")


def test_a_later_notebook_is_answered_in_its_own_protocol(server):
    start = b"kcoral" + bytes([packets.PROTOCOL + 1])
    hello = {"type": "Hello", "version": "9.0.0", "lanes": 2}
    with raw_client(server, Token.parse(server.token, "")) as (dealer, _):
        dealer.send(start + msgspec.msgpack.encode([hello, 0, 0, "a new field"]))
        answer = dealer.recv()
    assert answer.startswith(start)
    refused = msgspec.msgpack.decode(answer.removeprefix(start))[0]
    assert refused["type"] == "Refused"
    assert is_explained(refused["reason"], "9.0.0", "server")
