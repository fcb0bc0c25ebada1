"""Serve the one cell of a job's session, which is a program or a tool."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.jobs import instructions
from kcoral_jupyter.jobs.worker import programs, stored, tools
from kcoral_jupyter.link import rpc
from kcoral_jupyter.worker.channel import Channel

# ipykernel sets these for a notebook, which shows colours and figures.
_NOTEBOOKS_OWN = ("CLICOLOR", "CLICOLOR_FORCE", "FORCE_COLOR", "MPLBACKEND", "TERM")


def serve(
    channel: Channel, publish: Callable[[str, dict[str, Any]], None], stored_in: Path | None
) -> None:
    """`publish` sends a message on iopub.

    A detached job has no client, and is `stored_in` a folder.
    """

    def announce(index: int) -> None:
        """Tell the client which step begins. The first starts the job's timeout."""
        publish(instructions.STEP, {"index": index})

    for name in _NOTEBOOKS_OWN:
        os.environ.pop(name, None)
    if stored_in:
        publish(instructions.OUTCOME, asdict(stored.invoke(channel, stored_in)))
        return
    with channel.replying_on_failure():
        message, payload, _ = channel.receive_cell()
        match message:
            case rpc.RunProgram():
                programs.perform(channel, payload, announce)
            case rpc.RunTool():
                tools.invoke(channel, message, payload, announce)
            case _:
                raise ProtocolError(f"A job cannot begin with {type(message).__name__}.")
