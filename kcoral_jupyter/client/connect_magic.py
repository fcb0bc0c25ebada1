"""The notebook's part in saving a session that goes on, and in getting saved values back."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from kcoral_jupyter import formatting
from kcoral_jupyter.errors import CannotMove, KCoralError, WorkerDied
from kcoral_jupyter.wire import rpc

if TYPE_CHECKING:
    from kcoral_jupyter.client.notebook_session import NotebookSession


def save(session: "NotebookSession") -> int:
    """Have the worker's values saved, while it goes on. Returns the size of the save."""
    with session.waiting():
        session.ensure_worker()
        session.variables.before_save(session)
        try:
            report = session.call(rpc.Save()).message
            assert isinstance(report, rpc.SaveReport)
            session.client.keep_backups()
        except CannotMove as error:
            raise KCoralError(f"The session was not saved, and goes on. {error}") from None
    session.variables.note_backup()
    for warning in report.warnings:
        session.warn(warning)
    return report.size


def drop_restored(session: "NotebookSession") -> None:
    """Before the session is closed, free the disk of a save that the notebook has outdated."""
    client = session.client
    if client.resume.begun_cell is not None and client.is_alive and not client.is_quiet:
        with contextlib.suppress(KCoralError), session.waiting():
            session.exchange(rpc.DropRestored())


def recover(session: "NotebookSession", just_joined: bool) -> None:
    """Add the values that earlier workers have saved, and this one lacks."""
    with session.waiting():
        session.ensure_worker()
        with session.variables.recovering(rpc.Recover(just_joined)) as (request, payloads):
            session.hand_over(*payloads, message=request)


def attach_again(session: "NotebookSession", attach: Callable[[], None]) -> None:
    """Carry out an `--attach` to the notebook's own session, whose worker may have ended unseen.

    What that has cost is told last, as only then is it known which values a save brings back.
    """
    session.is_being_attached = True
    try:
        try:
            attach()
        except WorkerDied as error:  # The attach was the first to find the worker gone.
            if session.was_saved:
                raise
            session.warn(str(error))
            attach()
    finally:
        session.is_being_attached = False
        if session.has_untold_loss and (lost := session.variables.losses()):
            session.warn(f"Not all that the last worker had has come back. {lost}")
        session.has_untold_loss = False


def offer(session: "NotebookSession", backup_age: float) -> str:
    return f"A save from {formatting.duration(backup_age)} ago is kept. {way_back(session)}"


def way_back(session: "NotebookSession") -> str:
    """The advice for getting a session's saved values."""
    return f"To get its values back, run `%kcoral_connect --attach {session.id}`."


def explain_death(session: "NotebookSession", error: WorkerDied) -> str:
    """What the worker's end means for the user. Unless it was saved, it is forgotten too."""
    client = session.client
    problem = client.ended.problem if client.ended else ""
    if session.was_saved:
        return f"{error} {problem or 'It was saved, for the next cell that needs it.'}"
    backup = "" if client.backup_age is None else offer(session, client.backup_age)
    lost = session.lose_worker(backup)
    if session.is_being_attached:
        return f"{error}\n{problem}".strip()
    gone = "session" if client.ended else "worker"
    then = f"Nothing was run again. Remote cells go on with a new {gone}."
    return "\n".join(filter(None, [str(error), problem, lost, then, backup]))
