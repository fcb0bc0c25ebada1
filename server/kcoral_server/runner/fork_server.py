"""A process that has imported torch and not touched CUDA, and forks a worker on each request.

The fork server runs no user code. Its argument is a socket, on which it says when it is ready, and
whose closing ends it. The server's end is `ForkServer` in `runner/spares.py`.
"""

import contextlib
import functools
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable

import msgspec
import psutil  # noqa: F401  Or each keeper would import it as its worker ends.

from kcoral_jupyter.worker import app
from kcoral_jupyter.worker.ipc.launch import ForkRequest
from kcoral_server import keeper

_LONGEST_REQUEST = 1 << 16
_MOST_DESCRIPTORS = 32
_IMPORTED_BY_A_KERNEL = (
    "kcoral_jupyter.values.libraries.tensors", "ipykernel.debugger", "IPython.core.magics",
    "sqlite3", "kcoral_jupyter.jobs.worker.dispatch",
)  # fmt: skip


def main(server: socket.socket) -> None:
    app.prepare_imports()
    for module in _IMPORTED_BY_A_KERNEL:
        with contextlib.suppress(Exception):  # A program that needs torch will hear why it fails.
            importlib.import_module(module)
    gc.freeze()  # Or each worker's first collection would copy every page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server.send(b"ready")
    while True:
        message, received, _, _ = socket.recv_fds(server, _LONGEST_REQUEST, _MOST_DESCRIPTORS)
        if not message:
            return
        request = msgspec.json.decode(message, type=ForkRequest)
        _fork(functools.partial(_be_keeper, request, received))
        for descriptor in received:
            os.close(descriptor)


def _fork(run: Callable[[], None]) -> int:
    """Call a function in a child that has a session of its own. Returns its process id."""
    if child := os.fork():
        return child
    try:
        os.setsid()
        run()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _be_keeper(request: ForkRequest, received: list[int]) -> None:
    os.dup2(received[0], 0)
    os.dup2(received[1], 1)
    keeper.supervise(lambda: _fork(functools.partial(_be_worker, request, received)))


def _be_worker(request: ForkRequest, received: list[int]) -> None:
    """Undo what the fork has inherited, so that it is like a new worker, and run the worker."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    null = os.open(os.devnull, os.O_RDONLY)
    for number, source in enumerate([null, *received[2:4]]):
        os.dup2(source, number)
    for descriptor in (null, *received[:4], int(sys.argv.pop())):
        os.close(descriptor)
    if request.is_confined:
        keeper.confine()
    # Otherwise every job would draw the same random numbers. `random` reseeds itself at a fork.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    # The request has the server's numbers for the descriptors, which arrived under others.
    here = dict(zip(request.descriptors, received, strict=True))
    args = request.args
    app.run(
        msgspec.structs.replace(
            args,
            listeners={name: here[number] for name, number in args.listeners.items()},
            pipe=here[args.pipe],
            raw_pipes=[here[number] for number in args.raw_pipes],
            rings=here[args.rings],
            stack=here[args.stack],
        )
    )


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[-1])))
