"""Choose what is uploaded: prefetched before a cell, and when a cell needs it."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files import path_literals, patterns, selection
from kcoral_jupyter.files.decide import Action
from kcoral_jupyter.files.folder import FOLDER, LINK, Stamp
from kcoral_jupyter.files.messages import FileEntry, Need, Origin, nothing
from kcoral_jupyter.files.paths import is_hidden, is_transient, join, parent, parents
from kcoral_jupyter.files.privacy import Reason
from kcoral_jupyter.files.selection import Plan
from kcoral_jupyter.files.sync_state import SyncState

_SMALL_PACKAGE = 8 << 20
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


class Uploads:
    """Plans uploads from a `SyncState`. If it `prefetches`, files go before a cell needs them.

    `git_ignored` takes paths, and returns the ones that git ignores.
    """

    def __init__(
        self, state: SyncState, git_ignored: Callable[[Collection[str]], set[str]], prefetches: bool
    ) -> None:
        self.unmovable: set[str] = set()
        """Files that failed to go. They are tried again only when a cell needs them."""
        self._state = state
        self._folder = state.folder
        self._git_ignored = git_ignored
        self._prefetches = prefetches
        self._followed: set[str] = set()
        """Folders that went whole, so that what is added to them goes too."""

    # Before a cell

    def prefetch(self) -> Plan:
        """What goes before any cell: new files that are in the budget, and every edit."""
        state = self._state
        room = selection.BUDGET
        chosen = set()
        for path in sorted(self._eligible(), key=lambda path: (self._size(path), path)):
            room -= self._size(path)
            if room >= 0:
                chosen.add(path)
        due = (path for path in state.compared if path in chosen or state.is_known(path))
        plan = self.updates(due)
        conflicts = (path for path in state.compared if state.action(path) is Action.CONFLICT)
        plan.conflicts = sorted(state.absent.intersection(conflicts))
        return plan

    def updates(self, paths: Iterable[str]) -> Plan:
        """The uploads and deletions that leave no outdated or private version at `paths`."""
        return Plan(list(filter(None, map(self._update, sorted(paths)))))

    def _update(self, path: str) -> FileEntry | None:
        """The version to upload, if any. Where content cannot go now, that is a deletion.

        A missing file makes a cell ask for it, whereas an outdated one would be read in silence.
        """
        state = self._state
        copy = state.copy(path)
        action = state.action(path)
        if action is Action.AGREE and copy.exists and copy.origin is Origin.LAPTOP:
            return nothing(path) if self.why_withheld(path) else None  # The rules have changed.
        if action is not Action.SEND or state.is_shadowed(path):
            return None
        if path not in state.index.stamps:
            return nothing(path)
        if self.why_withheld(path):
            is_servers_own = copy.origin is Origin.OUTSIDE and not state.agreed(path).exists
            return None if is_servers_own or not state.is_known(path) else nothing(path)
        if self._size(path) > selection.BUDGET or path in self.unmovable or path in state.lost:
            return nothing(path) if state.is_known(path) else None  # A cell will ask for it.
        return self._folder.entry(path, with_digest=False)

    def _eligible(self) -> set[str]:
        """The newly compared paths that may be prefetched.

        The tree is opened a level at a time, so that git is asked once for each level, and an
        ignored folder with a million files is never listed.
        """
        state = self._state
        found: set[str] = set()
        if all(state.is_known(path) for path in state.compared & state.absent):
            return found  # Nothing is new, so git need not be asked.
        seen: set[str] = set()
        while unseen := state.compared - seen:
            seen |= unseen
            present = unseen & state.index.stamps.keys()
            followed = {path for path in present if parent(path) in self._followed}
            others = {p for p in present - followed if self._prefetches and p[0] != "/"}
            for path in followed | (others - self._ignored(others)):
                if len(found) >= selection.MOST_FILES or self.why_withheld(path):
                    continue
                found.add(path)
                if state.index.stamps.get(path) == FOLDER:
                    state.index.open(path)
                    if path in followed:
                        self._followed.add(path)
            state.compare()
        return found

    def _ignored(self, paths: Collection[str]) -> set[str]:
        """The paths that are not prefetched, and go only when a cell uses or names them."""
        folders = {each for path in paths for each in parents(path)}
        folders.update(path for path in paths if self._state.index.stamps.get(path) == FOLDER)
        left_out = set(filter(self._is_bulky, folders))
        found = {path for path in paths if path.endswith(".ipynb")}  # Each autosave would go.
        if left_out:
            found.update(path for path in paths if left_out.intersection([*parents(path), path]))
        return found | self._git_ignored([path for path in paths if path not in found])

    def _is_bulky(self, folder: str) -> bool:
        """Whether a folder is an environment, or is really on another disk."""
        if folder in self._folder.linked or folder.rpartition("/")[2] == "node_modules":
            return True
        return any(self._folder.exists(join(folder, name)) for name in _ENVIRONMENT_MARKERS)

    # For a cell

    def needed(self, need: Need) -> Plan:
        """What a remote cell uses or names. Raises if it cannot have what it uses."""
        plan = Plan()
        asked = [*need.paths, *need.texts]
        wanted = {path for module in need.modules for path in self._module_files(module)}
        for pattern in itertools.filterfalse(path_literals.is_listing, need.paths):
            wanted.update(self._used(pattern))
        wanted.update(self._named(need.texts, plan))
        above = {path for each in asked for path in parents(each)}
        wanted.update(filter(self._folder.exists, above))
        listings = filter(path_literals.is_listing, asked)
        listed = {path for pattern in listings for path in self._listed(pattern)} - wanted

        absent = self.absent_of(wanted | listed)
        for path in absent:
            if reason := self.why_withheld(path):
                plan.withheld[path] = reason
        movable = [path for path in absent if path not in plan.withheld]
        # A conflict over content does not change a listing, if both sides have the name.
        only_listed = listed.intersection(movable)
        same_names = filter(self._is_on_both_sides, only_listed)
        selection.refuse_unsettled(self._state, list(set(movable).difference(same_names)))

        movable = [path for path in movable if self._state.action(path) is Action.SEND]
        names = self._only_names(only_listed.intersection(movable))
        plan.names = sorted(names)
        plan.entries = [self._entry(path) for path in movable if path not in names]
        plan.withheld = _worth_telling(plan.withheld, {*asked, *above})
        return plan

    def absent_of(self, paths: Iterable[str]) -> list[str]:
        """What the worker lacks of `paths`, their folders, and the ends of their links."""
        state = self._state
        wanted = set()
        for path in (pending := [path for path in paths if path]):
            if path in wanted or path in self._folder.roots:
                continue
            wanted.add(path)
            pending += parents(path)[-1:]
            state.index.open(parent(path))
            stamp = state.index.stamps.get(path)
            if stamp == FOLDER and not self.why_withheld(path):
                state.index.open(path)
            elif stamp and stamp.size == LINK and not self.why_withheld(path):
                pending.append(self._folder.entry(path).link or "")
        state.compare()
        return sorted(path for path in wanted & state.absent if not state.is_shadowed(path))

    def why_withheld(self, path: str) -> Reason | None:
        stamp = self._state.index.stamps.get(path)
        return self._state.privacy.why_withheld(path, stamp) if stamp else None

    def _used(self, pattern: str) -> list[str]:
        """What Python code opens, tests or globs."""
        found = self._matches(pattern)
        if patterns.is_pattern(pattern) and self._fits(self._stamped(found)) is None:
            raise CannotMove(selection.explain_size(self._folder, pattern, "%kcoral_send"))
        if pattern.endswith("/*"):
            self._followed.add(parent(pattern))
        return found

    def _named(self, texts: list[str], plan: Plan) -> Iterator[str]:
        """What strings name, each with all below it. One that is too large is added to the plan."""
        names = [text for text in texts if not path_literals.is_listing(text)]
        for text in (pending := list(names)):
            found = self._matches(text)
            below = (each for path in found for each in self._below(path))
            if (group := self._fits(itertools.chain(self._stamped(found), below))) is not None:
                self._followed.update(group)
                yield from group
            else:
                plan.too_large.append(text)
                if text in names:
                    pending += path_literals.within(found[:20], names)

    def _listed(self, pattern: str) -> list[str]:
        """What a listing shows. `ls` may be given a file, which then shows itself."""
        found = self._matches(pattern) + self._matches(parent(pattern))
        if sum(not self._state.is_known(path) for path in found) > selection.MOST_FILES:
            raise CannotMove(selection.explain_size(self._folder, parent(pattern), "%kcoral_send"))
        return found

    def _only_names(self, listed: set[str]) -> set[str]:
        """The files of a listing whose content stays: what git ignores, or all if that is much."""
        stamps = self._state.index.stamps
        new = (path for path in listed if not self._state.copy(path).exists)
        files = {path for path in new if stamps.get(path, FOLDER).size >= 0}
        ignored = self._ignored(files)
        return ignored if sum(map(self._size, files - ignored)) <= selection.LIMIT else files

    def _is_on_both_sides(self, path: str) -> bool:
        return path in self._state.index.stamps and self._state.copy(path).exists

    def _matches(self, pattern: str) -> list[str]:
        """What a pattern matches here, or did when last sent, with the links on its way."""
        folder = self._folder
        found: list[str] = []
        links = []

        def children(path: str) -> list[str]:
            real = folder.resolve(folder.place(path))
            return [] if real is None or self._stays(real) else folder.children(path)

        def exists(path: str) -> bool:
            return path in self._state.absent or folder.exists(path)

        for found in patterns.levels(pattern, children, exists):
            links += [path for path, stamp in self._stamped(found) if stamp.size == LINK]
        if links:
            resolved = (folder.resolve(folder.place(path)) for path in found)
            found = [*links, *filter(None, resolved)]
        return [path for path in found if not is_transient(path)]

    def _below(self, path: str) -> Iterator[tuple[str, Stamp]]:
        if self._folder.stamp(path) == FOLDER and not self._stays(path):
            yield from self._folder.walk(path, self._stays)

    def _stays(self, path: str, is_folder: bool = True) -> bool:
        return bool(path and self._state.privacy.why_it_stays(path, is_folder))

    def _stamped(self, paths: Iterable[str]) -> Iterator[tuple[str, Stamp]]:
        return ((path, self._folder.stamp(path) or FOLDER) for path in paths)

    def _fits(self, group: Iterable[tuple[str, Stamp]]) -> list[str] | None:
        """The paths of a group, or None once what the worker lacks of it is over the limit."""
        found = []
        size = count = 0
        for path, stamp in group:
            found.append(path)
            if not (self._state.is_known(path) or self._stays(path, stamp == FOLDER)):
                size += max(stamp.size, 0)
                count += 1
                if size > selection.LIMIT or count > selection.MOST_FILES:
                    return None
        return found

    def _module_files(self, module: str) -> list[str]:
        """A module's file, or a package's code. A small package brings its data files too."""
        if self._folder.exists(f"{module}.py"):
            return [f"{module}.py"]
        inside = dict(itertools.islice(self._below(module), selection.MOST_FILES))
        is_small = sum(stamp.size for stamp in inside.values()) < _SMALL_PACKAGE
        code = {path for path in inside if path.endswith((".py", ".so"))}
        if is_small and f"{module}/__init__.py" in inside:
            return [module, *(inside.keys() - self._ignored(inside.keys() - code))]
        return [module, *code]

    def _entry(self, path: str) -> FileEntry:
        if path not in self._state.index.stamps:
            return nothing(path)
        return self._folder.entry(path, with_digest=False)

    def _size(self, path: str) -> int:
        return max(self._state.index.stamps.get(path, FOLDER).size, 0)


def _worth_telling(withheld: dict[str, Reason], spelled_out: set[str]) -> dict[str, Reason]:
    """Leave out what the user would not miss: hidden names that only a pattern has matched."""
    found: dict[str, Reason] = {}
    for path, reason in withheld.items():
        is_probed = ".git" in path.split("/")  # The worker has a skeleton of it.
        is_missed = (path in spelled_out and not is_probed) or not is_hidden(path)
        if is_missed and reason is not Reason.ALIASED and parent(path) not in withheld:
            found[path] = reason
    return found
