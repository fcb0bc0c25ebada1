"""Slurm's own commands, as the user would run them."""

import argparse
import math
import os
import re
import shlex
import subprocess
from typing import NamedTuple

from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.link.admin import Resources

UNKNOWN = "UNKNOWN"
"""A job's state while Slurm's controller does not answer, as a busy one often does not."""
_WAITING = ("PENDING", "CONFIGURING", "SUSPENDED", UNKNOWN)
# What a user exports to filter their own listings, which would hide our job or its node.
_FILTERS = ("SQUEUE_", "SCANCEL_", "SINFO_", "SCONTROL_", "SLURM_CLUSTERS")


class _Failed(KCoralError):
    """A command has run, and reported an error."""


class JobState(NamedTuple):
    """A job as `squeue` lists it. `reason` says why it waits, and `start` when it may begin."""

    state: str = ""
    reason: str = ""
    start: str = ""
    time_left: str = ""

    @property
    def is_alive(self) -> bool:
        return self.state in ("RUNNING", *_WAITING)

    @property
    def seconds_left(self) -> float | None:
        """From `[days-][hours:]minutes:seconds`. None if there is no limit."""
        found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", self.time_left)
        if not found:
            return None
        units = 86400, 3600, 60, 1
        return sum(int(n or 0) * s for n, s in zip(found.groups(), units, strict=True))


def sbatch_options(resources: Resources, extra: str, gpu_types: list[str]) -> list[str]:
    """What to ask `sbatch` for. The user's `extra` options come last, and so prevail."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--gres", nargs="?")  # sbatch takes only the last, so ours joins theirs.
    given, words = parser.parse_known_args(shlex.split(extra))
    gres = given.gres.split(",") if given.gres else []
    options = ["--job-name=kcoral", "--nodes=1", "--ntasks=1", "--no-requeue", "--export=ALL"]
    if resources.duration:
        options.append(f"--time={math.ceil(resources.duration / 60)}")
    is_asked = resources.gpus or resources.shape
    is_settled = resources.gpus == 0 or any(each.startswith(("gpu", "none")) for each in gres)
    if not is_settled and (is_asked or not any(w.startswith(("-G", "--gpus")) for w in words)):
        kind = f"{_gpu_type(resources.shape, gpu_types)}:" if resources.shape else ""
        gres.insert(0, f"gpu:{kind}{resources.gpus or 1}")
    if gres:
        options.append(f"--gres={','.join(gres)}")
    return [*options, *words]


def _gpu_type(shape: str, known: list[str]) -> str:
    """The cluster's name for the type of GPU that `shape` is, or is a part of."""
    exact = [each for each in known if each.casefold() == shape.casefold()]
    matches = exact or [each for each in known if shape.casefold() in each.casefold()]
    if len(matches) != 1:
        raise KCoralError(
            f"--gpu-shape {shape} must match one of the cluster's types of GPU. "
            f"It has: {', '.join(known) or 'none with a name'}."
        )
    return matches[0]


def gpu_types(clusters: str) -> list[str]:
    listing = query(clusters, "sinfo", "-h", "-o", "%G")
    return sorted(set(re.findall(r"gpu:([^:,(\s]+):\d", listing)))


def would_accept(options: list[str]) -> bool:
    """Whether Slurm would take a job with these options. None is submitted."""
    try:
        _run("sbatch", "--test-only", *options, script="#!/bin/sh\ntrue\n")
    except _Failed:
        return False
    return True


def submit(options: list[str], script: str) -> str:
    """Submit a job, and return its id. That is `ID;CLUSTER` if the options name clusters."""
    said = _run("sbatch", "--parsable", *options, script=script)
    if not (ids := re.findall(r"^\d+(?:;.+)?$", said, re.MULTILINE)):
        raise KCoralError(f"sbatch submitted no job: {said}")
    return str(ids[-1])


def state_of(job: str) -> JobState:
    number, _, cluster = job.partition(";")
    try:
        line = query(cluster, "squeue", "-h", "-t", "all", "-j", number, "-o", "%T|%r|%S|%L")
    except _Failed as error:
        # squeue exits with 1 both for a forgotten job and for a silent controller. Only its text
        # tells them apart. Any other wording means that we go on waiting, which loses nothing.
        if "Invalid job id" in str(error):
            return JobState()
        return JobState(UNKNOWN, str(error))
    return JobState(*line.split("|"))


def address_of(node: str, job: str) -> str:
    """The address of a node in the cluster of `job`."""
    listing = query(job.partition(";")[2], "sinfo", "-h", "-a", "-N", "-n", node, "-o", "%o")
    return listing.partition("\n")[0] or node


def cancel(job: str) -> None:
    number, _, cluster = job.partition(";")
    query(cluster, "scancel", number)


def query(clusters: str, program: str, *arguments: str) -> str:
    """Run a command for each in a list of clusters, or for this one if the list is empty."""
    lines = []
    for cluster in clusters.split(","):
        lines += _run(program, *(["-M", cluster] if cluster else []), *arguments).splitlines()
    return "\n".join(line for line in lines if not line.startswith("CLUSTER: "))


def _run(*command: str, script: str = "") -> str:
    env = dict(os.environ)
    if command[0] != "sbatch":  # The job gets all of the user's variables.
        env = {name: value for name, value in env.items() if not name.startswith(_FILTERS)}
    try:
        done = subprocess.run(command, input=script, capture_output=True, text=True, env=env)
    except FileNotFoundError:
        raise KCoralError(f"There is no `{command[0]}` there. Is it a Slurm login node?") from None
    if done.returncode:
        raise _Failed(done.stderr.strip() or f"`{command[0]}` failed.")
    return done.stdout.strip()
