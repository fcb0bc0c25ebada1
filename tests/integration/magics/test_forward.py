"""`%kcoral_forward`."""

import random
import select
import socket

from kcoral_jupyter.ports.tunnel import MAX_STREAMS
from tests.support.ports import ECHO, echoed, forward
from tests.support.server import closed_port, eventually


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_a_port_is_carried_until_the_session_ends(sandboxed_server, open_notebook, kernel):
    notebook = open_notebook(sandboxed_server, kernel)
    there = int(notebook.remote(ECHO).result)
    here = forward(notebook, f"%kcoral_forward {there}")
    assert here == forward(notebook, f"%kcoral_forward {there}") != there
    data = random.Random(0).randbytes(20 << 20)
    assert echoed(here, data) == data + b"bye"
    cell = notebook.start_remote("import time\nprint('begun')\ntime.sleep(600)", "begun")
    assert echoed(here, b"during a cell ") == b"during a cell bye"
    notebook.interrupt()
    assert notebook.finish(cell).stdout == "begun\n"
    notebook.run("%kcoral_disconnect --discard")
    eventually(lambda: is_closed(here))


def test_a_port_that_is_taken_or_closed(notebook):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = f"%kcoral_forward 80 --local {taken.getsockname()[1]}"
        assert "already in use" in notebook.fails(line, "UsageError").traceback
    assert "not a port" in notebook.fails("%kcoral_forward 70000", "UsageError").traceback
    here = closed_port()
    assert forward(notebook, f"%kcoral_forward {closed_port()} --local {here}") == here
    with socket.create_connection(("127.0.0.1", here), timeout=60) as connection:
        assert connection.recv(1) == b""


def test_a_port_that_nothing_serves_does_not_lead_to_itself(server, open_notebook, kernel):
    notebook = open_notebook(server, kernel)
    there = closed_port()
    line = f"%kcoral_forward {there}"
    said = f"nothing listens on the worker's port {there}"
    assert said in notebook.run(line).notices
    here = forward(notebook, line)
    assert here != there
    assert echoed(here, b"") == echoed(here, b"") == b""
    assert [notebook.remote("1").notices.count(said) for _ in range(2)] == [1, 0]
    notebook.remote(ECHO.replace(", 0)", f", {there})"))
    assert echoed(here, b"good") == b"goodbye"
    assert said not in notebook.run(line).notices


def test_no_chain_of_ports_is_a_loop(notebook):
    first, second = closed_port(), closed_port()
    notebook.run(f"%kcoral_forward {first} --local {second}")
    for there in (first, second):
        refused = notebook.fails(f"%kcoral_forward {there} --local {first}", "UsageError")
        assert "the worker is on this machine" in refused.traceback


def test_the_streams_are_limited(notebook, cleanup):
    here = forward(notebook, f"%kcoral_forward {notebook.remote(ECHO).result}")

    def connect():
        return cleanup(socket.create_connection(("127.0.0.1", here), timeout=60))

    for _ in range(MAX_STREAMS):
        last = connect()
        last.sendall(b"x")
        assert last.recv(1) == b"x"
    assert connect().recv(1) == b""
    assert f"carries {MAX_STREAMS} at a time" in notebook.remote("1").notices
    last.close()
    eventually(lambda: echoed(here, b"") == b"bye")


def test_a_server_for_one_client_is_not_connected_to(notebook):
    with socket.create_server(("127.0.0.1", 0)) as debugger:
        assert "nothing" not in notebook.run(f"%kcoral_forward {debugger.getsockname()[1]}").notices
        assert not select.select([debugger], [], [], 0)[0]
