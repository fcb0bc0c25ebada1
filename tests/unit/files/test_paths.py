import os
import pickle
from pathlib import Path

import pytest

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files import path_literals
from kcoral_jupyter.files.folder import Folder
from kcoral_jupyter.files.messages import FileEntry
from kcoral_jupyter.files.paths import suits_windows
from kcoral_jupyter.files.patterns import PathSet
from kcoral_jupyter.files.payload import unpack_files
from kcoral_jupyter.files.project import LocalProject
from kcoral_jupyter.link.chunks import Reader, framed
from kcoral_jupyter.values.path_map import PathMap


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("sqlite:///o.db", "o.db"),
        ("sqlite:////abs/o.db?x=1", "/abs/o.db"),
        ("file:///abs/o.db", "/abs/o.db"),
        ("file:o.db?mode=ro", "o.db"),
        ("select * from 'my data/*.parquet'", "my data/*.parquet"),
        ("python train.py --data=sets/a", "sets/a"),
        ("data\\a.csv", "data/a.csv"),
        ("epoch{n:02}.pt", "epoch*.pt"),
    ],
)
def test_a_path_within_a_string(text, place):
    assert place in path_literals.places([text])


@pytest.mark.parametrize(
    ("pattern", "deep", "found"),
    [
        ("data/x/y", False, ["data"]),
        ("a", False, []),
        ("a", True, ["a/b.csv", "a/c/d.csv"]),
        ("a/*.csv", False, ["a/b.csv"]),
        ("**/d.csv", False, ["a/b.csv", "a/c/d.csv", "data"]),
        ("/1/*", False, ["/1/m"]),
        ("gone", True, []),
    ],
)
def test_what_a_pattern_finds(pattern, deep, found):
    paths = PathSet(["data", "a/b.csv", "a/c/d.csv", "/1/m", "gone/x"])
    paths.discard("gone/x")
    assert sorted(set(paths.find(pattern, deep=deep))) == found


@pytest.mark.parametrize(
    ("text", "translated"),
    [
        ("/home/a/p", "/srv/p"),
        ("/home/a/p/x.csv", "/srv/p/x.csv"),
        ("sqlite:////home/a/p/o.db", "sqlite:////srv/p/o.db"),
        ("cp '/home/a/p/x' /home/a/p/big/y", "cp '/srv/p/x' /nfs/y"),
        ("C:\\Users\\a\\p\\data\\x.csv", "/srv/w/data/x.csv"),
        (r"c:\users\A\P\my data/x.csv", "/srv/w/my data/x.csv"),
        (r"C:\Users\a\p\a.txt \d+", r"/srv/w/a.txt \d+"),
        (r"C:\Users\a\p\a C:\Users\a\p\b", "/srv/w/a /srv/w/b"),
        (r"grep C:\Users\a\p\a.txt a\d D:\b", r"grep /srv/w/a.txt a\d D:\b"),
        (r"ls 'C:\Users\a\p\my data\*' a\d", r"ls '/srv/w/my data/*' a\d"),
        (r"/home/a/p/x\y C:\z", r"/srv/p/x\y C:\z"),
        (r"C:\Users\a\p\a.txt has a\d", r"/srv/w/a.txt has a\d"),
        (r"C:\Users\a\p\a - Copy\run --like a\d", r"/srv/w/a - Copy/run --like a\d"),
        (r"\home\a\p", None),
        ("/home/a/p2", None),
        ("/mnt/home/a/p", None),
        ("https://home/a/p", None),
    ],
)
def test_translation(text, translated):
    paths = PathMap({"/home/a/p": "/srv/p", "/home/a/p/big": "/nfs", "C:/Users/a/p": "/srv/w"})
    value = {text: [text, b"/home/a/p", "x" * 70_000]}
    wanted = translated or text
    assert pickle.loads(paths.pickle(pickle.dumps(value, 5))) == {
        wanted: [wanted, b"/home/a/p", "x" * 70_000]
    }
    assert eval(paths.code(compile(f"lambda: ({text!r},)", "", "eval")))() == (wanted,)


@pytest.mark.parametrize(
    "entry",
    [
        *(FileEntry(path, 0) for path in ("../x", "/x", "a/../../x", "out/x", "..", "a\0")),
        FileEntry("link", 0, link="../secret"),
        FileEntry("../secret", None),
    ],
    ids=repr,
)
def test_no_path_escapes(entry, tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "out").symlink_to(tmp_path)
    (tmp_path / "secret").touch()
    with pytest.raises(CannotMove):
        unpack_files(Folder(root), Reader([framed([entry])]))
    assert (sorted(os.listdir(tmp_path)), os.listdir(root)) == (["root", "secret"], ["out"])


@pytest.mark.parametrize(
    ("marker", "root"), [("a/.git", "a"), ("a/b/pyproject.toml", "a/b"), (".git", "a/b")]
)
def test_the_project_is_never_the_home(marker, root, tmp_path, monkeypatch):
    (cwd := tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / marker).touch()
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.chdir(cwd)
    found = LocalProject.find()
    assert (found.root, found.is_marked) == (tmp_path / root, marker != ".git")


@pytest.mark.parametrize("path", ["12:30.log", "a?/b", "a\\b", "a./b", "a ", "nul", "a/Aux.txt"])
def test_what_windows_refuses(path):
    assert not suits_windows(path) and suits_windows("/0f/.hidden/my auxiliary.tar.gz")
