"""End a session whose time is up, whose token no longer works, or that nobody uses.

A session that is merely unused stays open until a backup has succeeded, so a full disk does not
cost it its worker. Each call therefore takes one step, and is repeated at the next tick.
"""

import time

from kcoral_jupyter import formatting
from kcoral_jupyter.link import packets
from kcoral_server.sessions.outbox import AWAY
from kcoral_server.sessions.saver import Kind
from kcoral_server.sessions.session import Session, State

WAS_AWAY = "The session ended while this notebook was away."
_HOW_TO_EXTEND = "For more time, run `%kcoral_connect --duration 1h`, which counts from now."
_SHORT_GRACE = 60
_SAVE_TIMEOUT = 1800
_WARN_BEFORE_END = 300


def enforce(session: Session) -> None:
    """Act on a revoked token or an expired timeout."""
    grace = max(session.services.settings.grace, 2)
    is_transient = session.request.job or session.state is State.QUEUED
    needs_client = is_transient and not session.session_dir.is_reserved
    if session.user.is_revoked:
        session.end("The token for this session was revoked.")
    elif session.user.is_expired and session.state <= State.OPEN:
        session.stop_and_save("The token for this session has expired.", "expired")
    elif session.relay and session.relay.saver.saving_for > _SAVE_TIMEOUT:
        session.kill_worker("took too long to save")
    elif session.state is State.STOPPING:
        session.stop_cell()
    elif needs_client and session.outbox.silence > min(grace, _SHORT_GRACE):
        session.end("The client went away.")
    elif session.state is State.OPEN:
        _enforce_while_open(session, grace)


def _enforce_while_open(session: Session, grace: float) -> None:
    """Save a session that is out of time, idle or abandoned. Warn as its end nears."""
    relay = session.relay
    assert relay
    request = session.request
    idle_timeout = session.services.settings.idle_timeout
    left = session.services.scheduler.time_left(request)
    should_warn = bool(session.hello) and session.warned_of != request.deadline
    is_abandoned = min(session.outbox.silence, session.unused_for) > grace
    if left == 0:
        session.stop_and_save("The session's time is up.", "expired")
    elif idle_timeout and relay.idle_for > idle_timeout:
        end_unused(session, f"The session was idle for {formatting.duration(idle_timeout)}.")
    elif is_abandoned and session.is_busy:  # The cell is to wait no longer for its client.
        relay.last_used = time.monotonic()
        relay.send(packets.ClientAway())
        if relay.awaits_input:  # Any other cell runs on.
            relay.interrupt()
    elif is_abandoned and not session.session_dir.is_reserved:
        end_unused(session, WAS_AWAY, is_abandoned=True)
    elif left and should_warn and left < min(_WARN_BEFORE_END, (request.duration or 0) / 2):
        session.warned_of = request.deadline
        then = _HOW_TO_EXTEND if request.can_extend else "The next cell then submits a new job."
        relay.warn(f"This session ends in {formatting.duration(left)}, and is then saved. {then}")


def end_unused(session: Session, reason: str, is_abandoned: bool = False) -> None:
    """Take the next step in ending an unused session, which is only done once it is saved."""
    relay = session.relay
    assert relay

    def on_report(report: packets.Saved) -> None:
        if report.failure and relay.saver.failures == 1:
            relay.warn(f"The session could not be saved, so it stays open: {report.failure}")

    if relay.saver.is_current or not relay.worker:
        session.save_and_end(reason, "expired")
    elif relay.saver.is_ready:
        if is_abandoned or session.outbox.silence > AWAY:
            relay.send(packets.ClientAway())
        relay.saver.save(Kind.BACKUP, on_report)
