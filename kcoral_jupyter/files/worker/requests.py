"""Fetch from the notebook the files that a remote cell uses, just before it does."""

import contextlib
import importlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files import access_hook, path_literals, project
from kcoral_jupyter.files.folder import escaped, unescaped
from kcoral_jupyter.files.messages import Need, Origin
from kcoral_jupyter.files.paths import is_transient, join, parent
from kcoral_jupyter.files.patterns import PathSet
from kcoral_jupyter.files.worker.activity import Sign
from kcoral_jupyter.files.worker.git_skeletons import GitSkeletons, names_git
from kcoral_jupyter.files.worker.spellings import Spellings
from kcoral_jupyter.files.worker.sync import WorkerFileSync
from kcoral_jupyter.files.worker.unsynced_paths import UnsyncedPaths
from kcoral_jupyter.link.streams import Priority
from kcoral_jupyter.worker.children import link

_READ_AHEAD_AFTER = 20
_MOST_FOLLOWED = 50
_OFFER_EVERY = 1.0
_LONGEST_PAUSE = 60.0


class FileRequests(access_hook.AccessListener):
    """Fetches what is absent, and notes what the cell may write. It also guesses, from strings.

    Until it is closed, it has the worker's thread for files, which works while a cell runs.
    """

    def __init__(self, files: WorkerFileSync, children: str) -> None:
        self._copy = files.copy
        self._files = files
        self._folder = files.copy.folder
        self.unsynced = UnsyncedPaths(self._folder)
        self._asked: set[tuple[str, bool]] = set()
        self._followed: set[str] = set()
        self._misses: Counter[str] = Counter()
        self._keeps_intact = False
        self._pid = os.getpid()
        self._children = children
        """The folder of the socket on which a fork asks the worker."""
        self._git = GitSkeletons(files)
        access_hook.add(self)
        self._spellings = Spellings(files, self.unsynced)
        threading.Thread(target=self._keep_offering, name="kcoral files", daemon=True).start()

    def close(self) -> None:
        for each in {self, self._spellings}.intersection(access_hook.listeners):
            access_hook.listeners.remove(each)

    def begin_cell(self) -> None:
        self._asked.clear()
        self._followed.clear()
        self._misses.clear()
        self._spellings.forget()
        self.unsynced.begin_cell()
        self._git.begin_cell()

    @contextlib.contextmanager
    def keeping_intact(self) -> Iterator[None]:
        """Have only what is missing or damaged fetched, and not what has merely been edited."""
        self._copy.scan()
        self._keeps_intact = True
        try:
            yield
        finally:
            self._keeps_intact = False

    def name(self, texts: Iterable[str], cwd: str = ".") -> None:
        """Fetch the files that these strings may name, and those that the files name in turn."""
        # The working directory may be gone, and the cell about to leave it.
        with access_hook.suspended(), contextlib.suppress(FileNotFoundError):
            texts = list(texts)
            self.unsynced.note_named(texts, cwd)
            self._copy.activity.note_command(texts, cwd)
            self._guess(path_literals.inside(self._folder, texts, cwd))
            if any(text.partition(" ")[0] == "git" for text in texts):
                self.request(Need(git=False))  # A thread may run it once the cell has ended.

    def before_import(self, module: str, search: Iterable[str] = ()) -> None:
        """Fetch a module that is about to be imported, if the project has it.

        `search` is the import path of a child that asks.
        """
        if not self._files.absent.paths:
            return
        with access_hook.suspended():
            top = module.partition(".")[0]
            names = (join(root, top) for root in project.import_roots(self._folder, search))
            if wanted := [n for n in names if self._lacks(n, True) or self._lacks(f"{n}.py", True)]:
                self._asked.update((f"{name}{end}", True) for name in wanted for end in ("", ".py"))
                self.request(Need(modules=wanted))
                importlib.invalidate_caches()  # In a fork, it is the worker that writes the files.

    def before_access(self, place: str, is_open: bool) -> None:
        path = self._folder.path_of(place)
        if self._shows_git(place, path):
            self.request(Need(git=False))
        if path is None:
            self.unsynced.note_used(place)
        if path is None or not self._files.absent.paths:
            return
        paths = self._folder.paths_of(place)
        if wanted := [each for each in paths if self._lacks(each, False)]:
            folder = parent(wanted[0])
            self._misses[folder] += 1
            is_scan = self._misses[folder] == _READ_AHEAD_AFTER and folder
            if self.request(Need([folder] if is_scan else [], paths=wanted)):
                self._asked.update((each, False) for each in wanted)
        if is_open and len(self._followed) < _MOST_FOLLOWED:
            self._guess(path_literals.follow(self._folder, paths, self._followed))

    def before_change(self, place: str) -> None:
        self._git.refuse_change(place)
        for path in self._folder.paths_of(place):
            held = self._copy.record.held(path)
            # A fork has to wait for the worker, so it tells only of what is the user's.
            if os.getpid() == self._pid or (held.exists and held.origin is not Origin.CELL):
                self.request(Need(changes=[(Sign.WROTE.value, path, "")]))

    def before_removal(self, place: str, moved_to: str) -> None:
        moved_to = moved_to and os.path.abspath(moved_to)
        path = self._folder.path_of_name(place)
        if path is not None and not is_transient(path):
            self.request(Need(changes=[(Sign.REMOVED.value, path, escaped(moved_to))]))

    def before_command(self, words: list[str], cwd: str) -> None:
        if os.getpid() == self._pid:
            self._copy.before_stray_write()
            self._copy.activity.note(Sign.RAN_COMMAND)
        self.name(path_literals.in_command(words), cwd)
        self.request(Need(git=names_git(words)))

    def before_mapping(self, place: str) -> None:
        if path := self._folder.resolve(place):
            self._copy.index.mapped[path] = ""

    def request(self, need: Need) -> bool:
        """Ask for files. False if that cannot be done now.

        Raises at a conflict, and if a file that the cell uses, or names in full, cannot be written.
        """
        if os.getpid() != self._pid:
            link.ask(self._children, "need", msgspec.msgpack.encode(need))
            return True
        if need.git is not None:
            self._git.refresh(need.git)
            return True
        if need.changes:
            self._copy.before_stray_write()
            for sign, path, moved_to in need.changes:
                self._copy.activity.note(Sign(sign), path, unescaped(moved_to))
            return True
        with self._files.channel.calling(with_files=True) as can_ask:
            if not can_ask:
                self.unsynced.missed.update(need.paths)
            elif not need.paths or any(self._lacks(path, False) for path in need.paths):
                for path, reason in self._files.exchange(need).items():
                    if path in need.texts or any(any(PathSet([path]).find(p)) for p in need.paths):
                        raise CannotMove(f"Cannot write the worker's {path}: {reason}.")
            return can_ask

    def _keep_offering(self) -> None:
        """Call `_offer_changes` about once a second."""
        time.sleep(_OFFER_EVERY / 4)
        while self in access_hook.listeners:
            began = time.monotonic()
            # After a failure, the cell's last report makes up for it.
            with access_hook.suspended(), contextlib.suppress(Exception):
                self._offer_changes()
            # On a slow link, a growing log takes a tenth of the time at most.
            time.sleep(max(min(10 * (time.monotonic() - began), _LONGEST_PAUSE), _OFFER_EVERY))

    def _offer_changes(self) -> None:
        """Keep the record up to date during a run, and let the notebook fetch a cell's files."""
        if self._copy.activity.is_running:
            self._copy.scan()
            with self._files.channel.calling(with_files=True) as can_ask:
                if can_ask:
                    self._files.exchange(priority=Priority.BULK)  # No code is waiting for them.
                    self._git.refresh_if_late()

    def _shows_git(self, place: str, path: str | None) -> bool:
        """Whether a place is in a `.git`, or is a listing that would lack one."""
        if "/.git/" in f"/{place}/":
            return True
        if not (path and path.endswith("*")):
            return False
        git = join(parent(path), ".git")
        return git in self._files.absent.paths and not os.path.exists(self._folder.place(git))

    def _lacks(self, pattern: str, deep: bool) -> bool:
        if self._keeps_intact and self._copy.is_intact(pattern):
            return False
        is_new = (pattern, deep) not in self._asked
        return is_new and any(self._files.absent.find(pattern, deep=deep))

    def _guess(self, paths: set[str]) -> None:
        while paths:
            if os.getpid() == self._pid:
                self._copy.activity.note_named(paths)
            if wanted := sorted(path for path in paths if self._lacks(path, True)):
                self._asked.update((path, True) for path in wanted)
                self.request(Need(wanted + sorted(paths.difference(wanted))))
            paths = path_literals.follow(self._folder, paths, self._followed)
