"""Names that differ only in letter case, of which the laptop's disk can hold only one."""

import pytest

from tests.support.files import MARKED, contents, copy_of, with_budget

FILES = MARKED | {"a.JPG": "1", "data/x.csv": "2", "data/deep/y.CSV": "3"}
TREE = "sorted((str(p), p.is_file() and p.read_text()) for p in Path().rglob('*'))"
# Each has the paths that it takes away, and the files that it adds.
CHANGES = {
    "file": ("os.rename('a.JPG', 'a.jpg')", ["a.JPG"], {"a.jpg": "1"}),
    "file and edit": (
        "os.rename('a.JPG', 'a.jpg'); Path('a.JPG').write_text('new')",
        ["a.JPG"],
        {"a.jpg": "new"},
    ),
    "made anew": ("os.remove('a.JPG'); Path('A.jpg').write_text('4')", ["a.JPG"], {"A.jpg": "4"}),
    "replaced by another": (
        "os.remove('a.JPG'); os.rename('data/x.csv', 'a.jpg')",
        ["a.JPG", "data/x.csv"],
        {"a.jpg": "2"},
    ),
    "file to folder": (
        "os.remove('a.JPG'); os.mkdir('a.jpg'); Path('a.jpg/z').write_text('4')",
        ["a.JPG"],
        {"a.jpg/z": "4"},
    ),
    "folder to file": (
        "shutil.rmtree('data'); Path('Data').write_text('4')",
        ["data/"],
        {"Data": "4"},
    ),
    "folder": (
        "os.rename('data', 'Data')",
        ["data/"],
        {"Data/x.csv": "2", "Data/deep/y.CSV": "3"},
    ),
    "folders and edits": (
        "os.rename('data', 'Data'); os.rename('data/deep', 'data/DEEP'); os.remove('data/x.csv')\n"
        "os.rename('data/deep/y.csv', 'data/deep/y.Csv'); os.rename('a.jpg', 'data/b')\n"
        "Path('data/deep/y.csv').write_text('new')",
        ["data/", "a.JPG"],
        {"Data/DEEP/y.Csv": "new", "Data/b": "1"},
    ),
}


@pytest.fixture
def mac(mac_with):
    notebook = mac_with(FILES)
    notebook.copy = copy_of(notebook)
    return notebook


@pytest.mark.parametrize("side", ["run", "remote"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_new_spelling_reaches_the_other_side(mac, change, side):
    code, gone, added = CHANGES[change]
    wanted = {path: text for path, text in FILES.items() if not path.startswith((*gone,))} | added
    notices = getattr(mac, side)(code).notices
    there = mac.remote(TREE)
    assert contents(mac.root) == contents(mac.copy) == wanted
    assert there.result == mac.run(TREE).result
    assert "changed both" not in notices + there.notices


def test_an_old_spelling_is_not_left_to_delete(mac):
    mac.run("os.rename('a.JPG', 'a.jpg')")
    mac.remote("!rm -f a.JPG")
    assert (mac.root / "a.jpg").read_text() == "1"


def test_what_stays_at_home_moves_with_its_folder(mac):
    (mac.root / "data/.env").write_text("private")
    mac.remote("!mv data Data")
    assert sorted(contents(mac.root / "Data")) == [".env", "deep/y.CSV", "x.csv"]
    assert mac.remote("glob.glob('?ata')").result == "['Data']"


def test_an_edit_at_home_survives_a_rename_on_the_worker(mac, gate):
    cell = mac.start_remote(f"print('on')\n{gate.code}os.rename('a.JPG', 'a.jpg')", "on")
    (mac.root / "a.JPG").write_text("mine")
    gate.open()
    mac.finish(cell)
    assert mac.remote("glob.glob('a.*'), open('a.jpg').read()").result == "(['a.jpg'], 'mine')"


@pytest.mark.parametrize("text", ["1", "other"])
def test_a_second_spelling_replaces_and_deletes_nothing(mac, text):
    assert "takes it for a.JPG" in mac.remote(f"!printf {text} >> A.jpg").notices
    assert "letter case" in mac.fails("open('a.JPG').read()", "CannotMove").traceback
    assert contents(mac.root) == FILES
    mac.remote("!rm A.jpg")
    assert mac.run("open('a.JPG').read()").result == "'1'"
    assert contents(mac.root) == contents(mac.copy) == FILES


def test_two_new_spellings_are_both_kept(mac):
    assert "takes it for B" in mac.remote("!printf 4 > B; printf 5 > b").notices
    mac.remote("!mv b c")
    assert contents(mac.root) == contents(mac.copy) == FILES | {"B": "4", "c": "5"}


def test_a_second_spelling_of_a_folder_joins_the_first(mac):
    mac.remote("!mkdir -p Data && printf 4 > Data/new")
    mac.remote(TREE)
    assert contents(mac.root) == contents(mac.copy) == FILES | {"data/new": "4"}
    mac.remote("!mkdir -p Data && printf 5 > Data/x.csv")
    mac.remote("!rm -r Data")
    assert contents(mac.root) == contents(mac.copy) == FILES | {"data/new": "4"}


def test_a_local_cell_gets_a_waiting_result_by_any_spelling(mac):
    with_budget(mac, 10).remote("Path('data/x.csv').write_text('x' * 20)")
    assert (mac.root / "data/x.csv").read_text() == "2"
    assert mac.run("len(open('Data/X.csv').read())").result == "20"


def test_a_file_is_sent_by_any_spelling(mac):
    (mac.root / "data/.env").write_text("4")
    mac.run("%kcoral_send Data/.ENV")
    assert (mac.copy / "data/.env").read_text() == "4"
