"""Scenarios whose right answers are whatever a stock kernel gives.

In a `.cells` file, `## title` opens a scenario, and `#> local` or `#> remote` opens a cell.
A cell that is meant to fail says `raises` after that word.
"""

import re
from pathlib import Path

import pytest


def read(*names):
    found = []
    for name in names:
        text = (Path(__file__).parents[1] / "scenarios" / f"{name}.cells").read_text()
        for block in re.split(r"^## ", text, flags=re.M)[1:]:
            title, *cells = re.split(r"^#> ", block, flags=re.M)
            steps = [cell.split("\n", 1) for cell in cells]
            found.append(
                pytest.param([(head, code.strip()) for head, code in steps], id=title.strip())
            )
    return found


def visible(cell):
    """What must match, less addresses and the names of autograd nodes."""
    shown = ["<image>" if "image/png" in data else data.get("text/plain") for data in cell.shown]
    text = re.sub(r"0x[0-9a-f]{6,}", "0x", "\n".join([cell.stdout, *map(str, shown)]))
    return cell.status, cell.error, re.sub(r"grad_fn=<\w+>", "grad_fn", text)


def compare(steps, stock, moved):
    for head, code in steps:
        right = stock.start(code)
        cell = moved.attempt(moved.magic * head.startswith("remote") + code)
        assert (stock.finish(right).status == "error") == ("raises" in head), right.traceback
        assert visible(cell) == visible(right), f"{code}\n{cell.traceback}\n{cell.stderr}"
