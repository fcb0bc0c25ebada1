"""ZeroMQ's descriptor signals each change once, and a send can use the signal up."""

import asyncio
import contextlib
import select

import pytest
import zmq

from kcoral_server.message_socket import MessageSocket


@pytest.fixture
def pair():
    with zmq.Context() as context, context.socket(zmq.PAIR) as a, context.socket(zmq.PAIR) as b:
        a.hwm = b.hwm = 2
        a.linger = b.linger = 0
        a.bind("inproc://pair")
        b.connect("inproc://pair")
        yield a, b


def run(test):
    return asyncio.run(asyncio.wait_for(test(), 20))


def test_a_message_that_arrives_just_before_a_send_is_delivered(pair):
    ours, theirs = pair

    async def test():
        heard = asyncio.Queue()
        with contextlib.closing(MessageSocket(ours, heard.put_nowait)) as socket:
            await asyncio.sleep(0)
            theirs.send(b"in")
            socket.send([b"out"])
            assert not select.select([ours.fileno()], [], [], 0)[0]
            assert await heard.get() == [b"in"]

    run(test)


def test_messages_after_one_whose_handler_raised_are_delivered(pair):
    ours, theirs = pair

    async def test():
        quotient = asyncio.Future()
        with contextlib.closing(MessageSocket(ours, lambda m: quotient.set_result(6 // m[0][0]))):
            theirs.send(bytes([0]))
            theirs.send(bytes([2]))
            assert await quotient == 3

    run(test)


def test_what_the_peer_has_no_room_for_follows_in_order(pair):
    ours, theirs = pair

    async def test():
        with contextlib.closing(MessageSocket(ours, print)) as socket:
            for number in range(50):
                socket.send([bytes([number])])
            assert socket.queued_bytes
            received = await asyncio.to_thread(lambda: [theirs.recv()[0] for _ in range(50)])
            assert received == list(range(50)) and not socket.queued_bytes

    run(test)
