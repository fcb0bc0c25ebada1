import time

import pytest

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files.trash import RETENTION_DAYS, SIZE_VARIABLE, Trash


@pytest.fixture
def discard(tmp_path, monkeypatch):
    """Puts a new file in a trash of 100 bytes. Returns what the trash then has."""
    monkeypatch.setenv("KCORAL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv(SIZE_VARIABLE, str(100 / 2**30))

    def discard_(name, size, is_own):
        (place := tmp_path / name).write_bytes(bytes(size))
        Trash().put(place, is_own)
        place.unlink()
        return sorted((item.place.name, item.size) for item in Trash().items())

    return discard_


def test_results_make_room_oldest_first(discard):
    discard("old", 40, is_own=False)
    discard("new", 40, is_own=False)
    assert discard("mine", 50, is_own=True) == [("mine", 50), ("new", 40)]


def test_the_users_own_never_do(discard, tmp_path):
    discard("first", 60, is_own=True)
    discard("result", 10, is_own=False)
    with pytest.raises(CannotMove, match=SIZE_VARIABLE):
        discard("second", 60, is_own=True)
    assert (tmp_path / "second").exists()
    assert discard("large", 60, is_own=False) == [("first", 60), ("result", 10)]


def test_only_the_last_result_of_a_path_is_kept(discard):
    for size, is_own in ((1, True), (2, True), (3, False), (4, False)):
        kept = discard("a", size, is_own)
    assert kept == [("a", 1), ("a", 2), ("a", 4)]


@pytest.mark.parametrize(
    ("days", "is_kept"), [(RETENTION_DAYS - 0.01, True), (RETENTION_DAYS + 0.01, False)]
)
def test_the_users_own_stay_thirty_days(days, is_kept, discard, monkeypatch):
    discard("old", 1, is_own=True)
    later = time.time_ns() + int(days * 86400e9)
    monkeypatch.setattr(time, "time_ns", lambda: later)
    assert (("old", 1) in discard("new", 1, is_own=True)) == is_kept


def test_a_second_name_cannot_change_what_is_kept(discard, tmp_path):
    (place := tmp_path / "a").write_text("kept")
    (tmp_path / "b").hardlink_to(place)
    Trash().put(place, is_own=True)
    (tmp_path / "b").write_text("changed")
    assert [item.stored.read_text() for item in Trash().items()] == ["kept"]


def test_the_days_count_from_the_files_arrival(discard, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        earlier = time.time_ns() - (RETENTION_DAYS + 1) * 86400 * 10**9
        patch.setattr(time, "time_ns", lambda: earlier)
        of_a_long_cell = Trash()
    (place := tmp_path / "late").write_text("1")
    of_a_long_cell.put(place, is_own=True)
    assert ("late", 1) in discard("new", 1, is_own=True)
