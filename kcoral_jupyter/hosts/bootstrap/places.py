"""Where we keep things on the host.

By default, what can be made again is in the user's cache folder, and saves, copies of projects and
logs are in `KCORAL_HOME`. With `--home PATH`, both are `PATH/kcoral-jupyter`. It is not `PATH`
itself, whose `projects` or `logs` may be the user's own, and we prune ours.
"""

import contextlib
import json
import os
import platform
from pathlib import Path
from typing import Iterator, NamedTuple

from kcoral_jupyter.hosts.bootstrap.messages import HostError, tell
from kcoral_jupyter.hosts.bootstrap.room import OTHER_HOME, advice_for

_OURS = "kcoral-jupyter"
_RUNPOD_DISK = Path("/workspace")


def settle(home: str) -> Path:
    """Set `KCORAL_HOME` for the `--home` given, if any. Returns the folder of environments."""
    home = home or _lasting_disk()
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", _OURS)
    if home:
        root = Path.home() / os.path.expanduser(os.path.expandvars(home)) / _OURS
        if "$" in str(root):
            raise HostError(f"--home {home} names a variable that is not set on the host.")
        _make_home(root, home)
        os.environ["KCORAL_HOME"] = os.environ["KCORAL_CACHE"] = str(root)
    return root / platform.machine() / "envs"


def _make_home(root: Path, home: str) -> None:
    """Create our folder in the chosen `home`, or say what is wrong with that."""
    nearest = next(each for each in (root, *root.parents) if os.path.lexists(each))
    advice = "Name a folder that you can write in."
    if not os.path.isdir(nearest):
        problem = f"{nearest} is not a folder"
    elif os.statvfs(nearest).f_flag & os.ST_RDONLY:
        problem = f"{nearest} is on a read-only disk"
    elif not os.access(nearest, os.W_OK | os.X_OK):
        problem = f"you may not write in {nearest}"
    else:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            return
        except OSError as error:
            problem = f"no folder can be made in {nearest} ({error.strerror})"
            advice = advice_for(error) or advice
    raise HostError(f"--home {home} cannot be used: {problem}. {advice}")


def _lasting_disk() -> str:
    """The default for `--home`: on RunPod, the only disk that a stop does not erase."""
    is_runpod = "RUNPOD_POD_ID" in os.environ or os.path.exists("/etc/rp_environment")
    if not (is_runpod and _RUNPOD_DISK.is_dir()) or os.environ.get("KCORAL_HOME"):
        return ""
    usual = _usual_home()
    if usual.exists() and not (_RUNPOD_DISK / _OURS).exists():  # Release 0.2.0 has been here.
        tell("note", f"Your sessions are in {usual}, which a stop of the pod erases. {OTHER_HOME}")
        return ""
    return str(_RUNPOD_DISK)


def environment_of(envs: Path, name: str, former_names: "list[str]") -> Path:
    """A laptop's environment. One that release 0.2.0 made for it is linked to under its new name.

    Environments cannot be moved. Two laptops may have had one former name, and the first keeps it.
    """
    path = envs / name
    taken = [os.readlink(each) for each in envs.glob("*") if each.is_symlink()]
    for former in former_names:
        if (envs / former).is_dir() and former not in taken:
            with contextlib.suppress(OSError):  # It has an environment, or the disk has no links.
                path.symlink_to(former)
    return envs / os.readlink(path) if path.is_symlink() else path


class Running(NamedTuple):
    """A session that a private server on this machine has open."""

    id: str
    name: str
    server_pid: int
    environment: Path


def running_sessions(envs: Path) -> "Iterator[Running]":
    """The open sessions of all the environments in `envs`. See `kcoral_server.session_store`."""
    home = Path(os.environ.get("KCORAL_HOME") or _usual_home()).expanduser()
    for file in home.glob("sessions/*/session.json"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            record = json.loads(file.read_bytes())
            command = Path(f"/proc/{record['server']}/cmdline").read_bytes().split(b"\0")
            environment = Path(os.fsdecode(command[0])).parent.parent
            if environment.parent == envs and b"detached" in command:
                yield Running(file.parent.name, record["name"], record["server"], environment)


def _usual_home() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", _OURS)
