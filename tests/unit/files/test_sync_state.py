import pytest
from msgspec.structs import replace

from kcoral_jupyter.files.decide import Action
from kcoral_jupyter.files.folder import Folder
from kcoral_jupyter.files.messages import FileEntry, Origin, Report, nothing
from kcoral_jupyter.files.privacy import Privacy
from kcoral_jupyter.files.sync_state import SyncState

DELETED = replace(nothing("journal"), origin=Origin.CELL)


@pytest.fixture
def state(tmp_path, cleanup):
    """A cell's `journal` has been downloaded, and the confirmation of that has been sent."""
    folder = Folder(tmp_path)
    state = SyncState(folder, Privacy(folder, [], lambda path: False))
    cleanup(state.index)
    (tmp_path / "journal").write_text("hot")
    result = replace(folder.entry("journal"), origin=Origin.CELL)
    state.apply(Report([result], [nothing("journal")]))
    state.note_fetched(result)
    state.unconfirmed = {}
    return state


def test_a_confirmation_that_the_worker_never_read_is_made_again(state):
    """A cell's end aborts the call that it answers. The file then passed for the user's own."""
    state.apply(Report([DELETED], is_complete=True))
    assert state.action("journal") is Action.FETCH
    assert list(state.unconfirmed) == ["journal"]


def test_it_gives_way_to_what_another_notebook_has_agreed(state):
    theirs = FileEntry("journal", 9, "other", origin=Origin.CELL)
    state.apply(Report([theirs], is_complete=True))
    assert (state.agreed("journal"), state.unconfirmed) == (theirs, {})


def test_an_ordinary_report_shows_that_it_has_arrived(state):
    state.apply(Report())
    state.apply(Report([DELETED], is_complete=True))
    assert (state.action("journal"), state.unconfirmed) == (Action.SEND, {})
