"""The interface between a session and the notebook's variables."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kcoral_jupyter.link import rpc
from kcoral_jupyter.link.chunks import Reader
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.transfer import Payload, Received
from kcoral_jupyter.saves.messages import Recover


def lost_sentence(has_save: bool) -> str:
    """The words for names that went with a worker, with `{}` in place of the names."""
    return "Lost with it, unless saved: {}." if has_save else "Lost with it: {}."


class VariableSync:
    """What a session needs of the notebook's variables.

    These defaults are for a notebook that has none of its own, as under the proxy kernel.
    """

    has_variables = False

    def receipt(self) -> rpc.Receipt:
        """How much of the worker's deltas has been applied."""
        return rpc.Receipt()

    def complete_join(
        self, join: rpc.Join, paths: dict[str, str]
    ) -> tuple[rpc.Join, list[Payload]]:
        """Add what a worker needs in order to go on with this notebook's variables.

        From now on, each of the worker's folders in `paths` becomes ours in the values that arrive.
        """
        return join, []

    def start_afresh(self, join: rpc.Join, peer: Environment, folder: Path, session: str) -> None:
        """Begin with a worker that has not resumed, and so knows nothing of this notebook."""

    def for_cell(self, code: str, inputs: Sequence[str]) -> tuple[list[Payload], set[str]]:
        """The values that go with a cell, and the strings in the code that it may run."""
        return [], set()

    def answer(self, request: Reader) -> list[Payload]:
        """The values that the worker asks for."""
        return []

    def apply(self, received: Received, is_late: bool) -> None:
        """Take the worker's changes. They are late if local cells may have run since."""

    def detach(self, receipt: rpc.Receipt) -> None:
        """Go on beside a background cell. `receipt` is the worker's, for that cell's inputs."""

    @contextlib.contextmanager
    def collecting(self, warning: str) -> Iterator[set[str]]:
        """Around the arrival of a background cell's results. Yields the names bound since.

        `warning` tells of any file that a local cell has used before the background one wrote it.
        """
        yield set()

    def variables(self) -> list[rpc.VariableInfo]:
        return []

    def rescue(self, session: Any) -> None:
        """Fetch, through this `Session`, what only the worker has, before it is ended."""

    def lose_worker(self, offer: str) -> None:
        """Forget the worker. `offer` says how to get a save back."""

    def losses(self, has_save: bool = False) -> str:
        """Words for what went with the last worker, and has not come back since."""
        return ""

    def accept_losses(self) -> None:
        """Go on with older copies, as the user has had an error about them, or has chosen to."""

    def before_save(self) -> list[Payload]:
        """What brings the worker up to date on the notebook's changes."""
        return []

    def note_backup(self) -> None:
        """Note that the session has a backup of this worker's values."""

    @contextlib.contextmanager
    def recovering(self, request: Recover) -> Iterator[tuple[Recover, list[Payload]]]:
        """Around a recovery from backups. Yields the complete request, and its payloads."""
        yield request, []
