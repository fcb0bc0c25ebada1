"""The parts of setting a host up that need no ssh."""

import base64
import contextlib
import hashlib
import http.server
import io
import os
import platform
import subprocess
import sys
import threading
import zipfile

import pytest

from kcoral_jupyter.hosts.bootstrap import get_uv, indexes
from kcoral_jupyter.hosts.bootstrap.login import login_environment
from kcoral_jupyter.hosts.bootstrap.messages import HostError, without_credentials
from kcoral_jupyter.hosts.bootstrap.private_env import PrivateEnv
from kcoral_jupyter.hosts.launchers import release


@pytest.fixture(autouse=True)
def pip_conf(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.upper().startswith(("PIP_", "UV_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    return tmp_path / "pip.conf"


def test_the_notebooks_options_come_before_uvs_and_then_pips(pip_conf, monkeypatch):
    pip_conf.write_bytes(
        b"\xef\xbb\xbf[global]\r\nindex_url = https://pip/simple\r\n"
        b"[install]\r\nextra-index-url =\r\n  https://a\r\n  https://b/%41\r\n"
    )

    def pages(*options):
        return indexes.pages_of("uv", indexes.uv_variables(list(options)))

    assert pages()[-3:] == ["https://a/uv/", "https://b/%41/uv/", "https://pip/simple/uv/"]
    monkeypatch.setenv("UV_DEFAULT_INDEX", "https://uv")
    assert pages()[-1] == "https://uv/uv/"
    mine = pages(("index-url", "https://mine"), ("find-links", "/my wheels"))
    assert (mine[0], mine[-1]) == ("/my wheels", "https://mine/uv/")
    monkeypatch.setenv("PIP_NO_INDEX", "Yes")
    assert not [page for page in pages() if page.endswith("/uv/")]


@pytest.fixture
def index():
    """An index that wants a password. Yields its URL, and its files by path."""
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            is_known = self.headers["Authorization"] == "Basic bWU6cEBzcw=="  # me:p@ss
            self.send_response(200 if is_known else 403)
            self.end_headers()
            self.wfile.write(files[self.path] if is_known else b"")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://me:p%40ss@127.0.0.1:{server.server_port}/simple", files
        server.shutdown()


def offer_uv(files, version, digest="", more=""):
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        archive.writestr(f"uv-{version}.data/scripts/uv", version)
    system = "macosx_11_0" if sys.platform == "darwin" else "musllinux_1_1"
    name = f"uv-{version}-py3-none-{system}_{platform.machine()}.whl"
    files[f"/files/{name}"] = wheel.getvalue()
    digest = digest or hashlib.sha256(wheel.getvalue()).hexdigest()
    link = f'<a href="../../files/{name}#sha256={digest}" {more}>uv</a>'
    files["/simple/uv/"] = files.get("/simple/uv/", b"") + link.encode()


def test_the_newest_uv_is_downloaded(index, tmp_path):
    url, files = index
    offer_uv(files, "0.10.1")
    offer_uv(files, "0.9.7")
    offer_uv(files, "0.11.0", more='data-yanked=""')
    get_uv.download_uv(tmp_path / "uv", {"UV_INDEX_URL": url})
    assert (tmp_path / "uv").read_text() == "0.10.1"
    assert os.access(tmp_path / "uv", os.X_OK)


def test_a_damaged_uv_is_refused(index, tmp_path):
    url, files = index
    offer_uv(files, "0.10.1", digest="0" * 64)
    with pytest.raises(HostError, match="checksum") as caught:
        get_uv.download_uv(tmp_path / "uv", {"UV_INDEX_URL": url})
    assert "p%40ss" not in str(caught.value) and not (tmp_path / "uv").exists()


def test_the_wheel_is_this_release(tmp_path):
    name, content = release.wheel()
    (tmp_path / name).write_bytes(base64.b64decode(content))
    code = "import kcoral_server.server as s, kcoral_jupyter as k; print(s.__file__, k.__file__)"
    env = os.environ | {"PYTHONPATH": str(tmp_path / name)}
    said = subprocess.check_output([sys.executable, "-c", code], env=env, cwd=tmp_path, text=True)
    assert said.count(name) == 2


def test_a_password_is_left_out_whatever_the_users_name():
    said = without_credentials("at https://me@example.com:secret@index/simple/a@1 or x@y")
    assert said == "at https://index/simple/a@1 or x@y"


@pytest.mark.parametrize(("said", "is_dropped"), [("No build", True), ("Failed to fetch", False)])
def test_an_interrupted_installation_that_fails_again(tmp_path, said, is_dropped):
    (path := tmp_path / "envs" / "one").joinpath("bin").mkdir(parents=True)
    for file, text in (("bin/python", ""), ("release.json", '{"a": 1}'), ("pending.txt", "x==1")):
        (path / file).write_text(text)
    (tmp_path / "uv").write_text(f"#!/bin/sh\necho {said}; exit 1")
    (tmp_path / "uv").chmod(0o755)
    outcome = contextlib.nullcontext() if is_dropped else pytest.raises(HostError, match=said)
    with outcome, PrivateEnv(path, [], print).locked():
        pass
    assert (path / "pending.txt").exists() != is_dropped


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_set_up_lines_are_not_on_the_shells_command_line(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("SHELL", shell)
    monkeypatch.setenv("HOME", str(tmp_path))
    show = f'{sys.executable} -c "import psutil; print(psutil.Process($$).cmdline())"'
    variables = login_environment(["export KEY=hunter2", f'export SEEN="$({show})"'])
    assert variables["KEY"] == "hunter2"
    assert "-ic" in variables["SEEN"] and "hunter2" not in variables["SEEN"]
