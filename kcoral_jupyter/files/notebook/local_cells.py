"""Keep the files that local cells read as new as the worker's."""

import itertools
import posixpath
import time
from collections.abc import Collection, Iterable

from kcoral_jupyter.client.worker_events import LinkQuiet
from kcoral_jupyter.errors import CannotMove, WorkerDied
from kcoral_jupyter.files import access_hook, path_literals, patterns, private_names, project
from kcoral_jupyter.files.folder import Folder
from kcoral_jupyter.files.notebook.sync import FileSync
from kcoral_jupyter.files.paths import join
from kcoral_jupyter.notebook import lifecycle
from kcoral_jupyter.notebook.session import Session

_POLL_EVERY = 0.1
_MANY_TEXTS = 500


class LocalFiles(access_hook.AccessListener):
    """Fetches what a local cell is about to use, if the worker has newer.

    It first asks the worker what has changed, as a thread or a program there may still be writing.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._next_poll = 0.0

    def close(self) -> None:
        if self in access_hook.listeners:
            access_hook.listeners.remove(self)

    def before_cell(self, texts: Collection[str]) -> None:
        """Fetch the files that a cell's strings name, for code whose use of them cannot be seen."""
        session = self._session
        if (session.files or session.running) and self not in access_hook.listeners:
            access_hook.add(self)
        if files := session.files:
            self._next_poll = 0
            with access_hook.suspended():
                if files.is_busy and session.client.is_alive:
                    self._poll()  # The cell's threads cannot ask.
                if len(texts) > _MANY_TEXTS and self._poll():  # That is quicker than a search.
                    files = session.files or files
                    texts = texts if files.state.newer.paths or files.state.lost else ()
                self._guess(files, texts)

    def after_cell(self) -> None:
        session = self._session
        if session.is_open and session.files and not session.running:
            with session.files.working():
                session.files.notices.flush()

    def before_import(self, module: str) -> None:
        session = self._session
        files = session.files
        if files and files.state.newer.paths and session.can_call and not session.is_waiting:
            with access_hook.suspended():
                top = module.partition(".")[0]
                names = [join(root, top) for root in project.import_roots(files.folder)]
                sources = [f"{name}{end}" for name in names for end in (".py", "/**/*.py")]
                self._fetch(sources, is_guess=False)

    def before_access(self, place: str, is_open: bool) -> None:
        session = self._session
        if not (files := session.files):
            return
        if paths := {p for p in files.folder.paths_of(place) if not private_names.is_tooling(p)}:
            self._catch_up(files, paths)
            self._fetch(paths, is_guess=False)
            if session.files and session.running:
                session.files.note_used_early(paths)

    def before_copy(self, place: str) -> None:
        self._wait_for_background([place], ".")

    def before_command(self, words: list[str], cwd: str) -> None:
        texts = path_literals.in_command(words)
        self._wait_for_background([*texts, *(word for text in texts for word in text.split())], cwd)
        if files := self._session.files:
            self._guess(files, texts, cwd)

    def before_mapping(self, place: str) -> None:
        files = self._session.files
        if files and (path := files.folder.resolve(place)):
            files.state.index.mapped[path] = ""

    def _wait_for_background(self, texts: list[str], cwd: str) -> None:
        session = self._session
        if not ((cell := session.running) and session.is_main_thread):
            return
        if path := shared_with_background(session, texts, cwd):
            cell.wait(f", since this cell uses `{path}`")

    def _guess(self, files: FileSync, texts: Iterable[str], cwd: str = ".") -> None:
        folder = files.folder
        paths = path_literals.inside(folder, texts, cwd)
        likely = {path for path in paths if path_literals.looks_like_file(posixpath.basename(path))}
        likely.update(path for path in paths - likely if path.endswith("*") or folder.exists(path))
        self._catch_up(files, likely)
        self._fetch(paths, is_guess=True)

    def _catch_up(self, files: FileSync, paths: set[str]) -> None:
        """Hear of changes to these paths. With no link, raise if the worker may have made any."""
        state = files.state
        # The worker cannot have a newer version of a file that it has never had.
        unknown = (path for path in paths if not state.is_known(path))
        paths = paths - {p for p in unknown if files.folder.entry(p, with_digest=False).is_file}
        if not paths or self._poll() or not files.is_busy:
            return
        for name in itertools.filterfalse(path_literals.is_listing, paths):
            for path in state.results.find(name, deep=patterns.is_pattern(name)):
                raise CannotMove(
                    f"The link is down, and code that was left running on the worker may have "
                    f"changed {files.folder.shown(path)}. Try again when the link is back, or go "
                    "on without the worker after `%kcoral_disconnect --discard`."
                )

    def _fetch(self, paths: Iterable[str], is_guess: bool) -> None:
        session = self._session
        if not (session.files and session.files.has_newer(paths, is_guess=is_guess)):
            return
        if not session.is_main_thread:
            raise CannotMove(
                f"The worker has a newer {min(paths)}, and only a cell's own thread can fetch it. "
                "Run `%kcoral_fetch` for it first."
            )
        if not session.is_waiting or session.can_call:
            lifecycle.retry_if_saved(self._session, lambda: self._fetch_newer(paths, is_guess))

    def _fetch_newer(self, paths: Iterable[str], is_guess: bool) -> None:
        session = self._session
        if lifecycle.resume(session):
            with session.turn_beside_background(with_files=True):
                if session.files:
                    session.files.fetch_newer(paths, is_guess=is_guess)

    def _poll(self) -> bool:
        """Ask what has changed, if that can be done now. Returns False if the link is down.

        In a loop over many files, asking takes a tenth of the time.
        """
        session = self._session
        began = time.monotonic()
        if not (session.files and session.is_main_thread):
            return True
        if began < self._next_poll or session.is_waiting or session.running:
            return True
        try:
            if session.client.is_alive and session.can_call:
                with session.waiting(), session.client.unless_quiet():
                    if session.client.is_quiet:
                        return False
                    session.files.poll()
        except LinkQuiet:
            return False
        except WorkerDied as error:
            if not session.client.was_saved:
                session.warn(str(error))
        if not session.client.is_alive:
            self._ask_new_worker(session.files)
        self._next_poll = began + max(_POLL_EVERY, 10 * (time.monotonic() - began))
        return True

    def _ask_new_worker(self, files: FileSync) -> None:
        """Start a worker, if the last one may have written files that it never reported."""
        session = self._session
        lifecycle.check(session)
        ended = session.client.ended
        may_have_news = files.may_have_missed_results() or bool(ended and ended.has_new_files)
        if may_have_news and lifecycle.resume(session):
            session.start_worker()


def shared_with_background(session: Session, texts: Iterable[str], cwd: str = ".") -> str:
    """A path that these strings name and the background cell may write, or "".

    That is one that the cell names too, or one that holds an earlier result.
    """
    cell = session.running
    files = session.files
    with access_hook.suspended():
        folder = files.folder if files else Folder(session.target.project.root)
        ours = path_literals.inside(folder, texts, cwd)
    # A listing, or a pattern that begins with `*`, would match nearly anything.
    named = cell.write_set.paths if cell else []
    theirs = [path for path in named if not (path_literals.is_listing(path) or path[0] == "*")]
    for path in sorted(itertools.filterfalse(path_literals.is_listing, ours)):
        has_results = files and any(files.state.results.find(path, deep=True))
        if has_results or any(patterns.overlap(path, each) for each in theirs):
            return folder.shown(path)
    return ""
