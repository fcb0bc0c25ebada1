"""What a notebook asks of the program on a Slurm login node."""

from msgspec import Struct
from msgspec.structs import replace

from kcoral_jupyter.link.admin import Resources


class BatchRequest(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A job to submit, or to find again.

    Its `set_up` may hold secrets, so it goes by standard input, and is stored in a private file.
    """

    key: str
    """A random name for the job's folder."""
    resources: Resources
    attach: str = ""
    """A session to rejoin. If a job still has it, no other is submitted."""
    options: str = ""
    """More arguments for `sbatch`, as in a shell."""
    set_up: list[str] = []
    idle_timeout: float | None = None
    job: str = ""
    """Slurm's id for the job, once the notebook has been told it."""

    def following(self, earlier: "BatchRequest") -> "BatchRequest":
        """This request, with the options of the session's `earlier` job wherever it has none."""
        names = "options", "set_up", "idle_timeout"
        return replace(self, **{n: getattr(self, n) or getattr(earlier, n) for n in names})
