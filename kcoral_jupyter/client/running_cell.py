"""What the notebook knows of the cell that the worker has. This has no socket, thread or clock."""

from dataclasses import dataclass

from kcoral_jupyter.link import jupyter
from kcoral_jupyter.link.blocking import BlockingStream
from kcoral_jupyter.link.jupyter import Message


@dataclass
class RunningCell:
    """A cell is over when its results, its reply and `idle` are all in, in whatever order."""

    id: str
    stream: BlockingStream
    is_error_raised: bool
    """Whether the notebook shows its error by raising it."""
    reply: Message | None = None
    has_begun: bool = False
    is_idle: bool = False
    awaits_results: bool = True

    @property
    def is_over(self) -> bool:
        return self.is_idle and not self.awaits_results

    def receive(self, message: Message) -> Message | None:
        """Take in one of the cell's Jupyter messages. Returns any output to show."""
        if message.kind == "execute_reply":
            self.reply = message
        elif message.is_idle:
            self.is_idle = True
            return None if self.reply else self._make_up_reply()
        elif message.kind == "status":
            self.has_begun = True
        elif not message.metadata.get("raised_there"):
            return message
        return None

    def _make_up_reply(self) -> Message | None:
        """The worker's kernel went idle without answering, so no results will come either."""
        self.awaits_results = False
        self.stream.cancel()  # Nobody is reading what is left to send.
        error = jupyter.error("KeyboardInterrupt", "The worker did not finish the cell.")
        self.reply = Message.new("execute_reply", {"status": "error", **error.content})
        return None if self.is_error_raised else error
