"""Give a worker the time zone and the text encoding of the notebook's machine.

Neither is in an environment variable as a rule, and a process takes both from its system as it
starts. So the notebook describes them in variables of ours, which go with each cell, and the worker
adopts them when they change.
"""

import builtins
import codecs
import contextlib
import functools
import io
import locale
import os
import platform
import re
import sys
import time
from pathlib import Path
from typing import Any

HOST = "KCORAL_NOTEBOOK_HOST"
ZONE = "KCORAL_NOTEBOOK_ZONE"
"""The zone's name, a space, and its POSIX rule, for a machine that lacks the zone's file."""
ENCODING = "KCORAL_NOTEBOOK_ENCODING"
_ZONE_FILES = Path(os.environ.get("TZDIR", "/usr/share/zoneinfo"))
_OPEN = io.open


def describe() -> dict[str, str]:
    """The variables that describe this machine to a worker."""
    zone = _describe_zone(zone_in_effect())
    return {HOST: _host(), ZONE: zone, ENCODING: locale.getpreferredencoding(False)}


def is_worker() -> bool:
    return HOST in os.environ


def is_another_host() -> bool:
    """Whether this is a worker on another machine than the notebook's."""
    return is_worker() and os.environ[HOST] != _host()


@functools.cache
def _host() -> str:
    """A name for this machine's loopback, of which a container has its own."""
    namespace = os.path.realpath("/proc/self/ns/net") if sys.platform == "linux" else ""
    return platform.node() + os.path.basename(namespace)


def zone_in_effect() -> tuple[object, ...]:
    """A value that changes when `time.tzset` changes the zone."""
    return time.tzname, time.timezone, time.altzone


@functools.lru_cache(maxsize=1)
def _describe_zone(_: object) -> str:
    name = os.environ.get("TZ", os.path.realpath("/etc/localtime"))
    # Windows has no such files. POSIX counts hours westwards.
    offset = time.strftime("%z")
    rule = f"<{offset}>{'-' if offset[0] == '+' else '+'}{offset[1:3]}:{offset[3:5]}"
    if re.match(r"([A-Za-z]+|<.+>)[-+]?\d", name):  # A rule already, such as `JST-9`.
        rule = name
    with contextlib.suppress(OSError, IndexError, UnicodeError):
        rule = (_ZONE_FILES / name.lstrip(":")).read_bytes().split(b"\n")[-2].decode() or rule
    return f"{name} {rule}"


def adopt_zone() -> None:
    """Take the zone from `TZ` if a cell has set that, and otherwise from the notebook."""
    name, _, rule = os.environ.get(ZONE, "").rpartition(" ")
    if rule and os.environ.get("TZ", name) == name:
        name = name.rpartition("zoneinfo/")[2]
        is_known = not os.path.isabs(name) and (_ZONE_FILES / name).is_file()
        os.putenv("TZ", name if is_known else rule)  # `os.environ` stays as the notebook's.
    if hasattr(time, "tzset"):
        time.tzset()


def adopt_encoding() -> None:
    """Have text files default to the notebook's encoding, if this process has another.

    Setting a locale would not do: a host seldom has one for that encoding, and Python's UTF-8 mode
    ignores it. What programs print is still decoded by this machine's own locale.
    """
    wanted = os.environ[ENCODING]
    if codecs.lookup(wanted) == codecs.lookup(locale.getpreferredencoding(False)):
        return
    builtins.open = io.open = _open
    vars(io)["text_encoding"] = lambda encoding, *_: encoding or wanted
    locale.getpreferredencoding = lambda do_setlocale=True: wanted
    # A cell's `open` is IPython's wrapper of this.
    if shell_module := sys.modules.get("IPython.core.interactiveshell"):
        vars(shell_module)["io_open"] = _open


@functools.wraps(_OPEN)
def _open(
    file: Any, mode: str = "r", buffering: int = -1, encoding: Any = None, *args: Any, **more: Any
) -> Any:
    if encoding in (None, "locale") and "b" not in mode:
        encoding = locale.getpreferredencoding()
    return _OPEN(file, mode, buffering, encoding, *args, **more)
