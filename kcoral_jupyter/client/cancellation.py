"""Escalate an interrupt or a timeout, up to killing the worker. This is told the time.

    first press     interrupt the cell
    2 s later       if it still runs, offer to kill the worker
    next press      interrupt again, and kill if that has no effect within a second
    `--timeout`     interrupt, and kill 3 s later

If the server is silent after a press, the notebook is given back without it.
"""

import enum
import math
from typing import Any

from kcoral_jupyter.display import notices

_OFFER_AFTER = 2.0
_KILL_AFTER = 1.0
_TIMEOUT_GRACE = 3.0
SILENT_FOR = 1.5


class Action(enum.Enum):
    """What the client must do next about an interrupt or a timeout."""

    INTERRUPT = enum.auto()
    OFFER_KILL = enum.auto()
    KILL = enum.auto()
    GIVE_UP = enum.auto()


class Cancellation:
    """The presses of Stop during one cell or call, and its deadline."""

    def __init__(self) -> None:
        self.was_pressed = self.timed_out = False
        self._installations: set[str] = set()
        """The display ids of the cell's installations that are under way."""
        self._waits_for_gpu = False
        self._waiting_since: float | None = None
        self._unanswered = self._offered = self._gives_up = False
        self._deadline = self._offer_at = self._kill_at = math.inf

    def press(self) -> None:
        self.was_pressed = self._unanswered = True

    def give_up(self) -> None:
        """End the wait at once, and leave the cell as it is."""
        self._gives_up = True

    def set_timeout(self, seconds: float | None, now: float) -> None:
        self._deadline = now + (seconds or math.inf)
        self._waiting_since = self._waiting_since and now

    def postpone(self, seconds: float) -> None:
        self._deadline += seconds

    def set_waiting(self, is_waiting: bool, now: float) -> None:
        """Time spent waiting for the GPU does not count towards the timeout."""
        self._waits_for_gpu = is_waiting
        self._update_clock(now)

    def note_output(self, content: dict[str, Any], now: float) -> None:
        """Nor does time spent installing packages, which the cell's output tells of."""
        notices.track_installations(self._installations, content)
        self._update_clock(now)

    def _update_clock(self, now: float) -> None:
        if self._waiting_since is not None:
            self._deadline += now - self._waiting_since
        is_waiting = self._waits_for_gpu or self._installations
        self._waiting_since = now if is_waiting else None

    def step(self, now: float, silence: float, is_running: bool) -> Action | None:
        """The action that is due, if any. `silence` is the time since the server was heard."""
        if self._gives_up:
            return Action.GIVE_UP
        if self._unanswered:
            self._unanswered = False
            if self._offered:
                self._kill_at = min(self._kill_at, now + _KILL_AFTER)
            else:
                self._offer_at = min(self._offer_at, now + _OFFER_AFTER)
            return Action.INTERRUPT
        if self.was_pressed and (not is_running or silence > SILENT_FOR):
            return Action.GIVE_UP
        if now >= self._deadline and self._waiting_since is None:
            self.timed_out = True
            self._deadline = math.inf
            self._kill_at = min(self._kill_at, now + _TIMEOUT_GRACE)
            return Action.INTERRUPT
        if now >= self._kill_at:
            self._kill_at = math.inf
            return Action.KILL
        if now >= self._offer_at:
            self._offer_at = math.inf
            self._offered = True
            return Action.OFFER_KILL
        return None
