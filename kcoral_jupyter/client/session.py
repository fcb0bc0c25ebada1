"""Run a notebook's cells on a worker, with the files and variables that go back and forth."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from kcoral_jupyter import formatting
from kcoral_jupyter.client import saves
from kcoral_jupyter.client.background import BackgroundCell, Failures
from kcoral_jupyter.client.cancellation import Cancellation
from kcoral_jupyter.client.file_sync import FileSync
from kcoral_jupyter.client.frontend import NotebookFrontend, SplitFrontend
from kcoral_jupyter.client.launchers.base import Launcher
from kcoral_jupyter.client.named_environment import NamedEnvironment
from kcoral_jupyter.client.package_sync import PackageSync, files_for_worker
from kcoral_jupyter.client.project_link import ProjectLink
from kcoral_jupyter.client.resume import ResumeState
from kcoral_jupyter.client.states import REPLICATIONS, Machine, Replication
from kcoral_jupyter.client.variable_sync import VariableSync
from kcoral_jupyter.client.worker_client import Answer, WorkerClient
from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import KCoralError, WorkerDied, describe
from kcoral_jupyter.files.project import LocalProject
from kcoral_jupyter.syntax.options import index_options
from kcoral_jupyter.wire import rpc
from kcoral_jupyter.wire.background import BOUND, INHERITED, Reach
from kcoral_jupyter.wire.environment import Environment
from kcoral_jupyter.wire.jupyter import Message
from kcoral_jupyter.wire.packets import CloseMode, Hello, Ready
from kcoral_jupyter.wire.transfer import Aborted, Payload, Received

_TURN = rpc.Sync(turn=True)


class NotebookSession:
    """A notebook's session on a server. It lasts across workers, and ends when that session does.

    One that rejoins a session is given the `previous` one, and goes on from where that was.
    """

    def __init__(
        self,
        launcher: Launcher,
        hello: Hello,
        page: NotebookFrontend,
        variables: VariableSync,
        run_magic: Callable[[str, str], None],
        project: LocalProject,
        environment: NamedEnvironment,
        failures: Failures,
        previous: "NotebookSession | None" = None,
    ) -> None:
        resume = previous.client.resume if previous else ResumeState()
        banner = previous.client.banner if previous and previous.ended_quietly else None
        frontend = SplitFrontend(page)
        try:
            self.client: WorkerClient = WorkerClient(
                launcher, hello, frontend, self._serve, resume, banner
            )
        except BaseException:
            launcher.close()
            raise
        self.files: FileSync | None = None
        """None until a worker is joined, and if that runs in the notebook's own folder."""
        self.project = project
        self.is_waiting = False
        self.is_being_attached = self.has_untold_loss = False
        """While `saves.attach_again` runs, the report of a lost worker is left to that."""
        self.background: BackgroundCell | None = None
        """The cell that was left to run, until its results have been collected."""
        self.failures = failures
        self.address = launcher.address
        self.hello = hello
        self.packages = PackageSync(
            self.call, frontend, index_options(self.address), (project.root, *project.mounts)
        )
        self._frontend = frontend
        self.variables = variables
        self._environment = environment
        self._run_magic = run_magic
        self._previous = previous
        self._may_detach = self._must_finish = False
        self._reach: Reach | None = None
        self.cut_off: BackgroundCell | None = previous.cut_off if previous else None
        """A background cell whose end was missed, as the session was saved."""
        self._replication = Machine(Replication.UNJOINED, REPLICATIONS)
        self._pid = os.getpid()
        environment.meet_server(dict(os.environ) if launcher.same_folder else {})

    @property
    def id(self) -> str:
        return self.client.welcome.session

    @property
    def replication(self) -> Replication:
        return self._replication.state

    @property
    def was_saved(self) -> bool:
        """Whether the session has ended, and the server keeps its values."""
        ended = self.client.ended
        return bool(ended and ended.saved)

    @property
    def ended_quietly(self) -> bool:
        """Whether the server has saved it in a way that the user need not hear of."""
        ended = self.client.ended
        return bool(ended and ended.is_routine)

    @property
    def is_forked(self) -> bool:
        """Whether this is a child process, which must not use the connection."""
        return os.getpid() != self._pid

    @property
    def can_call(self) -> bool:
        """Whether an exchange can be opened from inside other work, such as an import."""
        is_main = threading.current_thread() is threading.main_thread() and not self.is_forked
        return is_main and self.client.is_idle and self.replication is Replication.IN_STEP

    @property
    def running(self) -> BackgroundCell | None:
        """The background cell, while it runs."""
        return self.background if self.background and self.background.is_running else None

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around all that waits for the worker. If it dies, the error says what was lost.

        It begins with a wait for any background cell, whose results it takes in.
        """
        if self.background and not self.is_waiting:
            self.background.wait()
        with self._waiting() as is_outermost:
            if self.background and is_outermost:
                self._collect(self.background)
            yield

    @contextlib.contextmanager
    def beside_background(self, with_files: bool = False) -> Iterator[bool]:
        """As `waiting`, for calls that a worker answers while a background cell runs.

        Yields whether one does. Otherwise it has ended, and its results have been taken in.
        """
        if self.running and not self.is_waiting:
            with self.client.turn_beside_cell(with_files, self.variables.receipt) as listens:
                if listens:
                    with self._waiting():
                        yield True
                    return
        with self.waiting():
            yield bool(self.running)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[bool]:
        was_waiting = self.is_waiting
        self.is_waiting = True
        try:
            is_deferred = was_waiting or self.client.is_in_cell
            with contextlib.nullcontext() if is_deferred else self.client.deferring_interrupts():
                yield not was_waiting
        except WorkerDied as error:
            if self.replication is Replication.UNJOINED or (was_waiting and self.was_saved):
                raise
            raise type(error)(saves.explain_death(self, error)) from None
        finally:
            self.is_waiting = was_waiting

    def close(self, how: CloseMode) -> None:
        self.client.close(how)
        self.client.launcher.close()
        if self.files:
            self.files.close()

    def lose_worker(self, offer: str = "") -> str:
        """Forget the worker. Returns what that means for the user."""
        was_joined = self.replication is not Replication.UNJOINED
        self._replication.fire("worker lost")
        if not was_joined:
            return ""
        self.variables.lose_worker(offer)
        self.has_untold_loss = self.is_being_attached
        return "" if self.has_untold_loss else self.variables.losses(has_save=bool(offer))

    def check(self, wait: bool = False) -> None:
        """Tell the user if the worker died while no cell ran. With `wait`, reconnect first."""
        if self.running:
            return
        try:
            with self.waiting():
                if wait:
                    self.client.await_connection()
                self.client.poll()
        except WorkerDied as error:
            if not self.ended_quietly:
                self.warn(str(error))

    def ensure_worker(self) -> None:
        """Start a worker if there is none, and collect the results of any cell left running."""
        if self.replication is Replication.UNJOINED:
            self._join()
        if self.client.is_in_cell:
            return
        if self.client.cell:
            self._finish_cell(is_late=True)
        if self.replication is Replication.BEHIND:
            self._apply_results(self.exchange(rpc.Sync(turn=True, empty=True)), is_late=True)
        if self.files:
            self.files.bring_home()

    def call(self, message: rpc.Rpc, *payloads: Payload) -> Received:
        """Send an RPC, and return the answer."""
        with self.waiting():
            self.ensure_worker()
            return self.exchange(message, *payloads)

    def run(self, request: Message, options: rpc.RunCell) -> Message:
        """Run an `execute_request`, and return the reply."""
        with self.waiting():
            self.ensure_worker()
            self._start_cell(request, options)
            cancellation = self.client.cancellation
            cancellation.set_timeout(options.timeout, time.monotonic())
            reply = self._finish_cell(is_late=False)
            reach, self._reach = self._reach, None
            if not reach:
                self.ensure_worker()
        if reach:
            helpers = self.client, self._frontend, self.files
            self.background = BackgroundCell(*helpers, options, reach)
            self.background.start()
        elif INHERITED in reply.content:
            self.failures.take(reply.content.pop(INHERITED))
        self.failures.note_bound(set(reply.content.pop(BOUND, ())))
        hints = self._environment.explain(reply.content.get("evalue", ""))
        for text in dict.fromkeys([*self._environment.notices(), *hints]):
            self.warn(text)
        if cancellation.timed_out and reply.content["status"] == "error":
            self.warn(f"The cell was interrupted by its --timeout of {options.timeout:g} s.")
        return reply

    def hand_over(self, *payloads: Payload, message: rpc.Rpc = _TURN) -> None:
        """Give the worker a turn with no cell in it, so that each side learns what has changed."""
        with self.waiting():
            self._replication.fire("handed over")
            self._apply_results(self.exchange(message, *payloads), is_late=False)
            self.ensure_worker()

    def finish_libraries(self) -> None:
        """Before an idle worker is ended, let it do what a kernel does as it exits, if need be."""
        is_idle = self.replication is Replication.IN_STEP and self.client.is_alive
        if self._must_finish and is_idle and not self.client.is_quiet:
            with contextlib.suppress(KCoralError):
                self.hand_over(message=rpc.Sync(turn=True, empty=True, is_last=True))

    def exchange(self, message: rpc.Rpc, *payloads: Payload) -> Received:
        """As `call`, for a worker that is known to be ready, and from within `waiting`."""
        if isinstance(message, rpc.Sync):
            message = replace(message, receipt=self.variables.receipt())
        return self.client.call(message, payloads)

    def _collect(self, cell: BackgroundCell) -> None:
        """Take in how a background cell has ended."""
        self.background = None
        self.failures.add(cell)
        if cell.warning:
            self.warn(cell.warning)
        with self.variables.collecting(cell.warning) as bound_since:
            self.failures.note_bound(bound_since)
            if cell.results:
                self._apply_results(cell.results, is_late=True)
        if cell.death:
            self.cut_off = cell if self.was_saved and not cell.results else None
            raise cell.death

    def _join(self) -> None:
        """Introduce this notebook to the worker, which resumes with it if it can."""
        variables = self.variables
        ready = self.client.await_worker()
        worker = ready.environment
        self._start_file_sync(ready)
        self.packages.begin_with(worker)
        files = self.files
        root = files.folder.root if files else self.project.root
        payloads = variables.for_join()
        join = rpc.Join(
            Environment.here(),
            files is None,
            variables.has_variables,
            files.top_names() if files else [],
            with_checkpoint=bool(payloads),
            project=files.link.view() if files else rpc.ProjectView(self.project.for_server()),
            catalog=self.packages.new_catalog(),
        )
        variables.map_paths(files.link.worker_paths if files else {})
        join = variables.complete_join(join)
        joined = self.exchange(join, *payloads)
        done = joined.message
        assert isinstance(done, rpc.Done)
        if not done.resumed:
            lost = self._previous and self._previous.lose_worker()
            if lost and variables.has_variables:
                changed = "The session is not as this notebook left it."
                self.warn(f"{changed} Except for what is listed as from the session: {lost}")
            variables.start_afresh(join, worker, root, self.id)
        self.client.resume.finished_cell = done.finished_cell
        self.client.resume.begun_cell = done.begun_cell
        self._apply(joined, is_late=done.resumed)
        if done.resumed and done.begun_cell is not None:
            variables.note_backup()
        is_rejoin = bool(self._previous) or done.begun_cell is not None
        if done.backup_age is not None and is_rejoin:  # Or the user has had the offer.
            self.warn(saves.offer(self, done.backup_age))
        if cell := self.cut_off:
            self.cut_off = None
            cell.error = self.client.resume.error_of(cell.id)
            self.failures.add(cell)
        self._replication.fire("joined")
        self._previous = None

    def _start_file_sync(self, ready: Ready) -> None:
        if self.client.launcher.same_folder:
            return
        link = ProjectLink(self.project, ready)
        is_returning = bool(self.files) or (link.is_own and bool(self.hello.attach))
        if self.files:
            self.files.close()
        elif link.unmounted:
            self.warn(f"This session was opened without {formatting.listed(link.unmounted)}.")
        earlier = self.files or (self._previous.files if self._previous else None)
        self.files = FileSync(link, self.exchange, self._frontend.notify, earlier, is_returning)

    def _start_cell(self, request: Message, options: rpc.RunCell) -> None:
        variables = self.variables
        files = self.files
        if files:
            files.before_cell()
        code = request.content["code"]
        environment: dict[str, str | None] = {}
        run = replace(
            options,
            environment=environment,
            catalog=self.packages.new_catalog(),
            failures=self.failures.unseen,
        )
        metadata = rpc.CellMetadata(
            0,
            options.count,
            options.below_magic,
            raised_there=variables.has_variables,
            use=options.use,
            receipt=variables.receipt(),
        )

        def payloads() -> Iterator[Payload]:
            self._replication.fire("handed over")
            deltas = variables.for_cell(code, options.inputs)
            # Only now is it known what the cell reaches. `run` has not gone yet.
            source = "\n".join([*options.set_up, code])
            environment.update(self._environment.for_cell(source, variables.strings_in_reach()))
            yield from deltas

        self.client.start_cell(request, metadata, run, payloads())

    def _finish_cell(self, is_late: bool) -> Message:
        def serve(received: Received) -> None:
            try:
                if isinstance(received.message, rpc.Failed):
                    raise Aborted(received.message.reason)
                self._apply_results(received, is_late)
            except Aborted as error:  # `ensure_worker` asks for them again.
                cancellation = self.client.cancellation
                if not (is_late or cancellation.was_pressed or cancellation.timed_out):
                    self.warn(f"The worker could not send the cell's results: {error}")

        self._may_detach = not is_late
        reply = self.client.finish_cell(serve, until=lambda: self._reach)
        if not self._reach:
            self.client.cancellation = Cancellation()
        return reply

    def _apply_results(self, received: Received, is_late: bool) -> None:
        self._apply(received, is_late)
        self._replication.fire("results applied")

    def _apply(self, received: Received, is_late: bool) -> None:
        done = received.message
        assert isinstance(done, rpc.Done)
        if self.files and done.files:
            self.files.apply(done.files)
        self._must_finish = done.must_finish
        self._environment.apply_worker_secrets(done.secrets)
        for warning in done.warnings:
            self.warn(warning)
        self.variables.apply(received, is_late)

    def _serve(self, received: Received, answer: Answer) -> None:
        """Answer a request of the worker's, which waits until it hears something."""
        message, payload, _ = received
        try:
            match message:
                case rpc.Sync():
                    answer(rpc.Sync(), *self.variables.answer(payload))
                case rpc.RunMagic(name, line):
                    with self.client.calling_in_cell():
                        self._run_magic(name, line)
                    answer(rpc.Done())
                case rpc.Detach(reach, receipt):
                    answer(rpc.Done())
                    if self._may_detach and not self.client.cancellation.was_pressed:
                        self.variables.detach(receipt)
                        self._reach = reach
                case rpc.InstallProgress(line):
                    self.packages.show_progress(line)
                    answer(rpc.Done())
                case rpc.GetPackage():
                    answer(files_for_worker(message))
                case _ if self.files:
                    self.files.serve(message, payload, answer)
        except Aborted:
            pass
        except WorkerDied:
            raise
        except (Exception, KeyboardInterrupt) as error:
            answer(rpc.Failed(describe(error)))
            if isinstance(error, KeyboardInterrupt):
                raise

    def warn(self, text: str) -> None:
        self._frontend.notify(notices.warning(text))
