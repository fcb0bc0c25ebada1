"""What another release lacks is refused in one line that names both versions."""

import msgspec
import pytest

from kcoral_jupyter import __version__
from kcoral_jupyter.wire import packets
from kcoral_jupyter.wire.features import FEATURES
from kcoral_jupyter.wire.tokens import Token
from tests.support.server import raw_client

LATER_RELEASE = """
from kcoral_jupyter.client import connect
from kcoral_jupyter.wire import environment, rpc, packets
connect.__version__ = environment.__version__ = "9.0.0"
"""


def one_line(text, *words):
    return any(all(word in line for word in words) for line in text.splitlines())


def test_a_released_notebook_is_told_to_upgrade(released, version, server, open_notebook):
    notebook = open_notebook(python=released / "python", KCORAL_TOKEN=server.token)
    told = notebook.fails(f"%kcoral_connect {server.url}", "ConnectError").traceback
    assert one_line(told, version, __version__, "Upgrade")


def test_a_released_server_is_refused(released, version, start_server, open_notebook):
    server = start_server("--device", "cpu", cli=released / "kcoral-jupyter")
    notebook = open_notebook(KCORAL_TOKEN=server.token)
    told = notebook.fails(f"%kcoral_connect {server.url}", "Unsupported").traceback
    assert one_line(told, version, __version__, "Upgrade")


@pytest.mark.parametrize(
    ("kind", "change", "code", "name"),
    [
        ("ListVariables", "tag='Probe'): pass", "%kcoral_status", "Probe"),
        (
            "RunCell",
            "tag='Run', omit_defaults=False): lanes: int = 2",
            "%kcoral runs += 1",
            "lanes",
        ),
    ],
)
def test_a_worker_refuses_a_later_releases_message(kind, change, code, name, server, open_notebook):
    notebook = open_notebook(KCORAL_TOKEN=server.token, KCORAL_URL=server.url)
    notebook.run(LATER_RELEASE)
    notebook.remote("runs = 0")
    notebook.run(f"class {kind}(rpc.{kind}, {change}\nknown, rpc.{kind} = rpc.{kind}, {kind}")
    assert one_line(notebook.attempt(code).traceback, f"`{name}`", "9.0.0", __version__)
    notebook.run(f"rpc.{kind} = known")
    assert notebook.remote("runs").result == "0"


def test_a_server_refuses_a_later_releases_packet(server):
    def send(body, number=0):
        dealer.send(b"kcoral\x01" + msgspec.msgpack.encode([body, number, 0]))

    def next_of(kind):
        while not isinstance(body := packets.decode(dealer.recv_multipart())[0].body, kind):
            assert not isinstance(body, packets.Ended)
        return body

    hello = {"type": "Hello", "client": "later", "version": "9.0.0", "features": FEATURES}
    with raw_client(server, Token.parse(server.token, "")) as (dealer, _):
        send(hello | {"mounts": ["data"]})
        assert one_line(next_of(packets.Refused).reason, "`mounts`", "9.0.0", __version__)
    with raw_client(server, Token.parse(server.token, "")) as (dealer, _):
        send(hello)
        assert next_of(packets.Welcome).version == __version__
        send({"type": "Checkpoint"}, 1)
        assert one_line(next_of(packets.Warn).text, "`Checkpoint`", "9.0.0", __version__)
        send({"type": "Inspect"}, 2)
        assert next_of(packets.Usage).host
        send({"type": "Close"}, 3)
        assert next_of(packets.Ended).reason == "The session was closed."
