"""A long download shows its progress, and counts against no time limit."""

import contextlib
import http.server
import secrets
import threading
import time
from types import SimpleNamespace

import pytest

from kcoral_jupyter.doctor import checks, report, runner
from tests.support.packages import Made
from tests.support.sshd import WHEELHOUSE, Host, wheelhouse

pytestmark = pytest.mark.xdist_group("slow installs")
URL = "ssh://GpuBox"
GROWTH = "MB written so far"


class SlowIndex(http.server.SimpleHTTPRequestHandler):
    """Sends a wheel at 1 MB/s, until the test sets `hurry`."""

    hurry = threading.Event()

    def copyfile(self, source, outputfile):
        with contextlib.suppress(ConnectionError):
            while piece := source.read(100_000):
                outputfile.write(piece)
                if self.path.endswith(".whl"):
                    self.hurry.wait(0.1)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    (folder / "index").mkdir()
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), lambda *request: SlowIndex(*request, directory=folder / "index")
    ) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        links = f"{WHEELHOUSE} http://127.0.0.1:{index.server_port}/"
        with Host(folder, **wheelhouse() | {"PIP_FIND_LINKS": links}).running() as host:
            yield host
        index.shutdown()


@pytest.fixture
def large(host, tmp_path):
    """A package of 40 MB in the notebook and on the index, and the notebook's variables."""
    name = f"large{secrets.token_hex(3)}"
    files = {f"{name}/__init__.py": "ANSWER = 42", f"{name}/data": "x" * 40_000_000}
    site = tmp_path / "site-packages"
    Made(name, files).publish(host.folder / "index").install(site)
    SlowIndex.hurry.clear()
    laptop = {"PYTHONPATH": str(site), "KCORAL_HOME": str(host.folder / "laptop")}
    return SimpleNamespace(name=name, env=laptop | host.env)


def test_a_cells_timeout_counts_only_its_own_time(large, open_notebook, kernel):
    notebook = open_notebook(kernel=kernel, **large.env)
    notebook.run(f"%kcoral_connect {URL}")
    code = f"import time, {large.name} as large\nprint(large.ANSWER)\ntime.sleep(600)"
    cell = notebook.start(f"%%kcoral --timeout 3\n{code}")
    notebook.wait_until(lambda: cell.notices.count(GROWTH) >= 3 or cell.is_idle)
    SlowIndex.hurry.set()
    assert (notebook.finish(cell).stdout, cell.error) == ("42\n", "KeyboardInterrupt"), cell
    assert "--timeout of 3 s" in cell.notices


def test_an_interrupt_is_not_the_installers_failure(large, open_notebook):
    notebook = open_notebook(**large.env)
    notebook.run(f"%kcoral_connect {URL}")
    cell = notebook.start(f"%%kcoral\nimport {large.name}")
    notebook.wait_until(lambda: GROWTH in cell.notices or cell.is_idle)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    assert "could not be installed" not in cell.notices + cell.traceback
    SlowIndex.hurry.set()
    assert notebook.remote(f"import {large.name} as large\nlarge.ANSWER").result == "42"


def test_doctor_shows_a_download_and_waits_for_it(large, monkeypatch, capsys):
    for name, value in large.env.items():
        monkeypatch.setenv(name, value)
    limit = 15
    printer = report.Report()
    show = printer.progress
    times = []

    def progress(text):
        show(text)
        if GROWTH in text and large.name in text:
            times.append(time.monotonic())
            if times[-1] - times[0] > limit:
                SlowIndex.hurry.set()

    imports = checks.Check("imports", "", [f"%kcoral import {large.name} as a; print(a.ANSWER)"])
    table = [checks.CONNECTION, imports]
    printer.progress = progress
    runner.run(URL, limit, printer, table)
    rows = printer.rows
    assert (rows[1].status, rows[1].detail) == (report.Status.PASSED, "42"), rows
    assert SlowIndex.hurry.is_set()
    shown = capsys.readouterr().err
    assert f"Installing {large.name} 1.0 on the worker" in shown and GROWTH in shown
