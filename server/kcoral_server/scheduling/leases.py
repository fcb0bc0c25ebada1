"""Who may use a GPU right now. This is pure logic, and is told the time.

Cells share a GPU, and an exclusive claim has it alone. Claims are served in order of arrival. One
that waits for running cells holds newer claims back, or it might never find the GPU idle; but only
for `HOLD_BACK`, as one of those cells may run for hours. When they have all ended, it tries again.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

HOLD_BACK = 30.0


@dataclass(eq=False)
class Claim:
    """A request to use `count` of the devices in `choices`, which are in order of preference.

    While the claim waits, `blocker` is a claim in its way. `what` describes the claim to others.
    `on_change` is told when the claim is granted, or waits for something else.
    """

    what: str
    choices: list[Hashable]
    count: int
    exclusive: bool
    since: float
    on_change: Callable[["Claim"], None] = lambda claim: None
    granted: list[Hashable] = field(default_factory=list)
    blocker: "Claim | None" = None
    _awaited: list["Claim"] = field(default_factory=list)
    _holds_back_until: float = 0


class Leases:
    """The claims that are granted, and those that wait."""

    def __init__(self) -> None:
        self._granted: list[Claim] = []
        self._waiting: list[Claim] = []

    def add(self, claim: Claim) -> None:
        self._waiting.append(claim)

    def remove(self, claim: Claim) -> None:
        (self._granted if claim.granted else self._waiting).remove(claim)

    def step(self, now: float) -> None:
        """Grant what can be, and then tell of each change."""
        changed = []
        held_back = dict[Hashable, Claim]()
        for claim in list(self._waiting):
            can_be_held_back = claim.exclusive or now - claim.since < HOLD_BACK
            blocked = {device: self._conflicts(claim, device) for device in claim.choices}
            if can_be_held_back:
                for device in blocked.keys() & held_back.keys():
                    blocked[device].append(held_back[device])
            best = sorted(claim.choices, key=lambda device: len(blocked[device]))[: claim.count]
            conflicts = [conflict for device in best for conflict in blocked[device]]
            if not conflicts:
                self._waiting.remove(claim)
                self._granted.append(claim)
                claim.granted = best
            elif claim.exclusive and self._holds_back(claim, conflicts, now):
                held_back = dict.fromkeys(best, claim) | held_back
            blocker = claim.blocker
            claim.blocker = conflicts[0] if conflicts else None
            if claim.granted or blocker is not claim.blocker:
                changed.append(claim)
        for claim in changed:
            claim.on_change(claim)

    def _conflicts(self, claim: Claim, device: Hashable) -> list[Claim]:
        """The granted claims that keep `claim` off `device`."""
        on_it = (each for each in self._granted if device in each.granted)
        return [each for each in on_it if each.exclusive or claim.exclusive]

    def _holds_back(self, claim: Claim, conflicts: list[Claim], now: float) -> bool:
        """Whether a waiting exclusive claim still holds newer ones back.

        The claim's time starts again when all the claims that it was waiting for have ended.
        """
        if not any(each in self._granted or each in self._waiting for each in claim._awaited):
            claim._awaited = conflicts
            claim._holds_back_until = now + HOLD_BACK
        return now < claim._holds_back_until
