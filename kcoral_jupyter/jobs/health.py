"""A server's state as `Client.health` and `GET /health` give it."""

import datetime
from typing import Any

from kcoral_jupyter import accelerator
from kcoral_jupyter.link.admin import ServerInfo


def as_health(info: ServerInfo) -> dict[str, Any]:
    """What a server says of itself, in the form of stock KCoral's `/health`."""
    gpus = [each for each in info.devices if each.index is not None]
    started = datetime.datetime.fromtimestamp(info.started, datetime.timezone.utc)
    arch = next((each.arch for each in gpus if each.arch), None)
    return {
        "status": "ok",
        "instance_id": info.instance,
        "started_at": started.isoformat().replace("+00:00", "Z"),
        "gpu_count": len(gpus),
        "load": {
            "request_capacity": sum(each.slots for each in gpus or info.devices),
            "requests_in_progress": info.active,
            "requests_waiting": info.queued,
        },
        "target": {"arch": accelerator.with_arch_suffix(arch)} if arch else {},
        "versions": {"python": info.environment.python, **info.environment.packages},
    }
