"""What is in the folders that are in use, and what of it has changed."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from kcoral_jupyter.files import inotify
from kcoral_jupyter.files.folder import FOLDER, Folder, Stamp, disk_ignores_case, escaped
from kcoral_jupyter.files.paths import is_transient, join, parent, parents


class Index:
    """The stamp of everything directly in the folders that have been opened.

    Only a true folder can be opened, so nothing is ever seen through a link. Where the system
    reports changes, finding them costs in proportion to their number. Elsewhere it costs a `stat`
    for each file.

    Each path is spelled as its folder lists it. On a disk that ignores letter case, a `stat` alone
    would still find `a` after its rename to `A`, so there the folders are always listed.
    """

    def __init__(self, folder: Folder) -> None:
        self.stamps: dict[str, Stamp] = {}
        mapped = filter(None, map(folder.path_of, _mapped_places() or ()))
        self.mapped = dict.fromkeys(mapped, "")
        """Files that this process writes through memory, each with its last digest."""
        self._folder = folder
        self._children: dict[str, set[str]] = {}
        self._changed: set[str] = set()
        self._unsettled: set[str] = set()
        """Files so new that a second write may have left the stamp as it was."""
        self._unwatched: set[str] = set()
        """Files for which the system had no watch left."""
        self._tops: set[str] = set()
        """The roots and followed links that have been listed. No watch of ours is above them."""
        self._events: inotify.Inotify | None = None
        with contextlib.suppress(OSError, ImportError):
            self._events = inotify.Inotify()
        for root in folder.roots:
            self._scan(root)

    def close(self) -> None:
        if self._events:
            self._events.close()
            self._events = None

    def open(self, path: str) -> None:
        """Track what is in a folder and in its parents, as far down as they exist."""
        if path not in self._children:
            for each in [*parents(path), path]:
                if each not in self._children and self.stamps.get(each) == FOLDER:
                    self._scan(each)

    def refresh(self) -> None:
        """Look for what has changed on disk."""
        if self.mapped:
            self._touch_mapped()
        events = self._events.read() if self._events else None
        if events is None:  # There are no events here, or some were dropped, so list everything.
            self._changed |= self._unsettled
            self._unsettled.clear()
            for root in self._folder.roots:
                self._scan(root)
            return
        self._rescan_replaced()
        for (folder, name), is_folders_own in events.items():
            path = join(folder, escaped(name))
            # A folder's new permissions matter only if it could not be listed before.
            if is_transient(name) or (is_folders_own and self._children.get(path)):
                continue
            if folder in self._children:
                self._changed.add(path)
                self._update(path)
        for path in list(self._unwatched):
            if path in self.stamps:
                self._update(path)
            else:
                self._unwatched.discard(path)

    def refresh_paths(self, paths: Iterable[str]) -> None:
        """Look for changes at least at `paths`. Without events, the rest need no `stat`."""
        if self._events:
            self.refresh()
            return
        by_folder: defaultdict[str, set[str]] = defaultdict(set)
        for path in {each for asked in paths for each in (*parents(asked), asked)}:
            if path not in self._folder.roots:
                by_folder[parent(path)].add(path)
        for folder, wanted in sorted(by_folder.items()):
            if folder not in self._children:
                continue
            listed = set(self._folder.children(folder))
            for path in wanted:
                is_folder_still = self.stamps.get(path) == self._folder.stamp(path) == FOLDER
                if not (is_folder_still and path in listed):
                    self._update(path, is_listed=path in listed)

    def take_changes(self) -> set[str]:
        """The paths that may have appeared, changed or gone since the last call."""
        changed = self._changed
        self._changed = set()
        return changed

    def _rescan_replaced(self) -> None:
        """List again each folder that was deleted or made anew where no watch of ours is."""
        for path in list(self._tops):
            if self._events and self._events.is_replaced(self._folder.place(path), path):
                self._tops.remove(path)
                if path in self._folder.roots:
                    self._scan(path)
                elif parent(path) in self._children:
                    self._update(path)

    def _touch_mapped(self) -> None:
        """Update the time of each mapped file that has changed, as the system may not have."""
        folder = self._folder
        in_use = _mapped_places()
        for path, last in list(self.mapped.items()):
            folder.digests.pop(path, None)
            digest = self.mapped[path] = folder.entry(path).digest
            if digest != last:
                with contextlib.suppress(OSError):
                    os.utime(folder.place(path))
            if last and in_use is not None and os.path.realpath(folder.place(path)) not in in_use:
                del self.mapped[path]

    def _scan(self, folder: str) -> None:
        """List a folder, and again any open ones below it, as it may have been replaced whole."""
        top = self._folder.linked.get(folder) or self._folder.roots.get(folder)
        if top and self._events:
            self._tops.add(folder)
            if disk_ignores_case(Path(top)) or inotify.is_networked(Path(top)):
                self.close()
        try:
            if self._events:
                self._events.watch_folder(self._folder.place(folder), folder)
        except OSError:
            self.close()
        listed = set(self._folder.children(folder))
        for path in self._children.setdefault(folder, set()) | listed:
            self._update(path, is_listed=path in listed)

    def _update(self, path: str, is_listed: bool = True) -> None:
        old = self.stamps.get(path)
        stamp = self._folder.stamp(path) if is_listed else None
        if stamp != FOLDER:
            self._forget_below(path)
        elif path in self._children:
            self._scan(path)
        if stamp != old:
            self._changed.add(path)
            if stamp:
                self.stamps[path] = stamp
                self._children[parent(path)].add(path)
            else:
                del self.stamps[path]
                self._children[parent(path)].remove(path)
        if stamp and stamp.size >= 0 and stamp != old:
            self._note_file(path, stamp)
        if stamp and not self._events and not stamp.is_settled():
            self._unsettled.add(path)

    def _note_file(self, path: str, stamp: Stamp) -> None:
        """Watch a file itself, as its folder hears nothing of a write through a hard link."""
        self._folder.inodes.setdefault(path, stamp.inode)
        if self._events and self._events.watch_file(self._folder.place(path), path):
            self._unwatched.discard(path)
        elif self._events:
            self._unwatched.add(path)

    def _forget_below(self, folder: str) -> None:
        for path in self._children.pop(folder, ()):
            self._forget_below(path)
            self._changed.add(path)
            del self.stamps[path]


def _mapped_places() -> set[str] | None:
    """The files that this process has mapped for writing, or None if the system does not say."""
    try:
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    except OSError:
        return None
    return set(re.findall(r" rw.s [^/\n]*(/.*)", maps))
