import asyncio

import zmq

from kcoral_server import tasks


def test_a_fault_is_logged_and_ends_nothing_else(caplog, monkeypatch):
    monkeypatch.setattr(zmq.Context, "instance", zmq.Context)  # The entry point destroys this.
    calls = []

    def fails_after_its_first_call():
        calls.append(None)
        if len(calls) == 2:
            raise ValueError("in a repeated action")

    async def fails():
        raise KeyError("in a task")

    @tasks.entry_point
    async def main():
        tasks.later(0, lambda: 1 / 0)
        tasks.spawn(fails())
        tasks.repeat(0.001, fails_after_its_first_call)
        while len(calls) < 3:
            await asyncio.sleep(0.001)

    main()
    logged = {record.exc_info[0] for record in caplog.records if record.name == "kcoral_server"}
    assert logged == {ValueError, KeyError, ZeroDivisionError}
