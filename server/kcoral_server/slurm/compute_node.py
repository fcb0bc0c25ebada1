"""The Slurm job: a server for one session, which saves that before the job's time runs out."""

import os
import time
from pathlib import Path

from kcoral_jupyter.hosts import private_installs
from kcoral_server import logs, tasks
from kcoral_server.server import Server
from kcoral_server.settings import Settings
from kcoral_server.slurm import commands
from kcoral_server.slurm.job_folder import JobFolder, JobServer

_WAIT_FOR_NOTEBOOK = 600
_TRIES = 10


def time_to_save(limit: float) -> float:
    """How long before a job's end its session is saved: a tenth, from 20 s to 10 minutes."""
    return min(max(limit / 10, 20), 600)


def _seconds_left() -> float | None:
    """This job's time left. If Slurm does not answer, only its SIGTERM will say when to save."""
    for _ in range(_TRIES):
        if (found := commands.state_of(os.environ["SLURM_JOB_ID"])).state != commands.UNKNOWN:
            break
        time.sleep(2)
    return found.seconds_left


@tasks.entry_point
async def serve(path: str, idle_timeout: str) -> None:
    """Serve until the session has ended, which ends the job."""
    folder = JobFolder(Path(path))
    left = _seconds_left()
    began = time.time()
    settings = Settings(
        idle_timeout=float(idle_timeout),
        is_private=True,
        is_batch_job=True,
        ends_at=None if left is None else began + left - time_to_save(left),
    )

    recorded = JobServer(os.environ["SLURMD_NODENAME"], 0)

    def should_stop(server: Server) -> bool:
        nonlocal recorded
        for request, session in list(server.sessions.items()):
            if not recorded.session:
                recorded = recorded._replace(session=request.id)
                folder.record_server(recorded)
            if not server.admission.is_open:  # Slurm kills the job soon after its SIGTERM.
                session.stop_and_save("Slurm has ended the job.", "expired")
        is_over = bool(recorded.session) or time.time() - began > _WAIT_FOR_NOTEBOOK
        return is_over and not server.sessions

    os.environ[private_installs.VARIABLE] = str(folder.installs)
    logs.start(folder.path, console=False)
    server = Server("tcp://0.0.0.0:*", settings, should_stop=should_stop)
    recorded = recorded._replace(port=int(server.listener.endpoint.rpartition(":")[2]))
    folder.record_server(recorded)
    await server.run()
