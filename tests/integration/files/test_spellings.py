"""A laptop whose disk ignores letter case and Unicode form, as a Mac's does."""

import unicodedata

import pytest

from tests.support.files import MARKED, contents, listing, unseen

NFD = unicodedata.normalize("NFD", "résumé.txt")
FILES = {"data/train.csv": "1", "data/deep/a.JPG": "2", "notes.txt": "3", NFD: "4"}
# Only the probe needs to be fooled: all that reaches the laptop must be spelled as it is there.
AS_A_MAC = """import os, unittest.mock
def lexists(place, real=os.path.lexists):
    above, name = os.path.split(place)
    return real(place) or real(os.path.join(above, name.swapcase()))
with unittest.mock.patch('os.path.lexists', lexists):
    %kcoral_connect"""


@pytest.fixture(params=["sent ahead", "fetched"])
def mac(request, notebook_in, server):
    ignored = {} if request.param == "sent ahead" else {".kcoralignore": "", ".gitignore": "*"}
    files = FILES | (ignored or MARKED)
    notebook = notebook_in(files, None, KCORAL_TOKEN=server.token, KCORAL_URL=server.url)
    notebook.run(AS_A_MAC)
    notebook.remote("import glob, os, shutil, subprocess\nfrom pathlib import Path")
    return notebook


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


def test_commands_and_forks_read(mac):
    pool = "with __import__('multiprocessing').get_context('fork').Pool(1) as pool:"
    read = f"{pool} print(pool.apply(Path.read_text, [Path({unseen('Data/DEEP/a.jpg')})]))"
    assert mac.remote(read).stdout == "2\n"
    assert mac.remote("!cat 'Data/Train.csv'; echo Data").stdout.strip() == "1Data"
    assert mac.remote("subprocess.check_output(['cat', 'NOTES.txt'])").result == "b'3'"


def test_other_words_of_a_command_stay(mac):
    words = "https://example.org/a.zip s/x//g Notes data//new.txt"
    assert mac.remote(f"!echo {words}").stdout.strip() == words
    code = "subprocess.check_output(['sh', '-c', 'echo Notes.txt'])"
    assert mac.remote(code).result == r"b'Notes.txt\n'"


def test_a_rename_can_change_only_the_case(mac):
    mac.remote("os.rename('Data/train.csv', 'DATA/Train.csv')\n!mv notes.txt Notes.txt")
    found = mac.remote("glob.glob('data/*.csv'), glob.glob('?otes.txt')").result
    assert found == "(['data/Train.csv'], ['Notes.txt'])"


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


def test_a_miss_fetches_no_neighbour(notebook_in, server):
    notebook = notebook_in(FILES, None, KCORAL_TOKEN=server.token, KCORAL_URL=server.url)
    notebook.run(AS_A_MAC)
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
