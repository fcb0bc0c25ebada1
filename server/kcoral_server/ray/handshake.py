"""What a node is asked through Ray, and what it answers. None of it is secret."""

from pathlib import Path

import msgspec
from msgspec import Struct

from kcoral_jupyter.devices import Gpu
from kcoral_server.settings import Settings


class AgentConfig(Struct, frozen=True):
    """What an agent is started with."""

    server_key: bytes
    settings: Settings

    def encode(self) -> bytes:
        return msgspec.json.encode(self, enc_hook=str)

    @classmethod
    def decode(cls, line: bytes) -> "AgentConfig":
        return msgspec.json.decode(line, type=cls, dec_hook=lambda kind, text: Path(text))


class AgentEndpoint(Struct, frozen=True):
    """Where an agent listens, and its public key."""

    endpoint: str
    key: bytes


class NodeInfo(Struct, frozen=True):
    """What a node has. `gpus` is in Ray's order, with None for one that cannot be used."""

    version: str
    gpus: list[Gpu | None]
    sandbox: str
    warnings: list[str] = []
    """Why some of the node's GPUs cannot be used."""
    aliases: dict[str, str] = {}
    """NVML's name for each device that Ray knows by another, such as `MIG-GPU-uuid/1/0`."""
    sandbox_problem: str = ""
    """Why the node has no sandbox though it should, and so runs only the operator's sessions."""
