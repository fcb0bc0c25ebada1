"""Carry a notebook's variables from one worker to the next, without unpickling them."""

import tempfile
from collections.abc import Iterator
from typing import BinaryIO

from msgspec.structs import replace

from kcoral_jupyter import formatting
from kcoral_jupyter.errors import CannotMove, ConnectError
from kcoral_jupyter.link import rpc
from kcoral_jupyter.link.chunks import of_file
from kcoral_jupyter.link.transfer import Payload, Received
from kcoral_jupyter.notebook.session import Session
from kcoral_jupyter.notebook.variable_sync import VariableSync, lost_sentence
from kcoral_jupyter.saves.messages import GetCheckpoint


class CarryOver(VariableSync, Payload):
    """The proxy kernel's variables: none of its own, but a checkpoint between two workers."""

    def __init__(self) -> None:
        self.size = 0
        self._names: list[str] = []
        self._lost: list[str] = []
        self._file: BinaryIO | None = None

    def rescue(self, session: Session) -> None:
        """Fetch the worker's variables, before it is ended."""
        if not self._names:
            return
        if session.client.is_down:
            raise ConnectError("The link is down, so the worker's variables cannot be fetched.")
        file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            with session.turn():
                file.writelines(session.call(GetCheckpoint()).payload.rest())
        except OSError as error:
            raise CannotMove(
                f"The worker's variables cannot be kept here: {error.strerror}."
            ) from None
        self._file = file
        self.size = file.tell()
        self._names = []

    def complete_join(
        self, join: rpc.Join, paths: dict[str, str]
    ) -> tuple[rpc.Join, list[Payload]]:
        return (replace(join, with_checkpoint=True), [self]) if self._file else (join, [])

    def pieces(self) -> Iterator[bytes]:
        assert self._file
        self._file.seek(0)
        return of_file(self._file)

    def apply(self, received: Received, is_late: bool) -> None:
        assert isinstance(received.message, rpc.Done)
        if received.message.names is not None:
            self._names = received.message.names
        if self._file:
            self._file.close()
            self._file = None

    def lose_worker(self, offer: str) -> None:
        self._lost = self._names
        self._names = []

    def losses(self, has_save: bool = False) -> str:
        names = set(self._lost).difference(self._names)
        return lost_sentence(has_save).format(formatting.names(names)) if names else ""
