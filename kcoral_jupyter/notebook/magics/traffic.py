"""The line under a cell that says what moved."""

from kcoral_jupyter import formatting
from kcoral_jupyter.link.blocking import Volume
from kcoral_jupyter.namespace import results
from kcoral_jupyter.namespace.budgets import BUDGET
from kcoral_jupyter.namespace.delta.invalidation import DeltaSummary
from kcoral_jupyter.namespace.delta.writer import Delta

_WORTH_SAYING = 0.8
"""Compression is mentioned if it leaves less than this share."""


class Traffic:
    """What moved during one cell, and what stayed on the worker."""

    def __init__(self) -> None:
        self.fetched: list[str] = []
        self.stayed: dict[str, int] = {}
        self.down = Volume()
        self._deltas: list[Delta] = []

    def note_sent(self, delta: Delta) -> None:
        """Record a delta that is about to go."""
        self._deltas.append(delta)

    def note_received(self, summary: DeltaSummary, volume: Volume) -> None:
        self.down.add(summary.size, min(summary.size, volume.on_wire))
        self.fetched += filter(results.is_users, summary.arrived)
        self.stayed |= {k: v for k, v in summary.stayed.items() if results.is_users(k)}

    def line(self) -> str:
        """The line that reports it, which is empty unless more than a little moved."""
        up = Volume()
        sent: list[str] = []
        for delta in self._deltas:
            volume = delta.volume or Volume()
            up.add(min(delta.size, volume.plain), min(delta.size, volume.on_wire))
            large = sorted(delta.sent.items(), key=lambda pair: -pair[1])
            sent += (results.spelling(name) for name, size in large if size * 100 >= delta.size)
        parts = [_sentence("Sent", sent, up), _sentence("Fetched", self.fetched, self.down)]
        large = sorted(self.stayed.items(), key=lambda pair: -pair[1])
        if kept := [f"`{name}` ({formatting.size(size)})" for name, size in large if size > BUDGET]:
            parts.append(f"On the worker until needed: {formatting.listed(kept, 5)}.")
        return " ".join(filter(None, parts))


def _sentence(verb: str, names: list[str], volume: Volume) -> str:
    if volume.plain < BUDGET:
        return ""
    shown = formatting.listed((f"`{name}`" for name in dict.fromkeys(names)), 5) or "changes"
    sentence = f"{verb} {shown} ({formatting.size(volume.plain)})."
    if volume.on_wire < volume.plain * _WORTH_SAYING:
        sentence += f" Compressed, that was {formatting.size(volume.on_wire)}."
    return sentence
