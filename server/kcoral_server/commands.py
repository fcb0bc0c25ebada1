"""`kcoral-jupyter server` and `kcoral-jupyter token`."""

import ipaddress
import socket

from kcoral_jupyter import __version__, home, wording
from kcoral_jupyter.errors import UsageError
from kcoral_server import logs
from kcoral_server.server import Server
from kcoral_server.settings import Settings
from kcoral_server.tokens import Keyring


def serve(host: str, port: int, settings: Settings) -> None:
    address = _resolve(host)
    literal = f"[{address}]" if address.version == 6 else str(address)
    logs.start(settings.log_dir or home.folder("logs"), console=True)
    server = Server(f"tcp://{literal}:{port or '*'}", settings)
    port = int(server.gate.endpoint.rpartition(":")[2])
    slots = server.slots
    lines = [f"kcoral-jupyter {__version__} is listening on {literal}:{port}"]
    lines += [f"  {gpu} ({wording.counted(slots.per_gpu, 'slot')})" for gpu in slots.gpus]
    if server.remark:
        lines.append(f"  {server.remark}, so cells will run on the CPU.")
    if not slots.gpus:
        lines.append(f"  CPU ({wording.counted(slots.on_cpu, 'slot')})")
    if server.machine.warning:
        lines.append(f"  Warning: workers run without a sandbox, as {server.machine.warning}.")
    else:
        lines.append(f"  Sandbox: {'bubblewrap' if settings.sandbox else 'none'}")
    name = socket.gethostname() if address.is_unspecified else literal
    lines += [
        "",
        "In a notebook:",
        "  %load_ext kcoral_jupyter",
        f"  %kcoral_connect tcp://{name}:{port}",
    ]
    lines += ["", "Anyone but you on this machine needs a token: kcoral-jupyter token create NAME"]
    print("\n".join(lines), flush=True)
    server.run()


def token(action: str, name: str) -> None:
    keyring = Keyring()
    if action == "create":
        print(keyring.create(name).reveal())
    elif action == "revoke":
        keyring.revoke(name)
        print(f"Revoked the token of {name}.")
    else:
        rows = [("NAME", "CREATED"), *((each.name, each.created) for each in keyring.holders())]
        width = max(len(name) for name, _ in rows)
        print("\n".join(f"{name:{width}}  {created}" for name, created in rows))


def _resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    try:
        found = socket.getaddrinfo(host.strip().strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UsageError(f"--host {host!r} is not an address or a known host name.") from None
    return ipaddress.ip_address(min(found)[4][0])
