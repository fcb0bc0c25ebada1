"""How the ranks' output and messages reach the worker."""

import io
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kcoral_jupyter import interrupts
from kcoral_jupyter.ranks import messages
from kcoral_jupyter.ranks.output import MergedStream


@pytest.mark.parametrize(
    ("writes", "shown"),
    [
        ([(0, "a"), (1, "b\n"), (0, "\n")], "a\n[rank 1] b\n"),
        ([(1, "a"), (2, "b\n"), (1, "c\r\n")], "[rank 2] b\n[rank 1] ac\n"),
        ([(1, "1%\r"), (1, "2%\r3%")], "[rank 1] 3%\n"),
        ([(0, "a"), (1, "b")], "a\n[rank 1] b\n"),
        ([(0, "a"), (1, "")], "a"),
    ],
)
def test_lines_stay_whole(writes, shown):
    out = io.StringIO()
    stream = MergedStream(out.write, lambda: 0)
    for rank, text in writes:
        stream.add(rank, text)
    stream.close()
    assert out.getvalue() == shown


def test_a_progress_bar_holds_other_lines_only_briefly():
    out, now = io.StringIO(), 0
    stream = MergedStream(out.write, lambda: now)
    stream.add(0, "\r1%")
    stream.add(1, "warned\n")
    stream.add(0, "\r2%")
    assert "warned" not in out.getvalue()
    now = 1
    stream.step()
    assert out.getvalue() == "\r1%\r2%\n[rank 1] warned\n"


def test_an_interrupt_in_mid_message_is_told_after_it(monkeypatch):
    send_fds = socket.send_fds

    def send_and_interrupt(*args):
        monkeypatch.undo()
        send_fds(*args)
        signal.raise_signal(signal.SIGINT)

    def answer():
        with messages.accept(ours) as connection:
            assert connection.poll(10), "the message never came"
            message = connection.recv()
            connection.send(None)
        return message

    monkeypatch.setattr(socket, "send_fds", send_and_interrupt)
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    with ours, theirs, ThreadPoolExecutor(1) as worker:
        heard = [worker.submit(answer) for _ in range(2)]
        with interrupts.handled_by(lambda: messages.tell(theirs, "interrupted")):
            messages.tell(theirs, "import")
        assert [each.result() for each in heard] == [("import",), ("interrupted",)]
