import subprocess

import pytest

from tests.support.paths import ROOT
from tests.support.programs import require


@pytest.fixture
def notebook_in(tmp_path, open_notebook):
    """Fills a folder with `files`, and opens a notebook there, or in its subfolder `cwd`."""

    def open_(files, server, kernel="python3", cwd="", name="prö ject", **env):
        root = tmp_path / name
        (root / cwd).mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)
        notebook = open_notebook(server, kernel, folder=root / cwd, state=tmp_path / "state", **env)
        notebook.root = root
        return notebook

    return open_


@pytest.fixture(scope="session")
def caseless_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("caseless") / "caseless.so"
    source = ROOT / "tests/support/caseless.c"
    subprocess.run([require("cc"), "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


@pytest.fixture
def mac_with(notebook_in, server, caseless_library, tmp_path):
    """Opens a notebook whose project has these files, on a disk that ignores letter case."""
    env = {"LD_PRELOAD": str(caseless_library), "CASELESS": str(tmp_path / "project")}

    def open_(files):
        notebook = notebook_in(files, server, name="project", **env)
        notebook.run("import glob, os, shutil, subprocess\nfrom pathlib import Path")
        return notebook

    return open_
