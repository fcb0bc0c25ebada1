"""What a client that rejoins a session must know, to go on from where the last one stopped."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from kcoral_jupyter.link import jupyter
from kcoral_jupyter.link.jupyter import Message

_UNFINISHED = "The session was saved before this cell had finished, and it may not have run."


@dataclass
class ResumeState:
    """How far a session's cells have come. Each client of the session hands this to the next."""

    cell: str = ""
    """The id of the last cell that began, until its reply has come."""
    error: Message | None = None
    """That cell's error, from the output that was missed."""
    finished_cell: str = ""
    """The last cell that the worker ran with no error."""
    answered_cell: str = ""
    """The last cell that this notebook had the worker's reply to."""
    begun_cell: str | None = None
    """The last cell that began before the save, if the worker has just restored one that says."""
    seen: deque[str] = field(default_factory=lambda: deque(maxlen=10_000))
    """Ids of messages. The server counts as missed what arrived but was not yet acknowledged."""

    def forget_cell(self) -> None:
        self.cell = ""
        self.error = None

    def may_have_begun(self, cell: str) -> bool:
        """False only if nothing has begun since the last reply. Lines of one cell share an id."""
        return self.begun_cell != self.answered_cell or self.begun_cell == cell

    def error_of(self, cell: str) -> dict[str, Any] | None:
        """After a rejoin, the content of the error of a cell that was cut off."""
        if not self.error and self.cell == cell and self.finished_cell == cell:
            return None
        return (self.error or jupyter.error("SessionEnded", _UNFINISHED)).content

    def should_show(self, missed: Message) -> bool:
        """Whether missed output is new. The cut-off cell's error is kept instead, to be raised."""
        if missed.kind == "error" and missed.parent_id == self.cell:
            self.error = missed
            return False
        return missed.id not in self.seen
