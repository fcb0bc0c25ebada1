"""Submit a notebook's job or find it again, wait for it, and relay bytes to its server.

The relay cannot read what it passes on: CURVE runs from the notebook to the compute node.
"""

import os
import re
import select
import shlex
import signal
import socket
import sys
import time

import msgspec

from kcoral_jupyter import atomic
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.hosts import private_installs
from kcoral_jupyter.hosts.batch import BatchRequest
from kcoral_jupyter.hosts.bootstrap.messages import ask, tell
from kcoral_jupyter.link.admin import Resources
from kcoral_server import session_store
from kcoral_server.gateway.admission import explain_end
from kcoral_server.runner.process import MORE_MEMORY
from kcoral_server.session_store import SessionDir
from kcoral_server.single_user import relay
from kcoral_server.slurm import commands, job_folder, job_size
from kcoral_server.slurm.job_folder import JobFolder, JobServer
from kcoral_server.tokens import OPERATOR, Keyring

_IDLE_TIMEOUT = 1800
_LONGEST_POLL = 10
_LONGEST_KILL_WAIT = 300
_OF_A_SHELL_WITH_NO_TERMINAL = re.compile("terminal process group|no job control|^exit$")
# What Slurm writes to the log, which lasts when the controller has forgotten the job.
_MEMORY_KILL = re.compile("oom.kill|exceeded.* memory limit", re.IGNORECASE)


class _Left(Exception):
    """The notebook has said that it wants no more of this job."""


def serve() -> None:
    """Relay between our standard streams and the job's server, until either has gone."""
    signal.signal(signal.SIGHUP, lambda *_: sys.exit())
    Keyring()  # The token is made here if need be, so that the job finds the same one.
    try:
        folder = _find_or_submit(msgspec.convert(ask("send-request"), BatchRequest))
        tell("job", folder.job())
        try:
            if server := _await_server(folder):
                private_installs.serve_in_background(folder.installs)
                _relay(folder, server)
        except _Left:
            if not (found := folder.server()) or not found.session:
                commands.cancel(folder.job())
    except (KCoralError, msgspec.ValidationError) as error:
        tell("error", str(error))


def _find_or_submit(request: BatchRequest) -> JobFolder:
    folders = job_folder.newest_first()
    for folder in folders:
        if folder.path.name == request.key and folder.job():
            return folder
        if request.job and folder.job() == request.job:
            return folder
    resources = request.resources
    if request.attach:
        session = _session_named(request.attach)
        for folder in folders:
            if (server := folder.server()) and server.session == session.id:
                if session.server_pid and commands.state_of(folder.job()).is_alive:
                    return folder
                _session_after(folder.job(), session.id)
                request = request.following(folder.request() or request)
                break
        resources = session.resources.overridden_by(resources)
    return _submit(request, resources)


def _session_named(id_or_name: str) -> SessionDir:
    """Nobody should wait in the queue to learn that they have mistyped a name."""
    found = [each for each in session_store.every() if each.matches(OPERATOR, id_or_name)]
    if not found:
        raise KCoralError(
            f"You have no session {id_or_name!r} there. {session_store.other_home_hint()} "
            "Connect without --attach to open one."
        )
    return max(found, key=lambda each: (bool(each.server_pid), each.ended))


def _submit(request: BatchRequest, resources: Resources) -> JobFolder:
    clusters = job_size.given(shlex.split(request.options))["clusters"]
    gpu_types = commands.gpu_types(clusters) if resources.shape else []
    options = job_size.with_size(commands.sbatch_options(resources, request.options, gpu_types))
    folder = job_folder.named(request.key)
    idle_timeout = str(request.idle_timeout or _IDLE_TIMEOUT)
    server = [sys.executable, "-m", "kcoral_server", "slurm_job", str(folder.path), idle_timeout]
    script = f"exec {shlex.join(server)}"
    if request.set_up:  # `conda activate` and the like are functions of an interactive shell.
        fail = "{ echo 'A --setup line failed.'; exit 1; }"
        with atomic.replacing(folder.set_up, mode=0o600) as file:
            for line in request.set_up:
                file.write(f"eval {shlex.quote(line)} || {fail}\n".encode())
        script = f". {shlex.quote(str(folder.set_up))} && {script}"
        script = 'exec "${SHELL:-sh}" -ic ' + shlex.quote(script)
    output = f"--output={str(folder.log).replace('%', '%%')}"
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])  # Or the job could go unrecorded.
    job = commands.submit([output, f"--chdir={folder.path}", *options], f"#!/bin/sh\n{script}\n")
    folder.record_job(job, request)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    return folder


def _await_server(folder: JobFolder) -> JobServer | None:
    """Wait in the queue. Returns None, having told the notebook, if the job's session is over."""
    job = folder.job()
    pause = 0.25
    while (found := commands.state_of(job)).is_alive:
        if found.state == "RUNNING":
            tell("progress", f"Job {job} is starting.")
            pause = 2
        else:
            reason = f" ({found.reason})" if found.reason != "None" else ""
            start = f" It may start at {found.start}." if found.start[:1].isdigit() else ""
            tell(
                "progress", f"Job {job} waits in the queue{reason}.{start} Interrupt to cancel it."
            )
            pause = min(pause * 1.5, _LONGEST_POLL)
        until = time.monotonic() + pause
        while time.monotonic() < until:
            if found.state == "RUNNING" and (server := folder.server()):
                return server
            if select.select([0], [], [], 0.1)[0]:
                _hear_notebook()
    said = folder.log.read_text(errors="replace").splitlines()[-10:] if folder.log.exists() else []
    said = [line for line in said if not _OF_A_SHELL_WITH_NO_TERMINAL.search(line)]
    is_out_of_memory = found.state == "OUT_OF_MEMORY" or any(map(_MEMORY_KILL.search, said))
    if is_out_of_memory:
        said.append(f"Job {job} ran out of memory. {MORE_MEMORY}.")
    if (server := folder.server()) and server.session:
        ended = explain_end(_session_after(job, server.session))
        if is_out_of_memory:
            ended = msgspec.structs.replace(ended, reason=said[-1])
        tell("ended", msgspec.to_builtins(ended))
        return None
    hint = f"It left no output in {folder.path}, which the compute nodes must be able to see."
    raise KCoralError(
        "\n    ".join([f"Job {job} ended unused ({found.state or 'gone'}).", *(said or [hint])])
    )


def _session_after(job: str, session_id: str) -> SessionDir | None:
    """What is left of the session of a job that is over. That may first have to finish its save."""
    give_up_at = time.monotonic() + _LONGEST_KILL_WAIT
    while session := next(iter(session_store.every(session_id)), None):
        is_saving = session.server_pid and commands.state_of(job).state == "COMPLETING"
        if not is_saving or time.monotonic() > give_up_at:
            session.forget_presence()
            break
        tell("progress", f"Job {job} is saving the session.")
        time.sleep(1)
    return session


def _hear_notebook() -> None:
    """Read what the notebook has sent: "leave", or the end of its input."""
    try:
        said = os.read(0, 4096)
    except OSError:
        said = b""
    if b"leave" in said:
        raise _Left
    if not said:
        sys.exit()


def _relay(folder: JobFolder, server: JobServer) -> None:
    address = commands.address_of(server.node, folder.job())

    def connect() -> socket.socket:
        try:
            connection = socket.create_connection((address, server.port), 2)
        except OSError as error:
            print(
                f"The login node cannot reach {server.node} on port {server.port}: "
                f"{error}. A firewall may be in the way.",
                file=sys.stderr,
            )
            time.sleep(0.5)  # The notebook tries again at once, and squeue is not free.
            if not commands.state_of(folder.job()).is_alive:
                sys.exit()
            return socket.socket()
        connection.settimeout(None)
        return connection

    if any("leave" in line for line in relay(connect)):
        raise _Left
