"""The name by which a host knows a laptop's environment."""

import hashlib
import shutil
import socket
import sys

import pytest

from kcoral_jupyter.hosts.bootstrap.places import environment_of
from kcoral_jupyter.hosts.launchers import identity


@pytest.fixture
def names(monkeypatch, tmp_path):
    def names(*prefixes, host="MacBook-Pro.local", laptop="mine"):
        """The names in a new process, which sees the packages of each of `prefixes`."""
        with monkeypatch.context() as patch:
            (tmp_path / laptop).mkdir(exist_ok=True)
            patch.setenv("HOME", str(tmp_path / laptop))
            patch.setenv("KCORAL_HOME", str(tmp_path / laptop / "kcoral"))
            patch.setattr(socket, "gethostname", lambda: host)
            patch.setattr(sys, "prefix", prefixes[0])
            patch.setattr(sys, "path", [f"{p}/lib/python3.12/site-packages" for p in prefixes])
            return identity.names.__wrapped__()

    return names


def test_the_name_outlasts_a_host_name_and_a_launch_by_uv(names):
    overlay = "/uv/archive-v0/ugIU"
    found = {
        names("/a/.venv")[0],
        names("/a/.venv", host="dhcp-17")[0],
        names("/uv/builds-v0/.tmpZHLL", overlay, "/a/.venv")[0],
        names("/uv/builds-v0/.tmp0LZO", overlay, "/a/.venv")[0],
    }
    assert len(found) == 1
    assert names("/uv/builds-v0/.tmpZHLL", overlay)[0] == names("/uv/archive-v0/other")[0]


def test_environments_and_laptops_stay_apart(names, tmp_path):
    first = names("/a/.venv")[0]
    shutil.copytree(tmp_path / "mine", tmp_path / "clone")
    others = [
        names("/b/.venv"),
        names("/uv/builds-v0/.tmpZHLL", "/c/.venv"),
        names("/a/.venv", laptop="yours"),
        names("/a/.venv", laptop="clone"),
    ]
    assert len({first, *(name for name, _ in others)}) == 5


@pytest.fixture
def old(tmp_path):
    """The environment that release 0.2.0 has made on a host."""
    which = hashlib.sha256(b"('MacBook-Pro.local', '/a/.venv')").hexdigest()[:10]
    (old := tmp_path / "envs" / "py{}.{}-{}".format(*sys.version_info[:2], which)).mkdir(
        parents=True
    )
    return old


def test_an_environment_of_0_2_0_is_found_and_kept(names, old):
    assert environment_of(old.parent, *names("/a/.venv")) == old
    assert environment_of(old.parent, *names("/a/.venv", host="dhcp-17")) == old
    assert environment_of(old.parent, *names("/a/.venv", laptop="yours")) != old


def test_it_is_found_by_the_name_that_the_laptop_had_for_another_host(names, old):
    names("/a/.venv")
    assert environment_of(old.parent, *names("/a/.venv", host="dhcp-17")) == old


def test_it_is_found_by_a_macs_own_name(names, old, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert environment_of(old.parent, *names("/a/.venv", host="dhcp-17")) != old
    (tmp_path / "scutil").write_text("#!/bin/sh\necho MacBook-Pro\n")
    (tmp_path / "scutil").chmod(0o755)
    assert environment_of(old.parent, *names("/a/.venv", host="dhcp-17")) == old
