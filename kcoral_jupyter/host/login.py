"""The environment variables that the user has in a terminal, and a command run by ssh lacks."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile

_TIMEOUT = 30
_DUMP = "import json, os, sys; json.dump(dict(os.environ), open(sys.argv[1], 'w'))"


def login_environment(set_up: "list[str]") -> "dict[str, str]":
    """The variables after the user's profile, their `.bashrc` or the like, and `set_up` have run.

    A login shell reads only the first, and most of the second is skipped unless it is interactive.
    """
    variables = _after_shell("-lc", [], dict(os.environ))
    # Every user can see a command line, and only ours can read this file.
    with tempfile.NamedTemporaryFile() as script:
        script.write("\n".join(set_up).encode())
        script.flush()
        lines = [f". {shlex.quote(script.name)}"] if set_up else []
        variables = _after_shell("-ic", lines, variables)
    folders = variables.get("PATH", "").split(":")
    folders += [each for each in os.get_exec_path() if each not in folders]
    return {**variables, "PATH": ":".join(filter(None, folders))}


def _after_shell(flags: str, lines: "list[str]", variables: "dict[str, str]") -> "dict[str, str]":
    """What a shell makes of `variables`. They stay as they are if it fails, or waits for input."""
    with tempfile.NamedTemporaryFile("r") as dump:
        command = " ".join(map(shlex.quote, [sys.executable, "-Ic", _DUMP, dump.name]))
        with contextlib.suppress(OSError, ValueError):
            shell = subprocess.Popen(
                [variables.get("SHELL") or "sh", flags, "\n".join([*lines, command])],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Or an interactive shell would take the terminal.
            )
            try:
                shell.wait(_TIMEOUT)
            except subprocess.TimeoutExpired:
                os.killpg(shell.pid, signal.SIGKILL)
            return dict(json.load(dump))
    return variables
