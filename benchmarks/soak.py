"""Eight notebooks run 1,000 cells in all, through random cuts, interrupts and worker kills.

python -m benchmarks.soak [SEED]

Each cell adds one to a counter and to an array, and writes its number to a file. The run fails on
a wrong answer, a hang, a cell that ran twice, a process left over, or a server that grows.
"""

import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from benchmarks.bench import Bench
from tests.support.server import eventually, is_gone
from tests.support.slowlink import SlowLink

NOTEBOOKS, CELLS = 8, 125
SET_UP = "import os, time, numpy as np\ncount, data = [{0}], np.full(400_000, {0})"
CELL = """\
with open({log!r}, "a") as log: print({number}, file=log)
count[0] += 1; data += 1
print(os.getpid())
time.sleep({pause})
for line in range(50): print(line)
"""
FAULTS = {"none": 80, "cut": 8, "freeze": 4, "interrupt": 5, "kill": 3}


class User:
    def __init__(self, bench: Bench, index: int, seed: int) -> None:
        self.link = bench.own(SlowLink(bench.server.port))
        self.notebook = bench.notebook("kcoral" if index % 2 else "python3", self.link.url)
        self.log = bench.folder / f"log{index}"
        self.rng = random.Random(f"{seed} {index}")
        self.faults: Counter[str] = Counter()
        self.expected = 0
        self.notebook.run(SET_UP.format(0))

    def work(self, numbers: range) -> None:
        for number in numbers:
            (fault,) = self.rng.choices(list(FAULTS), list(FAULTS.values()))
            self.faults[fault] += 1
            self.one_cell(number, fault)
            look = self.rng.choice([self.notebook.run, self.notebook.remote])
            found = look("print(count[0], data.min(), data.max())").stdout.split()
            assert found == [str(self.expected)] * 3, (number, fault, found, self.expected)
        assert self.log.read_text().split() == list(map(str, range(numbers.stop)))

    def one_cell(self, number: int, fault: str) -> None:
        notebook, waits = self.notebook, fault in ("interrupt", "kill")
        code = CELL.format(log=str(self.log), number=number, pause=600 if waits else 0)
        cell = notebook.start_remote(code, "\n") if waits else notebook.start(notebook.magic + code)
        if fault == "interrupt":
            notebook.interrupt()
        elif fault == "kill":
            os.kill(int(cell.stdout), signal.SIGKILL)
        elif fault != "none":
            time.sleep(self.rng.uniform(0, 0.03))
            getattr(self.link, fault)()
            time.sleep(self.rng.uniform(0, 1))
            self.link.mend()
        notebook.finish(cell)
        assert cell.error == {"interrupt": "KeyboardInterrupt", "kill": "WorkerDied"}.get(
            fault, ""
        ), cell
        assert cell.stdout.split()[1:] == ([] if waits else list(map(str, range(50)))), cell
        self.expected += 1
        if fault == "kill":
            notebook.run(SET_UP.format(self.expected))


def footprint(pid: int) -> tuple[float, int]:
    process = psutil.Process(pid)
    return process.memory_info().rss / 2**20, process.num_fds()


def main(seed: int) -> None:
    began, marks = time.monotonic(), []
    with (
        Bench("--sandbox", "none", "--spare-workers", "0") as bench,
        ThreadPoolExecutor(NOTEBOOKS) as pool,
    ):
        users = [User(bench, index, seed) for index in range(NOTEBOOKS)]
        for start in range(0, CELLS, CELLS // 5):
            jobs: list[Any] = [pool.submit(u.work, range(start, start + CELLS // 5)) for u in users]
            for job in jobs:
                job.result()
            marks.append(footprint(bench.server.process.pid))
            print(
                f"{(start + CELLS // 5) * NOTEBOOKS:5} cells: server at {marks[-1][0]:.0f} MiB, "
                f"{marks[-1][1]} descriptors"
            )
        family = psutil.Process().children(recursive=True)
    eventually(lambda: all(is_gone(process.pid) for process in family))
    assert marks[-1][0] < marks[0][0] + 30 and marks[-1][1] <= marks[0][1] + 4, marks
    faults = sum((user.faults for user in users), Counter[str]())
    print(f"Passed in {time.monotonic() - began:.0f} s, with {dict(faults)}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
