"""A notebook and its worker in one process, with the real code at both ends and no socket between.

The worker has a thread, but only one side runs at a time, so a run can be repeated exactly. Each
packet that arrives is a step, and `before_step` may do something to the run at any of them.
"""

import contextlib
import functools
import queue
import sys
import threading
from collections import deque
from unittest import mock

import msgspec
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from kcoral_jupyter.client import connect
from kcoral_jupyter.client.states import Replication
from kcoral_jupyter.client.worker_client import WorkerClient
from kcoral_jupyter.files.project import LocalProject
from kcoral_jupyter.hosts.launchers.base import Launcher
from kcoral_jupyter.hosts.launchers.url import Address
from kcoral_jupyter.link import packets, rpc
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.link.rpc import RunCell
from kcoral_jupyter.link.transfer import Aborted
from kcoral_jupyter.namespace.shell_sync import ShellSync
from kcoral_jupyter.notebook import cell as remote_cell
from kcoral_jupyter.notebook.magics.variables import NamespaceSync
from kcoral_jupyter.notebook.session import Session
from kcoral_jupyter.notebook.target import Destination, Target
from kcoral_jupyter.worker.cell import Cell
from kcoral_jupyter.worker.channel import Channel
from kcoral_jupyter.worker.ipc.launch import WorkerArgs
from kcoral_jupyter.worker.notebook import NotebookService

HERE = Environment.here()


class Killed(BaseException):
    pass


def new_shell():
    with mock.patch.dict(sys.modules):  # A shell makes itself `__main__`.
        return InteractiveShell(config=Config(HistoryManager={"enabled": False}))


def empty(shell):
    for name in shell.user_ns.keys() - shell.user_ns_hidden.keys():
        del shell.user_ns[name]
    return shell


class Worker:
    """Stands in for the worker's kernel, and for the socket of its channel."""

    may_wait = True

    def __init__(self, shell, folder, on_run, send):
        self._send = send
        self._is_killed = False
        self.lock = threading.RLock()
        self.requests = deque()
        self._args = WorkerArgs({}, 0, [], 0, 0, str(folder), "", "", 0, False)
        self._shell = shell
        self._on_run = on_run
        self._resume, self._paused = queue.SimpleQueue(), queue.SimpleQueue()
        threading.Thread(target=self._main, daemon=True).start()
        self._paused.get()

    def advance(self, is_killed=False):
        """Let the worker run until it has to wait."""
        self._resume.put(is_killed)
        if error := self._paused.get():
            raise error

    def send(self, *packet):
        if not self._is_killed:
            self._send(*packet)

    def start(self, on_packet):
        self.on_packet = on_packet

    def poll(self):
        """Each packet is delivered as it arrives."""

    def _pause(self):
        self._paused.put(None)
        if self._resume.get():
            self._is_killed = True
            raise Killed

    def _main(self):
        self.channel = Channel(self, self.requests.append)
        self.channel._main.pause = self._pause
        self.service = NotebookService(empty(self._shell), self._args, self.channel)
        try:
            while True:
                self._serve(self.requests.popleft()) if self.requests else self._pause()
        except BaseException as error:
            self.service.sync.close()
            self._paused.put(None if isinstance(error, Killed) else error)

    def _serve(self, request):
        self.channel.interrupted = False
        if not isinstance(request, Message):
            self.service.serve_call(request)
            return
        metadata = msgspec.convert(request.metadata["kcoral"], rpc.CellMetadata)
        self._tell(request, "status", execution_state="busy")
        code = request.content["code"]
        with self.channel.serving_cell(metadata.stream):
            cell = Cell(self.service, request.id, code)
            try:
                cell.prepare(metadata.receipt)
                exec(code, self._shell.user_ns)
                self._on_run(code)
                status = "ok"
            except (KeyboardInterrupt, Aborted):
                status = "error"
            cell.finish({"status": status})
        self._tell(request, "execute_reply", status=status)
        self._tell(request, "status", execution_state="idle")

    def _tell(self, request, kind, **content):
        self.send(packets.Jupyter("iopub"), Message.new(kind, content, request.header).frames())


class Link:
    """Is the notebook's `Connection`, and does what the server does between the two.

    While it is silent, the user soon calls `give_up`.
    """

    is_closed = False

    def __init__(self, new_worker, before_step, give_up):
        self.silence = 0
        self.steps = 0
        self.worker = self.sort = None
        self._new_worker = new_worker
        self._give_up = give_up
        self._before_step = before_step
        self._up, self._down = deque([(packets.Start(), ())]), deque()
        self._waits = 0
        self._posted = deque()
        self.post = self._posted.append

    def open(self, launcher, hello, asker, sort, watch):
        self.sort = sort
        return self, packets.Welcome("session")

    def send(self, body, payload=()):
        self._up.append((body, list(map(bytes, payload))))

    def wake(self):
        """Nothing here blocks."""

    def stop_faults(self):
        self.silence = 0
        self._before_step = None

    def kill(self):
        if self.worker:
            self.worker.advance(is_killed=True)
            self.worker = None
            self._down.append((packets.Died("was killed"), ()))

    def receive(self, timeout):
        if self._posted:
            return self._posted.popleft()
        self._waits += 1
        assert self._waits < 1000, "The notebook waits for something that will never come."
        if self.silence and self._waits % 3 == 0:
            self._give_up()
        if not (self._up or self._down) and self.worker:
            self.worker.advance()
        if self.silence or not (self._up or self._down):
            return None
        self._waits = 0
        if self._before_step:
            self.steps += 1
            self._before_step(self.steps)
        if self.silence:
            return None
        if self._up:  # The notebook's packets go first, so an interrupt overtakes the answers.
            self._to_worker(*self._up.popleft())
            return None if timeout else self.receive(0)
        return self.sort(*self._down.popleft()) or (None if timeout else self.receive(0))

    def _to_worker(self, body, payload):
        if isinstance(body, packets.Start):
            self.worker = self._new_worker(self._from_worker)
            self._from_worker(packets.Ready(HERE, 0, ""))
        if not self.worker or isinstance(body, packets.Start):
            return
        if isinstance(body, packets.Jupyter):
            self.worker.requests.append(Message.parse(payload))
        elif isinstance(body, packets.Interrupt):
            self.worker.channel.interrupt()
        else:
            self.worker.on_packet(body, payload)
        self.worker.advance()

    def _from_worker(self, body, payload=()):
        self._down.append((body, list(map(bytes, payload))))


class Notebook:
    """Runs cells as the magics do. `ran` has the code of each that ran, on either side."""

    def __init__(self, shells, folder, before_step=lambda step: None):
        self.ran, self.told = [], []
        self.namespace = empty(shells[0]).user_ns
        new_worker = functools.partial(Worker, shells[1], folder, self.ran.append)
        self.link = Link(new_worker, before_step, self.interrupt)
        frontend = mock.Mock(notify=lambda notice, *_, **__: self.told.append(notice.text))
        self.sync = ShellSync(shells[0], is_worker=False, before_import=id, explain_error=str)
        self.variables = NamespaceSync(self.sync, frontend.notify)
        launcher = Launcher(Address("local"))
        launcher.same_folder = True
        self.session = Session(frontend, self.variables, id, Destination())
        target = Target(launcher.address, packets.Hello(""), LocalProject(folder, folder))
        with mock.patch.object(connect, "open_connection", self.link.open):
            client = WorkerClient(launcher, target.hello, frontend, self.session.serve)
        with self.session.switching_to(client, target, is_rejoin=False):
            pass  # The first cell joins the worker, so that faults can happen there too.

    def close(self):
        self.link.kill()
        self.sync.close()

    def interrupt(self):
        self.session.client.cancellation.press()

    def remote(self, code):
        request = Message.new("execute_request", {"code": code})
        if remote_cell.run_steps(self.session, request, RunCell(count=1))["status"] != "ok":
            raise KeyboardInterrupt

    def local(self, code):
        is_joined = self.session.replication is not Replication.UNJOINED
        if is_joined:
            self.variables.before_cell(self.session, self.sync.read(code))
        exec(code, self.namespace)
        self.ran.append(code)
        with contextlib.suppress(KeyboardInterrupt):
            if is_joined:
                self.variables.after_cell(self.session)
