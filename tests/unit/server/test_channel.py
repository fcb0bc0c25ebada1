import pytest

from kcoral_jupyter.wire import packets, rpc
from kcoral_server.worker.channel import Channel


class SilentSocket(list):
    def send(self, body, payload=()):
        self.append(body)

    def receive(self, wait):
        return iter(())


def test_an_interrupted_request_is_cancelled():
    """The notebook may begin its answer after the press, and would wait for ever to send it."""
    channel = Channel(sent := SilentSocket(), cache=None)
    channel.has_client = True
    channel.interrupt()
    with pytest.raises(KeyboardInterrupt):
        channel.ask(rpc.Sync())
    assert sent[-1] == packets.Cancel(sent[0].exchange)
