"""The client's two state machines, with every transition that each may make.

`Replication` is whether the notebook knows what the worker's variables are. It falls behind when
the worker gets a turn to run code, and stays so if that turn's results are cut off, until they
have been asked for again.

`ConnectionState` is what the next remote cell must do to have a session. `Session` has both.
"""

import enum
from enum import auto
from typing import TypeVar

_State = TypeVar("_State", bound=enum.Enum)
Table = dict[tuple[_State | None, str], _State]
"""For a state and a trigger, the state that follows."""
ANY = None
"""In a table, any state that has no row of its own for that trigger."""


class Replication(enum.Enum):
    """Whether the notebook knows what the worker's variables are."""

    UNJOINED = auto()
    """No worker knows this notebook."""
    IN_STEP = auto()
    BEHIND = auto()
    """The worker has had a turn, and its results have not been applied."""


REPLICATIONS: Table[Replication] = {
    (ANY, "joined"): Replication.IN_STEP,
    (Replication.IN_STEP, "handed over"): Replication.BEHIND,
    (Replication.BEHIND, "results applied"): Replication.IN_STEP,
    (ANY, "worker lost"): Replication.UNJOINED,
}


class ConnectionState(enum.Enum):
    """What the next remote cell must do to have a session."""

    NONE = auto()
    """There is no session, so it opens one."""
    OPEN = auto()
    SAVED = auto()
    """The server has saved the session and ended it, so it rejoins that."""
    UNSURE = auto()
    """Contact was lost, and the session may be alive. It tries to rejoin, and else opens one."""


CONNECTION_STATES: Table[ConnectionState] = {
    (ConnectionState.NONE, "opened"): ConnectionState.OPEN,
    (ConnectionState.SAVED, "opened"): ConnectionState.OPEN,
    (ConnectionState.UNSURE, "opened"): ConnectionState.OPEN,
    (ConnectionState.OPEN, "saved"): ConnectionState.SAVED,
    (ConnectionState.OPEN, "lost contact"): ConnectionState.UNSURE,
    (ANY, "closed"): ConnectionState.NONE,
}


def following(table: Table[_State], state: _State, trigger: str) -> _State:
    """The state after a transition. One that is not in the table is a fault of ours."""
    found = table.get((state, trigger)) or table.get((ANY, trigger))
    assert found, f"{trigger!r} cannot happen in {state}."
    return found
