"""The error by which uploaded code chooses the kind of its failure."""


class ExecutionError(Exception):
    """Fails the running instruction with a `kind`, such as "correctness"."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return str(self.message)
