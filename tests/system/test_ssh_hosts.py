"""Hosts and ssh configurations on which little more than `ssh HOST true` works."""

import contextlib
import getpass
import os
import socket
import subprocess
import sys
from importlib import metadata

import psutil
import pytest

from kcoral_jupyter.hosts.launchers import ssh_options
from kcoral_jupyter.version import __version__
from tests.compat.releases import COMMITS
from tests.support import programs
from tests.support.notebook import BIN
from tests.support.paths import ROOT
from tests.support.server import closed_port, eventually, is_gone
from tests.support.slowlink import SlowLink
from tests.support.sshd import Host, wheelhouse

CONNECT = "%kcoral_connect ssh://GpuBox"


@pytest.fixture
def host(tmp_path):
    """A host whose PATH has our command. It is not running yet."""
    return Host(tmp_path, KCORAL_HOME=tmp_path / "far", PATH=f"{BIN}:/usr/bin:/bin")


def assert_survives_a_drop(notebook, then=""):
    notebook.remote("only_there = (n for n in [7])")
    notebook.run(then)
    psutil.Process(notebook.pid).children()[0].kill()
    assert notebook.remote("next(only_there)").result == "7"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_host_that_allows_only_a_command(host, open_notebook):
    host.restrict(
        "DisableForwarding yes\nAllowTcpForwarding no\nAllowStreamLocalForwarding no\n"
        "PermitTTY no\nMaxSessions 1"
    )
    host.configure("RequestTTY force")
    with host.running():
        notebook = open_notebook(**host.env)
        notebook.run(CONNECT)
        assert len(host.logins()) == 1
        assert_survives_a_drop(notebook)


def test_the_users_forwards_and_master_are_left_to_their_terminal(host, open_notebook):
    ports = [closed_port() for _ in range(3)]
    host.configure(
        f"LocalForward {ports[0]} 127.0.0.1:{host.port}\nDynamicForward {ports[1]}\n"
        f"RemoteForward {ports[2]} 127.0.0.1:{host.port}\nExitOnForwardFailure yes\n"
        f"ControlMaster auto\nControlPath {host.folder}/m"
    )
    with host.running():
        open_notebook(**host.env).run(CONNECT)
        assert not any(map(is_listening, ports))
        with subprocess.Popen([host.folder / "ssh", "-N", "GpuBox"]) as terminal:
            try:
                eventually((host.folder / "m").exists)
                before = psutil.Process(terminal.pid).net_connections("tcp")
                (host.folder / "user.pub").unlink()  # Only the master can get in now.
                notebook = open_notebook(**host.env)
                notebook.run(CONNECT)
                assert_survives_a_drop(notebook)
                assert len(psutil.Process(terminal.pid).net_connections("tcp")) == len(before)
            finally:
                terminal.terminate()


@pytest.mark.parametrize(
    ("sshd", "bashrc"),
    [
        ("ForceCommand bash -i", ""),
        ("ForceCommand script -qc bash /dev/null", ""),
        ('ForceCommand script -qc "$SSH_ORIGINAL_COMMAND" /dev/null', ""),
        ("", "exec sh"),
        ("", "exec zsh -i"),
        ("", "exec tcsh"),
        ("", "read one; read two; read three"),
        ("", "printf hello; read answer; (for n in $(seq 100); do echo hi; sleep .05; done) &"),
    ],
)
def test_a_shell_in_the_way(host, open_notebook, sshd, bashrc):
    for program in {"script", "zsh", "tcsh"} & {*sshd.split(), *bashrc.split()}:
        programs.require(program)
    host.restrict(sshd)
    (host.home / ".bashrc").write_text(bashrc)
    with host.running():
        notebook = open_notebook(**host.env)
        notebook.run(CONNECT)
        assert notebook.remote("6 * 7").result == "42"


@pytest.mark.parametrize("shell", ["tcsh", "fish", "zsh", "dash"])
def test_other_shells_run_our_command(host, open_notebook, shell):
    host.restrict(f'ForceCommand exec {programs.require(shell)} -c "$SSH_ORIGINAL_COMMAND"')
    with host.running():
        assert "ssh://GpuBox" in open_notebook(**host.env).run(CONNECT).notices


@pytest.mark.parametrize("config", ["StdinNull yes\nRequestTTY no", "RemoteCommand tmux new -A"])
def test_a_config_that_is_for_other_uses(host, open_notebook, config):
    host.configure(config)
    with host.running():
        assert "ssh://GpuBox" in open_notebook(**host.env).run(CONNECT).notices


@pytest.mark.parametrize(
    ("config", "name", "limit"),
    [
        ("", "GpuBox", "15"),
        ("ConnectTimeout 60", "GpuBox", "60"),
        ("", "Inner", "none"),
        ("ProxyCommand log-in-with-a-browser %h", "GpuBox", "none"),
    ],
)
def test_a_proxy_has_time_for_its_own_login(host, config, name, limit):
    host.configure(config)
    ssh = str(host.folder / "ssh")
    settings = subprocess.check_output([ssh, "-G", *ssh_options.for_host(ssh, [name]), name])
    assert f"connecttimeout {limit}" in settings.decode().splitlines()


def test_a_host_that_runs_no_command_is_named(host, open_notebook):
    host.restrict("ForceCommand echo Your client has no PTY")
    with host.running():
        said = open_notebook(**host.env).fails(CONNECT, "ConnectError").traceback
    assert "Your client has no PTY" in said and "SSH over exposed TCP" in said


def test_a_program_that_only_reads_is_not_waited_for(host, open_notebook):
    (host.home / ".bashrc").write_text(f"echo Welcome; exec {programs.require('fish')}")
    with host.running():
        said = open_notebook(**host.env).fails(CONNECT, "ConnectError").traceback
    assert "Welcome" in said and "start-up file" in said and "90 s" not in said


def test_a_banner_is_shown_while_the_login_waits(host, open_notebook, tmp_path):
    (tmp_path / "banner").write_text("To log in, visit https://example.com/a/1\n")
    host.restrict(f"Banner {tmp_path}/banner")
    host.configure("LogLevel ERROR")
    (host.home / ".bashrc").write_text(f"until [ -e {tmp_path}/visited ]; do sleep .1; done")
    with host.running():
        notebook = open_notebook(**host.env)
        cell = notebook.start(CONNECT)
        notebook.wait_until(lambda: "https://example.com/a/1" in cell.notices)
        eventually(lambda: len(host.logins()) == 2)  # A slow host is probed, and not given up on.
        (tmp_path / "visited").touch()
        assert notebook.finish(cell).status == "ok"


def test_a_long_round_trip(host, open_notebook):
    with host.running(), contextlib.closing(SlowLink(host.port, rtt=0.7)) as link:
        notebook = open_notebook(**host.env)
        notebook.run(f"{CONNECT}:{link.port}")
        assert notebook.remote("6 * 7").result == "42"


@pytest.mark.skipif(os.geteuid() or sys.platform != "linux", reason="needs to mount")
@pytest.mark.parametrize("mode", ["rw", "ro"])
def test_each_login_has_its_own_tmp(open_notebook, tmp_path, mode):
    """The test's files and the checkout may be in /tmp too, so they are put back."""
    host = Host(tmp_path, KCORAL_HOME=tmp_path / "far", PATH=f"{BIN}:/usr/bin:/bin")
    (tmp_path / "login").write_text(
        f"mount --bind /tmp /mnt; mount -t tmpfs none /tmp\n"
        f"for each in {tmp_path} {BIN.parents[1]}; do case $each in /tmp/*)\n"
        "mkdir -p $each; mount --bind /mnt/${each#/tmp/} $each;; esac; done\n"
        f'mount -o remount,{mode} /tmp; exec sh -c "$SSH_ORIGINAL_COMMAND"'
    )
    host.restrict(f"ForceCommand {programs.require('unshare')} --mount sh {tmp_path}/login")
    with host.running():
        notebook = open_notebook(**host.env)
        notebook.run(CONNECT)
        assert_survives_a_drop(notebook)


def test_all_goes_in_the_chosen_home_whatever_the_laptop_is_called(open_notebook, tmp_path):
    with Host(tmp_path, **wheelhouse()).running() as host:
        (quota := host.home / "quota").write_text(
            "#!/bin/sh\n[ -e ~/full ] && echo /dev/sda 900 1000 1000"
        )
        quota.chmod(0o755)
        (host.home / ".profile").write_text("PATH=$HOME:$PATH")
        (host.home / "full").touch()
        notebook = open_notebook(**host.env)
        cell = notebook.fails(CONNECT, "ConnectError")
        assert "0.50 GB" in cell.traceback and "--home" in cell.traceback
        assert "Downloading" not in cell.notices
        (host.home / "full").unlink()
        notebook.run(f"{CONNECT} --home {tmp_path}/disk")
        prefix = notebook.remote("import sys\nprint(sys.prefix)").stdout
        assert prefix.startswith(f"{tmp_path}/disk/kcoral-jupyter/")
        assert list((tmp_path / "disk/kcoral-jupyter/projects").iterdir())
        assert_survives_a_drop(notebook, "import socket\nsocket.gethostname = lambda: 'dhcp-17'")
        assert {each.name for each in host.home.iterdir()} == {"quota", ".profile"}


def test_a_running_session_is_attached_to_from_another_environment(open_notebook, tmp_path):
    with Host(tmp_path, **wheelhouse()).running() as host:
        first = open_notebook(**host.env)
        first.run(f"{CONNECT} --name Night")
        first.remote("running = (n for n in [5])")
        first.kill()
        second = open_notebook(KCORAL_HOME=str(tmp_path / "another laptop"), **host.env)
        second.run("import socket\nsocket.gethostname = lambda: 'dhcp-17'")
        second.run(f"{CONNECT} --attach night")
        assert second.remote("next(running)").result == "5"
        assert_survives_a_drop(second)
        assert len(list(host.home.glob(".cache/*/*/envs/*/release.json"))) == 1


@pytest.mark.parametrize(
    ("words", "tail"), [("run python", "-- -c pass"), ("devices", ""), ("doctor", "")]
)
def test_commands_keep_to_the_chosen_home(host, tmp_path, words, tail):
    command = [BIN / "kcoral-jupyter", *words.split(), "--url", "ssh://GpuBox", "--home", "~/a b"]
    with host.running():
        subprocess.run([*command, *tail.split()], env=os.environ | host.env, check=True)
    assert (host.home / "a b/kcoral-jupyter/logs").exists() and not (tmp_path / "far").exists()


def test_what_0_2_0_left_on_a_host_is_found(open_notebook, tmp_path):
    archive = subprocess.run(["git", "archive", COMMITS["0.2.0"]], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs a clone with the commit of 0.2.0")
    (old := tmp_path / "old").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=old, check=True)
    about = metadata.distribution("kcoral-jupyter").read_text("METADATA")
    (info := old / "kcoral_jupyter-0.2.0.dist-info").mkdir()
    (info / "METADATA").write_text(about.replace(f"Version: {__version__}", "Version: 0.2.0"))
    with Host(tmp_path, **wheelhouse()).running() as host:
        first = open_notebook(PYTHONPATH=f"{old}:{old}/server", **host.env)
        assert first.run("import kcoral_jupyter as k\nk.__version__").result == "'0.2.0'"
        first.run(f"{CONNECT} --name night")
        server = int(first.remote("import psutil\nx = 42\npsutil.Process().parent().ppid()").result)
        (record,) = host.home.glob(".cache/*/*/envs/*/release.json")
        (project,) = host.home.glob(".local/*/*/projects/*/*")
        first.kill()
        second = open_notebook(folder=first.folder, **host.env)
        before = record.read_text()
        said = second.fails(CONNECT, "ConnectError").traceback
        assert "night" in said and f"kill {server}" in said and record.read_text() == before
        psutil.Process(server).terminate()
        eventually(lambda: is_gone(server))
        second.run(f"{CONNECT} --attach night")
        assert second.remote("x").result == "42"
        assert second.remote("import sys\nprint(sys.prefix)").stdout == f"{record.parent}\n"
        assert list(host.home.glob(".local/*/*/projects/*/*")) == [project]


def test_an_attach_finds_the_home_or_else_asks_for_it(host, open_notebook, tmp_path):
    laptop = {"KCORAL_HOME": str(tmp_path / "laptop"), **host.env}
    with host.running():
        first = open_notebook(**laptop)
        said = first.fails(f"{CONNECT} --home {tmp_path}/known", "ConnectError").traceback
        assert f"{tmp_path}/known is not a folder" in said
        first.run(f"{CONNECT} --home {tmp_path}/disk --name Night")
        first.remote("running = (n for n in [5])")
        first.kill()
        stranger = open_notebook(**host.env)
        said = stranger.fails(f"{CONNECT} --attach night", "ConnectError").traceback
        assert f"looked for in {tmp_path}/far" in said and "`--home PATH`" in said
        second = open_notebook(**laptop)
        second.run(f"{CONNECT} --attach night")
        assert second.remote("next(running)").result == "5"
        second.run(f"%kcoral_disconnect --discard\n{CONNECT} --name night")
        second.remote("running = (n for n in [6])")
        second.kill()
        third = open_notebook(**laptop)
        third.run(f"{CONNECT} --attach night")
        assert third.remote("next(running)").result == "6"


def test_a_providers_line_is_answered_with_what_works(host, open_notebook, kernel):
    """The host's own config is replaced by the lines that the error gives."""
    (host.folder / "config").write_text(
        f"Host *\nHostKeyAlias known\nIdentitiesOnly yes\nUserKnownHostsFile {host.folder}/known\n"
    )
    line = f"ssh -p {host.port} -i {host.folder}/user {getpass.getuser()}@127.0.0.1"
    with host.running():
        notebook = open_notebook(kernel=kernel, **host.env)
        said = notebook.fails(f"%kcoral_connect {line}", "UsageError").traceback
        url, *config = (each for each in said.splitlines() if each.startswith(" "))
        host.configure("\n".join(config))
        notebook.run(f"%kcoral_connect {url}")
        assert notebook.remote("6 * 7").result == "42"
