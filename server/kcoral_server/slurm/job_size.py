"""The CPUs and memory to ask for with a job's GPUs.

Left alone, Slurm gives a job one CPU and the memory of one, which at some sites is too little to
import torch. So we ask for a fixed amount for each GPU, cut down to a GPU's share of the smallest
node and to the partition's limits. What the user has asked for, or the site has set for each GPU,
is left alone. Rules that cannot be read, such as a `job_submit` script's, are found by a dry run.
"""

import argparse
import contextlib
import os
import re

from kcoral_jupyter.errors import KCoralError
from kcoral_server.slurm import commands

_CPUS_PER_GPU = 8
_MIB_PER_GPU = 32 << 10
_USABLE_MEMORY = 0.9
"""The share of a node's memory that a job may ask for. Sites keep some for the system."""
# The options of sbatch that bear on a job's size, and their short forms.
_OPTIONS = {
    "partition": ["-p"], "clusters": ["-M"], "gres": [], "gpus": ["-G"], "gpus-per-node": [],
    "gpus-per-task": [], "cpus-per-task": ["-c"], "cpus-per-gpu": [], "mincpus": [],
    "ntasks": ["-n"], "ntasks-per-node": [], "exclusive": [], "mem": [], "mem-per-cpu": [],
    "mem-per-gpu": [],
}  # fmt: skip


def given(options: list[str]) -> dict[str, str]:
    """The `_OPTIONS` that sbatch would get, in any spelling or from its variables."""
    parser = argparse.ArgumentParser(add_help=False)
    for name, short in _OPTIONS.items():
        variable = f"SBATCH_{'mem-per-node' if name == 'mem' else name}".upper().replace("-", "_")
        default = os.environ.get(variable)
        parser.add_argument(f"--{name}", *short, dest=name, nargs="?", const="yes", default=default)
    found = {"clusters": os.environ.get("SLURM_CLUSTERS", "")}
    with contextlib.suppress(SystemExit):  # An ambiguous option, which sbatch will refuse.
        found |= {name: at for name, at in vars(parser.parse_known_args(options)[0]).items() if at}
    return found


def with_size(options: list[str]) -> list[str]:
    """Add CPUs and memory to a job's options, as far as the cluster accepts them."""
    asked = given(options)
    try:
        settings = commands.query(asked["clusters"], "scontrol", "show", "config")
        partitions = commands.query(asked["clusters"], "scontrol", "-a", "-o", "show", "partition")
        nodes = commands.query(asked["clusters"], "sinfo", "-haN", "-o", "%R|%c|%m|%G")
    except KCoralError:
        return options
    size = size_options(asked, settings, partitions, nodes)
    if size:
        for accepted in (size, size[:-1], size[1:], []):  # Both, the CPUs, the memory, neither.
            if commands.would_accept([*accepted, *options]):
                return [*accepted, *options]
    return [*size, *options]  # The size is not what is wrong, or the nodes are down for now.


def size_options(asked: dict[str, str], settings: str, partitions: str, nodes: str) -> list[str]:
    """The options to add to those that are `asked`. The texts are Slurm's own listings."""
    rows = re.findall(r"^PartitionName=(\S+)(.*)", partitions, re.MULTILINE)
    names = asked.get("partition", "").split(",")
    if names == [""]:
        names = [name for name, row in rows if "Default=YES" in row]
    own = " ".join(row for name, row in rows if name in names)

    def setting(name: str) -> int:
        """The partitions' least value, or else the cluster's. It is 0 if there is none."""
        found = re.findall(rf"\b{name}=(\d+)", own) or re.findall(rf"\b{name} *= *(\d+)", settings)
        return min(map(int, found), default=0)

    request = [asked.get(name, "") for name in ("gpus", "gpus-per-node", "gpus-per-task")]
    kind, gpus = _gpus(f"gpu:{max(request)}" if any(request) else asked.get("gres", ""))
    shares = []
    for row in re.findall(r"^(.+)\|(\d+)\+?\|(\d+)\+?\|(.*)", nodes, re.MULTILINE):
        partition, node_cpus, node_memory, gres = row
        node_gpus = _gpus(gres)[1]
        if partition in names and node_gpus >= gpus and kind in gres:
            share = max(gpus, 1) / max(node_gpus, 1)
            shares.append((int(node_cpus) * share, int(node_memory) * share))
    if not shares or "exclusive" in asked:
        return []
    most_memory = min(memory for _, memory in shares)

    options = []
    per_gpu = _number(asked.get("cpus-per-gpu", "")) or setting("DefCpuPerGPU")
    cpus = _number(asked.get("cpus-per-task", "")) or per_gpu * gpus
    tasks = (_number(asked.get(name, "")) for name in ("mincpus", "ntasks", "ntasks-per-node"))
    if (most := max(tasks)) > 1:
        cpus = max(cpus, 1) * most
    if not cpus:
        limits = [_CPUS_PER_GPU * max(gpus, 1), setting("MaxCPUsPerNode"), min(shares)[0]]
        if per_cpu := _mebibytes(asked.get("mem-per-cpu", "")) or setting("DefMemPerCPU"):
            limits += [most_memory / per_cpu, setting("MaxMemPerNode") / per_cpu]
        cpus = max(int(min(filter(None, limits))), 1)
        options.append(f"--cpus-per-task={cpus}")

    is_chosen = any(name.startswith("mem") for name in asked) or (gpus and setting("DefMemPerGPU"))
    default = setting("DefMemPerCPU") * cpus or setting("DefMemPerNode")
    if "DefMemPerNode=" in own:  # It replaces the cluster's default of either kind.
        default = setting("DefMemPerNode") or default
    is_tracked = default or re.search(r"SelectTypeParameters *= *\S*MEMORY", f"{own} {settings}")
    limits = [_MIB_PER_GPU * max(gpus, 1), most_memory * _USABLE_MEMORY]
    limits += [setting("MaxMemPerNode"), setting("MaxMemPerCPU") * cpus]
    memory = int(min(filter(None, limits)))
    if is_tracked and not is_chosen and memory > default:
        options.append(f"--mem={memory}M")
    return options


def _gpus(gres: str) -> tuple[str, int]:
    """The last type, and the total count, in a list such as "gpu:a100:2(S:0-1),tmp:5"."""
    found = re.findall(r"\bgpu\b(?::(?!\d+(?:$|[,(]))([^:,(]+))?(?::(\d+))?", gres)
    return found[-1][0] if found else "", sum(int(count or 1) for _, count in found)


def _mebibytes(text: str) -> float:
    """A size as sbatch reads it, such as "500" or "4G". It is 0 for any other text."""
    found = re.match(r"(\d+)([KMGT]?)", text.upper())
    return int(found[1]) * 1024.0 ** ("KMGT".index(found[2] or "M") - 1) if found else 0


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0
