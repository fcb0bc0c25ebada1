"""The HTTP process: its keys, its cache, clients that hang up, TLS, and how it starts and stops."""

import contextlib
import json
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.http import calling, digest, parts, problem, uploading
from tests.support.programs import require
from tests.support.server import closed_port, command, eventually, is_gone

HTTP = "--device", "cpu", "--http-port", "0"
SLEEP = calling("import time\ntime.sleep(600)")
LATER_CLOCK = """
import os, time
real = time.time
time.time = lambda: real() + 31 * 86400 * os.path.exists(os.path.dirname(__file__) + "/later")
"""


def http_process(server):
    for child in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.Error):
            if "kcoral_server.http" in child.cmdline():
                return child
    return None


def missing(http, *blobs):
    return http.post(uploading(*blobs)).json().get("missing_blobs", [])


def send_only(http, program):
    """Send a request, and give its connection without waiting for the answer."""
    request = httpx.Request("POST", http.bare, files=parts(program))
    fields = [*request.headers.items(), ("Authorization", f"Bearer {http.key}")]
    head = "".join(f"{name}: {value}\r\n" for name, value in fields)
    connection = socket.create_connection(("127.0.0.1", http.port))
    connection.sendall(f"POST /execute HTTP/1.1\r\n{head}\r\n".encode() + request.read())
    return connection


def test_a_key_is_listed_capped_and_revoked_but_never_written(start_server, new_user):
    server = start_server(*HTTP)
    http = new_user(server, "--workspace", "vision", "--max-priority", "7")
    rows = map(str.split, command(server.home, "token", "list").stdout.splitlines())
    ((name, *rights),) = (row[:3] for row in rows if row[3] == "http")
    assert rights == ["vision", "7"]
    assert "not a valid token" in server.ask("sessions", token=http.key).stderr
    assert http.client.get(f"/{http.key}/health").status_code == 404
    with ThreadPoolExecutor() as threads:
        running = threads.submit(http.post, SLEEP)
        eventually(lambda: http.load() == (1, 0))
        (job,) = json.loads(server.ask("sessions", "--json").stdout)
        assert (job["owner"], job["workspace"], job["priority"]) == (name, "vision", 7)
        command(server.home, "token", "revoke", name)
        assert problem(running.result())[0] == 401
    assert "wrong or revoked" in problem(http.client.get("/health"))[2]
    new_key = new_user(server).key
    files = [path for path in server.home.rglob("*") if path.is_file()]
    written = b"".join(bytes(path) + path.read_bytes() for path in files).decode("latin-1")
    assert http.key[-32:] not in written and new_key[-32:] not in written


def test_a_key_in_the_wrong_place_is_not_shown(http, open_notebook):
    notebook = open_notebook(KCORAL_URL=http.url.replace("any:", ""))
    for line in ("%kcoral_connect", f"%kcoral_connect {http.key}", f"%kcoral_connect -{http.key}"):
        cell = notebook.fails(line, "UsageError")
        assert "Revoke" in cell.traceback and http.key[-32:] not in cell.traceback


def test_tokens_and_keys_expire(start_server, new_user, open_notebook, tmp_path):
    (clock := tmp_path / "clock").mkdir()
    (clock / "sitecustomize.py").write_text(LATER_CLOCK)
    server = start_server(*HTTP, PYTHONPATH=str(clock))
    lasting = server.token
    server.token = server.new_token("guest", "--expires", "30d")
    http = new_user(server, "--expires", "30d")
    notebook = open_notebook(server, "kcoral")
    worker = int(notebook.remote("import os\nos.getpid()").result)
    assert http.load() == (1, 0)
    (clock / "later").touch()
    eventually(lambda: is_gone(worker))
    assert any(server.home.glob("sessions/*/worker/values"))
    assert "The token of guest expired at" in server.ask("sessions", token=server.token).stderr
    status, _, message = problem(http.client.get("/health"))
    assert status == 401 and "expired at" in message
    assert server.ask("sessions", token=lasting).returncode == 0
    listed = command(server.home, "token", "list", PYTHONPATH=str(clock)).stdout
    assert (listed.count("(expired)"), listed.count("never")) == (2, 1)


@pytest.mark.parametrize("life", ["0", "30", "soon", "99999999d"])
def test_an_expiry_that_makes_no_sense(tmp_path, life):
    refused = command(tmp_path, "token", "create", "a", "--expires", life)
    assert refused.returncode and "--expires" in refused.stderr and not refused.stdout


def test_a_cached_blob_is_its_users_alone(http, http_server, new_user):
    secret = b"one user's blob"
    assert missing(http, secret) == [digest(secret)]
    assert http.post(uploading(secret), secret).json()["status"] == "COMPLETED"
    assert missing(http, secret) == []
    assert missing(new_user(http_server), secret) == [digest(secret)]
    (stored,) = http_server.home.glob(f"cache/http/*/{digest(secret)}")
    if "Sandbox: bubblewrap" in http_server.console:
        looked = http.post(calling(f"import os\nreturn os.path.exists({str(stored)!r})"))
        assert looked.json()["results"]["value"]["value"] is False
    stored.write_bytes(b"damaged")
    assert missing(http, secret) == [digest(secret)]


def test_the_cache_drops_what_was_used_longest_ago(start_server, new_user):
    http = new_user(start_server(*HTTP, "--cache-gib", "0.001"))
    a, b, c, huge = b"a" * 400_000, b"b" * 400_000, b"c" * 400_000, bytes(2 << 20)
    for sent in (a, b, None, c, huge):
        answer = http.post(uploading(sent), sent) if sent else http.post(uploading(a))
        assert answer.json()["status"] == "COMPLETED"
    assert missing(http, a, b, c, huge) == [digest(b), digest(huge)]


def test_with_no_cache(start_server, new_user):
    http = new_user(start_server(*HTTP, "--cache-gib", "0"))
    assert http.post(uploading(b"x"), b"x").json()["status"] == "COMPLETED"
    assert missing(http, b"x") == [digest(b"x")]


@pytest.mark.system
def test_large_bodies_are_not_held_in_memory(start_server, new_user):
    server = start_server(*HTTP)
    http = new_user(server)
    blob = bytes(range(256)) * (800 << 10)
    program = uploading(blob)
    program["instructions"].append({"op": "return", "key": "k", "value": {"$ref": digest(blob)}})
    assert blob in http.post(program, blob).content
    if psutil.LINUX:
        with open(f"/proc/{http_process(server).pid}/status") as status:
            (peak,) = (int(line.split()[1]) << 10 for line in status if "VmHWM" in line)
        assert peak < len(blob)


def test_a_client_that_hangs_up_frees_its_place(start_server, new_user, tmp_path):
    server = start_server(*HTTP, "--num-workers", "1", "--max-queued", "1")
    http = new_user(server)
    pid = tmp_path / "pid"
    stubborn = calling(
        "import os, pathlib, signal, time\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n"
        f"pathlib.Path({str(pid)!r}).write_text(str(os.getpid()))\ntime.sleep(600)"
    )
    with send_only(http, stubborn):
        worker = int(eventually(lambda: pid.exists() and pid.read_text()))
        with send_only(http, SLEEP):
            eventually(lambda: http.load() == (1, 1))
            refused = http.post(SLEEP)
            assert problem(refused)[:2] == (503, "busy") and refused.headers["retry-after"] == "1"
        eventually(lambda: http.load() == (1, 0))
    eventually(lambda: is_gone(worker) and http.load() == (0, 0))
    eventually(lambda: not any((server.home / "cache/http/requests").iterdir()))


def test_a_stopping_server_answers_the_program_that_runs(start_server, new_user, gate, tmp_path):
    server = start_server(*HTTP)
    http = new_user(server)
    with ThreadPoolExecutor() as threads:
        began = tmp_path / "began"
        running = threads.submit(http.post, calling(f"open({str(began)!r}, 'w')\n{gate.code}"))
        eventually(began.exists)
        child = http_process(server).pid
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: "waiting for a running cell" in server.console)
        assert problem(http.post(SLEEP))[:2] == (503, "busy")
        gate.open()
        assert running.result().json()["status"] == "COMPLETED"
    assert server.process.wait(60) == 0 and is_gone(child)


def test_the_process_is_restarted_and_ends_with_a_killed_server(start_server, new_user):
    server = start_server(*HTTP)
    http = new_user(server)
    first = eventually(lambda: http_process(server))
    first.kill()
    eventually(lambda: is_gone(first.pid))
    with send_only(http, SLEEP):
        eventually(lambda: http.load() == (1, 0))
        family = server.descendants()
        server.process.kill()
        eventually(lambda: all(map(is_gone, family)))


def test_tls(start_server, new_user, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([require("openssl"), *request.split(), "-out", cert, "-keyout", key], check=True)
    refused = command(tmp_path, "server", *HTTP, "--http-cert", cert)
    assert refused.returncode == 1 and "its private key" in refused.stderr
    server = start_server(*HTTP, "--host", "0.0.0.0", "--http-cert", cert, "--http-key", key)
    http = new_user(server, verify=ssl.create_default_context(cafile=cert))
    assert http.url.startswith("https://") and "unencrypted" not in server.console
    assert http.post(calling("return 7")).json()["results"]["value"]["value"] == 7


def test_plain_http_beyond_loopback_must_be_asked_for(start_server, http_server, tmp_path):
    for host in ("0.0.0.0", "::"):
        refused = command(tmp_path, "server", "--port", "0", *HTTP, "--host", host)
        assert refused.returncode == 1 and "--http-cert, or --http-plaintext" in refused.stderr
    assert "unencrypted" in start_server(*HTTP, "--host", "0.0.0.0", "--http-plaintext").console
    assert "unencrypted" not in http_server.console


def test_what_is_refused_at_the_start(tmp_path):
    def refusal(*flags, **env):
        ran = command(tmp_path, "server", "--port", "0", *flags, **env)
        assert ran.returncode == 1 and "Traceback" not in ran.stderr
        return ran.stderr

    with socket.create_server(("127.0.0.1", port := closed_port())):
        assert f"--http-port {port}: Address already in use" in refusal("--http-port", str(port))
    assert "needs --http-port" in refusal("--http-cert", __file__)
    assert "no --http-cert" in refusal(*HTTP, "--http-plaintext", "--http-cert", __file__)
    assert "needs --http-cert" in refusal(*HTTP, "--http-key", __file__)
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['uvicorn'] = None")
    assert "pip install 'kcoral-jupyter[http]'" in refusal(*HTTP, PYTHONPATH=str(tmp_path))
