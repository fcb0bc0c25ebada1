"""Open a project's file by any spelling that the notebook's disk would take for its name.

APFS and NTFS ignore letter case, and APFS also Unicode form, but the worker's disk does neither.
A link for each other spelling would show in listings, so that a loop over `*.csv` read a file
twice, and a removal or a rename would act on the link. So nothing is added to the copy: the
functions that take a path are wrapped, and are given the spelling that the file has. An audit hook
could not do this, as it cannot change an argument. A name that matches nothing stays as it is.
"""

import contextlib
import functools
import os
import pkgutil
import re
import subprocess
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from kcoral_jupyter.files import access_hook
from kcoral_jupyter.files.folder import Folder, unescaped
from kcoral_jupyter.files.patterns import is_pattern
from kcoral_jupyter.namespace.process_state.import_hook import ImportHook
from kcoral_server.worker.file_sync import WorkerFileSync

_IN_OS = "stat lstat access open listdir scandir chdir mkdir rmdir remove unlink rename replace"
_TAKE_PATHS = {
    "os": f"{_IN_OS} chmod utime truncate link readlink system",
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
_PATH = re.compile(r"/|[\w*]\.[A-Za-z]\w{0,10}$")
"""A slash or an extension. Any other word of a command may well be no path."""
_WORD = re.compile(r"""(?<=")[^"]+(?=")|(?<=')[^']+(?=')|[^\s"';=<>|&()]+""")


class Spellings(access_hook.AccessListener):
    """Finds the spelling that a path has in the copy, or will have once it is fetched."""

    def __init__(self, folder: Folder, files: WorkerFileSync) -> None:
        self._folder = folder
        self._files = files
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
        known = names.get(_folded(name), name)
        is_absent = self._folder.path_of(os.path.join(above, known)) in self._files.absent.paths
        if not (is_absent or os.path.lexists(os.path.join(above, known))):
            known = names[_folded(name)] = name  # It may be about to be made.
        if (above, known) == (typed, name):
            return place  # To join the parts again would take a slash out of a URL.
        return os.path.join(above, known) + "/" * place.endswith("/")

    def _names_in(self, above: str) -> dict[str, str]:
        path = self._folder.path_of(above)
        if path is None or not os.path.isdir(above):
            return {}
        if path not in self._names:
            if os.getpid() != self._pid:  # A fork does not hear of what is absent.
                access_hook.tell("before_access", os.path.join(above, access_hook.LISTING), False)
            absent = map(unescaped, self._files.absent.children(path))
            names = [*map(os.path.basename, absent), *os.listdir(above)]
            self._names[path] = {_folded(name): name for name in names}
        return self._names[path]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).lower()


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
    """Respell the arguments of one call, but not so that two meet, as in `mv a.txt A.txt`."""
    found = list(map(respell, typed))
    first_typed: dict[str, str] = {}
    for index, each in enumerate(typed):
        first = first_typed.setdefault(str(found[index]), str(each))
        if found[index] is not each and first != str(each):
            found[index] = os.path.join(os.path.dirname(found[index]), os.path.basename(each))
    return found


def _in_command(command: Any) -> Any:
    """A shell's command or a program's arguments, with the paths among them respelled."""
    if isinstance(command, list | tuple):
        return _each_respelled(command, _in_word)
    if not isinstance(command, str) or re.search(r"\b(cd|pushd) ", command):
        return command
    words = iter(_each_respelled(_WORD.findall(command), _in_word))
    return _WORD.sub(lambda _: next(words), command)


def _in_word(word: Any) -> Any:
    if isinstance(word, str) and not _PATH.search(word):
        return word
    if (found := respelled(word)) is not word:
        access_hook.tell("before_access", os.fsdecode(found), False)  # No string names it so.
    return found


class _Respelling(access_hook.Announcing):
    """A function that is given its paths respelled. `home` is its module and name."""

    def __init__(self, function: Callable[..., Any], home: str) -> None:
        super().__init__(function)
        self._home = home
        self._count = 2 if home.endswith(_TAKE_TWO) else 1
        self._respell = _in_command if home.endswith("system") else respelled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not any(key.endswith("dir_fd") and kwargs[key] is not None for key in kwargs):
            args = (*_each_respelled(args[: self._count], self._respell), *args[self._count :])
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._home,)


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
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def respelling(self: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        start(self, args if kwargs.get("cwd") else _in_command(args), *more, **kwargs)

    subprocess.Popen.__init__ = respelling  # type: ignore[method-assign]
