"""A pytest plugin that splits the tests into tiers, by what they need and how long they take."""

import os
import shutil
from collections import Counter

import pytest

from tests.support.paths import ROOT

_SYSTEM_FIXTURES = {"start_stand_in_server"}
_MARKED_TIERS = "long", "system"


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["python", *_MARKED_TIERS], help="run one tier, and not all")


def _tier(item):
    return next(filter(item.get_closest_marker, _MARKED_TIERS), "python")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        uses_fixture = _SYSTEM_FIXTURES.intersection(item.fixturenames)
        if uses_fixture or item.path.is_relative_to(ROOT / "tests/system"):
            item.add_marker("system")
    if (tier := config.getoption("tier")) in _MARKED_TIERS:
        items[:] = [item for item in items if _tier(item) == tier]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not shutil.which("nvidia-smi"):
        pytest.skip("needs an NVIDIA card")
    if item.get_closest_marker("huge") and not os.environ.get("KCORAL_TEST_HUGE"):
        pytest.skip("set KCORAL_TEST_HUGE=1")
    if item.config.getoption("tier") not in (None, tier := _tier(item)):
        pytest.skip(f"run by `make test-{tier}`")


def pytest_terminal_summary(terminalreporter):
    """Say how many tests were skipped for each reason. `-rs` lists them."""
    skipped = terminalreporter.stats.get("skipped", ())
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:6} skipped: {reason}")


def seeds(python, system, long):
    """Seeds from 0 as a test's parameters, given how many each tier runs."""
    marks = [()] * python + [pytest.mark.system] * system + [pytest.mark.long] * long
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)]
