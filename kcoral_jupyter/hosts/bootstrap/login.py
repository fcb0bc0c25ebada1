"""The environment variables that the user has in a terminal, and a command run by ssh lacks.

We run the user's shell, and have it run a Python that writes its variables to a file. But start-up
files are written for a person at a terminal, and may never come to our command:

- One that execs another shell drops the command. So that is on standard input too, where the new
  shell finds it. We learn which shell that is, and give its own start-up files their turn.
- One that starts tmux checks first that it is not inside tmux, so we claim to be. For one that
  does not check, the `tmux` on the PATH is our command.
- One that asks a question reads a `#`. There is no terminal, so that nothing is ever typed into a
  tmux session of the user's.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from kcoral_jupyter.hosts.bootstrap.messages import tell

_TIMEOUT = 30
_MULTIPLEXERS = ("tmux", "screen", "byobu", "zellij")
_IN_A_MULTIPLEXER = {"TMUX": os.devnull, "STY": "0.kcoral", "ZELLIJ": "0", "TERM": "screen"}
_ANSWERS = "#\n" * 20
_DUMP = (
    "import json, os, sys; shell = os.path.realpath('/proc/%d/exe' % os.getppid()); "
    "json.dump([dict(os.environ), shell], open(sys.argv[1], 'w'))"
)
# A shell that reads its input to the end would save a history, and run `.logout`.
_KILL_SHELL = "; os.kill(os.getppid(), 9)"


def login_environment(set_up: "list[str]") -> "dict[str, str]":
    """The variables after the user's profile, their `.bashrc` or the like, and `set_up` have run.

    A login shell reads only the first, and most of the second is skipped unless it is interactive.
    """
    with tempfile.TemporaryDirectory() as folder:
        variables = {**os.environ, **_IN_A_MULTIPLEXER}
        variables, shell = _after_shell(variables.get("SHELL") or "sh", "-l", [], variables, folder)
        tried: list[str] = []
        while os.path.realpath(shell) not in tried:
            tried.append(os.path.realpath(shell))
            variables, shell = _after_shell(shell, "-i", set_up, variables, folder)
    folders = variables.get("PATH", "").split(":")
    folders += [each for each in os.get_exec_path() if each not in folders]
    variables["PATH"] = ":".join(each for each in folders if each not in ("", folder))
    return {name: value for name, value in variables.items() if name not in _IN_A_MULTIPLEXER}


def _after_shell(
    shell: str, flag: str, set_up: "list[str]", variables: "dict[str, str]", folder: str
) -> "tuple[dict[str, str], str]":
    """What `shell` makes of `variables`, and the shell that the user would then be typing in."""
    from_input, from_command, script = (Path(folder, name) for name in ("input", "command", "run"))
    from_input.write_text("")
    from_command.write_text("")
    script.write_bytes("\n".join(set_up).encode())  # Every user can see a command line.
    is_csh = shell.endswith("csh")
    source = f"{'source' if is_csh else '.'} {shlex.quote(str(script))}"
    dump = _python_command(_DUMP, from_command)
    for name in _MULTIPLEXERS:
        Path(folder, name).write_bytes(os.fsencode(f"#!/bin/sh\n{dump}\n"))
        Path(folder, name).chmod(0o700)
    # With -c, csh refuses -l and is not interactive.
    command = [shell, flag] if is_csh else [shell, f"{flag}c", f"{source}\n{dump}"]
    typed = [_ANSWERS, source, _python_command(_DUMP + _KILL_SHELL, from_input), "exit"]
    with contextlib.suppress(OSError):
        process = subprocess.Popen(
            command,
            env={**variables, "PATH": f"{folder}:{variables.get('PATH', os.defpath)}"},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            process.communicate(os.fsencode("\n".join(typed)), _TIMEOUT)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(ValueError):
        found, reader = json.loads(from_input.read_text())
        return found, reader
    with contextlib.suppress(ValueError):
        return json.loads(from_command.read_text())[0], shell
    note = f"`{shell} {flag}` did not finish starting on the host, so its variables are unset."
    tell("note", note)
    return variables, shell


def _python_command(code: str, file: Path) -> str:
    return " ".join(map(shlex.quote, [sys.executable, "-Ic", code, str(file)]))
