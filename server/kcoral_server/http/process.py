"""The server's side of the HTTP process: bind its port, start it, and keep it running."""

import importlib.util
import ipaddress
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import msgspec

from kcoral_jupyter import home
from kcoral_jupyter.errors import UsageError
from kcoral_server import logs, tasks
from kcoral_server.settings import Settings

_EXTRA = "python_multipart", "starlette", "uvicorn"


class ChildArgs(msgspec.Struct, frozen=True):
    """What the HTTP process is started with. It is on its command line, and has no secret."""

    listener: int
    """The descriptor of the listening socket."""
    endpoint: str
    """Where the server listens for its own clients."""
    cache: Path
    settings: Settings


class HttpProcess:
    """The child that serves HTTP. It ends when its stdin closes, and so with a killed server too.

    The constructor checks the options and binds the port, so that mistakes are reported at once.
    """

    def __init__(self, host: str, port: int, settings: Settings) -> None:
        if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
            raise UsageError(f"--http-port needs {missing[0]}: pip install 'kcoral-jupyter[http]'")
        if settings.http_cert:
            _check_certificate(settings.http_cert, settings.http_key)
        elif not (settings.http_plaintext or ipaddress.ip_address(host).is_loopback):
            raise UsageError(
                f"Other machines can reach --http-port on {host}, and their keys would cross the "
                "network unencrypted. Give --http-cert, or --http-plaintext if something else "
                "protects the way here, such as a proxy with TLS."
            )
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server(
                (host, port), family=family, dualstack_ipv6=host == "::"
            )
        except OSError as error:
            raise UsageError(f"Cannot listen on --http-port {port}: {error.strerror}.") from None
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.port: int = self._listener.getsockname()[1]
        self._settings = settings
        self._child: subprocess.Popen[bytes] | None = None

    def start(self, endpoint: str) -> None:
        """Start the child, and start another within a second whenever it has died."""
        # The sandbox hides --cache-dir only while the cache is on.
        cache = self._settings.cache_dir if self._settings.cache_bytes else None
        folder = home.make_private((cache or home.folder("cache")) / "http")
        listener = self._listener.fileno()
        args = ChildArgs(listener, endpoint, folder, self._settings)
        encoded = msgspec.json.encode(args, enc_hook=str).decode()

        def keep_running() -> None:
            if self._child and self._child.poll() is None:
                return
            if self._child:
                logs.event("the HTTP process ended", status=self._child.returncode)
            self._child = subprocess.Popen(
                [sys.executable, "-m", "kcoral_server.http", encoded],
                stdin=subprocess.PIPE,
                pass_fds=[listener],
                cwd=folder,  # So that no module of the current folder is imported.
                start_new_session=True,  # After Ctrl+C, running programs still get their answers.
            )

        tasks.repeat(1, keep_running)

    def close(self) -> None:
        """Have the child send its last answers, and wait until it has gone."""
        self._listener.close()
        if self._child:
            self._child.communicate()


def _check_certificate(cert: Path, key: Path | None) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise UsageError(
            f"Cannot use --http-cert {cert}: {error}. It must be a PEM file, and its private key, "
            "with no password, must be in that file or in --http-key."
        ) from None
