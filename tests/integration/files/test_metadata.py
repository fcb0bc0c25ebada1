"""The project's own package has its metadata on the worker."""

import sys

import pytest

BACKENDS = {
    "setuptools": "setuptools.build_meta",
    "hatchling": "hatchling.build",
}
PROJECT = """
[build-system]
requires = []
build-backend = "{}"
[project]
name = "Rare-Birds"
version = "1.2+local"
description = "Vögel"
dependencies = ["numpy"]
entry-points."birds.kinds".wren = "rare_birds:Wren"
[tool.setuptools.packages.find]
where = ["{}"]
[tool.hatch.build]
dev-mode-dirs = ["src"]
"""
PACKAGE = "from importlib.metadata import version\n__version__ = version(__name__)\nclass Wren: ..."
LOOK = """
import importlib.metadata as m, rare_birds
print(m.version("rare-birds"), m.metadata("rare_birds").items(), m.requires("Rare.Birds"))
print([(each.name, each.load()) for each in m.entry_points(group="birds.kinds")])
!python -c "import importlib.metadata as m; print(m.version('rare_birds'))"
"""


@pytest.mark.system
@pytest.mark.parametrize(
    ("backend", "layout"), [("setuptools", "src/"), ("setuptools", ""), ("hatchling", "src/")]
)
def test_an_editable_install(backend, layout, sandboxed_server, notebook_in, tmp_path):
    files = {
        "pyproject.toml": PROJECT.format(BACKENDS[backend], layout or "."),
        f"{layout}rare_birds/__init__.py": PACKAGE,
        ".gitignore": "*.egg-info",
    }
    site = tmp_path / "env/lib/python{}.{}/site-packages".format(*sys.version_info)
    site.mkdir(parents=True)
    notebook = notebook_in(files, sandboxed_server, cwd="notebooks", PYTHONPATH=str(site))
    flags = (
        f"-q --no-index --no-deps --no-build-isolation --ignore-installed --prefix {tmp_path}/env"
    )
    install = f"!python -m pip install {flags} -e ..\nimport site; site.addsitedir({str(site)!r})"
    for version in ("1.2+local", "1.3"):
        (notebook.root / "pyproject.toml").write_text(
            files["pyproject.toml"].replace("1.2+local", version)
        )
        notebook.run(f"!rm -rf {site}/*.dist-info\n{install}")
        here = notebook.run(LOOK).stdout
        assert version in here and notebook.remote(LOOK).stdout == here
    notebook.run("%kcoral_restart")
    assert notebook.remote(LOOK).stdout == here


def test_metadata_in_a_folder_that_a_cell_adds_to_the_path(notebook_in, server):
    files = {"src/birds.egg-info/PKG-INFO": "Name: birds\nVersion: 1.2", ".gitignore": "*.egg-info"}
    notebook = notebook_in(files, server)
    notebook.remote("import importlib.metadata, os, sys")
    notebook.run("sys.path.insert(0, os.path.abspath('src'))")
    assert notebook.remote("importlib.metadata.version('birds')").result == "'1.2'"
