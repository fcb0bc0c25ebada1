"""The private servers that a notebook starts for itself. People use `kcoral-jupyter server`."""

import sys
from collections.abc import Callable

from kcoral_jupyter.errors import KCoralError
from kcoral_server import single_user
from kcoral_server.slurm import compute_node, login_node

# A notebook of another release starts these too, and must get far enough to hear of the mismatch.
_VERBS: dict[str, Callable[..., None]] = {
    "embedded": single_user.embedded,
    "for_ssh": single_user.for_ssh,
    "detached": single_user.detached,
    "for_slurm": login_node.serve,
    "slurm_job": compute_node.serve,
}

try:
    _VERBS[sys.argv[1]](*sys.argv[2:])
except KCoralError as error:
    sys.exit(str(error))
