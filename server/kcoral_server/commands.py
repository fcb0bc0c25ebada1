"""`kcoral-jupyter server`."""

import contextlib
import ipaddress
import resource
import socket

from kcoral_jupyter import home
from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.version import __version__
from kcoral_server import logs, metrics, tasks
from kcoral_server.backends.base import Backend
from kcoral_server.backends.local import LocalBackend
from kcoral_server.http.process import HttpProcess
from kcoral_server.server import Server
from kcoral_server.settings import Settings


@tasks.entry_point
async def serve(host: str, port: int, metrics_port: int | None, settings: Settings) -> None:
    """Start a shared server, print how to connect to it, and run it until it is stopped."""
    address = _resolve(host)
    _allow_many_files()
    literal = f"[{address}]" if address.version == 6 else str(address)
    logs.start(settings.log_dir or home.folder("logs"), console=True)
    http = None
    if settings.http_port is not None:
        http = HttpProcess(str(address), settings.http_port, settings)
    endpoint = f"tcp://{literal}:{port or '*'}"
    backend = await _make_backend(settings)
    server = Server(endpoint, settings, backend, on_activation=metrics.observe_wait)
    port = int(server.listener.endpoint.rpartition(":")[2])
    lines = [f"kcoral-jupyter {__version__} is listening on {literal}:{port}"]
    lines += [f"  {line}" for line in backend.summary()]
    if metrics_port is not None:
        metrics_port = metrics.serve(server, str(address), metrics_port)
        lines.append(f"  Metrics: http://{literal}:{metrics_port}/metrics")
    name = socket.gethostname() if address.is_unspecified else literal
    if http:
        loopback = "[::1]" if address.version == 6 else "127.0.0.1"
        own = loopback if address.is_unspecified else literal
        http.start(f"tcp://{own}:{port}")
        scheme = "https" if settings.http_cert else "http"
        lines.append(f"  For stock KCoral's clients: {scheme}://any:KEY@{name}:{http.port}")
        lines.append("  Make a key with: kcoral-jupyter token create NAME --http")
        if settings.http_plaintext and not address.is_loopback:
            lines.append("  Warning: keys and data travel unencrypted to that port.")
    lines += [
        "",
        "In a notebook:",
        "  %load_ext kcoral_jupyter",
        f"  %kcoral_connect tcp://{name}:{port}",
        "",
        "Anyone but you on this machine needs a token: kcoral-jupyter token create NAME",
    ]
    print("\n".join(lines), flush=True)
    await server.run()
    if http:
        http.close()


async def _make_backend(settings: Settings) -> Backend:
    """The backend that the settings ask for. Ray is imported only if it is needed."""
    if settings.ray is None:
        return LocalBackend(settings)
    try:
        from kcoral_server.ray.backend import RayBackend
    except ModuleNotFoundError as error:
        raise UsageError(f"--ray needs Ray ({error}): pip install 'kcoral-jupyter[ray]'") from None
    backend = RayBackend(settings)
    await backend.start()
    return backend


def _allow_many_files() -> None:
    """Raise the limit on open files.

    A worker takes some 20 descriptors, and the usual limit is 1,024.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def _resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The address that `--host` names, IPv4 if it has both kinds."""
    try:
        found = socket.getaddrinfo(host.strip().strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UsageError(f"--host {host!r} is not an address or a known host name.") from None
    return ipaddress.ip_address(min(found)[4][0])
