"""Open a connection to a server's address, trying each token in turn."""

import uuid

import msgspec

from kcoral_jupyter.client.connection import Connection, HandshakeFailed, Sorter, Watcher
from kcoral_jupyter.client.frontend import Asker, Console
from kcoral_jupyter.client.launchers import local, slurm, ssh, tcp
from kcoral_jupyter.client.launchers.base import Launcher
from kcoral_jupyter.client.launchers.url import Address
from kcoral_jupyter.errors import TokenError, UsageError
from kcoral_jupyter.version import __version__
from kcoral_jupyter.wire.admin import AdminRequest, Describe, ServerInfo
from kcoral_jupyter.wire.features import FEATURES, Peer
from kcoral_jupyter.wire.packets import Body, Chunk, Frames, Hello, Welcome


def launcher_for(address: Address, console: Console, hello: Hello | None = None) -> Launcher:
    """Start whatever is needed to reach a server. The caller closes it.

    `hello` is that of the notebook's session that it is for, if it is for one.
    """
    is_attended = not (hello and hello.only_if_free)
    match address.scheme:
        case "local":
            return local.Local(address)
        case "tcp":
            return tcp.Tcp(address)
        case "ssh":
            return ssh.Ssh(address, console if is_attended else None, hello.attach if hello else "")
        case "slurm" if hello and is_attended:
            return slurm.Slurm(address, console, hello)
    raise UsageError("A slurm:// URL submits a job for a notebook's cells, and serves only those.")


def open_connection(
    launcher: Launcher, hello: Hello, asker: Asker, sort: Sorter, watch: Watcher = lambda _: None
) -> tuple[Connection, Welcome]:
    hello = msgspec.structs.replace(
        hello, client=uuid.uuid4().hex, version=__version__, features=FEATURES
    )
    for token in launcher.tokens(asker):
        connection = Connection(launcher, token, hello, sort, watch)
        try:
            welcome = connection.open()
        except (HandshakeFailed, TokenError):
            if problem := launcher.diagnose():
                raise problem from None
        else:
            launcher.accepted(token)
            return connection, welcome
    raise AssertionError("A launcher must raise when it has no token left.")


def check_server(launcher: Launcher, hello: Hello, asker: Asker) -> None:
    """Refuse what the server lacks, where an older one might act on the rest or not say why."""
    if Peer("server", "", ()).lacking(hello):
        send_admin_request(launcher, Describe(), asker).environment.as_peer("server").check(hello)


def send_admin_request(
    launcher: Launcher, request: AdminRequest, asker: Asker, data: bytearray | None = None
) -> ServerInfo:
    """Ask a server something, without opening a session. `data` gains any bytes that it sends."""

    def collect(body: Body, frames: Frames) -> None:
        if data is not None and isinstance(body, Chunk):
            data.extend(frames[0])

    hello = Hello("", admin_request=request)
    connection, welcome = open_connection(launcher, hello, asker, collect)
    connection.close(0)
    assert welcome.report
    return welcome.report
