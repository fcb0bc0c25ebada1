"""The state of sync with one other party, apart from the shell and its hooks.

A shell has one namespace, but may deal with several parties. The worker serves the notebook all
the time. It also writes saves, merges them, and hands its values to a cell's ranks. Each of those
has other objects under other numbers, and has agreed on other settings. So each has its own `Peer`.

Peers know nothing of each other. To the notebook's peer, what a merge or a rank has put in the
namespace is a change like any cell's, and the next hand-over reports it.
"""

import gc
from collections.abc import Callable

from kcoral_jupyter.namespace.process_state.sync import PeerSettings
from kcoral_jupyter.namespace.replica import Replica


class Peer:
    """The context, the agreed settings and the replica for one party.

    `new_replica` makes a replica for these settings.
    """

    def __init__(
        self, settings: PeerSettings, new_replica: Callable[[PeerSettings], Replica]
    ) -> None:
        self.context = settings.ledger.context
        self.settings = settings
        self.replica = new_replica(settings)
        settings.process.tables.add(self.replica.table)

    def take_deferred(self, earlier: "Peer") -> None:
        """Take over the values that are still pickles in another peer's table, and in no name."""
        earlier.replica.names.refresh()
        for old in earlier.replica.table.bindings.values():
            if old.deferred:
                self.replica.table.add_name(old.key, old.type_name).deferred = old.deferred

    def close(self) -> None:
        """Let go of the user's values. The replica is a cycle, and holds every one of them."""
        del self.replica
        gc.collect()
