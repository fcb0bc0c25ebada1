import os
import random
import shutil
import sys

import pytest

from kcoral_jupyter.files.folder import FOLDER, Folder
from kcoral_jupyter.files.index import Index


def change(rng, root):
    a, b = (root.joinpath(*rng.choices("xy", k=rng.randint(1, 3))) for _ in range(2))
    operations = [
        lambda: a.write_text("x" * rng.randrange(9)),
        lambda: a.mkdir(parents=True),
        lambda: os.rename(a, b),
        lambda: shutil.rmtree(a),
        a.unlink,
    ]
    try:
        rng.choice(operations)()
    except OSError:
        return


@pytest.mark.parametrize("has_events", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_every_change_is_found(seed, has_events, tmp_path, cleanup):
    rng, folder = random.Random(seed), Folder(tmp_path)
    index, known = cleanup(Index(folder)), {}
    if not has_events:
        index.close()
    for _ in range(40):
        for _ in range(rng.randint(1, 6)):
            change(rng, tmp_path)
        index.refresh()
        while changed := index.take_changes():
            for path in changed:
                known[path] = index.stamps.get(path)
                index.open(path if known[path] == FOLDER else "")
        assert {path: stamp for path, stamp in known.items() if stamp} == dict(folder.walk())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports changes")
def test_linux_finds_a_change_without_looking_at_other_files(tmp_path, cleanup, monkeypatch):
    for name in "ab":
        (tmp_path / name).write_text("old")
    index = cleanup(Index(folder := Folder(tmp_path)))
    index.take_changes()
    looked_at = []
    stamp = folder.stamp
    monkeypatch.setattr(folder, "stamp", lambda path: looked_at.append(path) or stamp(path))
    (tmp_path / "a").write_text("newer")
    index.refresh()
    assert (index.take_changes(), looked_at) == ({"a"}, ["a"])


@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize("remove", [shutil.rmtree, lambda top: top.rename(top.with_name("old"))])
def test_a_folder_that_is_made_anew_is_listed_again(remove, is_linked, tmp_path, cleanup):
    """Nothing above a root, or above where a link leads, is watched."""
    root = top = tmp_path / "project"
    root.mkdir()
    prefix = ""
    if is_linked:
        top = tmp_path / "disk"
        top.mkdir()
        (root / "out").symlink_to(top)
        prefix = "out/"
    (top / "first").touch()
    index = cleanup(Index(Folder(root, follows_links=True)))
    index.open("out")
    remove(top)
    top.mkdir()
    for name in ("second", "third"):
        (top / name).touch()
        index.refresh()
        assert prefix + name in index.stamps and prefix + "first" not in index.stamps
