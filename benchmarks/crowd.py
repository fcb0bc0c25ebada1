"""Many clients on six slots: the order of service, and what a cell costs the server."""

import json
import os
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil
from msgspec.structs import replace

from benchmarks.bench import Bench
from kcoral_jupyter.client.frontend import Terminal
from kcoral_jupyter.client.worker_client import WorkerClient
from kcoral_jupyter.files.project import LocalProject
from kcoral_jupyter.hosts.launchers import schemes, url
from kcoral_jupyter.link.admin import Resources
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.link.packets import Hello
from kcoral_jupyter.link.rpc import RunCell
from kcoral_jupyter.notebook import cell, lifecycle
from kcoral_jupyter.notebook.session import Session
from kcoral_jupyter.notebook.target import Destination, Target
from kcoral_jupyter.notebook.variable_sync import VariableSync

SLOTS, CELLS = 6, 200


class Headless(Terminal):
    """A front end with no screen, since fifty kernels would drown the server's own cost."""

    def show(self, *args: object, **options: object) -> None:
        pass

    forward = worker_lost = notify = show


def serve(clients: int) -> float:
    """The server's seconds of CPU for each cell, with its share of queueing and starting."""
    with Bench("--device", "cpu", "--num-workers", str(SLOTS), "--spare-workers", "0") as bench:
        os.environ["KCORAL_TOKEN"] = bench.token
        server, rng = bench.server, random.Random(clients)

        def join(name: str, priority: int) -> Session:
            hello = Hello(is_proxy_kernel=True, name=name, terms=Resources(priority=priority))
            launcher = schemes.launcher_for(url.parse(server.url), Headless())
            project = LocalProject(server.home / "none", server.home / "none")
            project.root.mkdir(exist_ok=True)
            session = Session(Headless(), VariableSync(), print, Destination())
            hello = replace(hello, project=project.for_server())
            client = WorkerClient(launcher, hello, session.frontend, session.serve)
            with session.switching_to(client, Target(launcher.address, hello, project), False):
                return session  # It is queued, and its first cell waits for a worker.

        def work(remote: Session) -> None:
            for count in range(1, CELLS + 1):
                request = Message.new("execute_request", {"code": "pass"})
                assert cell.run_steps(remote, request, RunCell(count=count))["status"] == "ok"
            lifecycle.close(remote, "release")

        blockers = [server.ask("request").stdout.strip() for _ in range(SLOTS)]
        priorities = {f"client{n}": rng.choice([1, 101, 300]) for n in range(clients)}
        process = psutil.Process(server.process.pid)
        before = sum(process.cpu_times()[:2])
        with ThreadPoolExecutor(clients) as pool:
            done = pool.map(work, [join(*each) for each in priorities.items()])
            for blocker in blockers:
                server.ask("release", blocker)
            list(done)
        spent = sum(process.cpu_times()[:2]) - before
        events = map(json.loads, (server.home / "logs/server.jsonl").read_text().splitlines())
        served = [e["name"] for e in events if e["event"] == "session opened" and e["name"]]
    assert served == sorted(priorities, key=lambda name: -priorities[name]), served
    return spent / clients / CELLS


def crowd(bench: Bench) -> Iterator[tuple[str, str]]:
    for clients in (5, 50):
        cost = f"all served in order; {serve(clients) * 1000:.2f} ms of the server's CPU a cell"
        yield f"{clients} clients on {SLOTS} slots", cost
