"""What the server tells a worker on its command line. The numbers are file descriptors."""

from msgspec import Struct

from kcoral_jupyter.link.project import Project

CHANNELS = ("shell", "control", "stdin", "post")


class WorkerArgs(Struct, frozen=True):
    """A worker's one argument, in JSON."""

    listeners: dict[str, int]
    """The server makes these, as it must never connect to a path that a worker could replace."""
    pipe: int
    """The output pipe, for writing."""
    raw_pipes: list[int]
    """The server's ends of standard output and error, to see whether it has emptied them."""
    rings: int
    """The shared memory for large transfers."""
    stack: int
    """Where to write the stack of a crash."""
    folder: str
    """The working folder."""
    saves_folder: str
    """The folder for what outlives a worker, such as saved values. Empty if nothing is saved."""
    cache: str
    """The folder of the owner's upload cache. Empty if there is none."""
    cache_bytes: int
    warm: bool
    """Whether nobody is waiting yet, so that there is time to import torch."""
    project: Project | None = None
    copies: list[str] = []
    """Where the worker finds each of the project's folders."""
    record: str = ""
    """The folder for the record of which of those files the notebook has."""
    private: str = ""
    """A folder that the server removes when the worker has ended. A sandbox does not show it."""


class ForkRequest(Struct, frozen=True):
    """Asks a fork server for a keeper and its worker. The `descriptors` come with it.

    They are given by the server's numbers: the keeper's input and output, the worker's output and
    error, and then those in `args`.
    """

    args: WorkerArgs
    descriptors: list[int]
    is_confined: bool
