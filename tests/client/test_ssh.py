"""`ssh://` against a real sshd on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import programs
from tests.support.notebook import BIN
from tests.support.server import closed_port, eventually, is_gone


@pytest.fixture
def ssh_env(tmp_path):
    """The environment in which `ssh GpuBox` reaches an sshd, whose PATH has our command."""
    sshd, ssh, port = programs.require("/usr/sbin/sshd"), programs.require("ssh"), closed_port()
    for name in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True
        )
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {tmp_path}/user.pub\n"
        f"SetEnv KCORAL_HOME={tmp_path}/far PATH={BIN}:/usr/bin:/bin\n"
    )
    (tmp_path / "known").write_text(f"known {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "config").write_text(
        f"Host GpuBox\nHostKeyAlias known\nHost *\nHostName 127.0.0.1\nPort {port}\n"
        f"IdentityFile {tmp_path}/user\nUserKnownHostsFile {tmp_path}/known\n"
    )
    (tmp_path / "ssh").write_text(f'#!/bin/sh\nexec {ssh} -F {tmp_path}/config "$@"\n')
    (tmp_path / "ssh").chmod(0o755)
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sshd, "-D", "-f", tmp_path / "sshd_config"]) as daemon:
        eventually(is_listening)
        yield {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        daemon.terminate()


def test_a_tunnel_is_opened_and_opened_again(ssh_env, open_notebook, kernel, tmp_path):
    notebook = open_notebook(kernel=kernel, **ssh_env)
    assert "ssh://GpuBox" in notebook.run("%kcoral_connect ssh://GpuBox").notices
    cell = notebook.start_remote(
        "import os, time\nprint(os.getpid())\n"
        f"while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.01)\nprint(os.getcwd())",
        "\n",
    )
    (tunnel,) = psutil.Process(notebook.pid).children()
    assert "kcoral1_" not in " ".join(tunnel.cmdline())
    tunnel.kill()
    (tmp_path / "go").touch()
    worker, folder = notebook.finish(cell).stdout.splitlines()
    assert cell.status == "ok" and folder.startswith(str(tmp_path / "far"))
    server = psutil.Process(int(worker)).parent().ppid()
    notebook.close()
    eventually(lambda: is_gone(int(worker)) and is_gone(server))


def test_a_session_over_ssh_can_be_rejoined(ssh_env, open_notebook):
    first = open_notebook(**ssh_env)
    first.run(f"%kcoral_connect ssh://GpuBox --name night --python {sys.executable}")
    first.remote("x = 42")
    (tunnel,) = psutil.Process(first.pid).children()
    first.kill()
    second = open_notebook(**ssh_env)
    second.run("%kcoral_connect ssh://GpuBox --attach night")
    assert second.run("x").result == "42"
    eventually(lambda: is_gone(tunnel.pid))


def test_what_goes_wrong_is_named(ssh_env, open_notebook, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare env"], check=True
    )
    notebook = open_notebook(**ssh_env)
    for arguments, cause in (
        (f"GpuBox --python '{tmp_path}/bare env/bin/python'", "-m pip install"),
        (f"GpuBox --python 'no;touch {tmp_path}/ran'", "There is no no;touch"),
        ("stranger", "Host key verification failed"),
        (f"GpuBox:{closed_port()}", "Connection refused"),
    ):
        assert (
            cause in notebook.fails(f"%kcoral_connect ssh://{arguments}", "ConnectError").traceback
        )
    assert not (tmp_path / "ran").exists()
