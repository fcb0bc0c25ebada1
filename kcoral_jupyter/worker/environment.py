"""The worker's environment variables: those that come by name, and those that are saved."""

import os

from kcoral_jupyter import environ
from kcoral_jupyter.values.path_map import PathMap

Changes = dict[str, str | None]


class WorkerEnvironment:
    """Tells what cells have set from what the worker began with, and from what it was given."""

    def __init__(self) -> None:
        # An embedded server has inherited those of the notebook's process.
        environ.update(dict.fromkeys(filter(environ.is_of_process, os.environ)))
        environ.watch_assignments()
        self._first = dict(os.environ)
        self._given: Changes = {}
        self._secrets = environ.secrets()

    def accept(self, named: Changes, path_map: PathMap) -> Changes:
        """Those of the notebook's variables to set. None of them undoes what a cell has set."""
        named = {name: value and path_map.text(value) for name, value in named.items()}
        new = {k: v for k, v in named.items() if k not in self._given or self._given[k] != v}
        first_time = new.keys() - self._given.keys()
        restored = {k for k in first_time if os.environ.get(k) != self._first.get(k)}
        self._given |= new
        return {k: v for k, v in new.items() if k not in restored or environ.is_secret(k, v or "")}

    def new_secrets(self) -> Changes:
        """The secrets that cells have set or removed since the last call, for the notebook.

        With them go the variables that cells have set to what the worker began with, as no
        comparison of values finds those.
        """
        now = environ.secrets()
        names = {name for name, _ in now.items() ^ self._secrets.items()}
        self._secrets = now
        changed = {
            name: now.get(name)
            for name in names
            if not environ.describes_machine(name, now.get(name, ""))
            and (name not in self._given or self._given[name] != now.get(name))
            and (name in now or name not in os.environ)
        }
        while environ.assigned:
            name = environ.assigned.pop()
            if name in self._first and environ.shared().get(name) == self._first[name]:
                changed[name] = self._first[name]
        self._given |= changed
        return changed

    def to_save(self) -> dict[bytes, bytes | None]:
        """What cells have set, or with None removed, less any secret."""
        changed = {name for name, _ in os.environ.items() ^ self._first.items()}
        names = {n for n in changed - environ.secrets().keys() if not environ.is_of_process(n)}
        kept = (k for k in names if k not in self._given or self._given[k] != os.environ.get(k))
        return {name: os.environb.get(name) for name in map(os.fsencode, kept)}
