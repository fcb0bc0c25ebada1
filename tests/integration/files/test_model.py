"""Seeded runs of edits and faults keep the user's versions, and give cells the current files."""

import pytest

from tests.support import tiers
from tests.support.file_model import Driver
from tests.support.slowlink import SlowLink

NO_EVENTS = """
from kcoral_jupyter.files import inotify
inotify.is_networked = lambda place: True
"""


@pytest.mark.parametrize("seed", tiers.seeds(python=1, system=5, long=34))
def test_nothing_is_lost_or_misread(seed, start_server, open_notebook, cleanup, tmp_path):
    env = {}
    if seed % 4 == 1:  # As on macOS and on network disks, which report no changes.
        (site := tmp_path / "site").mkdir()
        (site / "sitecustomize.py").write_text(NO_EVENTS)
        env = {"PYTHONPATH": str(site)}
    server = start_server("--device", "cpu", sandboxed=seed % 5 == 4, **env)
    link = cleanup(SlowLink(server.port))
    root, state = tmp_path / "laptop/prö ject", tmp_path / "state"

    def open_one():
        access = {"KCORAL_TOKEN": server.token, "KCORAL_URL": link.url}
        return open_notebook(folder=root, state=state, **access, **env)

    Driver(seed, root, server, link, open_one, state / "kcoral/client/trash").run(60)
