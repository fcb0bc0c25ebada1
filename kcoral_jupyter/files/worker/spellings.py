"""Open a project's file by any spelling that the notebook's disk would take for its name.

APFS and NTFS ignore letter case, and APFS also Unicode form, but the worker's disk does neither.
A link for each other spelling would show in listings, so that a loop over `*.csv` read a file
twice, and a removal or a rename would act on the link. So nothing is added to the copy: the
functions that take a path are wrapped, and are given the spelling that the file has. An audit hook
could not do this, as it cannot change an argument. A name that matches nothing stays as it is.

A command is never changed, since nothing tells which of its words are paths: in `grep README.md
readme.md` the first is not. The user is told of a word that may be one in another spelling.
"""

import contextlib
import functools
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from kcoral_jupyter.files import LISTING, access_hook
from kcoral_jupyter.files.folder import unescaped
from kcoral_jupyter.files.paths import folded
from kcoral_jupyter.files.patterns import is_pattern
from kcoral_jupyter.files.worker.sync import WorkerFileSync
from kcoral_jupyter.files.worker.unsynced_paths import UnsyncedPaths
from kcoral_jupyter.namespace.process_state.import_hook import ImportHook

_IN_OS = "stat lstat access open listdir scandir chdir mkdir rmdir remove unlink rename replace"
_TAKE_PATHS = {
    "os": f"{_IN_OS} chmod utime truncate link readlink",
    "pathlib": " ".join(f"_NormalAccessor.{name}" for name in _IN_OS.split()),  # Python 3.10
    "glob": "_StringGlobber.scandir _StringGlobber.lstat",  # Python 3.13
    "shutil": "rmtree",
    "builtins": "open",
    "io": "open",
    "tarfile": "bltn_open",
    "bz2": "_builtin_open",
    "sqlite3": "connect",
    "torch.serialization": "_open_zipfile_writer",  # `torch.save` writes from C++.
    "IPython.core.interactiveshell": "io_open",
    "ipykernel.zmqshell": "system",
    "kcoral_jupyter.notebook_machine": "_OPEN",
}
"""By module, the functions whose first argument is a path, or for `system` a command."""
_TAKE_TWO = ("rename", "replace", ":link")
_LONGEST_WORD = 1024
_WORD = re.compile(r"""(?<=")[^"]+(?=")|(?<=')[^']+(?=')|[^\s"';=<>|&()]+""")


class Spellings(access_hook.AccessListener):
    """Finds the spelling that a path has in the copy, or will have once it is fetched."""

    def __init__(self, files: WorkerFileSync, unsynced: UnsyncedPaths) -> None:
        self._folder = files.copy.folder
        self._files = files
        self._unsynced = unsynced
        self._pid = os.getpid()
        self._names: dict[str, dict[str, str]] = {}
        """By folder and folded name, the spelling. It spares a listing for each new file."""
        if files.view.ignores_case:
            access_hook.add(self)
            _install()

    def before_access(self, place: str, is_open: bool) -> None:
        """`glob` announces its pattern as it was typed, and not the folders that it then lists."""
        above, name = os.path.split(place)
        if above and is_pattern(place) and (found := self.of(above)) != above:
            access_hook.tell("before_access", os.path.join(found, name), is_open)

    def before_command(self, words: list[str], cwd: str) -> None:
        self.forget()
        for word in {each for text in words for each in (text, *_WORD.findall(text))}:
            place = os.path.join(cwd, word)
            with contextlib.suppress(OSError, ValueError):
                if len(word) <= _LONGEST_WORD and (found := self.of(place)) != place:
                    self._unsynced.note_misspelled(word, found.removeprefix(f"{cwd}/"), cwd)

    def before_removal(self, place: str, moved_to: str) -> None:
        """A rename may give a known name another spelling."""
        above, name = os.path.split(os.path.abspath(moved_to))
        if moved_to and (path := self._folder.path_of(above)) in self._names:
            self._names[path][folded(name)] = name

    def forget(self) -> None:
        """Look at the folders again, since other programs may have added to them."""
        self._names.clear()

    def of(self, place: str) -> str:
        """A place with each of its names respelled. Its folders are fetched on the way."""
        path = self._folder.path_of(place)
        if not path or os.path.lexists(place) or path in self._files.absent.paths:
            return place
        typed, name = os.path.split(place.rstrip("/"))
        above = typed and self.of(typed)
        access_hook.tell("before_access", above or ".", False)  # Its names are known afterwards.
        names = self._names_in(above or ".")
        known = names.get(folded(name), name)
        is_absent = self._folder.path_of(os.path.join(above, known)) in self._files.absent.paths
        if not (is_absent or os.path.lexists(os.path.join(above, known))):
            known = names[folded(name)] = name  # It may be about to be made.
        if (above, known) == (typed, name):
            return place  # To join the parts again would take a slash out of a URL.
        if place.endswith("/"):
            known += "/"
        return os.path.join(above, known)

    def _names_in(self, above: str) -> dict[str, str]:
        path = self._folder.path_of(above)
        if path is None or not os.path.isdir(above):
            return {}
        if path not in self._names:
            if os.getpid() != self._pid:  # A fork does not hear of what is absent.
                access_hook.tell("before_access", os.path.join(above, LISTING), False)
            absent = map(unescaped, self._files.absent.children(path))
            names = [*map(os.path.basename, absent), *os.listdir(above)]
            self._names[path] = {folded(name): name for name in names}
        return self._names[path]


def respelled(path: Any) -> Any:
    """An argument as it is, unless it is a path that the copy spells otherwise."""
    is_path = isinstance(path, str | bytes | os.PathLike)
    if not is_path or access_hook.is_suspended():
        return path
    for each in access_hook.listeners:
        if isinstance(each, Spellings):
            with access_hook.suspended(), contextlib.suppress(OSError, ValueError):
                if (found := each.of(os.fsdecode(path))) != os.fsdecode(path):
                    return os.fsencode(found) if isinstance(path, bytes) else found
    return path


def _each_respelled(typed: Sequence[Any], respell: Callable[[Any], Any]) -> list[Any]:
    """Respell the paths of one call. A rename of a file to itself keeps the new name as typed."""
    found = list(map(respell, typed))
    if len(found) == 2 and found[1] is not typed[1]:
        old, new, wanted = (os.path.abspath(os.fsdecode(each)) for each in (*found, typed[1]))
        if old == new:
            found[1] = os.path.join(os.path.dirname(new), os.path.basename(wanted))
    return found


def _check_shell_escape(command: str) -> str:
    """Have the words of a `!` line looked at, as no audit event gives them."""
    for each in access_hook.listeners:
        if isinstance(each, Spellings):
            with access_hook.suspended():
                each.before_command([command], ".")
    return command


class _Respelling(access_hook.Announcing):
    """A function that is given its paths respelled. `name` is as `pkgutil.resolve_name` takes."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__(function)
        self._name = name
        self._count = 2 if name.endswith(_TAKE_TWO) else 1
        self._respell = _check_shell_escape if name.endswith("system") else respelled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not any(key.endswith("dir_fd") and kwargs[key] is not None for key in kwargs):
            args = (*_each_respelled(args[: self._count], self._respell), *args[self._count :])
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


def _wrap(module: ModuleType) -> None:
    for name in _TAKE_PATHS[module.__name__].split():
        cls, _, attribute = name.rpartition(".")
        owner = getattr(module, cls, None) if cls else module
        if function := getattr(owner, attribute, None):  # Some are only in some releases.
            setattr(owner, attribute, _Respelling(function, f"{module.__name__}:{name}"))


@contextlib.contextmanager
def _wrapping_afterwards(module: ModuleType) -> Iterator[None]:
    yield
    _wrap(module)


@functools.cache
def _install() -> None:
    """Wrap the functions, for good. They do nothing while no `Spellings` is a listener."""
    for module in filter(None, map(sys.modules.get, _TAKE_PATHS)):
        _wrap(module)
    ImportHook(lambda name: None, lambda spec: spec.name in _TAKE_PATHS, _wrapping_afterwards)
