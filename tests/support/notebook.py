"""A real Jupyter kernel, spoken to as a front end would."""

import contextlib
import os
import queue
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client.manager import KernelManager

BIN = Path(sys.executable).parent
PATIENCE = 60
# Python's last collection of garbage is a fifth of the work of a short-lived kernel.
_QUICK_EXIT = "--IPKernelApp.exec_lines=__import__('atexit').register(__import__('gc').freeze);"


@dataclass
class Cell:
    """What a reader sees under one cell."""

    id: str
    status: str = ""
    stdout: str = ""
    stderr: str = ""
    shown: list = field(default_factory=list)
    notices: str = ""
    error: str = ""
    traceback: str = ""
    messages: list = field(default_factory=list, repr=False)
    reply: dict = field(default_factory=dict, repr=False)
    is_idle: bool = False

    @property
    def result(self):
        return self.shown[-1]["text/plain"]

    def of_kind(self, kind):
        return [message for message in self.messages if message["msg_type"] == kind]

    def record(self, message):
        self.messages.append(message)
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            setattr(self, content["name"], getattr(self, content["name"]) + content["text"])
        elif kind == "error":
            self.error = content["ename"]
            self.traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
        elif kind == "status":
            self.is_idle = content["execution_state"] == "idle"
        elif "kcoral" in content.get("metadata", {}):
            self.notices += content["data"]["text/plain"] + "\n"
        elif kind in ("display_data", "update_display_data", "execute_result"):
            self.shown.append(content["data"])


class Notebook:
    def __init__(self, folder, kernel="python3", python=None, options=None, state=None, **env):
        self.folder, self.magic = Path(folder), "%%kcoral\n" * (kernel == "python3")
        self.folder.mkdir(exist_ok=True)
        state = state or self.folder.with_name(f"{self.folder.name}-state")
        own = {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "KCORAL_HOME": str(state / "kcoral"),
            "IPYTHONDIR": str(state / "ipython"),
        }
        self.log = state.with_suffix(".log")
        self._log = log = open(self.log, "w")  # noqa: SIM115
        for is_last in (False, True):
            self.manager = KernelManager(kernel_name=kernel, **options or {})
            if python:
                self.manager.kernel_spec.argv[0] = str(python)
            self.manager.start_kernel(
                extra_arguments=[_QUICK_EXIT] if kernel == "python3" else [],
                cwd=str(folder),
                env={**os.environ, **own, **env},
                stdout=log,
                stderr=subprocess.STDOUT,
            )
            self.client = self.manager.client()
            self.client.start_channels()
            try:
                self._await_ready()
                break
            except RuntimeError:  # Jupyter picks ports before the kernel binds them.
                self.client.stop_channels()
                if is_last or "Address already in use" not in self.log.read_text():
                    raise
        self.cells = {}

    def _await_ready(self):
        """As `wait_for_ready`, but without its closing wait of 0.2 s for silence on iopub."""
        deadline = time.monotonic() + PATIENCE
        asked = self.client.kernel_info()
        while self.manager.is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                self.client.get_shell_msg(timeout=1)
                if self._hears_idle(asked):
                    return
                asked = self.client.kernel_info()  # iopub had not connected yet.
        raise RuntimeError(f"The kernel did not start: {self.log.read_text()}")

    def _hears_idle(self, msg_id):
        with contextlib.suppress(queue.Empty):
            while True:
                message = self.client.get_iopub_msg(timeout=0.05)
                is_idle = message["content"].get("execution_state") == "idle"
                if is_idle and message["parent_header"].get("msg_id") == msg_id:
                    return True
        return False

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def close(self):
        if self.manager.has_kernel:
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=not self.manager.is_alive())
        self._log.close()

    def kill(self):
        """As VS Code does: only the kernel's own process, and with no warning."""
        self.manager.provisioner.process.kill()
        self.manager.provisioner.process.wait()

    def start(self, code, **options):
        options.setdefault("allow_stdin", False)
        return self.track(self.client.execute(code, **options))

    def track(self, msg_id):
        return self.cells.setdefault(msg_id, Cell(msg_id))

    def wait_until(self, condition, patience=PATIENCE):
        deadline = time.monotonic() + patience
        while not condition():
            try:
                message = self.client.get_iopub_msg(timeout=0.1)
            except queue.Empty:
                assert time.monotonic() < deadline, (
                    list(self.cells.values())[-1:],
                    self.log.read_text(),
                )
            else:
                self.track(message["parent_header"].get("msg_id")).record(message)

    def hear_of_end(self):
        """Wait until the banner says that the session is over. A cell sent sooner fails with it."""
        self.wait_until(lambda: any("Ended at" in each.notices for each in self.cells.values()))

    def finish(self, cell):
        self.wait_until(lambda: cell.is_idle)
        while not cell.reply:
            reply = self.client.get_shell_msg(timeout=PATIENCE)
            answered = self.track(reply["parent_header"]["msg_id"])
            answered.reply, answered.status = reply["content"], reply["content"]["status"]
        return cell

    def attempt(self, code, **options):
        return self.finish(self.start(code, **options))

    def run(self, code):
        cell = self.attempt(code)
        assert cell.status == "ok", f"{cell.traceback}\n{cell.stderr}"
        return cell

    def remote(self, code):
        return self.run(self.magic + code)

    def fails(self, code, error):
        cell = self.attempt(code)
        assert (cell.status, cell.error, cell.reply.get("ename")) == ("error", error, error), cell
        assert len(cell.of_kind("error")) == 1, cell
        return cell

    def start_remote(self, code, until, **options):
        """Start a remote cell, and return it once it has printed `until`."""
        cell = self.start(self.magic + code, **options)
        self.wait_until(lambda: until in cell.stdout or cell.is_idle)
        assert until in cell.stdout, cell
        return cell

    def interrupt(self):
        self.manager.interrupt_kernel()
