"""Open a connection to a server's address, trying each token in turn."""

import uuid

import msgspec

from kcoral_jupyter.client.connection import Connection, HandshakeFailed, Sorter, Watcher
from kcoral_jupyter.client.frontend import Asker
from kcoral_jupyter.errors import TokenError
from kcoral_jupyter.hosts.launchers.base import Launcher
from kcoral_jupyter.link.admin import AdminRequest, ServerInfo
from kcoral_jupyter.link.packets import Body, Chunk, Frames, Hello, Welcome
from kcoral_jupyter.version import __version__


def open_connection(
    launcher: Launcher, hello: Hello, asker: Asker, sort: Sorter, watch: Watcher = lambda _: None
) -> tuple[Connection, Welcome]:
    hello = msgspec.structs.replace(hello, client=uuid.uuid4().hex, version=__version__)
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


def send_admin_request(
    launcher: Launcher, request: AdminRequest, asker: Asker, data: bytearray | None = None
) -> ServerInfo:
    """Ask a server something, without opening a session. `data` gains any bytes that it sends."""

    def collect(body: Body, frames: Frames) -> None:
        if data is not None and isinstance(body, Chunk):
            data.extend(frames[0])

    hello = Hello(admin_request=request)
    connection, welcome = open_connection(launcher, hello, asker, collect)
    connection.close(0)
    assert welcome.report
    return welcome.report
