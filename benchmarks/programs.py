"""How long an empty program takes, from the call of `execute` until it returns.

python -m benchmarks.programs
"""

import os
import statistics
import sys
import time

import psutil

from benchmarks.bench import Bench, seconds
from kcoral_jupyter import Client, Program

RUNS = 10


def await_spare(bench: Bench) -> None:
    """A worker that was started ahead is ready when the server's processes have gone quiet."""
    used = None
    while True:
        time.sleep(1)
        processes = map(psutil.Process, bench.server.descendants())
        used, before = sum(sum(each.cpu_times()[:2]) for each in processes), used
        if before and abs(used - before) < 0.05:
            return


def report(what: str, times: list[float]) -> None:
    median, least, most = statistics.median(times), min(times), max(times)
    print(f"  {what:28} median {median:.3f} s, from {least:.3f} to {most:.3f}", flush=True)


def measure(bench: Bench, client: Client) -> None:
    def execute() -> None:
        assert client.execute(Program()).completed

    report("a user's first", [seconds(execute)])
    ahead = []
    for _ in range(RUNS):
        await_spare(bench)
        ahead.append(seconds(execute))
    report("with a worker started ahead", ahead)
    report("back to back", [seconds(execute) for _ in range(RUNS)])


if __name__ == "__main__":
    with Bench(*sys.argv[1:]) as bench, Client(bench.server.url) as client:
        os.environ["KCORAL_TOKEN"] = bench.token
        measure(bench, client)
