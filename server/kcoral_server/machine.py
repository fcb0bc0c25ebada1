"""Start workers on this machine, and keep some started ahead, with torch imported."""

import contextlib
import hashlib
import os
from pathlib import Path

from kcoral_jupyter import home
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.wire.packets import Body, Frames
from kcoral_server import archive, logs
from kcoral_server.archive import Shelf
from kcoral_server.loop import Loop
from kcoral_server.process import Listener, Quarters, Worker
from kcoral_server.sandbox import Sandbox, Unavailable, layer
from kcoral_server.settings import Settings

_SPARE_LASTS = 4 * 3600
_HEAD_START = 0.5  # For the session that has just opened, before its successor takes a core.


class _Spare:
    """A worker for its owner's next session, in the folder that this session will have."""

    def __init__(self, machine: "Machine", shelf: Shelf) -> None:
        self.shelf, self._machine = shelf, machine
        self.is_alive = True
        self.worker = Worker(machine.loop, machine.quarters(shelf), self, warm=True)
        self.packages = _packages(shelf.owner)

    def on_text(self, name: str, parent: bytes | None, text: str) -> None:
        """What an import printed is no cell's output."""

    def on_message(self, body: Body, payload: Frames) -> None:
        pass

    def on_exit(self, reason: str, stack: str) -> None:
        self.is_alive = False
        self._machine.forget(self)


class Machine:
    def __init__(self, loop: Loop, settings: Settings) -> None:
        self.loop, self._settings = loop, settings
        self._cache = settings.cache_dir or home.folder("cache")
        self._sandbox, self.warning = None, ""
        if settings.sandbox:
            own = [home.folder(), settings.log_dir or home.folder()]
            own += [self._cache] * bool(settings.cache_bytes)
            try:
                self._sandbox = Sandbox(
                    settings.sandbox_paths, list(map(home.make_private, own)), settings.sandbox_env
                )
            except Unavailable as why:
                self.warning = str(why)
        self._spares: list[_Spare] = []
        self._promised: dict[str, _Spare] = {}

    def new_shelf(self, owner: str) -> Shelf:
        """For a new session. If a worker is waiting in it, `start` will give that."""
        if self._settings.spare_workers:
            self.loop.later(_HEAD_START, lambda: self._prepare(owner))
        for spare in self._spares:
            if spare.shelf.owner == owner:
                self._spares.remove(spare)
                self._promised[spare.shelf.id] = spare
                return spare.shelf
        return archive.new(owner)

    def start(self, shelf: Shelf, listener: Listener) -> Worker:
        spare = self._promised.pop(shelf.id, None)
        if spare and spare.is_alive and spare.packages == _packages(shelf.owner):
            spare.worker.listener = listener
            return spare.worker
        if spare:
            spare.worker.kill("")
        return Worker(self.loop, self.quarters(shelf), listener)

    def quarters(self, shelf: Shelf) -> Quarters:
        settings = self._settings
        if settings.folder and not shelf.server:
            return Quarters(settings.folder)
        user = _user_folder(shelf.owner)
        cache = self._cache / user.name if settings.cache_bytes else None
        return Quarters(
            shelf.files, shelf.workers, cache, settings.cache_bytes, user, self._sandbox
        )

    def forget(self, spare: _Spare) -> None:
        if spare in self._spares:
            self._spares.remove(spare)
            spare.worker.kill("")
            spare.shelf.discard()

    def close(self) -> None:
        for spare in list(self._spares):
            self.forget(spare)

    def _prepare(self, owner: str) -> None:
        if any(spare.shelf.owner == owner for spare in self._spares):
            return
        if len(self._spares) >= self._settings.spare_workers:
            self.forget(self._spares[0])
        try:
            shelf = archive.new(owner)
            shelf.open()
            self._spares.append(spare := _Spare(self, shelf))
        except (KCoralError, OSError) as error:
            logs.event("could not start a worker ahead", error=str(error))
        else:
            self.loop.later(_SPARE_LASTS, lambda: self.forget(spare))


def _user_folder(owner: str) -> Path:
    return home.folder("users", hashlib.sha256(owner.encode()).hexdigest()[:16])


def _packages(owner: str) -> list[int]:
    """Changes whenever pip does anything, after which a spare may hold outdated modules."""
    stamps = []
    for folder in layer.package_folders(_user_folder(owner)):
        with contextlib.suppress(OSError):
            stamps.append(os.stat(folder).st_mtime_ns)
    return stamps
