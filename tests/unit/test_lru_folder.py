import os

import pytest

from kcoral_jupyter.lru_folder import LruFolder


@pytest.mark.parametrize(
    "capacity, pinned, left",
    [
        (3 * 4096, {}, "abc"),
        (2 * 4096, {}, "bc"),
        (2 * 4096, {"a": 1}, "ac"),
        (3 * 4096, {"to come": 4097}, "c"),
        (0, {}, ""),
    ],
)
def test_the_oldest_files_go_first(tmp_path, capacity, pinned, left):
    for used, name in enumerate("abc"):
        (tmp_path / name).write_bytes(bytes(used))
        os.utime(tmp_path / name, (used, used))
    LruFolder(tmp_path, capacity).trim(pinned)
    assert "".join(sorted(os.listdir(tmp_path))) == left


def test_a_folder_that_cannot_be_made_has_no_room(tmp_path):
    (tmp_path / "file").touch()
    folder = LruFolder(tmp_path / "file/cache", 1 << 20)
    folder.trim()
    assert folder.prepare() == 0
