"""Sort environment variables into secrets, those that describe a machine, and the rest."""

import functools
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from kcoral_jupyter import notebook_machine

_MACHINE = re.compile(
    r"""
    _|HOME|USER(NAME|PROFILE)?|LOGNAME|SHELL|SHLVL|(OLD)?PWD|HOST(NAME)?|TE?MP(DIR)?|LANG|DISPLAY
    |TERM|COLUMNS|LINES|(GIT_)?PAGER|(CLI|FORCE_)COLOR\w*|VIRTUAL_ENV|MPL(BACKEND|CONFIGDIR)
    |(MAN|PYTHON|LIBRARY_|C|CUDA_|PKG_CONFIG_)?PATH|PYTHONHOME|CC|CXX|JAX_PLATFORM\w*
    |(LD|DYLD|LC|XDG|SSH|SSL|CONDA|JPY|JUPYTER|PYDEVD|KCORAL|KMP|QT|SLURM|RAY|TPU|VSCODE)_\w+
    |(HTTPS?|FTP|ALL|NO)_PROXY|\w+_(HOME|CA_BUNDLE|VISIBLE_DEVICES|DEVICE_ORDER|CACHE_(DIR|PATH))
    """,
    re.VERBOSE | re.IGNORECASE,
)
_OF_PROCESS = re.compile(
    r"""
    WANDB_SERVICE|_+(WANDB|MLFLOW|KMP)_\w+|(TORCHELASTIC|PYSPARK_GATEWAY|PMIX|OMPI_COMM)_\w+
    |\w+_(P?PID|FD|SOCK|PROC_MASTER_ID)
    """,
    re.VERBOSE,
)
_ALWAYS_SENT = re.compile(r"(WANDB|MLFLOW)_\w+(?<!_DIR)(?<!_PATH)")
_SETS_FOR_CELLS = ("IPython", "dotenv")
_SECRET_NAME = re.compile(
    r"""
    SECRET|PASSW|PASSPHRASE|CREDENTIAL|AUTHORIZATION|WEBHOOK|CONNECTION_?STRING|_PWD$
    |(TOKEN|(API|ACCESS|PRIVATE)KEY|_KEYS?|(API|AUTH|ACCESS)_TOKENS)(_|\d|$)
    |(^|_)(PASS|PW|AUTH|PAT|DSN|JWT|COOKIE|KEY)(_|$)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"""
    ://[^/\s]*:[^/\s]+@|PRIVATE\ KEY-----|Bearer\ \S
    |(?i:(password|pwd|secret|token|(api_?|account|[?&])key|[?&-]sig(nature)?)("\s*:|=))
    |\b(hf_|sk-|gh[pous]_|github_pat_|glpat-|xox\w-|AKIA|AIza|eyJ|kcoral1_)(?=\S*[\dA-Z])[\w.-]{16,}
    """,
    re.VERBOSE,
)
_NO_SECRET = re.compile(r"|0|1|true|false|yes|no|on|off|<\S*>|\[\w+\]", re.IGNORECASE)
"""Switches, and the special tokens of a language model."""
_ORDINARY = re.compile(r".{,7}|[a-z_]{,19}|[A-Z_]{,19}")
_STRING_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\n])*"|'(?:\\.|[^'\n])*')|#.*""")
_NAMED = re.compile(r"""["'](\w+)["']|\$\{?(\w+)|(?:%env|printenv)[ \t]+(\w+)""")


assigned: set[str] = set()
"""The variables that the user's code has set, even if to the value that they had."""
_set_by_cells: set[str] = set()
"""All that has ever been in `assigned`, which the worker empties as it reports."""
_set_by_libraries: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    """Whether a variable looks like a secret, by its name or its value."""
    is_named_so = _SECRET_NAME.search(name) and not _NO_SECRET.fullmatch(value)
    return bool(is_named_so or _SECRET_VALUE.search(value))


def describes_machine(name: str, value: str) -> bool:
    """Whether a variable is right only where it was set, as `PATH` and a cache's folder are."""
    is_cache = name.upper().endswith("_CACHE") and os.path.isabs(value)
    is_in_python = value.startswith(os.path.join(sys.prefix, "lib"))
    return is_cache or is_in_python or is_of_process(name) or bool(_MACHINE.fullmatch(name))


def is_of_process(name: str) -> bool:
    """Whether a library has set a variable for this process, as wandb does its helper's socket."""
    is_private = name.startswith("_") and name in _set_by_libraries
    return name not in _set_by_cells and bool(is_private or _OF_PROCESS.fullmatch(name))


def is_always_sent(name: str) -> bool:
    """Whether a variable says where a tracker logs. Without it, a cell would log elsewhere."""
    return bool(_ALWAYS_SENT.fullmatch(name))


@functools.cache
def watch_assignments() -> None:
    """Note from now on who sets each variable, which its value cannot tell."""
    put = os.putenv

    @functools.wraps(put)
    def putenv(name: Any, value: Any) -> None:
        put(name, value)
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            frame = frame.f_back
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        is_library = package in sys.stdlib_module_names or "-packages" in frame.f_code.co_filename
        if not package.startswith("kcoral_"):
            is_users = package in _SETS_FOR_CELLS or not is_library
            for names in (assigned, _set_by_cells) if is_users else [_set_by_libraries]:
                names.add(os.fsdecode(name))

    os.putenv = putenv


def note_earlier_cell(source: str) -> None:
    """Count as assigned what a cell may have set before `watch_assignments`."""
    if "env" in source:
        assigned.update(shared().keys() & re.findall(r"\w+", source))


def shared(variables: Mapping[str, str] | None = None) -> dict[str, str]:
    """The variables that follow the cells unasked, by default of this process."""
    return dict(_sort_own(_fingerprint())[0] if variables is None else _sort(variables)[0])


def secrets() -> dict[str, str]:
    """This process's variables that look like secrets."""
    return dict(_sort_own(_fingerprint())[1])


def recognisable_secrets() -> dict[str, str]:
    """The secrets whose values are distinctive enough to search for in source and in pickles."""
    return {name: value for name, value in secrets().items() if _is_distinctive(value)}


def _is_distinctive(value: str) -> bool:
    return not (_ORDINARY.fullmatch(value) or os.path.exists(value))


def _sort(variables: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    secret = {name: value for name, value in variables.items() if is_secret(name, value)}
    known = list(filter(_is_distinctive, secret.values()))
    secret |= {name: value for name, value in variables.items() if any(s in value for s in known)}
    others = (each for each in variables.items() if each[0] not in secret)
    return dict(each for each in others if not describes_machine(*each)), secret


@functools.lru_cache(maxsize=1)
def _sort_own(fingerprint: object) -> tuple[dict[str, str], dict[str, str]]:
    return _sort(os.environ)


def _fingerprint() -> object:
    """The variables undecoded, which is many times faster, since every cell asks."""
    return tuple(os.environ._data.items())  # type: ignore[attr-defined]


@functools.cache
def at_start() -> dict[str, str]:
    """The variables that this process was started with."""
    import psutil

    return dict(psutil.Process().environ())


def named_in(source: str) -> set[str]:
    """The words that a cell may use as variables' names: `"NAME"`, `$NAME` and `%env NAME`."""
    return set(map("".join, _NAMED.findall(_STRING_OR_COMMENT.sub(r"\1", source))))


def update(changes: Mapping[str, str | None]) -> None:
    """Set variables, or with None remove them. A time zone or an encoding applies at once."""
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if notebook_machine.ZONE in changes:
        notebook_machine.adopt_zone()
    if notebook_machine.ENCODING in changes:
        notebook_machine.adopt_encoding()
