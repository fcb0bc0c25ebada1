"""A laptop whose disk ignores letter case and Unicode form, as a Mac's does."""

import unicodedata

import pytest

from tests.support.files import MARKED, contents, listing, unseen

NFD = unicodedata.normalize("NFD", "résumé.txt")
FILES = {"data/train.csv": "1", "data/deep/a.JPG": "2", "notes.txt": "3", NFD: "4"}


@pytest.fixture(params=["sent ahead", "fetched"])
def mac(request, mac_with):
    ignored = {} if request.param == "sent ahead" else {".kcoralignore": "", ".gitignore": "*"}
    return mac_with(FILES | (ignored or MARKED))


def test_any_spelling_reads(mac):
    assert mac.remote(f"glob.glob({unseen('Data/*.csv')})").result == "['Data/train.csv']"
    assert mac.remote(f"open({unseen('DATA/Deep/a.jpg')}).read()").result == "'2'"
    assert mac.remote("Path('Data/Train.csv').resolve().read_text()").result == "'1'"
    assert mac.remote("open('Résumé.txt').read()").result == "'4'"
    assert (
        mac.remote("os.path.isdir(b'Data/'), os.path.exists('Data/no')").result == "(True, False)"
    )
    assert mac.remote("sorted(os.listdir('DATA'))").result == "['deep', 'train.csv']"
    assert mac.remote("len(list(Path('DATA').rglob('*')))").result == "3"


def test_a_fork_reads(mac):
    pool = "with __import__('multiprocessing').get_context('fork').Pool(1) as pool:"
    read = f"{pool} print(pool.apply(Path.read_text, [Path({unseen('Data/DEEP/a.jpg')})]))"
    assert mac.remote(read).stdout == "2\n"


def test_a_command_keeps_its_words(mac):
    words = "https://example.org/a.zip s/x//g NOTES.txt Data/Train.csv data//new.txt"
    assert mac.remote(f"!echo {words}").stdout.strip() == words
    cell = mac.remote("!echo NOTES.txt >> notes.txt; grep -c NOTES.txt notes.txt")
    assert cell.stdout.strip() == "1"
    code = "subprocess.check_output(['echo', 'Notes.txt'])"
    assert mac.remote(code).result == r"b'Notes.txt\n'"


def test_another_spelling_in_a_command_is_pointed_out(mac):
    for code, hint in {
        "!test -f 'Data/Train.csv'": "`data/train.csv` for `Data/Train.csv`",
        "!ls Data": "`data` for `Data`",
        "os.system('cat <NOTES.txt')": "`notes.txt` for `NOTES.txt`",
        "subprocess.run(['cat', 'a.jpg'], cwd='data/deep')": "`a.JPG` for `a.jpg`",
    }.items():
        assert hint in mac.remote(code).notices
    cell = mac.remote("!cat data/train.csv; mv notes.txt Notes.txt")
    assert "letter case" not in cell.notices


def test_a_rename_can_change_only_the_case(mac):
    mac.remote("os.rename('Data/train.csv', 'DATA/Train.csv')\n!mv notes.txt Notes.txt")
    found = mac.remote("glob.glob('data/*.csv'), glob.glob('?otes.txt')").result
    assert found == "(['data/Train.csv'], ['Notes.txt'])"
    mac.remote("os.rename('./data/', 'Data/'); os.rename('NOTES.txt', 'NOTES.txt')")
    assert mac.remote("glob.glob('?ata'), glob.glob('N*')").result == "(['Data'], ['NOTES.txt'])"


def test_writing_makes_no_second_file(mac):
    mac.remote(
        "with open('Data/TRAIN.csv', 'a') as file: file.write('+')\n"
        "Path('draft').write_text('new'); os.replace('Draft', 'Notes.TXT')\n"
        "os.makedirs('DATA/Out', exist_ok=True); Path('data/out/Log').write_text('x')\n"
        "Path('Data/OUT/log').write_text('y')\n"
        "shutil.rmtree('Data/Deep'); shutil.copy('NOTES.txt', 'résumé.txt');"
    )
    wanted = {"data/train.csv": "1+", "data/Out/Log": "y", "notes.txt": "new", NFD: "new"}
    for path in wanted:
        mac.run(f"open({path!r}).close()")
    at_home = contents(mac.root)
    assert {path: text for path, text in at_home.items() if path[0] not in ".p"} == wanted


def test_a_miss_fetches_no_neighbour(mac_with):
    notebook = mac_with(FILES)
    notebook.remote(f"import glob, os\nos.path.exists({unseen('Data/no')}), glob.glob('*.none')")
    assert listing(notebook) == "[]"


@pytest.mark.system
def test_libraries_that_open_files_from_c(mac):
    mac.remote("import sqlite3, torch\ntorch.save(1, 'data/m.pt'); torch.save(2, 'Data/M.pt')")
    mac.remote("sqlite3.connect('a.db').execute('create table t (x)').connection.close()")
    assert mac.remote("list(sqlite3.connect('A.db').execute('select * from t'))").result == "[]"
    assert mac.run("torch.load('data/m.pt')").result == "2"


def test_case_counts_where_it_does_at_home(notebook_in, server):
    notebook = notebook_in(FILES | MARKED, server)
    notebook.fails(notebook.magic + "open('Data/Train.csv')", "FileNotFoundError")
