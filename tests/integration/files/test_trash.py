"""What sync deletes or replaces on the laptop can be brought back."""

import re

from kcoral_jupyter.files.trash import SIZE_VARIABLE
from tests.support.files import MARKED, contents

FILES = {"data/läbels 1.csv": "a week's work", "data/<b>.txt": "2", "nb/x": ""} | MARKED


def test_the_notice_names_a_command_that_needs_no_server(server, notebook_in, kernel):
    notebook = notebook_in(FILES, server, kernel, cwd="nb")
    told = notebook.remote("import os\nos.remove('../data/läbels 1.csv')").notices
    command = re.search(r"`(%kcoral_trash restore .*?)`", told)[1]
    assert "data/läbels 1.csv" not in contents(notebook.root)
    notebook.close()
    offline = notebook_in({}, None, kernel, cwd="nb", KCORAL_URL="tcp://127.0.0.1:1")
    assert "../data/läbels 1.csv" in offline.run("%kcoral_trash").notices
    offline.run(command)
    assert contents(offline.root) == FILES
    assert "nothing from here" in offline.run("%kcoral_trash").notices


def test_a_folder_comes_back_and_goes_to_the_worker(server, notebook_in):
    notebook = notebook_in(FILES, server)
    notebook.remote("import shutil\nshutil.rmtree('data'); open('data', 'w').close()")
    (page,) = notebook.run("%kcoral_trash").of_kind("display_data")
    assert "&lt;b&gt;" in page["content"]["data"]["text/html"]
    assert (
        "What was at data is now in the trash"
        in notebook.run("%kcoral_trash RESTORE data/*").notices
    )
    assert contents(notebook.root) == FILES
    assert notebook.remote("open('data/<b>.txt').read()").result == "'2'"
    assert (
        "no elsewhere" in notebook.fails("%kcoral_trash restore elsewhere", "UsageError").traceback
    )


def test_every_version_of_the_users_is_kept(server, notebook_in):
    notebook = notebook_in({}, server)
    for text, mode in (("first", "w"), ("second", "a")):
        (notebook.root / "a").write_text(text)
        assert ("earlier a" in notebook.remote(f"open('a', {mode!r}).write('1')").notices) == (
            mode == "w"
        )
        assert "trash" not in notebook.remote("open('a', 'w').write('result')").notices
    for flags, text in (("--version 2", "first"), ("", "result"), ("--version 2", "second")):
        notebook.run(f"%kcoral_trash restore {flags} a")
        assert (notebook.root / "a").read_text() == text


def test_with_no_room_the_file_stays(server, notebook_in):
    notebook = notebook_in({"a": "only", "b": "copies"}, server, **{SIZE_VARIABLE: "0"})
    told = notebook.remote("import os\nos.remove('a'); open('b', 'w').write('new')").notices
    assert "a stays as it is here" in told and "the trash has no room" in told
    assert "no room" in notebook.fails("open('b')", "CannotMove").traceback
    assert contents(notebook.root) == {"a": "only", "b": "copies"}


def test_a_folder_gets_back_what_the_last_cell_took(server, notebook_in):
    notebook = notebook_in({"d/part 0": "old", "d/t": "old"}, server)
    notebook.remote("!rm d/part*; echo -n new > d/part1; echo -n new > d/t")
    told = notebook.remote("!rm -r d").notices
    notebook.run(re.search(r"`(%kcoral_trash restore d)`", told)[1])
    assert contents(notebook.root) == {"d/part1": "new", "d/t": "new"}


def test_a_restore_destroys_nothing_in_its_way(server, notebook_in):
    notebook = notebook_in({"r": "mine", "out/a": "also", "v2/a": "other"}, server)
    notebook.remote("!rm -r r out; mkdir r; echo 1 > r/a; ln -s v2 out")
    notebook.remote("!echo 2 > r/a")
    notebook.run("%kcoral_trash restore r out/a")
    assert contents(notebook.root) == {"r": "mine", "out/a": "also", "v2/a": "other"}
    notebook.run("%kcoral_trash restore r/a")
    assert (notebook.root / "r/a").read_text() == "2\n"
    notebook.run("%kcoral_trash restore r")
    assert (notebook.root / "r").read_text() == "mine"


def test_a_good_checkpoint_outlasts_two_crashes(server, notebook_in):
    notebook = notebook_in({}, server)
    for text in ("a whole checkpoint", "head", "tail"):
        notebook.remote(f"!printf '{text}' > best.pt")
    notebook.run("%kcoral_trash restore best.pt")
    assert contents(notebook.root) == {"best.pt": "a whole checkpoint"}
