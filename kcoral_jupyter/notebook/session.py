"""A notebook's session: the one object through which it uses a worker.

It lasts as long as the notebook, across workers, saves and servers. `lifecycle` connects it and
disconnects it, and `cell` runs a cell on it. Most callers need only `call`, or `turn` around
several calls. Those start a worker if there is none, first take in whatever an earlier cell has
left undelivered, and explain a worker's death. `waiting`, `catch_up` and `exchange` are their
parts, for the few callers that must not start a worker.

Only the main thread uses a session, but for a background cell's thread, which serves that cell's
requests for files and packages.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from kcoral_jupyter import formatting
from kcoral_jupyter.background.follower import BackgroundCell, Failures
from kcoral_jupyter.background.messages import WriteSet
from kcoral_jupyter.client import states
from kcoral_jupyter.client.cancellation import Cancellation
from kcoral_jupyter.client.frontend import NotebookFrontend, SplitFrontend
from kcoral_jupyter.client.states import ConnectionState, Replication
from kcoral_jupyter.client.worker_client import Answer, LinkLost, WorkerClient
from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import KCoralError, WorkerDied, describe
from kcoral_jupyter.files.messages import ProjectView
from kcoral_jupyter.files.notebook.project_link import ProjectLink
from kcoral_jupyter.files.notebook.sync import FileSync
from kcoral_jupyter.hosts.packages.catalog import files_for_worker
from kcoral_jupyter.hosts.packages.messages import GetPackage, InstallProgress
from kcoral_jupyter.hosts.packages.sync import PackageSync
from kcoral_jupyter.link import rpc
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.link.packets import Ready
from kcoral_jupyter.link.transfer import Aborted, Payload, Received
from kcoral_jupyter.notebook import losses
from kcoral_jupyter.notebook.named_environment import NamedEnvironment
from kcoral_jupyter.notebook.target import Destination, Target
from kcoral_jupyter.notebook.variable_sync import VariableSync
from kcoral_jupyter.syntax.options import index_options

_TURN = rpc.Sync(turn=True)


class Session:
    """A notebook's connection, and the variables, files and packages that it keeps in step.

    `run_magic` carries out a `%kcoral_*` magic that the worker has met in a cell and passed back.
    """

    # These three are set at the first connect, and then describe the latest connection.
    client: WorkerClient
    target: Target
    packages: PackageSync

    def __init__(
        self,
        frontend: NotebookFrontend,
        variables: VariableSync,
        run_magic: Callable[["Session", str, str], None],
        destination: Destination,
        environment: Iterable[str] = (),
    ) -> None:
        self.page = frontend
        self.frontend = SplitFrontend(frontend)
        self.variables = variables
        self.destination = destination
        self.environment = NamedEnvironment(environment)
        self.connection = ConnectionState.NONE
        self.files: FileSync | None = None
        """None with no session, and if the worker runs in the notebook's own folder."""
        self.set_up: list[str] = []
        """The `--both` cells so far, which each new worker repeats."""
        self.background: BackgroundCell | None = None
        """The cell that was left to run, until its results have been collected."""
        self.failures = Failures()
        self.losses = losses.LossReport()
        self.is_waiting = False
        self._run_magic = run_magic
        self._replication = Replication.UNJOINED
        self._is_rejoining = False
        self._earlier_files: FileSync | None = None
        self._detached: rpc.Detach | None = None
        self._must_finish = False
        self._pid = os.getpid()

    @property
    def is_open(self) -> bool:
        return self.connection is ConnectionState.OPEN

    @property
    def is_saved(self) -> bool:
        """Whether the server keeps it, and the next cell that needs it rejoins it."""
        return self.connection is ConnectionState.SAVED

    @property
    def id(self) -> str:
        return self.client.welcome.session

    @property
    def replication(self) -> Replication:
        return Replication.UNJOINED if self._is_rejoining else self._replication

    @property
    def is_main_thread(self) -> bool:
        """Whether this thread may use the session, which none of a forked child may."""
        return threading.current_thread() is threading.main_thread() and not self.is_forked

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    @property
    def can_call(self) -> bool:
        """Whether a call can be made from inside other work, such as an import."""
        is_in_step = self.replication is Replication.IN_STEP
        return is_in_step and self.is_main_thread and self.client.is_idle

    @property
    def running(self) -> BackgroundCell | None:
        """The background cell, while it runs."""
        return self.background if self.background and self.background.is_running else None

    def tell(self, news: str, lost: str = "") -> None:
        self.frontend.notify(notices.warning(f"{news} {lost}") if lost else notices.quiet(news))

    def warn(self, text: str) -> None:
        self.frontend.notify(notices.warning(text))

    # Calls

    def call(self, message: rpc.Rpc, *payloads: Payload) -> Received:
        """Send an RPC, and return the answer. To read its payload, call this inside a `turn`."""
        with self.turn():
            return self.exchange(message, *payloads)

    def start_worker(self) -> None:
        """Have a worker, with the results of all earlier cells."""
        with self.turn():
            pass

    def hand_over(self, *payloads: Payload, message: rpc.Rpc = _TURN) -> None:
        """Give the worker a turn with no cell in it, so that each side learns what has changed."""
        with self.waiting():
            self.note_handed_over()
            self._apply_results(self.exchange(message, *payloads), is_late=False)
            self.catch_up()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Around work that needs a worker, and all the results of earlier cells."""
        with self.waiting():
            self.catch_up()
            yield

    @contextlib.contextmanager
    def turn_beside_background(self, with_files: bool = False) -> Iterator[bool]:
        """As `turn`, but with no wait for a background cell. Yields whether one is running.

        The worker then answers calls beside that cell. To move files, pass `with_files`.
        """
        if self.running and not self.is_waiting:
            borrowing = self.client.turn_beside_cell(with_files, self.variables.receipt)
            try:
                with self._explaining_death(), borrowing as is_lent:
                    if is_lent:
                        yield True
                        return
            except LinkLost:
                with self.waiting():  # Either step raises the worker's death, with its cost.
                    self.client.poll()
                raise WorkerDied(self.client.death) from None
        with self.turn():
            yield bool(self.running)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """As `turn`, for work that may turn out not to need the worker."""
        if self.is_waiting:
            with self._explaining_death():
                yield
            return
        if self.background:
            self.background.wait()
        with self._explaining_death(), self.client.deferring_interrupts():
            if self.background:
                self._collect(self.background)
            yield

    def catch_up(self) -> None:
        """Inside `waiting`: have a worker, and take in what is left of its last turn."""
        if self.replication is Replication.UNJOINED:
            self._join()
        if self.client.is_in_cell:
            return
        if self.client.cell:
            self.finish_cell(is_late=True)
        if self.replication is Replication.BEHIND:
            self._apply_results(self.exchange(rpc.Sync(turn=True, empty=True)), is_late=True)
        if self.files:
            self.files.download_results()

    def exchange(self, message: rpc.Rpc, *payloads: Payload) -> Received:
        """As `call`, inside `waiting`, for a worker that is known to be ready."""
        if isinstance(message, rpc.Sync):
            message = replace(message, receipt=self.variables.receipt())
        return self.client.call(message, payloads)

    def finish_libraries(self) -> None:
        """Before an idle worker is ended, let it do what a kernel does as it exits, if need be."""
        is_idle = self.replication is Replication.IN_STEP and self.client.is_alive
        if self._must_finish and is_idle and not self.client.is_quiet:
            with contextlib.suppress(KCoralError):
                self.hand_over(message=rpc.Sync(turn=True, empty=True, is_last=True))

    # The worker's turn

    def _advance_replication(self, trigger: str) -> None:
        self._replication = states.following(states.REPLICATIONS, self._replication, trigger)

    def note_handed_over(self) -> None:
        self._advance_replication("handed over")

    def finish_cell(self, is_late: bool) -> tuple[Message, WriteSet | None]:
        """Wait for the cell's reply, and apply its results.

        `is_late` says that local cells may have run since the cell was sent, and their changes win.
        A background cell is waited for only until it has its inputs. Its write set is returned too.
        """
        client = self.client

        def take_results(received: Received) -> None:
            try:
                if isinstance(received.message, rpc.Failed):
                    raise Aborted(received.message.reason)
                self._apply_results(received, is_late)
            except Aborted as error:  # `catch_up` asks for them again.
                was_stopped = client.cancellation.was_pressed or client.cancellation.timed_out
                if not (is_late or was_stopped):
                    self.warn(f"The worker could not send the cell's results: {error}")

        def has_detached() -> bool:
            return bool(self._detached) and not (is_late or client.cancellation.was_pressed)

        reply = client.finish_cell(take_results, until=has_detached)
        detached, self._detached = self._detached, None
        if detached and client.cell:
            self.variables.detach(detached.receipt)
            return reply, detached.write_set
        client.cancellation = Cancellation()
        return reply, None

    def serve(self, received: Received, answer: Answer) -> None:
        """Answer a call of the worker's, which waits until it hears something."""
        message, payload, _ = received
        try:
            match message:
                case rpc.Sync():
                    answer(rpc.Sync(), *self.variables.answer(payload))
                case rpc.RunMagic(name, line):
                    with self.client.calling_in_cell():
                        self._run_magic(self, name, line)
                    answer(rpc.Done())
                case rpc.Detach():
                    answer(rpc.Done())
                    self._detached = message
                case InstallProgress(line):
                    self.packages.show_progress(line)
                    answer(rpc.Done())
                case GetPackage():
                    answer(files_for_worker(message))
                case _ if self.files:
                    self.files.serve(message, payload, answer)
        except (Aborted, WorkerDied):
            raise
        except (Exception, KeyboardInterrupt) as error:
            answer(rpc.Failed(describe(error)))
            if isinstance(error, KeyboardInterrupt):
                raise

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
            self.failures.cut_off = cell if self.client.was_saved and not cell.results else None
            raise cell.death

    def _apply_results(self, received: Received, is_late: bool) -> None:
        self._apply(received, is_late)
        self._advance_replication("results applied")

    def _apply(self, received: Received, is_late: bool) -> None:
        done = received.message
        assert isinstance(done, rpc.Done)
        if self.files and done.files:
            self.files.apply(done.files)
        self._must_finish = done.must_finish
        self.environment.apply_worker_secrets(done.secrets)
        for warning in done.warnings:
            self.warn(warning)
        self.variables.apply(received, is_late)

    # Gaining and losing a worker

    @contextlib.contextmanager
    def switching_to(self, client: WorkerClient, target: Target, is_rejoin: bool) -> Iterator[None]:
        """Take a new connection. If the block fails, a saved session can still be rejoined."""
        earlier = (self.client, self.target, self.files) if is_rejoin else None
        if not is_rejoin:
            self._earlier_files = self.failures.cut_off = None
        self.client = client
        self.target = target
        folders = target.project.root, *target.project.mounts
        self.packages = PackageSync(self.call, self.frontend, index_options(target.url), folders)
        self.environment.meet_server(dict(os.environ) if client.launcher.same_folder else {})
        self._is_rejoining = is_rejoin
        try:
            yield
        except BaseException:
            self._retire_files()
            self.files = None
            if earlier:
                self.client, self.target, self.files = earlier
                self._earlier_files = self.files or self._earlier_files
            if not self.is_saved:
                self._advance_replication("worker lost")
            raise
        finally:
            self._is_rejoining = False
        self.connection = states.following(states.CONNECTION_STATES, self.connection, "opened")

    def note_disconnected(self, trigger: str) -> None:
        """Follow the connection's end. A saved session keeps what it knows of the worker."""
        self.connection = states.following(states.CONNECTION_STATES, self.connection, trigger)
        self._retire_files()
        if not self.is_saved:
            self.files = None
            self._advance_replication("worker lost")

    def lose_worker(self, offer: str = "") -> str:
        """Forget the worker. Returns what that means for the user."""
        was_joined = self._replication is not Replication.UNJOINED
        self._advance_replication("worker lost")
        if not was_joined:
            return ""
        self.variables.lose_worker(offer)
        self.losses.is_untold = self.losses.is_postponed
        return "" if self.losses.is_untold else self.variables.losses(has_save=bool(offer))

    @contextlib.contextmanager
    def _explaining_death(self) -> Iterator[None]:
        """Around a wait. If the worker dies, the error says what was lost."""
        was_waiting = self.is_waiting
        self.is_waiting = True
        try:
            yield
        except WorkerDied as error:
            is_explained = was_waiting and self.client.was_saved
            if self.replication is Replication.UNJOINED or is_explained:
                raise
            raise type(error)(self.losses.explain(error, self.client, self.lose_worker)) from None
        finally:
            self.is_waiting = was_waiting

    def _join(self) -> None:
        """Introduce this notebook to the worker, which resumes with it if it can."""
        variables = self.variables
        resume = self.client.resume
        ready = self.client.await_worker()
        self._detached = None
        self._start_file_sync(ready)
        self.packages.begin_with(ready.environment)
        files = self.files
        project = self.target.project
        join = rpc.Join(
            Environment.here(),
            files is None,
            variables.has_variables,
            files.top_names() if files else [],
            project=files.link.view() if files else ProjectView(project.for_server()),
            catalog=self.packages.new_catalog(),
        )
        join, payloads = variables.complete_join(join, files.link.worker_paths if files else {})
        joined = self.exchange(join, *payloads)
        done = joined.message
        assert isinstance(done, rpc.Done)
        if not done.resumed:
            if (lost := self.lose_worker()) and variables.has_variables:
                changed = "The session is not as this notebook left it."
                self.warn(f"{changed} Except for what is listed as from the session: {lost}")
            root = files.folder.root if files else project.root
            variables.start_afresh(join, ready.environment, root, self.id)
        resume.finished_cell = done.finished_cell
        resume.begun_cell = done.begun_cell
        self._apply(joined, is_late=done.resumed)
        was_restored = done.begun_cell is not None
        if done.resumed and was_restored:
            variables.note_backup()
        # In any other case, the user has had the offer with the news of the worker's death.
        if done.backup_age is not None and (self._is_rejoining or was_restored):
            self.warn(losses.offer(self.id, done.backup_age))
        self.failures.settle_cut_off(resume)
        self._advance_replication("joined")
        self._is_rejoining = False

    def _start_file_sync(self, ready: Ready) -> None:
        if self.client.launcher.same_folder:
            return
        link = ProjectLink(self.target.project, ready)
        is_new_worker = self._retire_files()  # Otherwise it is the connection that is new.
        if link.unmounted and not is_new_worker:
            self.warn(f"This session was opened without {formatting.listed(link.unmounted)}.")
        is_returning = is_new_worker or (link.is_own and bool(self.target.hello.attach))
        notify = self.frontend.notify
        self.files = FileSync(link, self.exchange, notify, self._earlier_files, is_returning)

    def _retire_files(self) -> bool:
        """End file sync, whose state is kept for the next worker. Returns whether it was going."""
        if not self.files or self.files is self._earlier_files:
            return False
        self.files.close()
        self._earlier_files = self.files
        return True
