"""The argument types and options that the command and the magics share."""

import argparse
import functools
import re
import shlex
from collections.abc import Callable
from typing import Any

from kcoral_jupyter import environ
from kcoral_jupyter.formatting import SECONDS
from kcoral_jupyter.link.admin import DEFAULT_PRIORITY, TOP_PRIORITY, Resources

_LONGEST = 1e15
_LEAST_MEMORY = 1e6
_NO_SUCH_MAJOR = 30
INDEX_OPTIONS = ("index_url", "extra_index_url", "find_links")


def within(least: int, most: int, what: str = "a number") -> Callable[[str], int]:
    """An argument type for a whole number from `least` to `most`."""

    def number(text: str) -> int:
        if not text.strip().isdecimal() or len(text) > 20 or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not {what} from {least} to {most}")
        return int(text)

    return number


def duration(text: str) -> float:
    """An argument type for a time, in seconds: `duration("1h30m") == 5400`.

    A last number with no unit is in the next smaller one, as in `1h30`. Alone, it is seconds.
    """
    spelled = re.sub(
        r"(?<=[dhms])(ay|our|r|inute|in|econd|ec)s?", "", text.lower().replace(" ", "")
    )
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", spelled):  # As Slurm writes it.
        spelled = "{}d{}h{}m{}s".format(*clock.groups("0"))
    units = "".join(SECONDS)
    if spelled[-1:].isdecimal():
        before = spelled.rstrip("0123456789.")[-1:]
        spelled += units.partition(before)[2][:1] if before else "s"
    if not re.fullmatch(rf"(\d{{1,9}}(\.\d+)?[{units}])+", spelled):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time, such as 90s, 1h30m or 7d")
    return sum(float(n) * SECONDS[unit] for n, unit in re.findall(r"([\d.]+)(\w)", spelled))


def positive_duration(text: str) -> float:
    """An argument type for a time above 0, which may also be any number of seconds, as `1e3`."""
    try:
        seconds = float(text.lower().removesuffix("s"))
    except ValueError:
        seconds = duration(text)
    if not 0 < seconds <= _LONGEST:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time above 0, such as 90s or 10m")
    return seconds


priority = within(1, TOP_PRIORITY)
port = within(1, 65535, "a port,")


def memory(text: str) -> int:
    """An argument type for bytes, as Kubernetes writes them: `40G` is 40e9, and `4Gi` is 4 * 2**30.

    A card's name counts in the first way, so `80G` fits an "H100 80GB".
    """
    found = re.fullmatch(r"(\d*\.?\d+(?:e\d\d?)?) *(?:([kmgtp])(i?))?b?", text.strip().lower())
    power = "kmgtp".index(found[2]) + 1 if found and found[2] else 0
    size = float(found[1]) * (1024 if found[3] else 1000) ** power if found else 0
    if not _LEAST_MEMORY <= size <= _LONGEST:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size of memory, such as 40G or 512Mi")
    return int(size)


def capability(text: str) -> int:
    """An argument type for a compute capability: both "8.6" and "sm_86" give 86."""
    found = re.fullmatch(r"([1-9]\d?)(?:\.(\d))?|sm_?([1-9]\d{1,2})[af]?", text.strip().lower())
    if not found or int(found[1] or 0) >= _NO_SUCH_MAJOR:
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability, such as 8.0")
    return int(found[3] or found[1] + (found[2] or "0"))


def label(text: str) -> str:
    """An argument type for a short name."""
    if not text.strip() or len(text) > 64 or not text.isprintable():
        raise argparse.ArgumentTypeError("use 1 to 64 printable characters")
    return text.strip()


def add_environment_option(parser: argparse.ArgumentParser) -> None:
    """Add `--env`."""
    parser.add_argument(
        "--env",
        type=_variable_names,
        action="extend",
        default=[],
        metavar="NAME",
        help="send this environment variable with every cell, even if it looks like a secret",
    )


def _variable_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not all(name.isidentifier() and not environ.is_secret("", name) for name in names):
        raise argparse.ArgumentTypeError("give only a variable's name, with no value and no $")
    if "KCORAL_TOKEN" in names:
        raise argparse.ArgumentTypeError("KCORAL_TOKEN is only for connecting")
    return names


def add_request_options(parser: Any) -> None:
    """Add the options by which a session is requested: its resources and its name."""
    add = parser.add_argument
    add("--gpus", type=within(0, 999), metavar="N", help="how many; by default 1, if there is any")
    add("--gpu-shape", type=label, metavar="S", help="part of the GPU's name, as H100")
    add("--gpu-memory", type=memory, metavar="SIZE", help="what it needs on each GPU, as 40G")
    add("--min-capability", type=capability, metavar="X.Y", help="the oldest GPU, as 8.0")
    priorities = f"1 to {TOP_PRIORITY}, higher first ({DEFAULT_PRIORITY})"
    add("--priority", type=priority, metavar="P", help=priorities)
    add(
        "--duration",
        type=positive_duration,
        metavar="TIME",
        help="end after this long, as 90s or 1h30m",
    )
    add("--name", type=label, help="a name by which to rejoin the session")


def resources(args: argparse.Namespace) -> Resources:
    """What the options of `add_request_options` ask for."""
    of_gpu = args.gpu_memory or 0, args.min_capability or 0
    return Resources(args.gpus, args.gpu_shape or "", args.priority, args.duration, *of_gpu)


def _place_of_packages(text: str) -> str:
    if re.search(r"://[^/]*@", text):
        raise argparse.ArgumentTypeError(
            "a password does not belong in a notebook. Put it in ~/.netrc or pip.conf on the host"
        )
    return text.strip()


def _shell_words(text: str) -> str:
    try:
        shlex.split(text)
    except ValueError:
        raise argparse.ArgumentTypeError("a quotation mark is not closed") from None
    return text.strip()


def _time(text: str) -> str:
    positive_duration(text)
    return text


HOST_OPTIONS: dict[str, Callable[[str], str]] = {
    "python": str,
    "home": str,
    **dict.fromkeys(INDEX_OPTIONS, _place_of_packages),
    "slurm": _shell_words,
    "setup": str,
    "idle": _time,
}
"""The argument type of each option that says how to start a server on a host."""


def add_index_options(parser: argparse.ArgumentParser) -> None:
    """Add pip's options for where packages come from."""
    add = functools.partial(
        parser.add_argument, type=_place_of_packages, action="append", default=[], metavar="URL"
    )
    add("--index-url", help="the package index to use in place of PyPI")
    add("--extra-index-url", help="another package index")
    add("--find-links", help="a page, or a folder on the GPU machine, that has wheels")


def index_options(source: object) -> list[tuple[str, str]]:
    """The index options by pip's names, from an `Address` or from parsed arguments."""
    found = []
    for name in INDEX_OPTIONS:
        values = getattr(source, name)
        for value in filter(None, [values] if isinstance(values, str) else values):
            found.append((name.replace("_", "-"), value))
    return found


def add_home_option(parser: argparse.ArgumentParser) -> None:
    about = "where on an ssh host to keep the environment, saves and copies of projects"
    parser.add_argument("--home", action="append", default=[], metavar="PATH", help=about)


def add_host_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of `HOST_OPTIONS`. Each gives a list."""
    add = functools.partial(parser.add_argument, action="append", default=[])
    add("--python", metavar="PATH", help="a Python on the host that has kcoral-jupyter")
    add_home_option(parser)
    add_index_options(parser)
    add("--slurm", metavar='"OPTIONS"', help='more options for sbatch, as "--partition gpu"')
    add("--setup", metavar='"LINE"', help='a line to run first in the job, as "module load cuda"')
    add("--idle", metavar="TIME", help="save and end a Slurm job that is idle for this long (30m)")


def joining_values(words: list[str]) -> list[str]:
    """Join `--slurm` to its value, which argparse would otherwise take for another option."""
    rest = iter(words)
    return [f"{word}={next(rest, '')}" if word == "--slurm" else word for word in rest]
