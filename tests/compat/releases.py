"""Each release: its commit, what it recorded, and a way to install it."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.paths import ROOT, SUPPORT

COMMITS = {
    "0.1.0": "4410119d7151e7abacae68e0204765c7ea2e4b58",
    "0.2.0": "fdc8414eb17633a57052ff1d04190801d3ebed44",
}
EMPTY_FOLDERS = "empty-folders.txt"
"""The file of a record that lists the empty folders of its `home`, since git keeps none."""


def since(first):
    """A mark for a test that applies only to this release and later ones."""
    versions = list(COMMITS)
    return pytest.mark.parametrize("version", versions[versions.index(first) :], indirect=True)


def recorded(version):
    """The folder that `record.py` filled under that release."""
    return Path(__file__).with_name(version)


def formats(version):
    return json.loads((recorded(version) / "formats.json").read_text())


def copy_home(version, target):
    """Make the server's home folder as the release left it, but for times and permissions."""
    shutil.copytree(recorded(version) / "home", target)
    if (listing := recorded(version) / EMPTY_FOLDERS).exists():
        for folder in listing.read_text().splitlines():
            (target / folder).mkdir(parents=True, exist_ok=True)
    return target


def folder_with_cupy(parent):
    """A `PYTHONPATH` that gives a server's workers the stand-in for CuPy."""
    (folder := parent / "extra").mkdir()
    shutil.copy(SUPPORT / "fake_cupy.py", folder / "cupy.py")
    return str(folder)


def install(version, folder):
    """Make an environment with that release and our own dependencies. Returns its `bin`."""
    archive = subprocess.run(["git", "archive", COMMITS[version]], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone with the commit of {version}")
    source, env = folder / "source", folder / "env"
    source.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=source, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", env], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": env}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    flags = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    subprocess.run([env / "bin/python", "-m", "pip", "install", *flags, source], check=True)
    return env / "bin"
