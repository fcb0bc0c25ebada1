"""Which of a notebook's packages are listed, and which files of a host can stand for them."""

import json
import sys

import pytest

from kcoral_jupyter.hosts.packages import catalog, editable, installed
from kcoral_jupyter.hosts.packages.contents import Contents
from kcoral_jupyter.hosts.packages.messages import Origin
from kcoral_jupyter.hosts.packages.worker import matching
from tests.support.packages import LINUX, MAC, PURE, Made

WINDOWS = "py3-none-win_amd64"
FROM_GIT = json.dumps({"url": "https://example.com/fork", "vcs_info": {"vcs": "git"}})
SOURCES = {f"lib/part{n}.py": f"A = {n}\nB = 1\n" for n in range(20)} | {
    "lib/__init__.py": "X = 1\n"
}
PATCH = '"""""" # start delvewheel patch\r\nimport os\r\n# end delvewheel patch\r\n\r\nX = 1\r\n'


@pytest.fixture
def site(tmp_path, monkeypatch):
    (site := tmp_path / "site-packages").mkdir()
    monkeypatch.setattr(sys, "path", [str(site)])
    return site


def test_modules_and_origins_are_read_from_the_metadata(site, tmp_path):
    paths = "lib/__init__.py lib/a/b.py one.py _c.abi3.so ../bin/x.py"
    Made("Some_Lib", dict.fromkeys(paths.split(), ""), "2.0+cpu").install(site)
    Made("protobuf", {"google/protobuf/__init__.py": "", "google/protobuf/any.py": ""}).install(
        site
    )
    Made("fork", "").install(site, direct_url=FROM_GIT)
    Made("nvidia_nccl_cu13", {"nvidia/nccl/__init__.py": ""}).install(site)
    Made("tensorflow", {}).install(site)
    Made("tensorflow_macos", {"tensorflow/__init__.py": ""}).install(site)
    (tmp_path / "project/own").mkdir(parents=True)
    (tmp_path / "project/own/__init__.py").touch()
    editable = {"url": (tmp_path / "project").as_uri(), "dir_info": {"editable": True}}
    Made("own", {}).install(site, direct_url=json.dumps(editable))
    entries = catalog.describe((tmp_path / "project",))
    assert {each.name: (each.modules, each.origin) for each in entries} == {
        "some-lib": (["_c", "lib", "one"], Origin.REBUILT),
        "protobuf": (["google.protobuf"], Origin.INDEX),
        "fork": (["fork"], Origin.OWN),
        "tensorflow": (["tensorflow"], Origin.INDEX),
        "own": (["own"], Origin.PROJECT),
    }


@pytest.mark.parametrize(
    ("tag", "how", "changes", "is_same"),
    [
        (LINUX, {}, {}, True),
        (LINUX, {}, {"lib/_c.so": "another binary"}, False),
        (MAC, {}, {"lib/_c.so": "mac", "lib/version.py": "mac", "lib/__config__.py": "mac"}, True),
        (MAC, {}, {"lib/only_on_a_mac.py": "C = 1"}, True),
        (MAC, {}, {"lib/part3.py": "A = 0"}, False),
        (MAC, {}, {f"lib/other{n}.py": "C = 1" for n in range(9)}, False),
        (MAC, {"direct_url": FROM_GIT}, {"lib/_c.so": "mac"}, False),
        (LINUX, {"direct_url": FROM_GIT}, {}, True),
        (WINDOWS, {}, {"lib/__init__.py": PATCH, "lib/part1.py": "A = 1\r\nB = 1\r\n"}, True),
        (LINUX, {"installer": "conda"}, {"lib/_c.so": "conda", "lib/part3.py": "A = 0"}, True),
        (MAC, {"installer": "conda"}, dict.fromkeys(list(SOURCES)[:9], "unrelated"), False),
    ],
)
def test_a_compiled_package(tag, how, changes, is_same, site, tmp_path):
    files = SOURCES | {"lib/_c.so": "linux", "lib/version.py": "linux"}
    Made("lib", files | changes, tag=tag).install(site, **how)
    assert (not difference(Made("lib", files, tag=LINUX), tmp_path)) == is_same


@pytest.mark.parametrize(
    ("ours", "theirs", "is_same"),
    [("Fast", "Fast", True), ("Ours", "Fast", False), ("", "", False)],
)
def test_a_package_of_binaries_alone_goes_by_its_description(ours, theirs, is_same, site, tmp_path):
    Made("lib", {"lib/__init__.py": "", "lib/_c.so": "mac"}, tag=MAC, summary=ours).install(site)
    hosts = Made("lib", {"lib/__init__.py": "", "lib/_c.so": "linux"}, tag=LINUX, summary=theirs)
    assert (not difference(hosts, tmp_path)) == is_same


@pytest.mark.parametrize("changed", ["lib/table.csv", "lib/version.py", "more.pth"])
def test_each_file_of_a_pure_package_counts(changed, site, tmp_path):
    files = SOURCES | {"lib/table.csv": "1", "lib/version.py": "1"}
    Made("lib", files, tag=PURE).install(site, installer="conda")
    assert not difference(Made("lib", files), tmp_path)
    assert difference(Made("lib", files | {changed: "2"}), tmp_path) == "has other files"


@pytest.mark.parametrize(
    ("hook", "declared", "paths", "root"),
    [
        ("{0}/src", "", ["first/__init__.py", "second.py", "acme/sub/__init__.py"], "src"),
        ("{0}", 'packages = ["acme/sub", "first"]', ["acme/sub/a.py", "first/__init__.py"], ""),
        ("{0}", "", ["lib.py"], ""),
        ("MAPPING = {{'acme.sub': '{0}/acme/sub'}}", "", ["acme/sub/__init__.py"], ""),
        ("MAPPING: dict[str, str] = {{'one': '{0}/one'}}", "", ["one.py"], ""),
        ("F.map_module('first', '{0}/py/first/__init__.py')", "", ["first/__init__.py"], "py"),
    ],
)
def test_the_files_of_an_editable_package(hook, declared, paths, root, site, tmp_path):
    source = tmp_path / "source"
    for path in [*(source / root / each for each in paths), source / "tests/__init__.py"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (source / "pyproject.toml").write_text(declared)
    origin = json.dumps({"url": source.as_uri(), "dir_info": {"editable": True}})
    Made("lib", {"hook.pth": hook.format(source)}).install(site, direct_url=origin)
    assert sorted(catalog.contents("lib").places) == sorted(paths)
    assert set(editable.import_roots_within([tmp_path])) == {source / root}


def test_an_editable_package_in_a_folder_of_another_name_is_sent(site, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/__init__.py").touch()
    origin = json.dumps({"url": tmp_path.as_uri(), "dir_info": {"editable": True}})
    hook = f"MAPPING = {{'lib': '{tmp_path}/code'}}"
    Made("lib", {"finder.py": hook}).install(site, direct_url=origin)
    (entry,) = catalog.describe((tmp_path,))
    assert (entry.origin, entry.modules) == (Origin.EDITABLE, ["lib"])


@pytest.mark.parametrize(
    ("version", "summary", "tag", "how", "stays"),
    [
        ("2.0", "Public", PURE, {}, True),
        ("1.0", "Public", MAC, {}, True),
        ("1.0", "Public", PURE, {}, False),
        ("2.0", "Private", MAC, {}, False),
        ("2.0", "Public", PURE, {"direct_url": FROM_GIT}, False),
    ],
)
def test_a_dependency_on_a_shared_server(version, summary, tag, how, stays, site, tmp_path):
    Made("lib", "", version, tag=tag, summary=summary).install(site, **how)
    Made("lib", "", summary="Public").install(tmp_path / "host")
    hosts = installed.distributions([str(tmp_path / "host")])["lib"]
    assert matching.may_serve_as_dependency(hosts, *catalog.describe(())) == stays


def difference(hosts, tmp_path):
    hosts.install(tmp_path / "host")
    (entry,) = catalog.describe(())
    files = Contents(installed.distributions([str(tmp_path / "host")])["lib"])
    return matching.difference(entry, files, catalog.contents("lib").source_hashes)
