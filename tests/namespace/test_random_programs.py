"""Random programs give the answers of plain Python, wherever each cell runs."""

import random

import pytest

from kcoral_jupyter.namespace.replica import BUDGET
from tests.support.pair import Pair, execute

PRELUDE = """
import numpy as np, torch
class Box:
    tally = 0
    def __init__(self, item):
        self.item = item
def closure(start):
    def step(value=None):
        nonlocal start
        if value is not None:
            start = value
        return start
    return step
def child(x, k):
    if isinstance(x, (list, tuple)) and x:
        return x[k % len(x)]
    if isinstance(x, dict) and x:
        return list(x.values())[k % len(x)]
    if isinstance(x, (np.ndarray, torch.Tensor)) and len(x) > 1:
        return [x[1:], x[::2], x[:-1], x[:]][k % 4]
    return x() if callable(x) else getattr(x, "item", x) if isinstance(x, Box) else x
def convert(x):
    if isinstance(x, np.ndarray):
        return torch.from_numpy(x)
    return x.numpy() if isinstance(x, torch.Tensor) else vars(x) if isinstance(x, Box) else (x,)
def mutate(x, value, k):
    if isinstance(x, list):
        x.pop() if k % 3 == 0 and x else x.append(value)
    elif isinstance(x, dict):
        x["item" if k % 2 else f"k{k % 3}"] = value
    elif isinstance(x, set):
        x ^= {k % 5}
    elif isinstance(x, (np.ndarray, torch.Tensor)):
        x[k % len(x)] += k
    elif isinstance(x, Box):
        x.item = value
        Box.tally += 1
    elif callable(x):
        x(value)
def show(x, seen):
    if isinstance(x, (int, str)):
        return x
    if isinstance(x, tuple):
        return ("tuple", [show(each, seen) for each in x])
    if id(x) in seen:
        return ("again", seen[id(x)][0])
    seen[id(x)] = len(seen), x
    if isinstance(x, (np.ndarray, torch.Tensor)):
        return (type(x).__name__, x.tolist())
    if isinstance(x, set):
        return sorted(x)
    if isinstance(x, list):
        return [show(each, seen) for each in x]
    if isinstance(x, dict):
        return {key: show(each, seen) for key, each in x.items()}
    return ("box", x.tally, show(vars(x), seen)) if isinstance(x, Box) else show(x(), seen)
"""
BUILD = [
    "[{k}]", "[[{k}], [{k}]]", "{{'a': [{k}]}}", "{{{k}}}", "Box([{k}])", "closure([{k}])",
    "np.arange(6.0) + {k}", "torch.arange(6.0) + {k}", "{k}", "([{k}],)",
]  # fmt: skip
DERIVE = ["{a}", "[{a}, {b}]", "{{'x': {a}}}", "Box({a})", "closure({a})", "convert({a})"]
DERIVE += ["child({a}, {k})"] * 4


def statement(rng, bound):
    a, b = (rng.choice(sorted(bound)) if bound else "" for _ in range(2))
    fields, roll = {"a": a, "b": b, "k": rng.randrange(1, 100)}, rng.random()
    if not bound or roll < 0.45:
        name = rng.choice("abcdefg")
        source = rng.choice(BUILD if not bound or roll < 0.15 else DERIVE)
        bound.add(name)
        return f"{name} = {source.format(**fields)}"
    if roll < 0.52:
        bound.remove(a)
        return f"del {a}"
    if roll < 0.82:
        target = rng.choice(["{a}", "child({a}, {k})"])
        return f"mutate({target}, {rng.choice(['{k}', '[{k}]', '{b}'])}, {{k}})".format(**fields)
    return f"print(show([{a}, {b}], {{}}))"


def program(rng):
    bound = set()
    cells = ["\n".join(statement(rng, bound) for _ in range(rng.randint(1, 3))) for _ in range(25)]
    return [PRELUDE, *cells, *[f"print(show([{', '.join(sorted(bound))}], {{}}))"] * 2]


@pytest.mark.parametrize("budget", [BUDGET, 0], ids=["sent at once", "left stale"])
@pytest.mark.parametrize(
    "seeds", [range(start, start + 50) for start in range(0, 300, 50)], ids=str
)
@pytest.mark.parametrize("saves", [0, 0.2], ids=["one worker", "saved and restored"])
def test_same_answers(seeds, budget, saves):
    for seed in seeds:
        rng = random.Random(seed)
        pair, plain, history = Pair(budget), {"__name__": "__main__"}, []
        for cell in program(rng):
            run = rng.choice([pair.local, pair.remote])
            history.append(f"# {run.__name__}\n{cell if history else 'PRELUDE'}")
            try:
                if rng.random() < saves:
                    history[-1] = f"# saved\n{history[-1]}"
                    pair.save_and_restore()
                options = {"is_cut_off": rng.random() < saves} if run == pair.remote else {}
                history[-1] += f"  # {options}"
                assert run(cell, **options) == execute(cell, plain)
            except Exception as error:
                raise AssertionError("\n".join([f"seed {seed}", *history])) from error
