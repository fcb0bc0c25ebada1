"""Seeded runs of edits and faults keep the user's versions, and give cells the current files."""

import pytest

from tests.support import tiers
from tests.support.file_model import Driver
from tests.support.slowlink import SlowLink


@pytest.mark.parametrize("seed", tiers.seeds(python=2, system=4, long=34))
def test_nothing_is_lost_or_misread(seed, start_server, open_notebook, cleanup, tmp_path):
    server = start_server("--device", "cpu", sandboxed=seed % 5 == 4)
    link = cleanup(SlowLink(server.port))
    root, state = tmp_path / "laptop/prö ject", tmp_path / "state"

    def open_one():
        env = {"KCORAL_TOKEN": server.token, "KCORAL_URL": link.url}
        return open_notebook(folder=root, state=state, **env)

    Driver(seed, root, server, link, open_one, state / "kcoral/client/trash").run(60)
