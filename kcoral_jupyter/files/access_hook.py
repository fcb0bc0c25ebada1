"""Hear of each path that Python code is about to use, however that path was made.

Audit events tell of opening, listing, moving and the like. They do not tell of `os.stat`, which is
behind `exists` and `isdir`, so that is wrapped. Neither sees into C libraries or other programs.
"""

import contextlib
import functools
import mmap
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from kcoral_jupyter import patches
from kcoral_jupyter.files import LISTING
from kcoral_jupyter.patches import Patch

_USES = {
    "open": [""], "os.chdir": [""], "os.chmod": [""], "os.mkdir": [""], "os.remove": [""],
    "os.truncate": [""], "os.utime": [""], "os.link": [""], "ctypes.dlopen": [""],
    "os.rmdir": ["*"], "os.rename": ["**", "*"], "shutil.rmtree": ["**"],
}  # fmt: skip
"""By event, what is needed below each of its first arguments, as a pattern."""
_CHANGES = {
    "os.chmod": 0, "os.truncate": 0, "os.utime": 0, "sqlite3.connect": 0,
    "os.rename": 1, "os.link": 1, "os.symlink": 1,
}  # fmt: skip
"""By event, which of its arguments is a path that it may write to."""
_REMOVALS = ("os.remove", "os.rmdir", "shutil.rmtree", "os.rename")
_LISTS = ("os.listdir", "os.scandir")
_GLOBS = ("glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob")
_STARTS_PROGRAM = ("subprocess.Popen", "os.system", "os.forkpty")
_COPIES = ("shutil.copyfile", "shutil.copytree", "shutil.move", "shutil.make_archive")
_EVENTS = {*_USES, *_CHANGES, *_LISTS, *_GLOBS, *_STARTS_PROGRAM, *_COPIES, "mmap.__new__"}
_PRIVATE_MAPS = (mmap.ACCESS_READ, mmap.ACCESS_COPY)
_WRITES = os.O_WRONLY | os.O_RDWR
# These list a folder only to find a module or a pattern in it, which is heard of apart.
_SEARCHERS = ("importlib", "_frozen_importlib", "pkgutil", "pkg_resources", "glob")
_PATHLIB_GLOB = ("_select_from", "_iterate_directories")
_LIB = "Lib" if os.name == "nt" else "lib"
_LIBRARIES = tuple(os.path.join(each, _LIB, "") for each in (sys.prefix, sys.base_prefix))


class AccessListener:
    """Is told of a use of files before it happens, on the thread that makes it. It may raise."""

    def before_access(self, place: str, is_open: bool) -> None:
        """`place` is a path or a glob pattern, as the caller has it."""

    def before_change(self, place: str) -> None:
        """What is at `place` is about to be written to."""

    def before_removal(self, place: str, moved_to: str) -> None:
        """What is at `place` is about to be deleted, or else moved."""

    def before_copy(self, place: str) -> None:
        """What is at `place` is about to be copied or moved by `shutil`."""

    def before_command(self, words: list[str], cwd: str) -> None:
        """Another program is about to start. For a shell escape, the words are not known."""

    def before_mapping(self, place: str) -> None:
        """A file is about to be mapped into memory for writing."""


class _ThreadState(threading.local):
    is_suspended = False
    last_opened = ""


_state = _ThreadState()
listeners: list[AccessListener] = []


def add(listener: AccessListener) -> None:
    _add_audit_hook()
    if Patch.STAT not in patches.of_process:
        for name in ("stat", "lstat", "access"):
            patches.of_process.replace(Patch.STAT, os, name, Announcing(getattr(os, name)))
    listeners.append(listener)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Keep this thread's use of files from the listeners, as the syncing itself must."""
    was_suspended = _state.is_suspended
    _state.is_suspended = True
    try:
        yield
    finally:
        _state.is_suspended = was_suspended


def is_suspended() -> bool:
    return _state.is_suspended


@functools.cache
def _add_audit_hook() -> None:
    """Python has no way to take an audit hook out again, so one serves for good."""
    sys.addaudithook(_audit)


class Announcing:
    """A function of `os` that first announces its path. Like a built-in, it is never a method.

    It equals the built-in, so it is in each set or table that the built-in is in, as in
    `os.supports_fd`, whoever made that and whenever.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not _state.is_suspended and kwargs.get("dir_fd") is None:
            _announce(path)
        return self._function(path, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or self._function == other

    def __hash__(self) -> int:
        return hash(self._function)

    def __repr__(self) -> str:
        return repr(self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"os.{self._function.__name__}",)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or _state.is_suspended or not listeners:
        return
    if event in ("os.remove", "os.rmdir") and args[1] != -1:
        return  # Its name is relative to an open folder, as within `shutil.rmtree`.
    if event in _USES:
        for path, below in zip(args, _USES[event], strict=False):
            _announce(path, below, is_open=event == "open")
    elif event in _LISTS:
        _announce_listing(event, "." if args[0] is None else args[0], sys._getframe().f_back)
    elif event in _GLOBS:
        _announce_glob(event, args)
    elif event == "shutil.make_archive":
        tell("before_copy", os.path.join(_text(args[2]), _text(args[3])) or "./*")
    elif event in _COPIES:
        tell("before_copy", _text(args[0]))
    elif event in _STARTS_PROGRAM:
        _announce_command(event, args)
    elif event == "sqlite3.connect":
        from kcoral_jupyter.files import path_literals  # Too slow for each Python that starts.

        for place in path_literals.places([_text(args[0])]):
            _announce(f"{place}*")  # With its journal.
    elif event == "mmap.__new__" and args[0] >= 0 and args[2] not in _PRIVATE_MAPS:
        tell("before_mapping", _state.last_opened)

    # A change comes last, as the listeners may first have had to fetch what it changes.
    if event == "open" and args[2] & _WRITES:
        _announce_change("before_change", args[0])
    elif event in _CHANGES:
        _announce_change("before_change", args[_CHANGES[event]])
    if event in _REMOVALS:
        _announce_change("before_removal", args[0], args[1] if event == "os.rename" else "")


def _announce_listing(event: str, path: object, caller: FrameType | None) -> None:
    """The entries that `scandir` gives tell their kind and size with no further event."""
    if caller and "__tracebackhide__" in caller.f_code.co_varnames:  # A wrapper of the function.
        caller = caller.f_back
    is_walk = caller and caller.f_globals.get("__name__") == "os"
    if not _is_searching(caller):
        _announce(path, LISTING if event == "os.listdir" or is_walk else "*")


def _announce_glob(event: str, args: tuple[Any, ...]) -> None:
    folder, pattern = (args[2] or ".", args[0]) if event.startswith("glob") else args[:2]
    pattern = f"**/{_text(pattern)}" if event.endswith("rglob") else _text(pattern)
    if os.path.basename(pattern) == "*":
        pattern = pattern.removesuffix("*") + LISTING
    _announce(folder, pattern)


def _announce_command(event: str, args: tuple[Any, ...]) -> None:
    command: Any = args[0] if event == "os.system" else ()
    cwd = ""
    if event == "subprocess.Popen":
        command, cwd = args[1:3]
    words = command if isinstance(command, list | tuple) else [command]
    tell("before_command", list(map(_text, words)), _text(cwd) or ".")


def _announce_change(method: str, *paths: object) -> None:
    places = list(map(_text, paths))
    if places[0] and "\0" not in "".join(places):
        tell(method, *places)


def _announce(path: object, below: str = "", is_open: bool = False) -> None:
    place = _text(path)
    if place and not place.startswith(_LIBRARIES) and "\0" not in place:
        _state.last_opened = place if is_open else _state.last_opened
        tell("before_access", os.path.join(place, below) if below else place, is_open)


def tell(method: str, *args: object) -> None:
    """Call a method of each listener."""
    with suspended(), contextlib.suppress(FileNotFoundError):  # The working directory may be gone.
        for listener in listeners:
            getattr(listener, method)(*args)


def _text(path: object) -> str:
    """A path as a string, or "" for a descriptor."""
    return os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""


def _is_searching(frame: FrameType | None) -> bool:
    for _ in range(3):
        if frame is None:
            break
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in _SEARCHERS or frame.f_code.co_name in _PATHLIB_GLOB:
            return True
        frame = frame.f_back if package in ("pathlib", "os") else None
    return False
