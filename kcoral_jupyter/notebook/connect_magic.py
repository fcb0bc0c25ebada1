"""`%kcoral_connect`: open a session, attach to one, or change the terms of the one that is open."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator

from msgspec.structs import replace

from kcoral_jupyter.client import connect
from kcoral_jupyter.client.states import ConnectionState
from kcoral_jupyter.errors import WorkerDied
from kcoral_jupyter.files.project import LocalProject
from kcoral_jupyter.hosts.launchers import homes
from kcoral_jupyter.hosts.launchers import url as urls
from kcoral_jupyter.link import admin, packets
from kcoral_jupyter.link.packets import Hello
from kcoral_jupyter.notebook import lifecycle
from kcoral_jupyter.notebook.session import Session
from kcoral_jupyter.notebook.target import Target
from kcoral_jupyter.saves.messages import Recover
from kcoral_jupyter.syntax.options import resources


def run(session: Session, args: Namespace) -> None:
    has_one = session.connection is not ConnectionState.NONE
    if not (has_one and args.attach and _is_called(session, args.attach)):
        _connect(session, args)
        return
    # It attaches to the notebook's own session, whose worker may have ended unseen.
    with _telling_losses_last(session):
        try:
            _connect(session, args)
        except WorkerDied as error:  # The attach was the first to find the worker gone.
            if session.client.was_saved:
                raise
            session.warn(str(error))
            _connect(session, args)


@contextlib.contextmanager
def _telling_losses_last(session: Session) -> Iterator[None]:
    session.losses.is_postponed = True
    try:
        yield
    finally:
        session.losses.is_postponed = False
        if session.losses.is_untold and (lost := session.variables.losses()):
            session.warn(f"Not all that the last worker had has come back. {lost}")
        session.losses.is_untold = False


def _connect(session: Session, args: Namespace) -> None:
    asked = _target(session, args)
    url = asked.url
    last = session.destination.target
    if last and last.url != url:
        session.environment.leave_server()
    session.environment.ask_for(args.env)
    lifecycle.check(session)
    was_open = session.is_open
    if session.is_saved and session.target.url == url:
        session.target.hello = replace(asked.hello, name="")  # The server recalls the other terms.
        lifecycle.resume(session)
    if session.is_open and str(session.target.url) == str(url):
        if _describes(session, asked, args):
            _change_terms(session, asked.hello.terms)
            if was_open:
                lifecycle.show_banner(session)
            if args.attach:
                _recover(session, just_joined=not was_open)
            return
        # The open session may hold the slot or the name that is asked for.
        if (session.target.url == url or url.is_batch) and not args.attach:
            _validate(session, asked.hello.terms)
            lifecycle.leave(session, discard=False)
    lifecycle.open_session(session, asked)
    if args.attach:
        _recover(session, just_joined=True)


def _target(session: Session, args: Namespace) -> Target:
    """What the line asks for. Where it is silent, earlier connections fill in."""
    destination = session.destination
    url = urls.parse(args.url) if args.url else destination.default_address()
    if (args.duration or args.priority or args.env) and destination.target and not args.url:
        url = destination.target.url
    project = LocalProject.find(args.project, args.mount)
    if not args.url and (visited := destination.visited.get((args.attach or "").casefold())):
        url = visited.url
        project = project if args.project or args.mount else visited.project
    url = url.with_flags(args)
    if args.attach and not args.home:
        url = homes.with_home_of(url, args.attach)
    hello = Hello(name=args.name or "", attach=args.attach or "", terms=resources(args))
    return Target(url, hello, project)


def _describes(session: Session, asked: Target, args: Namespace) -> bool:
    """Whether the line describes the session that is open, as on a second "Run All"."""
    held = session.target
    hello = asked.hello
    names_folders = args.project or args.mount
    if held.url != asked.url or (names_folders and not asked.project.has_folders_of(held.project)):
        return False
    if hello.attach:
        return _is_called(session, hello.attach)
    asked_terms, held_terms = (
        replace(each.terms, priority=None, duration=None) for each in (hello, held.hello)
    )
    has_changes = hello.terms.duration or hello.terms.priority or args.env
    if has_changes and asked_terms == admin.Resources() and not hello.name:
        return True
    return asked_terms == held_terms and hello.name == session.client.welcome.name


def _is_called(session: Session, id_or_name: str) -> bool:
    return id_or_name.casefold() in (session.id, session.client.welcome.name.casefold())


def _validate(session: Session, terms: admin.Resources) -> None:
    connect.send_admin_request(session.client.launcher, admin.Validate(terms), session.frontend)


def _change_terms(session: Session, asked: admin.Resources) -> None:
    """Apply `--duration` and `--priority` to the session that is open."""
    held = session.target
    if asked.duration and held.url.is_batch:
        if asked.duration != held.hello.terms.duration:
            held.change_terms(duration=asked.duration)
            session.tell("A running job's time limit stays. The next job asks for the new one.")
    elif asked.duration:
        session.client.connection.send(packets.Extend(asked.duration))
    if asked.priority and asked.priority != held.hello.terms.priority:
        _validate(session, admin.Resources(priority=asked.priority))
        session.client.connection.send(packets.SetPriority(asked.priority))
        for target in filter(None, (held, session.destination.target)):
            target.change_terms(priority=asked.priority)
        session.tell(f"The session's priority is {asked.priority}, for whenever it next queues.")


def _recover(session: Session, just_joined: bool) -> None:
    """Add the values that earlier workers have saved, and this one lacks."""
    with session.turn(), session.variables.recovering(Recover(just_joined)) as prepared:
        request, payloads = prepared
        session.hand_over(*payloads, message=request)
