"""How soon the user hears of trouble, and how a flood of output fares.

python -m benchmarks.reactions
"""

import os
import signal
import time
from collections.abc import Callable
from typing import Any

from benchmarks.bench import Bench
from tests.support.slowlink import SlowLink

SLEEP = "import os, time\nprint(os.getpid())\ntime.sleep(600)"
DEAF = f"import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n{SLEEP}"
FLOOD = "for i in range(200_000): print(i, flush=True)"


def report(what: str, act: Callable[[], Any]) -> None:
    began = time.perf_counter()
    act()
    print(f"  {what:38} {time.perf_counter() - began:6.2f} s")


def measure(bench: Bench, kernel: str) -> None:
    link = bench.own(SlowLink(bench.server.port))
    notebook = bench.notebook(kernel, link.url)

    def until(cause: Callable[[], Any], notice: str = "") -> Callable[[], Any]:
        def act() -> None:
            cause()
            notebook.wait_until(lambda: notice in cell.notices if notice else cell.is_idle)

        return act

    cell = notebook.start_remote(SLEEP, "\n")
    report("a frozen link is reported", until(link.freeze, "is down"))
    until(link.mend, "is back")()
    report("an interrupt ends the cell", until(notebook.interrupt))
    cell = notebook.start_remote(DEAF, "\n")
    report("an ignored interrupt is reported", until(notebook.interrupt, "Interrupt again"))
    report(
        ("a killed worker fails the cell"), until(lambda: os.kill(int(cell.stdout), signal.SIGKILL))
    )
    notebook.remote("pass")
    report("200,000 flushed lines", lambda: notebook.remote(FLOOD))
    if notebook.magic:
        report("the same in the stock kernel", lambda: notebook.run(FLOOD))


if __name__ == "__main__":
    with Bench() as bench:
        for kernel in ("python3", "kcoral"):
            print(kernel)
            measure(bench, kernel)
