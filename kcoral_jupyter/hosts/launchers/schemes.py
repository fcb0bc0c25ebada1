"""The table of URL schemes.

To add a scheme, write a subclass of `Launcher` in a module of its own, and give it a row here. The
subclass's `scheme` says what its URLs may hold. A scheme that runs a command on another machine, as
`ssh` does, can subclass `Ssh` and replace `_command`.
"""

from kcoral_jupyter.client.frontend import Console
from kcoral_jupyter.hosts.launchers import local, slurm, ssh, tcp
from kcoral_jupyter.hosts.launchers.address import Address
from kcoral_jupyter.hosts.launchers.base import Launcher
from kcoral_jupyter.link.packets import Hello

LAUNCHERS: dict[str, type[Launcher]] = {
    "local": local.Local,
    "tcp": tcp.Tcp,
    "ssh": ssh.Ssh,
    "slurm": slurm.Slurm,
}


def launcher_for(address: Address, console: Console, hello: Hello | None = None) -> Launcher:
    """Start whatever is needed to reach a server. The caller closes the launcher.

    `hello` asks for a notebook's session. It is None for a program or a question to the server.
    """
    return LAUNCHERS[address.scheme].start(address, console, hello)
