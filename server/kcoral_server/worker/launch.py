"""What the server tells a worker on its command line."""

from msgspec import Struct

PORTS = {"shell": 1, "control": 2, "stdin": 3, "hb": 4, "post": 5}


class Launch(Struct, frozen=True):
    private: str
    """A folder for sockets, which are `kernel-PORT`."""
    folder: str
    pipe: int
    raw_pipes: list[int]
    rings: int
    stack: int
    """Where to write the stack of a crash."""
    warm: bool
    """Whether nobody is waiting yet, so that there is time to import torch."""
    sandboxed: bool
    shelf: str
    cache: str
    cache_bytes: int
