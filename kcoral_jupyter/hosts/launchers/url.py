"""Parse the URLs that name a server."""

import os
import re
from urllib.parse import parse_qsl, unquote, urlsplit

from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.hosts.launchers import ssh_line
from kcoral_jupyter.hosts.launchers.address import Address as Address
from kcoral_jupyter.hosts.launchers.schemes import LAUNCHERS
from kcoral_jupyter.link.tokens import HTTP_PREFIX

_HOST = re.compile(r"\w[\w.-]*|[0-9a-f:.]+(%\w+)?")
_USER = re.compile(r"\w[\w.@\\-]*")


def default() -> Address:
    return parse(os.environ.get("KCORAL_URL", "").strip() or "local")


def parse(url: str) -> Address:
    """The address for what a user has typed. No error repeats a password or a token."""
    schemes = {name: launcher.scheme for name, launcher in LAUNCHERS.items()}
    text = url.strip().strip("'\"").strip()
    if text.lower() in schemes and schemes[text.lower()].is_embedded:
        return Address(text.lower(), schemes=schemes)
    _refuse_tokens(text)
    ssh_line.refuse(text)
    *others, last = (each.form for each in schemes.values())
    forms = f"Use {', '.join(others)} or {last}."

    def malformed(why: str) -> UsageError:
        return UsageError(f"{text!r} is not a server's URL: {why}. {forms}")

    try:
        parts = urlsplit(text if "://" in text else f"tcp://{text}")
        port = parts.port
    except ValueError:
        raise malformed("its host or port is malformed") from None
    if parts.password is not None:
        raise UsageError(f"A server's URL cannot hold a password. {forms}")
    name = "tcp" if parts.scheme == "http" else parts.scheme  # As stock KCoral's users write it.
    scheme = schemes.get(name)
    if not scheme or scheme.is_embedded:
        raise malformed(f"{name}:// is not supported")
    host = parts.hostname or ""
    if not _HOST.fullmatch(host) and (scheme.needs_host or parts.netloc):
        raise malformed("its host is missing or malformed")
    if port == 0:
        raise malformed("its port is 0")
    user = unquote(parts.username or "")
    query = parse_qsl(parts.query)
    has_unknown = any(key not in scheme.options for key, _ in query)
    if parts.path.strip("/") or parts.fragment or has_unknown or (user and not scheme.logs_in):
        raise malformed("it has more than a host and a port")
    if user and not _USER.fullmatch(user):
        raise malformed("its user name is malformed")
    if scheme.logs_in:  # An alias in ssh's config keeps its letter case, which `hostname` drops.
        at = parts.netloc.lower().rindex(host)
        host = parts.netloc[at : at + len(host)]
    address = Address(name, host, port or scheme.default_port, user, schemes=schemes)
    return address.with_options(query)


def _refuse_tokens(text: str) -> None:
    if HTTP_PREFIX in text.lower():
        raise UsageError(
            "This URL, or KCORAL_URL, has a key for stock KCoral's clients. Here, use the server's "
            "tcp://host:port and a token. Revoke the key if a notebook with it was shared."
        )
    if "kcoral1_" in text.lower():
        raise UsageError(
            "A token does not belong in a URL or a notebook. Set KCORAL_TOKEN, or connect without "
            "it and be asked. Revoke this one if the notebook was shared."
        )
