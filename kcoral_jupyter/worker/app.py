"""Start ipykernel on Unix sockets, with its output going to the server's pipe."""

import contextlib
import faulthandler
import importlib
import os
import signal
import sys
import tempfile
import traceback
import uuid
from pathlib import Path
from typing import Any

import ipykernel
from ipykernel.kernelapp import IPKernelApp
from traitlets.config import Config

from kcoral_jupyter import ipykernel_internals
from kcoral_jupyter.hosts.bootstrap.private_env import is_private
from kcoral_jupyter.worker.ipc.launch import WorkerArgs
from kcoral_jupyter.worker.ipc.output_pipe import PipeWriter
from kcoral_jupyter.worker.kernel import WorkerKernel
from kcoral_jupyter.worker.server_socket import listen
from kcoral_jupyter.worker.streams import Publisher, Stream


class WorkerApp(IPKernelApp):  # type: ignore[misc]
    """ipykernel's application, less what the server does for it."""

    publisher: Publisher

    def init_iopub(self, context: Any) -> None:
        self.configure_tornado_logger()
        self.iopub_socket = self.publisher

    def init_io(self) -> None:
        sys.stdout, sys.stderr = (Stream(name, self.publisher) for name in ("stdout", "stderr"))
        super().init_io()

    def init_heartbeat(self) -> None:
        """Start none: the server answers for us, as it does not share our GIL."""

    def write_connection_file(self, **kwargs: Any) -> None:
        """Write none: only the server connects, and it knows where."""

    def log_connection_info(self) -> None:
        pass


def _bind(socket: Any, listener: int) -> int:
    """Bind to a "port", which is the descriptor of a Unix socket that the server has opened."""
    listen(socket, listener)
    socket.bind(f"inproc://{listener}")  # The debugger connects to whatever was bound last.
    return listener


def prepare_imports() -> None:
    """Keep the working folder off the import path, and the debugger quiet."""
    os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")
    sys.path[:] = [each for each in sys.path if each and os.path.realpath(each) != os.getcwd()]


def _outlast_sigterm() -> None:
    """Slurm ends a job with SIGTERM to all of its processes, and the server then has us save."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def run(args: WorkerArgs) -> None:
    """Be a worker, until the process ends."""
    prepare_imports()
    # Trackers take this for the user's script, and would record the commit of our own source.
    sys.argv[:] = [str(Path(ipykernel.__file__).parent.with_name("ipykernel_launcher.py"))]
    if "SLURM_JOB_ID" in os.environ:
        _outlast_sigterm()
    for handle in (args.stack, *args.listeners.values()):
        os.set_inheritable(handle, False)
    faulthandler.enable(args.stack, all_threads=False)
    # The server's numbers may be too high for `select`, and programs that we run need no copies.
    pipe, *raw_pipes = map(os.dup, (args.pipe, *args.raw_pipes))
    for inherited in (args.pipe, *args.raw_pipes):
        os.close(inherited)

    # In our own environment, torch is not run until it has been compared with the notebook's.
    if args.warm and not is_private(sys.prefix):
        with contextlib.suppress(Exception):  # A cell that needs torch will hear why it fails.
            importlib.import_module("kcoral_jupyter.values.libraries.tensors")

    config = Config()
    config.Session.key = b""  # The sockets are in a folder that only the server can enter.
    config.Session.check_pid = False  # A forked child may write to the pipe.
    config.HistoryManager.hist_file = ":memory:"
    ipykernel_internals.remove_pause_after_cells(config)
    app = WorkerApp.instance(
        config=config,
        kernel_class=WorkerKernel,
        outstream_class=None,
        transport="ipc",
        connection_file=os.path.join(tempfile.gettempdir(), f"{uuid.uuid4()}.json"),
        log_level="ERROR",
        **{f"{channel}_port": args.listeners[channel] for channel in ("shell", "control", "stdin")},
    )
    app.publisher = Publisher(PipeWriter(pipe, raw_pipes))
    ipykernel_internals.replace_socket_binding(app, _bind)
    # It ends by `os._exit`, since the threads of a usual exit would wait on sockets for ever.
    try:
        app.initialize([])
        app.log.setLevel("ERROR")  # Or it makes a record of each message, for its handler to drop.
        os.chdir(args.folder)
        app.kernel.prepare(args, app.context)
        app.start()
    except Exception:
        traceback.print_exc(file=sys.__stderr__)
        os._exit(1)
    os._exit(0)
