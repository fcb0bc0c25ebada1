"""Runs the checks, in order, in one notebook."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from kcoral_jupyter import home
from kcoral_jupyter.accelerator import GpuUnusable
from kcoral_jupyter.doctor.checks import CHECKS, CONNECTION, DRIVER, Check, Raises
from kcoral_jupyter.doctor.notebook import Notebook
from kcoral_jupyter.doctor.report import Report, Row, Status
from kcoral_jupyter.doctor.temporary_server import COMMAND, serve
from kcoral_jupyter.errors import KCoralError

# What the processes would otherwise leave in the user's folders.
_REDIRECTED = ("TMPDIR", "IPYTHONDIR", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_RESTART = "%kcoral_restart --discard"


def run(url: str | None, timeout: float, report: Report, checks: list[Check] = CHECKS) -> None:
    """Check the server at `url`, or else a temporary one, and report each row as it is finished."""
    rows = report.rows
    with contextlib.ExitStack() as stack:
        try:
            notebook = _open_notebook(stack, url, timeout, report)
            for check in checks:
                has_failed = bool(rows) and rows[-1].status is Status.FAILED
                if has_failed and rows[-1].name == CONNECTION.name:
                    break
                # A failure may have broken the GPU's context, which would fail every later check.
                report.add(_run_check(notebook, check, [_RESTART] if has_failed else [], timeout))
        except KCoralError as error:
            check = checks[len(rows)]
            report.add(Row(check.name, Status.FAILED, str(error), check.remedy))
        reason = f"The {rows[-1].name} check did not finish."
        for check in checks[len(rows) :]:
            report.add(Row(check.name, Status.SKIPPED, reason))


def _open_notebook(
    stack: contextlib.ExitStack, url: str | None, timeout: float, report: Report
) -> Notebook:
    """Start a notebook, and a server if there is no `url`. Closing `stack` removes them."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kcoral-")))
    env = os.environ | dict.fromkeys(_REDIRECTED, str(folder))
    env["KCORAL_HOME"] = str(home.folder() if url else folder / "home")
    console = ""
    if url is None:
        env.pop("KCORAL_TOKEN", None)
        url, console = stack.enter_context(serve(folder, env))
    env["KCORAL_URL"] = url
    notebook = Notebook(stack, home.make_private(folder / "notebook"), env, report.progress)
    name = f"doctor-{secrets.token_hex(4)}"
    given = {"url": url, "command": COMMAND, "console": console, "session_name": name}
    notebook.run("\n".join(f"{key} = {value!r}" for key, value in given.items()), timeout)
    return notebook


def _run_check(notebook: Notebook, check: Check, first: list[str], timeout: float) -> Row:
    """Run the cells in `first` and then the check's own, until one fails or skips."""
    printed = ""
    for cell in [*first, *check.cells]:
        code, expected = cell if isinstance(cell, Raises) else (cell, "")
        output = notebook.run(code, timeout)
        if output.error == "SkipTest":
            return Row(check.name, Status.SKIPPED, output.message)
        if output.error == GpuUnusable.__name__ and check is not DRIVER:
            return Row(check.name, Status.SKIPPED, "It needs a torch that can use the GPU.")
        if output.error == ModuleNotFoundError.__name__ and output.notice:
            # The notice says why the package could not be installed, and what to do.
            return Row(check.name, Status.FAILED, f"{output.message}. {output.notice}")
        if output.error != expected:
            reason = f"{output.error}: {output.message}" if output.error else f"No {expected}."
            if output.error == AssertionError.__name__:  # The check's own words need no label.
                reason = output.message
            return Row(check.name, Status.FAILED, reason, check.remedy)
        printed = output.printed.strip() or printed
    return Row(check.name, Status.PASSED, printed)
