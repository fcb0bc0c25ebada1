"""Follow a `%%kcoral --background` cell on a thread, while the notebook runs other cells.

That thread handles the worker's events and serves its calls for files. It touches no variable: the
cell's results wait for the main thread to collect them.
"""

import ast
import contextlib
import threading
import time
from typing import Any

from msgspec.structs import replace

from kcoral_jupyter import formatting, interrupts
from kcoral_jupyter.background.messages import Failure, WriteSet
from kcoral_jupyter.client.cancellation import Cancellation
from kcoral_jupyter.client.frontend import LiveLine, SplitFrontend
from kcoral_jupyter.client.resume import ResumeState
from kcoral_jupyter.client.worker_client import WorkerClient
from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import WorkerDied, as_content
from kcoral_jupyter.files import access_hook
from kcoral_jupyter.files.notebook.sync import FileSync
from kcoral_jupyter.link import rpc
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.link.transfer import Aborted, Received

_POLL = 0.05
_HARMLESS = ("len", "min", "max", "sum", "sorted", "list", "dict", "float", "int", "str", "round")
_PEEK_IS_LIVE = (
    "Only a peek's result is a copy. Its calls run on the background cell's own objects, so one "
    "such as `model.eval()` changes those."
)
_ERROR_KEYS = ("ename", "evalue", "traceback")


class BackgroundCell:
    """A cell that the worker has its inputs for."""

    def __init__(
        self,
        client: WorkerClient,
        frontend: SplitFrontend,
        files: FileSync | None,
        options: rpc.RunCell,
        write_set: WriteSet,
    ) -> None:
        self.id = client.resume.cell
        self.count = options.count
        self.write_set = write_set
        self.results: Received | None = None
        self.error: dict[str, Any] | None = None
        """The content of its `error` message, once it has failed."""
        self.death: WorkerDied | None = None
        self.warning = ""
        """That a local cell has used a file too early. It is shown here, and in the next cell."""
        self._has_explained_peek = False
        self._client = client
        self._frontend = frontend
        self._files = files
        self._timeout = options.timeout
        self._cancellation = client.cancellation
        self._has_ended = threading.Event()
        """An interrupt of `Thread.join` would have the thread count as ended."""
        self._began = time.time()
        self._line = LiveLine(frontend)
        self._thread = threading.Thread(target=self._run, name="kcoral background", daemon=True)

    def start(self) -> None:
        since = time.strftime("%H:%M:%S", time.localtime(self._began))
        self._line.set(notices.quiet(f"Running in the background, since {since}…"))
        self._frontend.split(self._thread)
        self._client.background_thread = self._thread
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return not self._has_ended.is_set()

    def describe(self) -> str:
        return f"cell [{self.count}] has run for {formatting.duration(time.time() - self._began)}"

    def failure(self) -> Failure | None:
        """The cell's error, unless the user has caused it by cancelling the cell."""
        if self.error and not self._cancellation.was_pressed:
            written = replace(self.write_set, generators=[], settings=[], paths=[])
            return Failure(self.count, written, self.error)
        return None

    def explain_peek(self, expression: str) -> None:
        """Say, once, that a call in a peek may change what this cell is working on."""
        calls = (
            each.func for each in ast.walk(ast.parse(expression)) if isinstance(each, ast.Call)
        )
        if not (self._has_explained_peek or all(ast.unparse(f) in _HARMLESS for f in calls)):
            self._has_explained_peek = True
            self._frontend.notify(notices.quiet(_PEEK_IS_LIVE))

    def wait(self, why: str = "") -> None:
        """Wait for the cell's end. An interrupt ends only the wait."""
        if not self.is_running:
            return
        line = LiveLine(self._frontend)
        text = f"Waiting for background cell [{self.count}]{why}. An interrupt ends only the wait."
        line.set(notices.quiet(text))
        try:
            with interrupts.raising():
                if self._client.launcher.obstacle:  # Only this thread can ask for a password.
                    self._client.launcher.try_again()
                self._join()
        finally:
            line.finish()

    def cancel(self) -> None:
        """Interrupt the cell and wait. Further interrupts reach it, as they do any running cell."""
        self._client.press()
        with interrupts.handled_by(self._client.press):
            self._join()

    def abandon(self) -> None:
        """Stop following the cell, as its worker is about to be ended."""
        self._client.cancellation.give_up()
        self._client.wake()
        self._join()

    def _join(self) -> None:
        while not self._has_ended.wait(_POLL):
            pass

    # On the cell's thread

    def _run(self) -> None:
        try:
            with access_hook.suspended(), self._client.following_in_background():
                self._follow()
        except KeyboardInterrupt:
            self._finish("No longer followed", is_bad=True)
        except Exception as error:
            self.death = error if isinstance(error, WorkerDied) else None
            if self._client.was_saved:
                self._finish("The session was saved", "The next cell that needs it rejoins it.")
            else:
                self.error = as_content(error)
                self._finish("Failed", str(error), is_bad=True)
        finally:
            self._frontend.rejoin()
            self._has_ended.set()

    def _follow(self) -> None:
        cell = self._client.cell
        assert cell
        reply = self._client.finish_cell(self._keep_results).content
        self._client.cancellation = Cancellation()  # A cancel is for the cell, and not its files.
        if self._files:
            self._files.download_results()
            self._warn_of_early_use(self._files.take_written_since())
        if reply["status"] == "ok":
            self._finish("Done")
            return
        self.error = {key: reply.get(key, "") for key in _ERROR_KEYS}
        if cell.is_error_raised:
            self._frontend.show(Message.new("error", self.error))
        if self._cancellation.was_pressed:
            self._finish("Cancelled")
        elif self._cancellation.timed_out:
            self._finish("Failed", f"Its --timeout was {self._timeout:g} s.", is_bad=True)
        else:
            self._finish("Failed", "`%kcoral_wait` raises its error.", is_bad=True)

    def _warn_of_early_use(self, files: list[str]) -> None:
        if files:
            self.warning = (
                f"Background cell [{self.count}] wrote {formatting.listed(files)} after a local "
                "cell had looked there. Run that cell again, for the answer that it has in order."
            )
            self._frontend.notify(notices.warning(self.warning))

    def _finish(self, outcome: str, more: str = "", is_bad: bool = False) -> None:
        took = formatting.duration(time.time() - self._began)
        text = f"{outcome} after {took} in the background, at {time.strftime('%H:%M:%S')}. {more}"
        self._line.finish((notices.warning if is_bad else notices.quiet)(text.strip()))

    def _keep_results(self, received: Received) -> None:
        if isinstance(done := received.message, rpc.Done):
            with contextlib.suppress(Aborted):  # They are asked for again.
                payload = Reader(list(map(bytes, received.payload.rest())))
                if self._files and done.files:
                    self._files.apply(done.files)
                for warning in done.warnings:
                    self._frontend.notify(notices.warning(warning))
                rest = rpc.Done(names=done.names, secrets=done.secrets)
                self.results = received._replace(message=rest, payload=payload)


class Failures:
    """The errors of background cells that nobody has waited for."""

    def __init__(self) -> None:
        self.unseen: list[Failure] = []
        self.cut_off: BackgroundCell | None = None
        """A background cell whose end was missed, as the session was saved."""

    def add(self, cell: BackgroundCell) -> None:
        if failure := cell.failure():
            self.unseen.append(failure)

    def settle_cut_off(self, resume: ResumeState) -> None:
        """After a rejoin, learn how the cell that was cut off has ended."""
        if cell := self.cut_off:
            self.cut_off = None
            cell.error = resume.error_of(cell.id)
            self.add(cell)

    def take(self, count: int) -> None:
        """Note that the user has had the error of the cell with this number."""
        self.unseen = [each for each in self.unseen if each.count != count]

    def note_bound(self, names: set[str]) -> None:
        """These names have new values, which owe nothing to a failed cell."""
        for index, failure in enumerate(self.unseen):
            rest = replace(failure.write_set, names=sorted(set(failure.write_set.names) - names))
            self.unseen[index] = replace(failure, write_set=rest)
