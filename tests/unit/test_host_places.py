"""Where things go on a host, and disks and indexes that are not as they should be."""

import errno
import fcntl
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from kcoral_jupyter.hosts.bootstrap import places, room
from kcoral_jupyter.hosts.bootstrap.installer import run_installer
from kcoral_jupyter.hosts.bootstrap.messages import HostError
from kcoral_jupyter.hosts.bootstrap.private_env import PrivateEnv
from tests.support.server import closed_port


@pytest.fixture(autouse=True)
def account(tmp_path):
    variables = {"HOME": str(tmp_path), "PATH": f"{tmp_path}:/usr/bin:/bin"}
    with mock.patch.dict(os.environ, variables, clear=True, PIP_CONFIG_FILE=os.devnull):
        yield


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("typed", ["~/disk", "disk", "$HOME/disk"])
def test_a_chosen_home_gets_a_folder_of_ours(tmp_path, typed):
    assert places.settle(typed).is_relative_to(tmp_path / "disk" / "kcoral-jupyter")
    assert os.environ["KCORAL_HOME"] == str(tmp_path / "disk" / "kcoral-jupyter")


def test_a_home_in_an_unset_variable():
    with pytest.raises(HostError, match="not set"):
        places.settle("$SCRATCH/me")


def test_runpod_uses_the_disk_that_lasts_unless_sessions_are_elsewhere(tmp_path, monkeypatch):
    (disk := tmp_path / "workspace").mkdir()
    monkeypatch.setattr(places, "_RUNPOD_DISK", disk)
    assert not places.settle("").is_relative_to(disk)
    os.environ["RUNPOD_POD_ID"] = "pod"
    (earlier := tmp_path / ".local/share/kcoral-jupyter").mkdir(parents=True)
    assert not places.settle("").is_relative_to(disk) and "KCORAL_HOME" not in os.environ
    earlier.rmdir()
    assert places.settle("").is_relative_to(disk)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("quota", "Filesystem blocks quota limit\nnas:/home 900000* 800000 1000000 6days 1 0 0"),
        ("lfs", "/lustre/a/long/name\n      900000  1000000  0  -  12  0  0  -"),
    ],
)
def test_a_quota_counts(tmp_path, command, said):
    program(tmp_path / command, f"echo '{said}'; exit 1")
    room.require_room(tmp_path / "new", 10**8, "torch")
    with pytest.raises(HostError, match=r"torch.* 3\.00 GB.* 0\.10 GB.*--home"):
        room.require_room(tmp_path / "new", 3 * 10**9, "torch")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_a_noexec_disk_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.raises(HostError, match=r"noexec.*--home"):
        room.require_runnable(tmp_path)


def uv_is_given(folder, options=()):
    """The variables that uv gets in an installation."""
    program(folder / "uv", "env")
    said = []
    env = PrivateEnv(folder / "envs" / "one", list(options), said.append)
    with env.locked():
        env.unpack(["six"], "there", [])
    return dict(line.split("=", 1) for line in said if line.startswith("UV_"))


def test_a_disk_with_no_locks(tmp_path, monkeypatch):
    def flock(file, how, real=fcntl.flock):
        if os.path.realpath(f"/dev/fd/{file.fileno()}").startswith(str(tmp_path)):
            raise OSError(errno.ENOSYS, "Function not implemented")
        real(file, how)

    monkeypatch.setattr(fcntl, "flock", flock)
    assert uv_is_given(tmp_path)["UV_NO_CACHE"] == "1"


def test_a_large_login_node_gets_few_compilers(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 256)
    assert uv_is_given(tmp_path)["UV_CONCURRENT_INSTALLS"] == "8"


def test_a_dead_index_is_skipped_unless_the_notebook_names_it(tmp_path):
    hosts, named = (f"http://127.0.0.1:{closed_port()}/{each}" for each in "ab")
    os.environ["PIP_EXTRA_INDEX_URL"] = hosts
    assert uv_is_given(tmp_path, [("extra-index-url", named)])["UV_EXTRA_INDEX_URL"] == named


def test_a_bad_home_is_named_with_its_fault(tmp_path, monkeypatch):
    def refusal(home):
        with pytest.raises(HostError, match=f"^--home {home} cannot be used: ") as refused:
            places.settle(home)
        return str(refused.value)

    def full(*_, **__):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    (tmp_path / "file").touch()
    for home in ("file", "file/below"):
        assert f"{tmp_path}/file is not a folder. Name a folder that you can" in refusal(home)
    monkeypatch.setattr(places.Path, "mkdir", full)
    assert "(Disk quota exceeded). Free some room" in refusal("new")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere.
    assert f"you may not write in {tmp_path}." in refusal("new")
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_RDONLY))
    assert f"{tmp_path} is on a read-only disk." in refusal("new")


@pytest.mark.parametrize(
    ("name", "error", "text"),
    [("INT", KeyboardInterrupt, None), ("KILL", HostError, "was ended by SIGKILL")],
)
def test_an_installer_that_is_stopped_has_not_failed(name, error, text):
    # A test run that a shell has put in the background ignores SIGINT, and so would its children.
    installer = (
        "import signal; signal.signal(signal.SIGINT, signal.SIG_DFL)\n"
        f"print('a\\n\\nb', end='', flush=True); signal.raise_signal(signal.SIG{name})"
    )
    said = []
    with pytest.raises(error, match=text):
        run_installer([sys.executable, "-c", installer], {}, said.append)
    assert said == ["a", "b"]
