"""The command line that starts a process in the sandbox.

Workers keep their real process ids, which `nvidia-smi` and profilers show. It is the user
namespace that closes other processes' `/proc/PID/root` and `environ` to them.
"""

import glob
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kcoral_server.runner.sandbox import mounts, user_env

_FLAGS = "--unshare-user --unshare-ipc --cap-drop ALL --proc /proc --dev /dev --tmpfs /dev/shm"
_DEVICES = ("/dev/nvidia*", "/dev/dxg", "/dev/infiniband")
"""The first also matches the folder `/dev/nvidia-caps`, which has the nodes of MIG slices."""
_MIG_ACCESS = "/proc/driver/nvidia/capabilities/gpu*/mig/**/access"


class SandboxUnavailable(Exception):
    """bubblewrap is missing, or does not work on this machine."""


class Sandbox:
    """A bubblewrap command line that has been tried, and works.

    `shown` are the paths that the operator adds, `hidden` the server's own folders, and `passed`
    the environment variables that the operator adds.
    """

    def __init__(
        self, shown: Sequence[Path], hidden: Sequence[Path], passed: Sequence[str]
    ) -> None:
        program = shutil.which("bwrap")
        if not program:
            raise SandboxUnavailable("bubblewrap is not installed")
        _make_device_nodes()
        self._environment = mounts.environment(passed)
        self._command = [program, *_FLAGS.split(), "--tmpfs", "/tmp"]
        self._command += _binds("--dev-bind-try", (d for each in _DEVICES for d in glob.glob(each)))
        visible = mounts.visible(shown)
        self._command += _binds("--ro-bind-try", visible)
        for path in mounts.masked(visible, hidden):
            mask = ["--tmpfs"] if os.path.isdir(path) else ["--ro-bind", os.devnull]
            self._command += [*mask, path]
        self._taken = {*map(Path, ["/proc", "/dev", *visible]), *hidden} - {Path("/tmp")}
        self._check()

    def has_room_for(self, place: str) -> bool:
        """Whether a folder can be at this path, which a client chose, and cover nothing else."""
        path = Path(place)
        is_plain = place.startswith("/") and place == os.path.normpath(place) and place[1:2] != "/"
        is_taken = any(path.is_relative_to(p) or p.is_relative_to(path) for p in self._taken)
        return is_plain and not is_taken and place != "/tmp"

    def wrap(
        self, user: Path, writable: Mapping[Path, str], links: Mapping[str, Path] = {}
    ) -> tuple[list[str], str, dict[str, str]]:
        """What goes before a command, the Python to run in it, and its environment.

        `writable` has folders, and where the command finds each. The root is not writable, as what
        was written there would vanish. So any symbolic `links` in it are made here.
        """
        home, python = user_env.prepare(user)
        inherited = os.environ.get("PATH", os.defpath)
        search = os.pathsep.join([str(python / "bin"), os.path.dirname(sys.executable), inherited])
        own = _binds("--bind", map(str, [home, python]))
        own += [word for path, place in writable.items() for word in ("--bind", str(path), place)]
        own += [word for link, to in links.items() for word in ("--symlink", str(to), link)]
        env = self._environment | {"HOME": str(home), "PATH": search, "VIRTUAL_ENV": str(python)}
        prefix = [*self._command, *own, "--remount-ro", "/", "--"]
        return prefix, str(python / "bin" / "python"), env

    def _check(self) -> None:
        """Import the server in the sandbox, to see that a worker could start."""
        with tempfile.TemporaryDirectory() as scratch:
            prefix, python, env = self.wrap(Path(scratch), {})
            trial = [*prefix, python, "-c", "import kcoral_server, zmq"]
            try:
                ran = subprocess.run(trial, env=env, cwd="/", capture_output=True, timeout=60)
            except (OSError, subprocess.TimeoutExpired) as error:
                raise SandboxUnavailable(
                    f"bubblewrap did not run ({type(error).__name__})"
                ) from None
        if ran.returncode:
            stderr = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise SandboxUnavailable(f"bubblewrap failed ({stderr or f'status {ran.returncode}'})")


def _binds(flag: str, paths: Iterable[str]) -> list[str]:
    return [word for path in paths for word in (flag, path, path)]


def _make_device_nodes() -> None:
    """Create NVIDIA's device nodes ahead of any worker.

    CUDA makes these at their first use, with a setuid program that a sandbox cannot run.
    """
    program = shutil.which("nvidia-modprobe")
    if not program:
        return
    if not os.path.exists("/dev/nvidia-uvm"):
        subprocess.run([program, "-u", "-c=0"], capture_output=True)
    for capability in glob.glob(_MIG_ACCESS, recursive=True):
        subprocess.run([program, "-f", capability], capture_output=True)
