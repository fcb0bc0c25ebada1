import numpy as np
import pytest
import torch

from kcoral_jupyter.display import cards, notices, status
from kcoral_jupyter.display.summary import summarise
from kcoral_jupyter.wire.environment import Environment
from kcoral_jupyter.wire.packets import Gauge, Load, Welcome

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("make", [np.asarray, torch.tensor, lambda a: torch.tensor(a).bfloat16()])
def test_the_figures_leave_out_what_is_not_finite(make):
    values = np.tile([1.0, 3.0, np.nan, np.inf, -np.inf], (1_000_000, 1))
    found = summarise(make(values).T)
    assert (found.low, found.high, found.mean, found.nans, found.infs) == (1, 3, 2, 1e6, 2e6)


@pytest.mark.parametrize(
    ("value", "shows"),
    [
        (np.arange(200), "histogram"),
        (np.full((20, 20), np.nan), "none"),
        (np.eye(20, dtype=bool), "heat map"),
        (np.array([[-1e308, 1e308]] * 99), "1e+308"),
        (np.zeros((16, 16, 3), np.uint8), "image"),
        (torch.rand(2, 3, 16, 16, requires_grad=True), "image [0]"),
        (torch.ones(2, 5, 9, 9).to(torch.float8_e4m3fn), "heat map [0, 0]"),
    ],
)
def test_what_a_card_shows(value, shows):
    assert shows in cards.card(value, "")


@pytest.mark.parametrize(
    "value", [np.ones(100), np.array(["a"] * 200), torch.eye(20).to_sparse(), np.ma.ones(200)]
)
def test_what_stays_plain(value):
    assert cards.card(value, "") is None


def test_users_text_stays_text():
    evil = "<img src=x>"
    load = Load([Gauge(f"GPU 0: {evil}", 1, 2, 3)], 0)
    facts = status.Facts(
        evil, Welcome("1", evil, evil), Environment(evil, {"torch": evil}), load, 0
    )
    for html in (
        status.banner(facts, [[evil] * 4]).html,
        notices.warning(f"`{evil}` {evil}").html,
        cards.card(np.arange(200), evil),
    ):
        assert evil not in html and "&lt;img src=x&gt;" in html
