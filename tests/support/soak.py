"""Notebooks that run cells through random faults, and check every answer.

Each cell adds one to a counter and to an array, rebinds a value that only the worker has, appends
to a file of the project, and logs its number. A run fails on a wrong answer, a hang, a cell that
ran twice, or a loss that was not reported.
"""

import os
import random
import re
import signal
import time
from collections import Counter

from tests.support.server import eventually, limit_files

SET_UP = (
    "import os, time, numpy as np\ncount, data, held = [{0}], np.full(400_000, {0}), None\n"
    "_ = open('cells.txt', 'a').close()"
)
CELL = """\
with open({log!r}, "a") as log: print({number}, file=log)
with open("cells.txt", "a") as log: print({number}, file=log)
count[0] += 1; data += 1; held = np.full(300_000, {number}); del log
print(os.getpid())
time.sleep({pause})
for line in range(50): print(line)
"""
LOOK = "print(count[0], data.min(), data.max(), len(open('cells.txt').readlines()))"
DURING = {"none": 820, "cut": 60, "freeze": 30, "interrupt": 70, "kill": 20}
AFTER = {
    "nothing": 880, "save": 50, "interrupt_sync": 40, "save_on_a_full_disk": 15, "restore": 10,
    "end_on_a_full_disk": 5,
}  # fmt: skip
"""The faults in a cell and between cells, with how often each is chosen."""


class User:
    """One notebook behind a link of its own. `end` has the server save and end a named session."""

    def __init__(self, notebook, link, log, seed, end):
        self.notebook, self.link, self.log, self.end = notebook, link, log, end
        self.rng = random.Random(seed)
        self.faults = Counter()
        self.cells = self.pid = 0
        self.saved = None
        """The cell whose `held` the last save has."""
        notebook.run(f"%kcoral_connect --name {log.name}")
        notebook.run(SET_UP.format(0))

    def work(self, cells):
        for _ in range(cells):
            self.step(*(self.rng.choices(list(t), list(t.values()))[0] for t in (DURING, AFTER)))

    def step(self, during, after):
        self.faults.update([during, after])
        self.run_cell(during)
        if during != "kill":
            getattr(self, after)()
        found = self.rng.choice([self.notebook.run, self.notebook.remote])(LOOK).stdout.split()
        assert found == [str(self.cells)] * 4, (during, after, found, self.cells)
        assert self.log.read_text().split() == list(map(str, range(self.cells)))

    def run_cell(self, fault):
        notebook, waits = self.notebook, fault in ("interrupt", "kill")
        code = CELL.format(log=str(self.log), number=self.cells, pause=600 if waits else 0)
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
        if "cannot be rejoined" in notebook.finish(cell).traceback and fault in ("cut", "freeze"):
            cell = notebook.attempt(notebook.magic + code)  # It was refused, and has not run.
        errors = {"interrupt": "KeyboardInterrupt", "kill": "WorkerDied"}
        assert cell.error == errors.get(fault, ""), cell
        assert cell.stdout.split()[1:] == ([] if waits else list(map(str, range(50)))), cell
        self.pid = int(cell.stdout.split()[0])
        self.cells += 1
        if fault == "kill":
            self.recover(cell.traceback)

    def recover(self, report):
        offer = re.search(r"`(%kcoral_connect --attach \w+)`", report)
        assert bool(offer) == (self.saved is not None), report
        if offer:
            self.notebook.run(offer[1])
        if offer and re.search(r"Lost with it, unless saved: .*`held`", report):
            assert int(self.notebook.remote("print(held[0])").stdout) == self.saved
        self.notebook.run(SET_UP.format(self.cells))

    def was_saved(self):
        self.saved = self.cells - 1

    # Between cells

    def nothing(self):
        pass

    def save(self):
        self.notebook.run("%kcoral_save")
        self.was_saved()

    def restore(self):
        self.end(self.log.name)
        self.was_saved()
        assert int(self.notebook.remote("print(held[0])").stdout) == self.cells - 1

    def save_on_a_full_disk(self):
        limit_files(self.pid, 1 << 20)
        assert "was not saved" in self.notebook.fails("%kcoral_save", "KCoralError").traceback
        limit_files(self.pid)

    def end_on_a_full_disk(self):
        self.save()
        limit_files(self.pid, 1 << 20)
        self.end(self.log.name)
        said = self.notebook.remote("pass").notices
        assert "held did not fit" in said, said
        self.notebook.run(re.search(r"`(%kcoral_connect --attach \w+)`", said)[1])
        assert int(self.notebook.remote("print(held[0])").stdout) == self.cells - 1

    def interrupt_sync(self):
        """Press Stop while a file, and with the magics a value, is on its way up."""
        notebook, noise = self.notebook, self.rng.randbytes(3 << 20)
        (notebook.folder / "noise.bin").write_bytes(noise)
        if notebook.magic:
            notebook.run("noise = open('noise.bin', 'rb').read()[::-1]")
        code = "print(open('noise.bin', 'rb').read()[-9:].hex())"
        code += "\nassert noise[::-1] == open('noise.bin', 'rb').read()" * bool(notebook.magic)
        sent = self.link.up + self.rng.randrange(1 << 16, 2 << 20)
        cell = notebook.start(notebook.magic + code)
        eventually(lambda: self.link.up > sent)
        notebook.interrupt()
        assert notebook.finish(cell).error in ("", "KeyboardInterrupt"), cell
        assert notebook.remote(code).stdout.strip() == noise[-9:].hex()
