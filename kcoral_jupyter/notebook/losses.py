"""The words for a worker's end, and for the way back to its saved values."""

from collections.abc import Callable
from dataclasses import dataclass

from kcoral_jupyter import formatting
from kcoral_jupyter.client.worker_client import WorkerClient
from kcoral_jupyter.errors import WorkerDied


@dataclass
class LossReport:
    """During an `--attach`, a loss is told last: only then is it known what a save brings back."""

    is_postponed: bool = False
    is_untold: bool = False

    def explain(
        self, error: WorkerDied, client: WorkerClient, lose_worker: Callable[[str], str]
    ) -> str:
        """What the worker's end means for the user. Unless it was saved, it is forgotten too."""
        problem = client.ended.problem if client.ended else ""
        if client.was_saved:
            return f"{error} {problem or 'It was saved, for the next cell that needs it.'}"
        age = client.backup_age
        backup = "" if age is None else offer(client.welcome.session, age)
        lost = lose_worker(backup)
        if self.is_postponed:
            return f"{error}\n{problem}".strip()
        gone = "session" if client.ended else "worker"
        then = f"Nothing was run again. Remote cells go on with a new {gone}."
        return "\n".join(filter(None, [str(error), problem, lost, then, backup]))


def offer(session_id: str, backup_age: float) -> str:
    return f"A save from {formatting.duration(backup_age)} ago is kept. {way_back(session_id)}"


def way_back(session_id: str) -> str:
    """The advice for getting a session's saved values."""
    return f"To get its values back, run `%kcoral_connect --attach {session_id}`."
