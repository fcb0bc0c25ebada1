import threading

import pytest

from kcoral_jupyter.link import packets, rpc
from kcoral_jupyter.link.streams import Aborted
from kcoral_jupyter.worker.channel import Channel


class SilentSocket(list):
    lock = threading.RLock()

    def send(self, body, payload=()):
        self.append(body)

    def start(self, on_packet):
        self.on_packet = on_packet

    def poll(self):
        pass


def test_an_interrupted_request_is_cancelled():
    """The notebook may begin its answer after the press, and would wait for ever to send it."""
    channel = Channel(sent := SilentSocket(), print)
    channel.has_client = True
    channel.interrupt()
    with pytest.raises(KeyboardInterrupt):
        channel.ask(rpc.Sync())
    assert sent[-1] == packets.Cancel(sent[0].stream)


def test_a_replaced_clients_cell_takes_no_stream_of_the_new_client():
    """The cell's request may wait behind a slow call, while another notebook attaches."""
    channel = Channel(sent := SilentSocket(), print)
    channel.has_client = True
    sent.on_packet(packets.Start(), ())
    with channel.serving_cell(1), pytest.raises(Aborted):
        channel.receive_cell()
    assert sent == [packets.Start()]
