"""Find kcoral-jupyter on the host, or install it, and become the program that serves a notebook."""

import base64
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from kcoral_jupyter.hosts.bootstrap.login import login_environment
from kcoral_jupyter.hosts.bootstrap.messages import HostError, ask, tell
from kcoral_jupyter.hosts.bootstrap.places import Running, environment_of, running_sessions, settle
from kcoral_jupyter.hosts.bootstrap.private_env import PrivateEnv
from kcoral_jupyter.hosts.bootstrap.room import advice_for, require_room, require_runnable

_PRINT_RELEASE = "import kcoral_jupyter; print(kcoral_jupyter.__version__)"
_ASK_RELEASE = {"kcoral-jupyter": ["--version"], "python3": ["-c", _PRINT_RELEASE]}
"""The programs to look for on the PATH, in order, each with the arguments for its release."""
_FIRST_SET_UP = 500_000_000
"""The bytes of uv, a Python and our dependencies."""


def main(request: "dict[str, Any]") -> None:
    """Carry out a request of `launchers.ssh`, which has these keys.

    scheme         which of `kcoral_server`'s entry points to run
    version        the notebook's release
    python, home, set_up, index_options
                   the URL's options
    attach         a session, whose server is the one to reach if it is running
    environment    the private one that an earlier login has reported, which a reconnect keeps to
    may_wait       whether a user is there to see an installation's progress
    """
    plain_path = os.environ.get("PATH")
    try:
        os.environ.update(login_environment(request["set_up"]))
        if not os.access("/tmp", os.W_OK):
            os.environ.setdefault("TMPDIR", tempfile.gettempdir())
        envs = settle(request["home"])
        command = _find(request, plain_path) or _server_of(_private_python(envs, request), request)
        os.execv(command[0], command)
    except HostError as error:
        tell("error", str(error))
    except OSError as error:
        tell("error", f"{error}. {advice_for(error)}".strip())


def _find(request: "dict[str, Any]", plain_path: "str | None") -> "list[str] | None":
    """The command of an installation that the user has made, and has named or is of our release."""
    if request["python"]:
        python = shutil.which(os.path.expanduser(request["python"]))
        if not (python and _release([python, "-c", _PRINT_RELEASE])):
            tell("not-installed" if python else "no-python")
            raise SystemExit(1)
        return _server_of(python, request)
    for name, asks_release in _ASK_RELEASE.items():
        found = dict.fromkeys(shutil.which(name, path=path) for path in (plain_path, None))
        for program in filter(None, found):
            release = _release([program, *asks_release])
            if release == request["version"] and name == "python3":
                return _server_of(program, request)
            if release == request["version"]:
                return [program, f"serve-over-{request['scheme']}"]
            if release:
                ours = request["version"]
                tell("note", f"{program} is not used: it has kcoral-jupyter {release}, not {ours}.")
    return None


def _release(command: "list[str]") -> str:
    """The last line that a command prints, or "" if it fails."""
    try:
        quiet = subprocess.DEVNULL
        printed = subprocess.check_output(command, cwd="/", stdin=quiet, stderr=quiet)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return printed.decode(errors="replace").strip().rpartition("\n")[2]


def _server_of(python: str, request: "dict[str, Any]") -> "list[str]":
    python = os.path.abspath(python)
    os.chdir("/")  # Or a file in the user's home could be taken for a module.
    return [python, "-m", "kcoral_server", f"for_{request['scheme']}"]


def _private_python(envs: Path, request: "dict[str, Any]") -> str:
    """The Python of our own environment, or of the one that runs the session to attach to.

    A reconnect or an attach leaves the environment as its session has it.
    """
    laptop = ask("send-laptop")
    path = environment_of(envs, laptop["name"], laptop["former_names"])
    running = list(running_sessions(envs))
    named = request["attach"].casefold()
    matching = (each for each in running if named and named in (each.id, each.name.casefold()))
    in_use = [each.environment for each in matching]
    if request["environment"]:
        in_use = [Path(request["environment"])]
    if in_use and path not in in_use:
        path = in_use[0]
    tell("environment", str(path))
    env = PrivateEnv(path, request["index_options"], lambda line: tell("progress", line))
    _refuse_other_release(env, request["version"], running)
    if not (in_use and env.record):
        if not env.record:
            require_room(path, _FIRST_SET_UP, "an environment")
            require_runnable(envs)
        with env.locked():
            _update(env, laptop, request["may_wait"])
    os.environ["PATH"] = f"{path / 'bin'}:{os.environ['PATH']}"
    os.environ.pop("PYTHONHOME", None)
    os.environ.setdefault("IPYTHONDIR", str(path / "ipython"))
    return env.python


def _refuse_other_release(env: PrivateEnv, version: str, running: "list[Running]") -> None:
    """Raise if another release runs sessions there. With its files replaced, it could not save."""
    theirs = [each for each in running if each.environment == env.path]
    installed = env.installed().get("kcoral-jupyter", version)
    if theirs and installed != version:
        names = ", ".join(each.name or each.id for each in theirs)
        raise HostError(
            f"The notebook has kcoral-jupyter {version}, and {installed} still runs sessions on "
            f"the host: {names}. Connect again when they have ended. To save and end them now, run "
            f"`kill {theirs[0].server_pid}` there. `--attach` then restores them."
        )


def _update(env: PrivateEnv, laptop: "dict[str, Any]", may_wait: bool) -> None:
    """Give the environment the notebook's release and versions, making it first if need be."""
    versions = laptop["versions"]

    def wanted() -> "dict[str, object]":
        """What an installation would now be asked for. Some of it may prove impossible."""
        present = env.installed().items()
        differing = {name: versions[name] for name, at in present if versions.get(name, at) != at}
        return {"release": laptop["release"], "differing": differing}

    if env.record == wanted():
        return
    if not may_wait:
        raise HostError("The host has to be set up, which the first cell will do.")
    tell("progress", f"Making an environment in {env.path}")
    if not env.record:
        env.create(laptop["python"])
    common = [name for name in env.installed() if name in versions]
    ours = f"kcoral-jupyter @ {_receive_wheel(env.path, laptop['release']).as_uri()}"
    env.install(env.resolve([ours, "pip", *common], versions, []), {}, [], [])
    env.finish(wanted())
    tell("note", f"kcoral-jupyter was installed on the host, in {env.path}.")


def _receive_wheel(folder: Path, release: str) -> Path:
    """The path is different for each release, which is how uv knows that it has another."""
    name, content = ask("send-wheel")
    wheel = Path(folder, "wheels", release, name)
    shutil.rmtree(folder / "wheels", ignore_errors=True)
    wheel.parent.mkdir(parents=True)
    wheel.write_bytes(base64.b64decode(content))
    return wheel
