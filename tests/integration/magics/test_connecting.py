import http.server
import threading
import time

import pexpect
from jupyter_client.session import Session

from tests.support.notebook import BIN
from tests.support.server import closed_port, command, eventually, is_gone


def test_after_a_failed_connect_no_cell_runs_anywhere(server, open_notebook, kernel):
    notebook = open_notebook(server, kernel)
    notebook.remote("import numpy\nkept = numpy.ones(1_000_000)")
    for url, error, cause in (
        (f"127.0.0.1:{closed_port()}", "NoServer", "nothing is listening"),
        ("tcp://:8000", "UsageError", "host is missing"),
        (server.token, "UsageError", "does not belong in a notebook"),
    ):
        failed = notebook.fails(f"%kcoral_connect {url}", error)
        assert cause in failed.traceback and server.token not in failed.traceback
        assert (
            "%kcoral_connect failed"
            in notebook.fails(notebook.magic + "1", "ConnectError").traceback
        )
    notebook.run(f"%kcoral_connect ' HTTP://127.0.0.1:{server.port}/ '  # as people type it")
    assert notebook.remote("len(kept)").result == "1000000"


def test_an_http_server_is_named(open_notebook, server):
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), http.server.BaseHTTPRequestHandler
    ) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        notebook = open_notebook(KCORAL_TOKEN=server.token)
        failed = notebook.fails(
            f"%kcoral_connect http://127.0.0.1:{web.server_port}", "ConnectError"
        )
        web.shutdown()
    assert "An HTTP server answers" in failed.traceback


def test_tokens_that_are_refused(server, open_notebook, tmp_path):
    foreign = command(tmp_path / "elsewhere", "token", "create", "me").stdout
    revoked = server.new_token(f"revoked in {tmp_path.name}")
    command(server.home, "token", "revoke", f"REVOKED in {tmp_path.name}")
    notebook = open_notebook()
    for token, cause in (
        ("", "A token is needed"),
        ("nonsense", "not a valid token"),
        (server.token[:-5], "cut short"),
        (foreign, "wrong or revoked"),
        (revoked, "wrong or revoked"),
    ):
        notebook.run(f"import os; os.environ['KCORAL_TOKEN'] = {token!r}")
        failed = notebook.fails(f"%kcoral_connect {server.url}", "TokenError")
        assert cause in failed.traceback and (
            len(token) < 20 or token[8:40] not in failed.traceback
        )
    notebook.run(
        "os.environ['KCORAL_TOKEN'] = "
        f"{chr(0xFEFF) + repr(server.token.upper()) + chr(13) + chr(10)!r}"
    )
    assert "Connected" in notebook.run(f"%kcoral_connect {server.url}").notices


def test_revoking_ends_a_running_session(start_server, open_notebook):
    server = start_server()
    notebook = open_notebook(server)
    cell = notebook.start_remote("import os, time\nprint(os.getpid())\ntime.sleep(600)", "\n")
    command(server.home, "token", "revoke", f"user{server.process.pid}")
    assert "revoked" in notebook.finish(cell).traceback
    eventually(lambda: is_gone(int(cell.stdout)))


def test_a_token_is_asked_for_once(server, open_notebook, kernel, tmp_path):
    notebook = open_notebook(kernel=kernel, folder=tmp_path / "same")
    cell = notebook.start(f"%kcoral_connect {server.url}", allow_stdin=True)
    assert notebook.client.get_stdin_msg(timeout=60)["content"]["password"]
    notebook.client.input(f" {server.token}\n")
    assert notebook.finish(cell).status == "ok" and server.token not in str(cell.messages)
    (kept,) = tmp_path.glob("same-state/kcoral/client/tokens/*")
    assert kept.stat().st_mode & 0o077 == 0
    again = open_notebook(kernel=kernel, folder=tmp_path / "same")
    assert "Connected" in again.run(f"%kcoral_connect {server.url}").notices


def test_a_prompt_waits_for_a_front_end_whose_stdin_connects_late(server, open_notebook):
    """Each of a front end's sockets connects by itself, and the first cell may outrun one."""
    notebook = open_notebook(kernel="kcoral")
    client = notebook.manager.client(session=Session(key=notebook.manager.session.key))
    client.start_channels(stdin=False, hb=False)
    try:
        cell = notebook.track(client.execute(f"%kcoral_connect {server.url}", allow_stdin=True))
        notebook.wait_until(lambda: cell.of_kind("execute_input"))
        time.sleep(1)  # Nothing shows that the prompt has been sent.
        notebook.client.kernel_info(reply=True, timeout=60)  # As an editor asks while it starts.
        assert "Token for" in client.get_stdin_msg(timeout=20)["content"]["prompt"]
        client.input(server.token)
        assert client.get_shell_msg(timeout=60)["content"]["status"] == "ok"
    finally:
        client.stop_channels()


def test_a_mistyped_token_is_asked_for_again(server, start_server, open_notebook, kernel):
    notebook = open_notebook(kernel=kernel)
    cell = notebook.start(f"%kcoral_connect {server.url}", allow_stdin=True)
    answers = {
        "Token for": server.token[:-3],
        "mistyped": start_server().token,
        "wrong": server.token,
    }
    for prompt, typed in answers.items():
        assert prompt in notebook.client.get_stdin_msg(timeout=60)["content"]["prompt"]
        notebook.client.input(typed)
    assert notebook.finish(cell).status == "ok"


def test_the_magic_below_a_comment_says_what_to_do(notebook):
    refused = notebook.fails("# Train\n%%kcoral\nprint('ran')", "UsageError")
    assert "Move it to the top" in refused.traceback and not refused.stdout


def test_the_servers_own_user_needs_no_token(server, open_notebook):
    notebook = open_notebook(KCORAL_HOME=str(server.home), KCORAL_URL=server.url)
    assert notebook.remote("import os\nprint(os.getcwd())").stdout.startswith(str(server.home))


def test_a_worker_does_not_see_the_token(server, open_notebook):
    notebook = open_notebook(KCORAL_TOKEN=server.token)
    assert notebook.remote("import os\n'KCORAL_TOKEN' in os.environ").result == "False"


def test_restart_and_disconnect_fetch_or_name(notebook):
    where = "import os\nprint(os.getpid())"
    for magic in ("%kcoral_restart", "%kcoral_disconnect"):
        pid = notebook.remote(
            f"{where}\nimport numpy, threading\nbig, lock = numpy.ones(1_000_000), threading.Lock()"
        ).stdout
        said = notebook.run(magic).notices
        assert "Fetched `big`" in said and "Lost with it: `lock`" in said
        eventually(lambda pid=pid: is_gone(int(pid)))
        assert notebook.run("len(big)").result == notebook.remote("len(big)").result == "1000000"
    notebook.remote("other = big * 2")
    assert "Lost with it: `other`" in notebook.run("%kcoral_restart --discard").notices
    assert "has since ended" in notebook.fails("other", "NameError").traceback


def test_the_extension_can_be_reloaded(server, open_notebook):
    notebook = open_notebook(KCORAL_TOKEN=server.token)
    notebook.run(f"%kcoral_connect {server.url}")
    notebook.remote("import numpy\nbig = numpy.ones(1_000_000)")
    notebook.run("%reload_ext kcoral_jupyter")
    cell = notebook.remote("len(big)")
    assert cell.result == "1000000" and server.url in cell.notices


def test_plain_ipython(tmp_path):
    shell = pexpect.spawn(
        str(BIN / "ipython"),
        ["--simple-prompt", "--colors=nocolor"],
        cwd=tmp_path,
        timeout=90,
        encoding="utf-8",
        env={"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"},
    )
    for line, answer in (
        ("%load_ext kcoral_jupyter", r"In \[2\]"),
        ("x = 20", r"In \[3\]"),
        ("%kcoral y = x + 1; print('from', 'afar')", "Connected to .*from afar"),
        ("%kcoral y * 2", r"Out\[4\]: 42"),
        ("%kcoral 1 / 0", "ZeroDivisionError"),
        ("%kcoral input('who' + '? ').upper()", r"who\? "),
        ("me", "'ME'"),
        ("%kcoral import time; print('sleep' + 'ing'); time.sleep(600)", "sleeping"),
        ("\x03", "KeyboardInterrupt"),
        ("%kcoral_status", r"y +int +\d+ B +both"),
        ("exit", pexpect.EOF),
    ):
        shell.send(line if line == "\x03" else line + "\n")
        shell.expect(answer)
    assert shell.wait() == 0


def test_exit_in_a_remote_cell_ends_only_the_worker(notebook):
    pid = int(notebook.remote("import os\nprint(os.getpid())\nexit()").stdout)
    eventually(lambda: is_gone(pid) and "status 0" in notebook.run("x = 1").notices)
    assert notebook.remote("x").result == "1"
