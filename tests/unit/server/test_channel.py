import threading

import pytest

from kcoral_jupyter.link import packets, rpc
from kcoral_jupyter.worker.channel import Channel


class SilentSocket(list):
    lock = threading.RLock()

    def send(self, body, payload=()):
        self.append(body)

    def start(self, on_packet):
        pass


def test_an_interrupted_request_is_cancelled():
    """The notebook may begin its answer after the press, and would wait for ever to send it."""
    channel = Channel(sent := SilentSocket(), print)
    channel.has_client = True
    channel.interrupt()
    with pytest.raises(KeyboardInterrupt):
        channel.ask(rpc.Sync())
    assert sent[-1] == packets.Cancel(sent[0].stream)
