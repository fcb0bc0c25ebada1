"""What keeping one namespace costs, through a real kernel and a server on loopback.

python -m benchmarks.namespace
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.bench import Bench

DICTS = "rows = [{{'id': i, 'name': str(i), 'score': i / 7}} for i in range({})]"
PLAIN = "import pickle; pickle.loads(pickle.dumps(rows, 5));"


def seconds(run: Callable[[str], Any], code: str) -> float:
    began = time.perf_counter()
    run(code)
    return time.perf_counter() - began


def first_send(notebook: Any, make: str, name: str, repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        notebook.run(make)
        notebook.remote("pass")
        times.append(seconds(notebook.remote, f"len({name});"))
    return statistics.median(times)


def main() -> None:
    with Bench() as bench:
        empty, laden = bench.notebook(), bench.notebook()
        for notebook in (empty, laden):
            notebook.run("import numpy as np\n%kcoral np;")
        laden.run(f"shared = np.ones(1 << 25)\n{DICTS.format(200_000)}")
        laden.remote("len(shared), len(rows)\nthere = shared * 2")
        print("A cell that cannot reach 512 MiB of arrays and 200,000 dicts, median of 300:")
        for where in ("run", "remote"):
            pairs = [
                [seconds(getattr(n, where), "n = 1") for n in (empty, laden)] for _ in range(300)
            ]
            without, within = (
                statistics.median(column) * 1000 for column in zip(*pairs, strict=True)
            )
            print(
                f"  {'local' if where == 'run' else where:6} {without:.2f} ms without them, "
                f"{within:.2f} ms with"
            )
        laden.close()

        print("A first send, median of 5:")
        for count in (20_000, 200_000, 2_000_000):
            took = first_send(empty, DICTS.format(count), "rows")
            plain = statistics.median(seconds(empty.run, PLAIN) for _ in range(5))
            print(
                f"  {count:9,} dicts {took * 1000:7.0f} ms, {took / plain:.1f} times a pickle "
                "round trip"
            )
        empty.run("del rows")
        for count in (2_000, 20_000):
            took = first_send(empty, f"{DICTS.format(count)}; again = rows[:]", "rows")
            print(f"  {count:9,} dicts {took * 1000:7.0f} ms, when each is in two lists")


if __name__ == "__main__":
    main()
