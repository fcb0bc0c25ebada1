import base64
import io
import re
from fractions import Fraction

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from kcoral_jupyter.display import cards, notices, pictures, status
from kcoral_jupyter.display.summary import summarise
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.packets import Gauge, Usage, Welcome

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


def panels(value):
    """The pieces of text in each of a card's panels, by caption."""
    html = cards.card(value, "").partition("<details>")[0]
    texts = [re.findall(r">([^<]+)<", part) for part in html.split('<div style="flex:none"')[1:]]
    return {caption.strip(): rest for caption, *rest in texts}


def bars(value):
    html = pictures.histogram(summarise(value).sample).html
    return [int(height) for height in re.findall(r"%;height:(\d+)px", html)]


def pixels(value):
    data = re.search(r'base64,([^"]+)', cards.card(value, ""))[1]
    return (imread(io.BytesIO(base64.b64decode(data))) * 255).round().astype(int)


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("dtype", "low"),
    [
        ("int64", 2**62),
        ("int64", -(2**63)),
        ("int64", 2**63 - 200),
        ("uint64", 2**64 - 200),
        ("uint64", 2**63 - 100),
        ("uint32", 2**32 - 200),
        ("int32", 2**31 - 200),
        ("int8", -100),
    ],
)
def test_integers_are_exact(make, dtype, low):
    value = make(np.array(range(low, low + 200), dtype).reshape(10, 20))
    found = summarise(value)
    assert (found.low, found.high, found.mean) == (low, low + 199, low + Fraction(199, 2))
    shown = panels(value)
    assert shown["statistics"][:4] == ["min", str(low), "max", str(low + 199)]
    assert Fraction(shown["statistics"][5]) == found.mean
    assert shown["corner"][0] == str(low)
    assert shown["histogram"] == [str(low), str(low + 199)]
    assert bars(value) == [96] * 24
    assert len(np.unique(pixels(value).reshape(200, -1), axis=0)) > 150


@pytest.mark.parametrize(
    ("value", "heights"),
    [
        (np.repeat([0, 1, 3], [100, 50, 25]) + 2**60, [96, 48, 0, 24]),
        (np.repeat([-(2**63), 0, 2**63 - 1], [100, 50, 25]), [96, *[0] * 11, 48, *[0] * 10, 24]),
        (np.repeat(np.array([0, 1, 2**64 - 1], ">u8"), 50), [96, *[0] * 22, 48]),
        (np.arange(300) % 30, [96] * 24),
        (np.arange(200) * 10**9 + 17 * 10**17, [96] * 24),
        (np.arange(200) % 4 > 0, [32, 96]),
        (np.arange(200) % 10 * 2 + 1e16, [96] * 10),
        (np.arange(200) % 5 * 5e-324, [96] * 5),
        (np.arange(200) % 5 * np.finfo(np.longdouble).eps + 1, [96] * 5),
        ((torch.arange(300) % 30 * 2 + 256).bfloat16(), [96] * 24),
        (np.repeat([-1e308, 1e308], [100, 50]), [96, 48]),
        (np.repeat([0, 5e-324, 1e308], 50), [96, *[0] * 22, 48]),
        (np.repeat([0, 0.3, 1, np.nan], [100, 50, 25, 9]), [96, *[0] * 6, 48, *[0] * 15, 24]),
    ],
)
def test_the_heights_of_the_bars(value, heights):
    assert bars(value) == heights


@pytest.mark.parametrize(
    ("value", "low", "high", "mean"),
    [
        (np.linspace(-1 / 3, 2 / 3, 200), "-0.3333", "0.6667", "0.1667"),
        (np.linspace(0, 0.002, 201) + 1e9, "1000000000", "1000000000.002", "1000000000.001"),
        (torch.arange(201.0) + 16e6, "16000000", "16000200", "16000100"),
        (np.linspace(1e308, 1.5e308, 201), "1e+308", "1.5e+308", "1.25e+308"),
        (
            np.arange(5_000_000) + 10**18,
            f"{10**18}",
            f"{10**18 + 4999999}",
            "1000000000002499999.5",
        ),
        (np.zeros(200), "0", "0", "0"),
    ],
)
def test_the_figures_have_the_digits_that_their_range_needs(value, low, high, mean):
    assert panels(value)["statistics"][:6] == ["min", low, "max", high, "mean", mean]


@pytest.mark.parametrize(
    ("value", "caption", "labels"),
    [
        (np.linspace(2, 5, 200).reshape(10, 20), "heat map", ["2", "5"]),
        (np.linspace(-2, 5, 200).reshape(10, 20), "heat map", ["-5", "5"]),
        (np.linspace(-2, 5, 200).reshape(10, 20), "histogram", ["-2", "5"]),
        (np.arange(400).reshape(2, 10, 20), "heat map [0]", ["0", "199"]),
        (np.full((20, 20), np.nan), "heat map", []),
        (np.full((16, 16, 3), 100, np.uint8), "image", ["0", "255"]),
        (np.full((16, 16, 3), 0.5), "image", ["0", "1"]),
        (np.arange(200_000), "histogram of a sample", ["0", "199998"]),
    ],
)
def test_a_picture_is_labelled_with_the_range_that_it_draws(value, caption, labels):
    assert panels(value)[caption] == labels


def test_a_signed_heat_map_has_its_middle_colour_at_zero():
    drawn = pixels(np.tile([-4, 0, 4, np.nan], (30, 1)))[0, :, :3]
    assert drawn.tolist() == [[30, 100, 190], [242, 242, 242], [215, 75, 45], [255, 0, 255]]


def test_long_numbers_leave_room_for_fewer_columns_in_the_corner():
    assert panels(np.arange(200))["corner"] == ["0", "1", "2", "3", "…"]
    assert panels(np.arange(200) + 2**62)["corner"] == [str(2**62), str(2**62 + 1), "…"]
    assert panels(np.array([np.nan, -np.inf] * 99))["corner"][:2] == ["nan", "-inf"]


def test_users_text_stays_text():
    evil = "<img src=x>"
    load = Usage([Gauge(f"GPU 0: {evil}", 1, 2, 3)], 0)
    facts = status.Facts(
        evil, Welcome("1", evil, evil), Environment(evil, {"torch": evil}), load, 0, evil
    )
    for html in (
        status.banner(facts, [[evil] * 4]).html,
        notices.warning(f"`{evil}` {evil}").html,
        cards.card(np.arange(200), evil),
    ):
        assert evil not in html and "&lt;img src=x&gt;" in html
