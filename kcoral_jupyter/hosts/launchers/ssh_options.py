"""The options by which our `ssh` differs from the user's own `ssh HOST true`."""

import contextlib
import subprocess

_ALWAYS = {
    "ClearAllForwardings": "yes",  # The user's own ports are for their terminal.
    "LogLevel": "INFO",  # Any less hides banners, and the cause of a failure.
    "ServerAliveInterval": "5",
    "ServerAliveCountMax": "3",
    "RemoteCommand": "none",
    "ControlMaster": "no",
}
# An ssh before 8.7 refuses these, so each is given only if ssh lists it.
_IF_KNOWN = {"StdinNull": "no", "SessionType": "default", "ForkAfterAuthentication": "no"}


def for_host(ssh: str, destination: list[str]) -> list[str]:
    """The options that go before `destination`, given what the user has configured for it."""
    config = _config(ssh, destination)
    options = _ALWAYS | {name: to for name, to in _IF_KNOWN.items() if name.lower() in config}
    # ssh's clock would run on while a proxy logs in, and while the user types a code for it.
    has_proxy = "proxyjump" in config or "proxycommand" in config
    if not has_proxy and config.get("connecttimeout", "none") == "none":
        options["ConnectTimeout"] = "15"
    return ["-T", *(f"-o{name}={value}" for name, value in options.items())]


def _config(ssh: str, destination: list[str]) -> dict[str, str]:
    """The settings that ssh would use, or none if it does not say. This makes no connection."""
    said = b""
    with contextlib.suppress(subprocess.SubprocessError):
        said = subprocess.check_output(
            [ssh, "-G", *destination],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=5,
            start_new_session=True,  # A `Match exec` must not ask at Jupyter's terminal.
        )
    lines = (line.partition(" ") for line in said.decode(errors="replace").splitlines())
    return {name: value for name, _, value in lines}
