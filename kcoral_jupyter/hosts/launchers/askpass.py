"""Bring ssh's questions, such as a password or a new host key, to the notebook's prompt.

ssh runs our command as its `SSH_ASKPASS`, which passes the question on over loopback. An answer is
only ever in memory.
"""

import contextlib
import json
import os
import secrets
import socket
from collections.abc import Callable
from importlib import metadata

VARIABLE = "KCORAL_ASKPASS"


class Askpass:
    """The notebook's end. `answer` is given a question, and whether it only needs to be shown."""

    def __init__(self, answer: Callable[[str, bool], str]) -> None:
        self._answer = answer
        self._key = secrets.token_hex(16)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)

    def variables(self) -> dict[str, str]:
        """What ssh needs in its environment. Before OpenSSH 8.4, that includes a display."""
        return {
            "SSH_ASKPASS": _our_command(),
            "SSH_ASKPASS_REQUIRE": "force",
            "DISPLAY": os.environ.get("DISPLAY") or ":0",
            VARIABLE: f"{self._listener.getsockname()[1]} {self._key}",
        }

    def poll(self) -> bool:
        """Answer a question, if one is waiting. Returns whether there was one."""
        try:
            connection, _ = self._listener.accept()
        except BlockingIOError:
            return False
        connection.settimeout(5)
        with connection, connection.makefile("rw", encoding="utf-8") as stream:
            try:
                key, question, is_notice = json.loads(stream.readline(1 << 16))
                if not secrets.compare_digest(key, self._key):
                    return False
            except (OSError, ValueError, TypeError):
                return False
            answer = self._answer(question, is_notice)
            with contextlib.suppress(OSError):  # The host may have tired of waiting.
                connection.sendall(answer.encode())
        return True

    def close(self) -> None:
        self._listener.close()


def ask_notebook(question: str) -> int:
    """ssh's end: print the notebook's answer. Returns an exit status."""
    port, key = os.environ[VARIABLE].split()
    is_notice = os.environ.get("SSH_ASKPASS_PROMPT") == "none"
    with socket.create_connection(("127.0.0.1", int(port))) as connection:
        connection.sendall(json.dumps([key, question, is_notice]).encode() + b"\n")
        os.write(1, connection.makefile("rb").read() + b"\n")
    return 0


def _our_command() -> str:
    name = "kcoral-jupyter"
    scripts = (file for file in metadata.files(name) or () if file.stem == name)
    return next((str(file.locate()) for file in scripts), name)
