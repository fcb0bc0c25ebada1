"""`submit`, `logs`, `wait` and `fetch`: the commands for jobs that outlive the terminal."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kcoral_jupyter import formatting
from kcoral_jupyter.cli import queries, run
from kcoral_jupyter.errors import ConnectError, UsageError
from kcoral_jupyter.jobs import detached, tools
from kcoral_jupyter.jobs.job import say
from kcoral_jupyter.jobs.job_folder import StoredJob
from kcoral_jupyter.link.rpc import RunTool
from kcoral_jupyter.syntax import options


def add_commands(commands: Any) -> None:
    def add(name: str, run: Any, summary: str) -> Any:
        parser = queries.add_command(commands, name, run, summary)
        if name != "submit":
            parser.add_argument("id", type=options.label, metavar="ID")
        return parser.add_argument

    submit = add("submit", _submit, "start the jobs of a KRATOS manifest, and print their ids")
    submit("file", type=Path, metavar="FILE")
    sent = "a file or folder to upload"
    submit("--send", type=Path, action="append", default=[], metavar="PATH", help=sent)
    logs = add("logs", _logs, "print a detached job's output so far")
    logs("-f", "--follow", action="store_true", help="go on until the job has ended")
    add("wait", _wait, "print a job's output until it ends, and exit with its tool's code")
    fetch = add("fetch", _fetch, "get the files of a job that has ended")
    fetch("--out", type=Path, required=True, metavar="DIR", help="a new folder for them")


def _submit(args: argparse.Namespace) -> None:
    from kcoral_jupyter.jobs import manifests

    experiments = manifests.read(args.file)
    tools.pack_inputs(args.send)  # Refuse a missing file before any job has started.
    if unused := list(dict.fromkeys(path for each in experiments for path in each.unused)):
        listed = formatting.listed(map(ascii, unused), 40).replace("'", "")
        say(f"Not used: {listed}. The job runs in the worker's own environment.")
    for hint in dict.fromkeys(hint for each in experiments for hint in each.hints):
        say(hint)
    with queries.reaching_server(args) as launcher:
        for number, each in enumerate(experiments, 1):
            try:
                detached.check(launcher, each.resources)
            except ConnectError as error:
                raise UsageError(
                    f"Document {number} was refused, so none was submitted: {error}"
                ) from None
        for each in experiments:
            words = list(map(os.fsencode, ["--", *each.words] if each.is_profiled else each.words))
            for replica in range(each.replicas):
                env = {"KCORAL_REPLICA": b"%d" % replica, "KCORAL_REPLICAS": b"%d" % each.replicas}
                inputs = tools.pack_inputs(args.send)
                tool = RunTool("ncu" if each.is_profiled else "shell", words, env, len(inputs), [])
                name = f"{each.name}-{replica}" if each.name and each.replicas > 1 else each.name
                job = StoredJob(tool, None)
                print(detached.submit(launcher, job, inputs, each.resources, name), flush=True)


@contextlib.contextmanager
def _reading(args: argparse.Namespace) -> Iterator[detached.JobReader]:
    """Around the use of a job. Afterwards, what has gone wrong with it is said."""
    with queries.reaching_server(args) as launcher, contextlib.suppress(BrokenPipeError):
        job = detached.JobReader(launcher, args.id)
        yield job
        for problem in job.outcome.problems:
            say(problem)
        if job.has_ended and job.outcome.exit_code is None and not job.outcome.problems:
            say("The server was killed before the job had ended.")


def _logs(args: argparse.Namespace) -> None:
    with _reading(args) as job:
        if job.info.place:
            say(f"The job is {queries.status_of(job.info)}.")
        job.show_log(tools.write_output, args.follow)


def _wait(args: argparse.Namespace) -> int:
    with _reading(args) as job:
        job.show_log(tools.write_output, follow=True)
    code = job.outcome.exit_code
    return 1 if code is None else code or int(bool(job.outcome.problems))


def _fetch(args: argparse.Namespace) -> None:
    with _reading(args) as job:
        if not job.has_ended:
            raise UsageError(
                f"The job has not ended. Run `kcoral-jupyter wait {job.info.id}` first."
            )
        run.make_out(args.out)
        say(f"Saved to {args.out}." if job.fetch(args.out) else "The job has left no file.")
