"""The HTTP process, which `kcoral-jupyter server --http-port` starts."""

import logging
import os
import socket
import sys
import threading
import time

import msgspec
import uvicorn

from kcoral_server.http.app import create_app
from kcoral_server.http.process import ChildArgs

_LAST_ANSWERS = 5
_KEEP_ALIVE = 75  # Longer than a client keeps a connection, since stock's never tries again.


def _serve(args: ChildArgs) -> None:
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    config = uvicorn.Config(
        create_app(args),
        http="h11",
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,  # A key may have been put in a path.
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE,
        ssl_certfile=args.settings.http_cert,
        ssl_keyfile=args.settings.http_key,
    )
    server = uvicorn.Server(config)

    def stop_with_parent() -> None:
        while os.read(0, 1):
            pass
        server.should_exit = True
        time.sleep(_LAST_ANSWERS)
        os._exit(0)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([socket.socket(fileno=args.listener)])


_serve(msgspec.json.decode(sys.argv[1], type=ChildArgs, dec_hook=lambda path, text: path(text)))
