"""Open, rejoin and leave a notebook's session. `states` has the states that it goes through."""

import contextlib
import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from kcoral_jupyter import formatting, interrupts
from kcoral_jupyter.background.follower import Failures
from kcoral_jupyter.client.states import ConnectionState, Replication
from kcoral_jupyter.client.worker_client import WorkerClient
from kcoral_jupyter.display import status
from kcoral_jupyter.errors import ConnectError, KCoralError, SessionEnded, WorkerDied, describe
from kcoral_jupyter.files import access_hook
from kcoral_jupyter.files.project import LocalProject
from kcoral_jupyter.hosts.launchers import homes, schemes
from kcoral_jupyter.hosts.packages import catalog
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.packets import CloseMode, Hello
from kcoral_jupyter.notebook import losses
from kcoral_jupyter.notebook.session import Session
from kcoral_jupyter.notebook.target import Target
from kcoral_jupyter.saves.messages import DropRestored

# Having a session


def connect(session: Session, only_if_free: bool = False) -> None:
    """Have the session open, for a remote cell. With `only_if_free`, fail rather than queue."""
    destination = session.destination
    if destination.failure:
        raise ConnectError(
            "This cell did not run, because the last %kcoral_connect failed. Run that again "
            f"first.\nThe reason was: {destination.failure}"
        )
    check(session, wait=True)
    if only_if_free and session.is_saved:
        raise ConnectError("The session was saved, and the next cell rejoins it.")
    if resume(session):
        return
    if session.connection is ConnectionState.UNSURE:
        with contextlib.suppress(ConnectError):
            _attach_again(session)
            return
    target = destination.target or Target(
        destination.default_address(), Hello(), LocalProject.find()
    )
    hello = replace(target.hello, only_if_free=only_if_free)
    open_session(session, dataclasses.replace(target, hello=hello))


def resume(session: Session) -> bool:
    """Rejoin the session if it was saved, but open no new one. Returns whether it is open."""
    check(session)
    if session.is_saved:
        rejoin(session)
        if error := session.client.resume.error:
            session.frontend.show(error)
    return session.is_open


def check(session: Session, wait: bool = False) -> None:
    """Show any news of the worker's death or the session's end. With `wait`, reconnect first."""
    if not session.is_open or session.running:
        return
    client = session.client
    try:
        with session.waiting():
            if wait:
                client.await_connection()
            client.poll()
    except WorkerDied as error:
        if not client.ended_quietly:
            session.warn(str(error))
    if client.ended:
        note_end(session)


def failures(session: Session) -> Failures:
    """The unseen errors of background cells. To learn of one, a saved session is rejoined."""
    check(session)
    if session.is_saved and session.failures.cut_off:
        rejoin(session)
    return session.failures


def retry_if_saved(session: Session, action: Callable[[], None]) -> None:
    """Repeat an action that learns halfway that the session was saved. It may run no cell."""
    try:
        action()
    except SessionEnded:
        if not (session.is_open and session.client.was_saved):
            raise
        action()


# Opening


@access_hook.suspended()  # Or its own use of the project's folder could rejoin a second time.
def open_session(session: Session, target: Target, is_rejoin: bool = False) -> None:
    """Open a session. Any that is open is left only once the server has accepted this one."""
    url = target.url
    is_proxy = not session.variables.has_variables
    hello = replace(target.hello, project=target.project.for_server(), is_proxy_kernel=is_proxy)
    is_routine = is_rejoin and session.client.ended_quietly
    if url.may_set_up_host:
        catalog.start_scan()
    with contextlib.ExitStack() as on_failure:
        launcher = schemes.launcher_for(url, session.frontend, hello)
        on_failure.callback(launcher.close)
        progress = session.client.resume if is_rejoin else None
        banner = session.client.banner if is_routine else None
        client = WorkerClient(launcher, hello, session.frontend, session.serve, progress, banner)
        on_failure.callback(client.close, "keep" if hello.attach else "leave")
        if session.is_open:
            leave(session, discard=False)
        elif session.is_saved and not is_rejoin:
            give_up_saved(session)
        if client.welcome.busy:
            session.tell("A cell is still running there. Its output follows.")
        with session.switching_to(client, Target(url, hello, target.project), is_rejoin):
            if is_routine:
                session.start_worker()
            else:
                show_banner(session)
        on_failure.pop_all()
    name = client.welcome.name
    hello = replace(hello, name=name, attach="", only_if_free=False)
    chosen = session.destination.target = Target(url, hello, target.project)
    session.destination.visited |= dict.fromkeys(
        filter(None, (session.id, name.casefold())), chosen
    )
    homes.remember(url, (session.id, name))


def rejoin(session: Session) -> None:
    """Have the server restore the session that it has saved."""
    try:
        _attach_again(session)
    except ConnectError as error:
        raise ConnectError(
            f"The session was saved, and cannot be rejoined: {error}"
            "\nTry again, or go on without its values with `%kcoral_disconnect --discard`."
        ) from None


def _attach_again(session: Session) -> None:
    hello = replace(session.target.hello, attach=session.id, only_if_free=False)
    open_session(session, dataclasses.replace(session.target, hello=hello), is_rejoin=True)


def show_banner(session: Session) -> None:
    found = facts(session)
    session.client.banner.show(found, session.page)
    differences = status.differences(Environment.here(), found.environment)
    if differences and session.variables.has_variables:
        session.warn("\n".join(differences))


def facts(session: Session) -> status.Facts:
    """What the banner shows. This does not wait for a background cell."""
    client = session.client
    cell = session.running
    with interrupts.raising() if cell else session.turn():
        usage = client.usage()
        worker = client.await_worker().environment
    files = session.files
    project = files.summary() if files else f"{session.target.project.root}, used in place"
    about = client.welcome, worker, usage, client.connection.round_trip, project
    found = status.Facts(str(session.target.url), *about, promised=session.packages.promised)
    found.background = cell.describe() if cell else ""
    return found


# Ending


def close(session: Session, how: CloseMode = "leave") -> None:
    """Disconnect, with nothing fetched. A background cell is left to run."""
    if session.is_open and not session.is_forked:
        if how != "keep":
            session.finish_libraries()
        session.note_disconnected("closed")
        _hang_up(session.client, "keep" if session.running and how == "leave" else how)


def note_end(session: Session) -> None:
    """Follow the server, which has ended the session."""
    client = session.client
    if client.was_saved:
        session.note_disconnected("saved")
    else:
        session.note_disconnected("lost contact" if client.connection.gave_up else "closed")
    _hang_up(client, "leave")


def _hang_up(client: WorkerClient, how: CloseMode) -> None:
    client.close(how)
    client.launcher.close()


def give_up_saved(session: Session) -> None:
    lost = _with_files(session.lose_worker(losses.way_back(session.id)), session)
    session.note_disconnected("closed")
    session.tell(f"Session {session.id} is left on the server, for `--attach`.", lost)


def leave(session: Session, discard: bool, is_asked: bool = False) -> None:
    """End the session. Nothing is said of one that the proxy kernel had opened by itself."""
    lost = rescue(session, discard, "%kcoral_disconnect")
    if not (lost or discard):
        _drop_restored_save(session)
    lost = _with_files(lost, session)
    close(session, "release")
    if lost or is_asked or session.destination.is_chosen or session.variables.has_variables:
        session.tell(f"Disconnected from {session.target.url}.", lost)


def rescue(session: Session, discard: bool, magic: str) -> str:
    """Fetch what can be fetched from a worker that is to end. Returns what is lost even so."""
    if discard and session.background:
        session.background.abandon()
        session.background = None
    session.finish_libraries()
    if session.replication is not Replication.UNJOINED and not discard:
        try:
            session.variables.rescue(session)
            if session.files and not session.client.is_down:
                with session.turn():
                    session.files.poll()
                    session.files.download_results()
                    session.files.fetch_outdated()
        except WorkerDied as error:
            if session.client.was_saved:
                raise
            return str(error)
        except (KCoralError, MemoryError) as error:
            raise KCoralError(
                f"{describe(error)}\nTo go ahead and lose it, run `{magic} --discard`."
            ) from None
    lost = session.lose_worker()
    if discard:
        session.variables.accept_losses()
    return lost


def _drop_restored_save(session: Session) -> None:
    """Free the server's disk of a save that the notebook has outdated."""
    client = session.client
    if client.resume.begun_cell is not None and client.is_alive and not client.is_quiet:
        with contextlib.suppress(KCoralError), session.waiting():
            session.exchange(DropRestored())


def _with_files(lost: str, session: Session) -> str:
    """Add, to the words on what was lost, the files that stay on the server."""
    if session.files and (files := session.files.unfetched()):
        how = "again" if session.files.link.is_own else f"with `--attach {session.id}`"
        lost += f" Left on the server: {formatting.listed(files)}. To fetch them, connect {how}."
    return lost.strip()
