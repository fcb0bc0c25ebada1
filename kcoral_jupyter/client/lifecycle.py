"""Connect, rejoin and disconnect a notebook's session."""

import atexit
import contextlib
import functools
import os
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from kcoral_jupyter import formatting
from kcoral_jupyter.client import commands, connect, saves
from kcoral_jupyter.client.background import Failures
from kcoral_jupyter.client.frontend import NotebookFrontend
from kcoral_jupyter.client.launchers import homes, schemes, ssh_line
from kcoral_jupyter.client.launchers import url as urls
from kcoral_jupyter.client.launchers.url import Address
from kcoral_jupyter.client.named_environment import NamedEnvironment
from kcoral_jupyter.client.notebook_session import NotebookSession
from kcoral_jupyter.client.package_sync import start_package_scan
from kcoral_jupyter.client.resume import ResumeState
from kcoral_jupyter.client.states import CONNECTION_STATES, ConnectionState, Machine, Replication
from kcoral_jupyter.client.variable_sync import VariableSync
from kcoral_jupyter.display import notices, status
from kcoral_jupyter.errors import (
    ConnectError,
    KCoralError,
    SessionEnded,
    WorkerDied,
    describe,
)
from kcoral_jupyter.files import access_hook
from kcoral_jupyter.files.project import LocalProject
from kcoral_jupyter.syntax import magics
from kcoral_jupyter.syntax.options import resources
from kcoral_jupyter.wire import admin, packets, rpc
from kcoral_jupyter.wire.environment import Environment
from kcoral_jupyter.wire.jupyter import Message
from kcoral_jupyter.wire.packets import CloseMode, Hello
from kcoral_jupyter.wire.rpc import RunCell


class Target(NamedTuple):
    """Where a session is opened, on what terms, and with which folders."""

    url: Address
    hello: Hello
    project: LocalProject


class SessionManager:
    """Owns a notebook's one session, whether that is open, saved or out of contact."""

    def __init__(
        self,
        frontend: NotebookFrontend,
        variables: VariableSync,
        default_url: str = "",
        target: Target | None = None,
        environment: Iterable[str] = (),
    ) -> None:
        self.target = target
        """Where the user last connected. No cell ever goes anywhere else."""
        self.frontend = frontend
        self._variables = variables
        self._default_url = default_url
        self._environment = NamedEnvironment(environment)
        self._set_up: list[str] = []
        self._failures = Failures()
        self._session: NotebookSession | None = None
        self._state = Machine(ConnectionState.NONE, CONNECTION_STATES)
        self._visited: dict[str, Target] = {}
        """Where each session was, by id and by name, for an `--attach` with no URL."""
        self._failure = ""
        self._has_connected = False
        """Whether the user has chosen a server, by `%kcoral_connect`."""
        self._pid = os.getpid()
        atexit.register(self.close)

    @property
    def state(self) -> ConnectionState:
        return ConnectionState.FAILED if self._failure else self._state.state

    @property
    def session(self) -> NotebookSession | None:
        """The session, if it is open."""
        return self._session if self._state.state is ConnectionState.OPEN else None

    @property
    def saved(self) -> NotebookSession | None:
        """The session, if the server has saved it. A cell that needs it rejoins it."""
        return self._session if self._state.state is ConnectionState.SAVED else None

    def run_magic(self, name: str, line: str) -> None:
        """Carry out one of the `%kcoral_*` magics."""
        own = {
            "kcoral_connect": self._connect,
            "kcoral_restart": self._restart,
            "kcoral_disconnect": self._disconnect,
        }
        action = own.get(name) or functools.partial(commands.BY_NAME[name], self)
        is_connecting = name == "kcoral_connect"
        if is_connecting:
            self._failure = "it was interrupted"
        try:
            if is_connecting:
                ssh_line.refuse(line)
            self.retry_if_saved(lambda: action(magics.COMMANDS[name].read(line)))
        except KCoralError as error:
            self._failure = str(error) if is_connecting else self._failure
            raise
        if is_connecting:
            self._failure = ""
            self._has_connected = True

    def run_cell(self, request: Message, options: RunCell) -> dict[str, Any]:
        """Return the content of the reply, also of a cell that ended while the laptop slept."""
        reply = self._run_cell(request, replace(options, set_up=self._set_up))
        if code := reply.pop(rpc.SET_UP, ""):
            self._set_up = [*(each for each in self._set_up if each != code), code]
        return reply

    def _run_cell(self, request: Message, options: RunCell) -> dict[str, Any]:
        if self.session and (cell := self.session.running):
            cell.wait()
        session = self.connected()
        try:
            return session.run(request, options).content
        except SessionEnded:
            if not session.was_saved:
                raise
        has_begun = session.client.resume.cell == request.id
        self._note_end(session)
        resume = self._rejoin()
        if not (has_begun or resume.may_have_begun(request.id)):
            return self._run_cell(request, options)
        if not (error := resume.error_of(request.id)):
            return {"status": "ok"}
        if not self._variables.has_variables:
            self.frontend.show(Message.new("error", error))
        return {"status": "error", **error}

    def retry_if_saved(self, action: Callable[[], None]) -> None:
        """Repeat an action that learns halfway that the session was saved. It may run no cell."""
        try:
            action()
        except SessionEnded:
            if not (self.session and self.session.was_saved):
                raise
            action()

    def check(self, wait: bool = False) -> None:
        """Show any news of the worker's death or the session's end."""
        if session := self.session:
            session.check(wait)
            if session.client.ended:
                self._note_end(session)

    def current(self, wait: bool = False) -> NotebookSession | None:
        """The open session, after a `check`. A saved one is rejoined."""
        self.check(wait)
        if self.saved and (error := self._rejoin().error):
            self.frontend.show(error)
        return self.session

    def failures(self) -> Failures:
        """The unseen errors of background cells. To learn of one, a saved session is rejoined."""
        self.check()
        if self.saved and self.saved.cut_off:
            self._rejoin()
        return self._failures

    def connected(self, only_if_free: bool = False) -> NotebookSession:
        """A session for a remote cell. With `only_if_free`, fail rather than wait in the queue."""
        if self.state is ConnectionState.FAILED:
            raise ConnectError(
                "This cell did not run, because the last %kcoral_connect failed. Run that again "
                f"first.\nThe reason was: {self._failure}"
            )
        self.check(wait=True)
        if only_if_free and self.saved:
            raise ConnectError("The session was saved, and the next cell rejoins it.")
        if session := self.current():
            return session
        if self.state is ConnectionState.UNSURE:
            with contextlib.suppress(ConnectError):
                return self._attach_again()
        hello = self._hello(admin.Resources())
        target = self.target or Target(self.default_address(), hello, LocalProject.find())
        return self._open(target._replace(hello=replace(target.hello, only_if_free=only_if_free)))

    def close(self, how: CloseMode = "leave") -> None:
        if (session := self.session) and os.getpid() == self._pid:
            if how != "keep":
                session.finish_libraries()
            self._state.fire("closed")
            self._session = None
            session.close("keep" if session.running and how == "leave" else how)

    # Opening and ending sessions

    def default_address(self) -> Address:
        return urls.parse(self._default_url) if self._default_url else urls.default()

    def _hello(self, terms: admin.Resources, **fields: Any) -> Hello:
        return Hello.asking(terms, is_proxy_kernel=not self._variables.has_variables, **fields)

    @access_hook.suspended()  # Or its own use of the project's folder could rejoin a second time.
    def _open(self, target: Target, previous: NotebookSession | None = None) -> NotebookSession:
        """Open a session. Any that is open is left only once the server has accepted this one."""
        url, hello, project = target
        hello = replace(hello, project=project.for_server())
        if url.may_set_up_host:
            start_package_scan()
        launcher = schemes.launcher_for(url, self.frontend, hello)
        helpers = self.frontend, self._variables, self.run_magic, project, self._environment
        new = NotebookSession(launcher, hello, *helpers, self._failures, previous)
        try:
            if self.session:
                self._leave(self.session, discard=False)
            elif self.saved and not previous:
                self._give_up_saved(self.saved)
            if new.client.welcome.busy:
                self.tell("A cell is still running there. Its output follows.")
            if previous and previous.ended_quietly:
                with new.waiting():
                    new.ensure_worker()
            else:
                self._show_banner(new)
        except BaseException:
            new.close("keep" if hello.attach else "leave")
            raise
        self._session = new
        self._state.fire("opened")
        name = new.client.welcome.name
        self.target = Target(url, replace(hello, name=name, attach="", only_if_free=False), project)
        self._visited |= dict.fromkeys(filter(None, (new.id, name.casefold())), self.target)
        homes.remember(url, (new.id, name))
        return new

    def _note_end(self, session: NotebookSession) -> None:
        if session.was_saved:
            self._state.fire("saved")
        else:
            self._state.fire("lost contact" if session.client.connection.gave_up else "closed")
        session.close("leave")

    def _attach_again(self) -> NotebookSession:
        old = self._session
        assert old
        hello = replace(old.hello, attach=old.id, only_if_free=False)
        return self._open(Target(old.address, hello, old.project), old)

    def _rejoin(self) -> ResumeState:
        try:
            return self._attach_again().client.resume
        except ConnectError as error:
            raise ConnectError(
                f"The session was saved, and cannot be rejoined: {error}"
                "\nTry again, or go on without its values with `%kcoral_disconnect --discard`."
            ) from None

    def _give_up_saved(self, saved: NotebookSession) -> None:
        self._state.fire("closed")
        lost = _with_files(saved.lose_worker(saves.way_back(saved)), saved)
        self.tell(f"Session {saved.id} is left on the server, for `--attach`.", lost)

    def _leave(self, session: NotebookSession, discard: bool, is_asked: bool = False) -> None:
        """End a session. Nothing is said of one that the proxy kernel had opened by itself."""
        lost = self._rescue(session, discard, "%kcoral_disconnect")
        if not (lost or discard):
            saves.drop_restored(session)
        self.close("release")
        lost = _with_files(lost, session)
        if lost or is_asked or self._has_connected or self._variables.has_variables:
            self.tell(f"Disconnected from {session.address}.", lost)

    def _rescue(self, session: NotebookSession, discard: bool, magic: str) -> str:
        """Fetch what can be fetched from a worker that is to end. Returns what is lost even so."""
        if discard and session.background:
            session.background.abandon()
            session.background = None
        session.finish_libraries()
        if session.replication is not Replication.UNJOINED and not discard:
            try:
                self._variables.rescue(session)
                if session.files and not session.client.is_down:
                    with session.waiting():
                        session.ensure_worker()
                        session.files.poll()
                        session.files.bring_home()
                        session.files.fetch_outdated()
            except WorkerDied as error:
                if session.was_saved:
                    raise
                return str(error)
            except (KCoralError, MemoryError) as error:
                raise KCoralError(
                    f"{describe(error)}\nTo go ahead and lose it, run `{magic} --discard`."
                ) from None
        lost = session.lose_worker()
        if discard:
            self._variables.accept_losses()
        return lost

    def _show_banner(self, session: NotebookSession) -> None:
        facts = commands.facts(session)
        session.client.banner.show(facts, self.frontend)
        found = status.differences(Environment.here(), facts.environment)
        if found and self._variables.has_variables:
            self.frontend.notify(notices.warning("\n".join(found)))

    def tell(self, news: str, lost: str = "") -> None:
        self.frontend.notify(notices.warning(f"{news} {lost}") if lost else notices.quiet(news))

    # The magics that replace the session or its worker

    def _connect(self, args: Namespace) -> None:
        if self._session and args.attach and _is_called(self._session, args.attach):
            saves.attach_again(self._session, lambda: self._connect_as_asked(args))
        else:
            self._connect_as_asked(args)

    def _connect_as_asked(self, args: Namespace) -> None:
        url = urls.parse(args.url) if args.url else self.default_address()
        if (args.duration or args.priority or args.env) and self.target and not args.url:
            url = self.target.url
        project = LocalProject.find(args.project, args.mount)
        if not args.url and (visited := self._visited.get((args.attach or "").casefold())):
            url = visited.url
            project = project if args.project or args.mount else visited.project
        url = url.with_flags(args)
        if args.attach and not args.home:
            url = homes.with_home_of(url, args.attach)
        hello = self._hello(resources(args), name=args.name or "", attach=args.attach or "")
        if self.target and self.target.url != url:
            self._environment.leave_server()
        self._environment.ask_for(args.env)
        self.check()
        was_open = bool(self.session)
        if self.saved and self.saved.address == url:
            self.saved.hello = replace(hello, name="")  # The server recalls the other terms.
            self.current()
        old = self.session
        if old and str(old.address) == str(url):
            has_folders = not (args.project or args.mount) or project.has_folders_of(old.project)
            if old.address == url and _describes(hello, old, bool(args.env)) and has_folders:
                self._change_terms(old, hello)
                if was_open:
                    self._show_banner(old)
                if hello.attach:
                    saves.recover(old, just_joined=not was_open)
                return
            is_in_the_way = old.address == url or url.is_batch
            if (
                is_in_the_way and not hello.attach
            ):  # It may hold the slot or the name that is asked for.
                self._validate(old, hello.terms)
                self._leave(old, discard=False)
        new = self._open(Target(url, hello, project))
        if hello.attach:
            saves.recover(new, just_joined=True)

    def _validate(self, session: NotebookSession, terms: admin.Resources) -> None:
        connect.send_admin_request(session.client.launcher, admin.Validate(terms), self.frontend)

    def _change_terms(self, session: NotebookSession, asked: Hello) -> None:
        """Apply `--duration` and `--priority` to the session that is open."""
        if asked.duration and session.address.is_batch:
            if asked.duration != session.hello.duration:
                session.hello = replace(session.hello, duration=asked.duration)
                self.tell("A running job's time limit stays. The next job asks for the new one.")
        elif asked.duration:
            session.client.connection.send(packets.Extend(asked.duration))
        if asked.priority and asked.priority != session.hello.priority and self.target:
            self._validate(session, admin.Resources(priority=asked.priority))
            session.client.connection.send(packets.SetPriority(asked.priority))
            session.hello = replace(session.hello, priority=asked.priority)
            hello = replace(self.target.hello, priority=asked.priority)
            self.target = self.target._replace(hello=hello)
            self.tell(f"The session's priority is {asked.priority}, for whenever it next queues.")

    def _restart(self, args: Namespace) -> None:
        session = self.connected()
        discard = args.discard or not self._variables.has_variables
        lost = self._rescue(session, discard, "%kcoral_restart")
        with session.waiting():
            session.packages.before_restart()
            session.client.kill_worker()
            session.ensure_worker()
        self.tell("The worker was restarted.", lost)

    def _disconnect(self, args: Namespace) -> None:
        self.check()
        if self.saved and args.discard:
            self._give_up_saved(self.saved)
            self._variables.accept_losses()
        elif session := self.current():
            self._leave(session, args.discard, is_asked=True)
        else:
            self._state.fire("closed")
            self.tell("Not connected.")


def _with_files(lost: str, session: NotebookSession) -> str:
    """Add, to the words on what was lost, the files that stay on the server."""
    if session.files and (files := session.files.unfetched()):
        how = "again" if session.files.link.is_own else f"with `--attach {session.id}`"
        lost += f" Left on the server: {formatting.listed(files)}. To fetch them, connect {how}."
    return lost.strip()


def _is_called(session: NotebookSession, id_or_name: str) -> bool:
    return id_or_name.casefold() in (session.id, session.client.welcome.name.casefold())


def _describes(hello: Hello, session: NotebookSession, adds_variables: bool) -> bool:
    """Whether `%kcoral_connect` describes the session that is open, as on a second "Run All"."""
    name = session.client.welcome.name
    if hello.attach:
        return _is_called(session, hello.attach)
    asked, held = (
        replace(each.terms, priority=None, duration=None) for each in (hello, session.hello)
    )
    has_changes = bool(hello.duration or hello.priority or adds_variables)
    only_changes_terms = has_changes and (asked, hello.name) == (admin.Resources(), "")
    return only_changes_terms or (asked, hello.name) == (held, name)
