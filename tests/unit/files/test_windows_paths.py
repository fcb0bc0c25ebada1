"""What a Windows notebook's strings are on the worker, and when they have come home."""

import ntpath
import pickle

import pytest

from kcoral_jupyter import patches
from kcoral_jupyter.values import windows_paths
from kcoral_jupyter.values.path_map import PathMap
from kcoral_jupyter.values.windows_paths import WindowsPathMap

# Windows finds the last three too, as it drops a name's final dot.
EXISTING = {r"data\a.csv", r"..\data", r"data\é", "data\\", r".\.", r"data\.", r"data\a.csv."}


@pytest.fixture
def laptop(monkeypatch):
    monkeypatch.setattr(ntpath, "join", ntpath.join)
    monkeypatch.setattr(windows_paths, "_joined", set())
    monkeypatch.setattr(patches, "of_process", patches.Patches())
    windows_paths.watch_joins()
    return WindowsPathMap({"/srv/p": "C:/me/p"}, EXISTING.__contains__, {})


def sent(laptop, value):
    data = b"".join(laptop.outgoing([pickle.dumps(value, 5)]))
    return pickle.loads(PathMap({"C:/me/p": "/srv/p"}).pickle(data))


def received(laptop, value):
    return pickle.loads(laptop.pickle(pickle.dumps(value, 5)))


@pytest.mark.parametrize(
    ("text", "there"),
    [
        (r"data\a.csv", "data/a.csv"),
        (r"..\data", "../data"),
        (r"data\é/new.csv", "data/é/new.csv"),
        ("data\\", "data/"),
        (r"C:\me\p\data\a.csv", "/srv/p/data/a.csv"),
        (r"c:\me\P/a.csv", "/srv/p/a.csv"),
        ("C:/me/p/a.csv", "/srv/p/a.csv"),
        (r"sqlite:///C:\me\p\o.db", "sqlite:////srv/p/o.db"),
        *((text, text) for text in (r"data\d+", r".\.", r"data\.", r"data\a.csv.", r"D:\other")),
    ],
)
def test_a_round_trip(laptop, text, there):
    assert sent(laptop, {text: [text, b"data\\a.csv"]}) == {there: [there, b"data\\a.csv"]}
    assert received(laptop, {there: 1}) == {text: 1}


def test_only_what_was_joined_is_a_path_before_it_exists(laptop):
    joined = ntpath.join("runs", "first")
    texts = [joined, f"{joined}/log.txt", r"runs\second"]
    assert sent(laptop, texts) == ["runs/first", "runs/first/log.txt", r"runs\second"]


@pytest.mark.parametrize(
    ("there", "here"),
    [
        ("/srv/p/new/b.csv", r"C:\me\p\new\b.csv"),
        ("sqlite:////srv/p/o.db", "sqlite:///C:/me/p/o.db"),
        ("/srv/p/a is 1/2 done", "C:/me/p/a is 1/2 done"),
        ("data/a.csv", "data/a.csv"),
    ],
)
def test_what_the_worker_has_made(laptop, there, here):
    assert received(laptop, there) == here
