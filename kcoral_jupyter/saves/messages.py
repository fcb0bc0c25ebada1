"""The notebook's RPCs for saving a worker's values, and for getting them back."""

from kcoral_jupyter.link.packets import Tagged


class GetCheckpoint(Tagged, frozen=True):
    """Asks for all values in one piece. Answered by another of these, which carries them."""


class BackUp(Tagged, frozen=True):
    """Asks the worker to write a backup of its values, and go on. Answered by `SaveReport`."""


class SaveReport(Tagged, frozen=True):
    """The size of a backup, and what it lacks."""

    size: int
    warnings: list[str]


class DropRestored(Tagged, frozen=True):
    """Has the save that was restored deleted, as the notebook has all values. `Done` answers."""


class Recover(Tagged, frozen=True):
    """Take a turn to add the values of earlier workers' backups. Answered by `Done`.

    A notebook with variables sends a delta. In it are the objects that it shared with the worker
    of `epoch`, each under a temporary name with the number that it had then.
    """

    just_joined: bool = False
    """Whether this is part of the same attach as the `Join`."""
    is_guest: bool = True
    """Whether the notebook knows nothing of those workers. All its names then give way."""
    older_copies: list[str] = []
    """Otherwise, the names that give way: they still lack the lost worker's changes."""
    lacking: list[str] = []
    """The names that it has no current value of. They give way if the worker has none either."""
    damaged: list[str] = []
    """The names that the loss affected. If one of these does not give way, the user is told."""
    epoch: str = ""
    outdated: list[int] = []
    """The objects that the worker had changed. They are filled from the backup."""


Rpc = GetCheckpoint | BackUp | SaveReport | DropRestored | Recover
