"""Random programs give the answers of plain Python, wherever each cell runs."""

import random

import pytest

from kcoral_jupyter.namespace.budgets import Budgets
from tests.support.pair import ZEROS, Pair, execute
from tests.support.random_programs import aliasing_program, program

BUDGETS = {
    "the defaults": {},
    "all zero": {"budget": 0, "budgets": ZEROS},
    "a few objects": {"budget": 300, "budgets": Budgets(check=10_000, walk=3, fetch=0)},
}
SEEDS = [
    range(5),
    pytest.param(range(5, 55), marks=pytest.mark.system),
    pytest.param(range(55, 155), marks=pytest.mark.long),
]


@pytest.mark.parametrize("budgets", BUDGETS)
@pytest.mark.parametrize("seeds", SEEDS, ids=str)
@pytest.mark.parametrize("saves", [0, 0.2], ids=["one worker", "saved and restored"])
@pytest.mark.parametrize("generate", [program, aliasing_program])
def test_same_answers(seeds, budgets, saves, generate):
    for seed in seeds:
        rng = random.Random(seed)
        pair, plain, history = Pair(**BUDGETS[budgets]), {"__name__": "__main__"}, []
        for cell in generate(rng):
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
