import random

import pytest

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.files.messages import LaptopFiles
from kcoral_jupyter.link import jupyter, packets, rpc
from kcoral_jupyter.link.admin import Resources
from kcoral_jupyter.link.chunks import Reader, framed
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.packets import Packet
from kcoral_jupyter.link.replay import ReplayBuffer

SAMPLES = [
    (packets.Hello("abc", name="é", terms=Resources(gpus=2)), 0),
    (packets.Ping(1.5), 0),
    (packets.Jupyter("shell"), 4),
    (packets.Chunk(-3, "more"), 1),
    (packets.Ready(Environment("3.11.1", {"numpy": "2"}), 1, "/"), 0),
    (packets.Usage([packets.Gauge("a", 1, 2, None)], 3), 0),
]


def mangled(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 5])] = rng.randbytes(
            rng.choice([0, 1, 1, 3])
        ) * rng.choice([1, 1, 3000])
    return bytes(data)


@pytest.mark.parametrize(("body", "count"), SAMPLES)
def test_a_decoder_gives_a_valid_message_or_a_protocol_error(body, count):
    packet, payload, rng = Packet(body, 7, 3), [b"{}"] * count, random.Random(repr(body))
    head, message = packets.encode(packet), framed(rpc.RpcHeader(LaptopFiles(["a"]), 1))
    assert packets.decode([head, *payload]) == (packet, payload)
    refused = 0
    for _ in range(3000):
        for decode in (
            lambda: packets.encode(packets.decode([mangled(head, rng), *payload])[0]),
            lambda: Reader([mangled(message, rng)]).value(rpc.RpcHeader),
            lambda: jupyter.parse_part(mangled(b'{"a": [1]}', rng)).keys(),
        ):
            try:
                decode()
            except ProtocolError:
                refused += 1
    assert refused > 6000


@pytest.mark.parametrize("seed", range(20))
def test_each_message_arrives_once_and_in_order_across_drops(seed):
    rng, sender, receiver, wire, arrived = (
        random.Random(seed),
        ReplayBuffer(),
        ReplayBuffer(),
        [],
        [],
    )
    for count in range(300):
        sender.add(packets.Credit(1, count))
    while sender.unacked():
        wire += [Packet(body, number) for number, body, _ in sender.due()]
        for _ in range(min(len(wire), rng.randrange(20))):
            if receiver.accept(packet := wire.pop(0)):
                arrived.append(packet.body.count)
        if rng.random() < 0.3:
            wire.clear()
            sender.rewind()
        if rng.random() < 0.5:
            sender.accept(Packet(packets.Ping(), 0, receiver.received))
    assert arrived == list(range(300)) and sender.unacked_bytes == 0
