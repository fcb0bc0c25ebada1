"""`server` and `token`, which are run on the GPU machine."""

import argparse
import re
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from kcoral_jupyter.display import notices
from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.link.admin import TOP_PRIORITY
from kcoral_jupyter.syntax.options import duration, positive_duration, priority, within
from kcoral_server.settings import Settings


def add_commands(commands: Any) -> None:
    """Add `server`, `token`, and the hidden commands that notebooks run, to the subparsers."""
    _add_server(commands)
    _add_token(commands)
    commands.add_parser("serve-over-ssh").set_defaults(run=_serve_over_ssh)
    commands.add_parser("serve-over-slurm").set_defaults(run=_serve_over_slurm)


def _add_server(commands: Any) -> None:
    """Add `server`. A flag that sets a field of `Settings` has that field's default."""
    server = commands.add_parser("server", help="serve this machine's GPUs, or its CPU")
    server.set_defaults(run=_serve, **asdict(Settings()))

    def add(flag: str, parse: Callable[[str], Any], metavar: str, help: str, **more: Any) -> None:
        server.add_argument(flag, type=parse, metavar=metavar, help=help, **more)

    def add_choice(flag: str, choices: list[str], help: str) -> None:
        server.add_argument(flag, type=str.lower, choices=choices, default=choices[0], help=help)

    repeated = {"action": "append", "default": []}
    # fmt: off
    add_choice("--device", ["auto", "gpu", "cpu"], "auto, the default, falls back to the CPU")
    add("--gpus", _indices, "0,1",
        "which GPUs, as nvidia-smi numbers them; 112 is MIG slice 2 of GPU 1 (all)")
    add("--workers-per-gpu", within(1, 1000), "N", "sessions on each GPU (%(default)s)")
    add("--num-workers", within(1, 1000), "N", "sessions with no GPU (%(default)s)")
    add("--ray", str.strip, "ADDRESS",
        "run workers on this Ray cluster: its head's HOST:PORT, or auto")
    add("--scale-to", _node_shape, "TYPE=N",
        "a kind of node that Ray's autoscaler can add: H100=8 has 8 GPUs of that accelerator "
        "type, and cpu has none", **repeated)
    add("--host", str, "HOST", "0.0.0.0 lets other machines connect (%(default)s)",
        default="127.0.0.1")
    add("--port", within(0, 65535), "PORT", "0 takes a free one (%(default)s)", default=8000)
    add("--grace", duration, "TIME",
        "how long an idle session waits for its notebook before it is saved and ended (10m)")
    add("--idle-timeout", duration, "TIME",
        "save and end a session that has run no cell for this long (never)")
    add("--evict-idle", duration, "TIME",
        "when a request waits, save and end a session that has been idle this long (never)")
    add("--quota", _quota, "WORKSPACE=N", "the most GPUs that a workspace's sessions may hold",
        dest="quotas", **repeated)
    add("--max-queued", within(1, 100_000), "N",
        "the most requests that one owner may have in the queue (%(default)s)")
    add("--max-slots", within(1, 100_000), "N", "the most slots that one owner may hold (all)")
    add("--metrics-port", within(0, 65535), "PORT", "serve /metrics and /healthz over HTTP (off)")
    add("--http-port", within(0, 65535), "PORT", "serve stock KCoral's clients over HTTP (off)")
    add("--http-cert", _existing, "FILE", "use TLS on that port, with this PEM certificate")
    add("--http-key", _existing, "FILE", "the certificate's private key, if it is another file")
    server.add_argument("--http-plaintext", action="store_true",
        help="serve that port beyond loopback with no TLS, which shows keys to the network")
    add("--keep-for", duration, "TIME", "how long an ended session is kept (7d)")
    add("--keep-gib", _gibibytes, "N", "disk for ended sessions (50)", dest="keep_bytes")
    add("--cache-dir", _folder, "DIR", "where uploads are kept (cache/ in KCORAL_HOME)")
    add("--cache-gib", _gibibytes, "N", "each user's share of it; 0 is no cache (8)",
        dest="cache_bytes")
    add("--spare-workers", within(0, 1000), "N",
        "how many users have a worker started ahead (%(default)s)", default=4)
    add_choice("--sandbox", ["bubblewrap", "none"],
        "if bubblewrap, the default, does not work, only you are served; with none, a token's "
        "holder can read the server's keys")
    add("--sandbox-path", _existing, "PATH", "let workers read this too, such as a data set",
        dest="sandbox_paths", **repeated)
    add("--sandbox-env", str, "NAME", "let workers have this environment variable too", **repeated)
    add("--log-dir", _folder, "DIR", "where server.jsonl goes (logs/ in KCORAL_HOME)")
    # fmt: on


def _add_token(commands: Any) -> None:
    token = commands.add_parser("token", help="manage who may run code on this machine's server")
    token.set_defaults(run=_token)
    actions = token.add_subparsers(dest="action", required=True)
    add = actions.add_parser("create", help="print a new token, once").add_argument
    add("name")
    whose = "whose sessions it sees, and whose quota it uses (%(default)s)"
    add("--workspace", default="default", metavar="W", help=whose)
    highest = "the highest that it may ask for (%(default)s)"
    add("--max-priority", type=priority, default=TOP_PRIORITY, metavar="P", help=highest)
    add("--expires", type=_life, metavar="TIME", help="how long it works, such as 30d (for ever)")
    add("--http", action="store_true", help="make a key for stock KCoral's clients instead")
    actions.add_parser("list", help="show who has one")
    actions.add_parser("revoke", help="refuse a token, and end its sessions").add_argument("name")


def _life(text: str) -> float:
    if text.strip().isdecimal():  # Seconds, as elsewhere, would hardly be what was meant.
        raise argparse.ArgumentTypeError(f"{text!r} needs a unit, as in 30d")
    return positive_duration(text)


def _serve(args: argparse.Namespace) -> None:
    from kcoral_server import commands

    if args.scale_to and args.ray is None:
        raise UsageError("--scale-to needs --ray: it names what Ray's autoscaler can add.")
    if args.http_key and not args.http_cert:
        raise UsageError("--http-key needs --http-cert: it is that certificate's private key.")
    if args.http_cert and args.http_port is None:
        raise UsageError("--http-cert needs --http-port: the other port has its own encryption.")
    if args.http_plaintext and (args.http_cert or args.http_port is None):
        raise UsageError("--http-plaintext is for an --http-port that has no --http-cert.")
    chosen = {each.name: getattr(args, each.name) for each in fields(Settings)}
    chosen["sandbox"] = args.sandbox != "none"
    commands.serve(args.host, args.port, args.metrics_port, Settings(**chosen))


def _token(args: argparse.Namespace) -> None:
    from kcoral_server.tokens import Keyring, local_time

    keyring = Keyring()
    if args.action == "create":
        print(keyring.create(args.name, args.workspace, args.max_priority, args.expires, args.http))
    elif args.action == "revoke":
        keyring.revoke(args.name)
        print(f"Revoked the token of {args.name}.")
    else:
        rows = [["NAME", "WORKSPACE", "MAX PRIORITY", "KIND", "CREATED", "EXPIRES"]]
        for user in keyring.users():
            kind = "http" if user.is_http else "token"
            until = local_time(user.expires) if user.expires else "never"
            if user.is_expired:
                until += " (expired)"
            rows.append(
                [user.name, user.workspace, str(user.max_priority), kind, user.created, until]
            )
        print(notices.columns(rows, indent=""))


def _serve_over_ssh(args: argparse.Namespace) -> None:
    from kcoral_server import single_user

    single_user.for_ssh()


def _serve_over_slurm(args: argparse.Namespace) -> None:
    from kcoral_server.slurm import login_node

    login_node.serve()


def _gibibytes(text: str) -> int:
    if not re.fullmatch(r"\d{1,7}(\.\d*)?|\.\d+", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of GiB, such as 8 or 0.5")
    return int(float(text) * (1 << 30))


def _folder(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _existing(text: str) -> Path:
    if not (path := _folder(text)).exists():
        raise argparse.ArgumentTypeError(f"there is no {text!r}")
    return path


def _quota(text: str) -> tuple[str, int]:
    workspace, _, count = text.rpartition("=")
    if not workspace.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not a quota, such as vision=2")
    return workspace.strip().lower(), within(0, 100_000)(count)


def _node_shape(text: str) -> tuple[str, int]:
    """An accelerator type, which must be a value that Ray's labels can have, and a count."""
    if text.strip().lower() == "cpu":
        return "", 0
    accelerator, _, count = (part.strip() for part in text.rpartition("="))
    is_label = re.fullmatch(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", accelerator, re.ASCII)
    if not is_label or accelerator.lower() == "cpu":
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither cpu nor Ray's accelerator type and a node's GPUs, such as H100=8"
        )
    return accelerator, within(1, 1000)(count)


def _indices(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of GPU numbers, such as 0,1")
    return sorted(set(map(int, words)))
