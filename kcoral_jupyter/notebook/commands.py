"""The `%kcoral_*` magics. `syntax/magics.py` has their arguments."""

import functools
from argparse import Namespace
from collections.abc import Callable

from kcoral_jupyter import formatting, interrupts
from kcoral_jupyter.display import notices, status
from kcoral_jupyter.errors import CannotMove, KCoralError, imitation
from kcoral_jupyter.files import access_hook
from kcoral_jupyter.files.notebook import magics as file_magics
from kcoral_jupyter.files.notebook import trash_magic
from kcoral_jupyter.files.notebook.sync import FileSync
from kcoral_jupyter.files.project import LocalProject
from kcoral_jupyter.hosts.launchers import ssh_line
from kcoral_jupyter.link import rpc
from kcoral_jupyter.notebook import connect_magic, lifecycle
from kcoral_jupyter.notebook.session import Session
from kcoral_jupyter.saves.messages import BackUp, SaveReport
from kcoral_jupyter.syntax import magics
from kcoral_jupyter.syntax.options import index_options


def run_magic(session: Session, name: str, line: str) -> None:
    def run() -> None:
        _BY_NAME[name](session, magics.COMMANDS[name].read(line))

    if name != "kcoral_connect":
        lifecycle.retry_if_saved(session, run)
        return
    destination = session.destination
    destination.failure = "it was interrupted"
    try:
        ssh_line.refuse(line)
        lifecycle.retry_if_saved(session, run)
    except KCoralError as error:
        destination.failure = str(error)
        raise
    destination.failure = ""
    destination.is_chosen = True


def _disconnect(session: Session, args: Namespace) -> None:
    lifecycle.check(session)
    if session.is_saved and args.discard:
        lifecycle.give_up_saved(session)
        session.variables.accept_losses()
    elif lifecycle.resume(session):
        lifecycle.leave(session, args.discard, is_asked=True)
    else:
        session.note_disconnected("closed")
        session.tell("Not connected.")


def _restart(session: Session, args: Namespace) -> None:
    lifecycle.connect(session)
    discard = args.discard or not session.variables.has_variables
    lost = lifecycle.rescue(session, discard, "%kcoral_restart")
    with session.waiting():
        session.packages.before_restart()
        session.client.kill_worker()
        session.catch_up()
    session.tell("The worker was restarted.", lost)


def _status(session: Session, args: Namespace) -> None:
    lifecycle.check(session)
    destination = session.destination
    if session.is_saved:
        text = "The session is saved, and holds no GPU. The next cell that needs it rejoins it."
        session.tell(text)
    elif not session.is_open and destination.failure:
        session.tell("Not connected. Run %kcoral_connect.")
    elif not session.is_open:
        url = destination.target.url if destination.target else destination.default_address()
        session.tell(f"Not connected. The next remote cell connects to {url}.")
    elif session.client.is_down:
        silence = session.client.connection.silence
        url = session.target.url
        session.warn(f"The link to {url} has been down for {silence:.0f} s. Reconnecting…")
    elif session.running:
        session.frontend.notify(status.banner(lifecycle.facts(session)))
    else:
        listed = session.call(rpc.ListVariables()).message
        assert isinstance(listed, rpc.VariableList)
        rows = status.name_rows(session.variables.variables(), listed.variables)
        differing = session.packages.differences()
        session.frontend.notify(status.banner(lifecycle.facts(session), rows, differing))


def _save(session: Session, args: Namespace) -> None:
    lifecycle.connect(session)
    with session.turn():
        if changes := session.variables.before_save():
            session.hand_over(*changes)
        try:
            report = session.call(BackUp()).message
            assert isinstance(report, SaveReport)
            session.client.keep_backups()
        except CannotMove as error:
            raise KCoralError(f"The session was not saved, and goes on. {error}") from None
    session.variables.note_backup()
    for warning in report.warnings:
        session.warn(warning)
    session.tell(f"Session {session.id} was saved ({formatting.size(report.size)}), and goes on.")


def _install(session: Session, args: Namespace) -> None:
    lifecycle.connect(session)
    session.packages.install(args.names, index_options(args))


def _wait(session: Session, args: Namespace) -> None:
    if session.running:
        session.running.wait()
    failures = lifecycle.failures(session)
    if failures.unseen:
        failure = failures.unseen[0]
        failures.take(failure.count)
        raise imitation(failure.error)


def _cancel(session: Session, args: Namespace) -> None:
    if cell := session.running:
        cell.cancel()
        lifecycle.check(session)
        session.tell(f"Background cell [{cell.count}] was cancelled.")
    else:
        session.tell("No cell is running in the background.")


def _forward(session: Session, args: Namespace) -> None:
    lifecycle.connect(session)
    if not session.running:
        session.start_worker()
    is_here = session.client.launcher.same_folder and args.local in (None, args.port)
    ports = session.client.ports
    with interrupts.raising():
        is_served = ports.is_served(args.port)
        here = args.port if is_here else ports.forward(args.port, args.local)
    url = f"http://127.0.0.1:{here}"
    session.frontend.notify(notices.link(f"The worker's port {args.port} is at", url))
    if not is_served:
        session.warn(
            f"So far, nothing listens on the worker's port {args.port}. Start a server there."
        )


def _move_files(
    move: Callable[[FileSync, list[str], bool], None], session: Session, args: Namespace
) -> None:
    lifecycle.connect(session)
    with access_hook.suspended(), session.turn():
        if session.files:
            move(session.files, args.paths, args.force)
        else:
            session.tell("The worker runs in this folder, so nothing needs to move.")


def _trash(session: Session, args: Namespace) -> None:
    target = session.destination.target
    project = target.project if target else LocalProject.find()
    with access_hook.suspended():
        if args.action == "restore":
            session.frontend.notify(trash_magic.restore(project, args.paths, args.version))
        else:
            session.frontend.notify(trash_magic.listing(project, args.paths))


_BY_NAME: dict[str, Callable[[Session, Namespace], None]] = {
    "kcoral_connect": connect_magic.run,
    "kcoral_disconnect": _disconnect,
    "kcoral_restart": _restart,
    "kcoral_status": _status,
    "kcoral_save": _save,
    "kcoral_install": _install,
    "kcoral_wait": _wait,
    "kcoral_cancel": _cancel,
    "kcoral_forward": _forward,
    "kcoral_trash": _trash,
    "kcoral_send": functools.partial(_move_files, file_magics.send),
    "kcoral_fetch": functools.partial(_move_files, file_magics.fetch),
}
