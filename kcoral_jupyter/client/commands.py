"""The `%kcoral_*` magics that use a session, and neither open nor end one."""

import functools
from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING

from kcoral_jupyter import formatting, interrupts
from kcoral_jupyter.client import file_magics, saves, trash_magic
from kcoral_jupyter.client.file_sync import FileSync
from kcoral_jupyter.client.notebook_session import NotebookSession
from kcoral_jupyter.client.states import ConnectionState
from kcoral_jupyter.display import notices, status
from kcoral_jupyter.errors import imitation
from kcoral_jupyter.files import access_hook
from kcoral_jupyter.files.project import LocalProject
from kcoral_jupyter.syntax.options import index_options
from kcoral_jupyter.wire import rpc

if TYPE_CHECKING:
    from kcoral_jupyter.client.manager import SessionManager


def facts(session: NotebookSession) -> status.Facts:
    """What the banner shows. This does not wait for a background cell."""
    client = session.client
    cell = session.running
    with interrupts.raising() if cell else session.waiting():
        if not cell:
            session.ensure_worker()
        usage = client.usage()
        worker = client.await_worker().environment
    files = session.files
    project = files.summary() if files else f"{session.project.root}, used in place"
    about = client.welcome, worker, usage, client.connection.round_trip, project
    found = status.Facts(str(session.address), *about, promised=session.packages.promised)
    found.background = cell.describe() if cell else ""
    return found


def _status(manager: "SessionManager", args: Namespace) -> None:
    manager.check()
    session = manager.session
    if manager.saved:
        text = "The session is saved, and holds no GPU. The next cell that needs it rejoins it."
        manager.tell(text)
    elif not session and manager.state is ConnectionState.FAILED:
        manager.tell("Not connected. Run %kcoral_connect.")
    elif not session:
        url = manager.target.url if manager.target else manager.default_address()
        manager.tell(f"Not connected. The next remote cell connects to {url}.")
    elif session.client.is_down:
        silence = session.client.connection.silence
        text = f"The link to {session.address} has been down for {silence:.0f} s. Reconnecting…"
        manager.frontend.notify(notices.warning(text))
    elif session.running:
        manager.frontend.notify(status.banner(facts(session)))
    else:
        listed = session.call(rpc.ListVariables()).message
        assert isinstance(listed, rpc.VariableList)
        rows = status.name_rows(session.variables.variables(), listed.variables)
        differing = session.packages.differences()
        manager.frontend.notify(status.banner(facts(session), rows, differing))


def _save(manager: "SessionManager", args: Namespace) -> None:
    session = manager.connected()
    size = formatting.size(saves.save(session))
    manager.tell(f"Session {session.id} was saved ({size}), and goes on.")


def _install(manager: "SessionManager", args: Namespace) -> None:
    manager.connected().packages.install(args.names, index_options(args))


def _wait(manager: "SessionManager", args: Namespace) -> None:
    if manager.session and (cell := manager.session.running):
        cell.wait()
    failures = manager.failures()
    if failures.unseen:
        failure = failures.unseen[0]
        failures.take(failure.count)
        raise imitation(failure.error)


def _cancel(manager: "SessionManager", args: Namespace) -> None:
    if manager.session and (cell := manager.session.running):
        cell.cancel()
        manager.check()
        manager.tell(f"Background cell [{cell.count}] was cancelled.")
    else:
        manager.tell("No cell is running in the background.")


def _forward(manager: "SessionManager", args: Namespace) -> None:
    session = manager.connected()
    if not session.running:
        with session.waiting():
            session.ensure_worker()
    is_here = session.client.launcher.same_folder and args.local in (None, args.port)
    ports = session.client.ports
    with interrupts.raising():
        is_served = ports.is_served(args.port)
        here = args.port if is_here else ports.forward(args.port, args.local)
    url = f"http://127.0.0.1:{here}"
    manager.frontend.notify(notices.link(f"The worker's port {args.port} is at", url))
    if not is_served:
        text = f"So far, nothing listens on the worker's port {args.port}. Start a server there."
        manager.frontend.notify(notices.warning(text))


def _move_files(
    move: Callable[[FileSync, list[str], bool], None], manager: "SessionManager", args: Namespace
) -> None:
    with (session := manager.connected()).waiting(), access_hook.suspended():
        session.ensure_worker()
        if session.files:
            move(session.files, args.paths, args.force)
        else:
            manager.tell("The worker runs in this folder, so nothing needs to move.")


def _trash(manager: "SessionManager", args: Namespace) -> None:
    project = manager.target.project if manager.target else LocalProject.find()
    with access_hook.suspended():
        if args.action == "restore":
            manager.frontend.notify(trash_magic.restore(project, args.paths, args.version))
        else:
            manager.frontend.notify(trash_magic.listing(project, args.paths))


BY_NAME: dict[str, Callable[["SessionManager", Namespace], None]] = {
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
