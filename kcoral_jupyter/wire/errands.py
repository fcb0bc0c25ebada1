"""What a client can ask of a server without opening a session, and what it is told."""

from typing import TypeAlias

from msgspec import Struct

from kcoral_jupyter.wire.environment import Environment


class _Errand(Struct, tag=True, frozen=True, omit_defaults=True):
    pass


class Describe(_Errand, frozen=True):
    pass


Errand: TypeAlias = Describe


class Device(Struct, frozen=True):
    """A GPU, or with no `index` the CPU. What the driver does not report is None."""

    host: str
    index: int | None
    name: str
    slots: int
    slots_taken: int
    uuid: str | None = None
    arch: str | None = None
    memory_total: int | None = None
    memory_used: int | None = None
    utilisation: int | None = None
    driver: str | None = None


class Report(Struct, frozen=True):
    instance: str
    started: float
    environment: Environment
    devices: list[Device]
    active: int
    queued: int
