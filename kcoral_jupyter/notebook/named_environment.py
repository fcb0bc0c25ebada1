"""Choose the environment variables that go to the worker by name.

A secret is sent only if a remote cell or `--env` names it, and only to the server of that time.
"""

import os
from collections.abc import Iterable

from kcoral_jupyter import environ, notebook_machine
from kcoral_jupyter.errors import UsageError

_ADDRESSES = {"MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"}
"""An address that stays as a secret is replaced by a useless one, lest runs be logged elsewhere."""


class NamedEnvironment:
    """The variables that remote cells or `--env` have named, for all of a notebook's workers."""

    def __init__(self, of_kernel: Iterable[str] = ()) -> None:
        self._of_kernel = set(of_kernel)
        self.asked = set(of_kernel)
        """The names that were given with `--env`."""
        self._named: set[str] = set()
        self._there: dict[str, str] = {}
        self._of_machine: set[str] = set()
        self._told: set[str] = set()
        self._of_trackers = set(filter(environ.is_always_sent, os.environ))
        self._even_if_unset = {"TZ"}  # The worker may have its own.
        environ.watch_assignments()

    def leave_server(self) -> None:
        """Forget what was named for one server, before connecting to another."""
        self.asked = set(self._of_kernel)
        self._named.clear()
        self._told.clear()

    def ask_for(self, names: list[str]) -> None:
        """Take the names of an `--env`, which must be set."""
        for index, name in enumerate(names, 1):
            if name not in os.environ:  # After `--env $NAME`, it is a value, and must not be shown.
                shown = f"`{name}`" if name.isupper() else f"Name {index}"
                raise UsageError(f"{shown} of --env is not an environment variable here.")
        self.asked.update(names)

    def meet_server(self, inherited: dict[str, str]) -> None:
        """Begin with a server. An embedded one has `inherited` this process's variables."""
        self._there = inherited

    def for_cell(self, code: str, strings: Iterable[str]) -> dict[str, str | None]:
        """What to send with a cell, whose functions hold the `strings`. None means removed."""
        for name in environ.named_in(code).union(strings):
            if not (name.isidentifier() and name in os.environ):
                continue
            if not environ.describes_machine(name, os.environ[name]):
                self._named.add(name)
            elif self._was_set_here(name) and name != "KCORAL_TOKEN":
                self._of_machine.add(name)
        self._named.update(filter(os.environ.__contains__, self.asked))
        shared = environ.shared()
        self._named.update(shared.keys() & (environ.assigned | self._of_trackers))
        secrets = environ.secrets().items() - self._there.items()
        withheld = {name for name, _ in secrets if name in _ADDRESSES} - self._named
        self._even_if_unset |= withheld
        names = self._named | self._even_if_unset
        changed = {n for n in names & shared.keys() if shared[n] != environ.at_start().get(n)}
        names -= changed  # Those follow the cells anyway.
        found = {name: os.environ.get(name) for name in sorted(names)}
        found |= {name: f"withheld://a:secret@{name}" for name in withheld}
        return found | notebook_machine.describe()

    def apply_worker_secrets(self, secrets: dict[str, str | None]) -> None:
        """Set the secrets that a remote cell has set. Later workers get them too."""
        environ.update(secrets)
        self._named.update(secrets)

    def notices(self) -> list[str]:
        """Words on the variables that cells have set and that have stayed, once for each."""
        settled = self.asked | self._named | self._told
        secrets = {
            name
            for name, value in environ.secrets().items()
            if self._was_set_here(name) and not environ.describes_machine(name, value)
        }
        self._told |= secrets | self._of_machine
        return [
            *map(_how_to_send, sorted(secrets - settled)),
            *(
                f"`{name}` describes a machine, so the worker keeps its own. Set it in a remote "
                f"cell, or run `%kcoral_connect --env {name}`."
                for name in sorted(self._of_machine - settled)
            ),
        ]

    def _was_set_here(self, name: str) -> bool:
        value = os.environ[name]
        is_set = name in environ.assigned or value != environ.at_start().get(name)
        return is_set and value != self._there.get(name)

    def explain(self, error: str) -> list[str]:
        """Hints for a remote error whose text names secrets that have stayed here."""
        stayed = environ.secrets().keys() - self.asked - self._named - {"KCORAL_TOKEN"}
        return [_how_to_send(name) for name in sorted(stayed) if name in error]


def _how_to_send(name: str) -> str:
    return (
        f"`{name}` looks like a secret, and stayed on this machine. To send it, name it in a "
        f"remote cell, or run `%kcoral_connect --env {name}`."
    )
