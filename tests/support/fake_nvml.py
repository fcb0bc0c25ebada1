"""Stands in for `pynvml` in a server that is given this file under that name.

`NVIDIA_FAKE_CARDS` lists the cards, and is `ok,ok` by default. The sandbox passes that name on.

    ok        a working card
    denied    NVML gives no handle for it
    lost      it has a handle and a UUID, and has fallen off the bus
    garbled   its name is not UTF-8
    mig:s-x   MIG is on. Each position has a slice (s), none (-), or one that cannot be read (x)
    used:70   a working card with 70 GiB in use

`NVIDIA_FAKE_DRIVER` is the driver's version, and `NVIDIA_FAKE_CAPABILITY` that of whole cards.
"""

import os
from types import SimpleNamespace
from typing import NamedTuple

NVML_DEVICE_MIG_ENABLE = 1


class NVMLError(Exception):
    pass


class NVMLError_GpuIsLost(NVMLError):
    pass


class NVMLError_NotFound(NVMLError):
    pass


class _Handle(NamedTuple):
    card: int
    position: int | None = None

    @property
    def kind(self):
        return _cards()[self.card] if self.position is None else "slice"


def _cards():
    return os.environ.get("NVIDIA_FAKE_CARDS", "ok,ok").replace(",", " ").split()


def _positions(card):
    return _cards()[card].partition(":")[2]


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return len(_cards())


def nvmlDeviceGetHandleByIndex(index):
    if index >= len(_cards()):
        raise NVMLError("Invalid Argument")
    if _cards()[index] == "denied":
        raise NVMLError("Insufficient Permissions")
    return _Handle(index)


def nvmlDeviceGetHandleByUUID(uuid):
    for card in range(len(_cards())):
        for position in (None, *range(len(_positions(card)))):
            handle = _Handle(card, position)
            if uuid in (nvmlDeviceGetUUID(handle), f"MIG-GPU-{card}abc/{position}/0"):
                return handle
    raise NVMLError_NotFound("Not Found")


def nvmlDeviceGetUUID(handle):
    if handle.kind == "slice":
        return f"MIG-{handle.card}{handle.position}def"
    return f"GPU-{handle.card}abc"


def nvmlDeviceGetName(handle):
    if handle.kind == "lost":
        raise NVMLError_GpuIsLost("GPU is lost")
    if handle.kind == "garbled":
        return b"\xf8\x95\xa0".decode()
    return "Simulated <b>80GB</b>" + " MIG 1g.10gb" * (handle.kind == "slice")


def nvmlDeviceGetMemoryInfo(handle):
    if handle.kind == "slice":
        return SimpleNamespace(total=10 << 30, used=(handle.position + 1) << 20)
    if handle.kind.startswith("mig"):
        raise NVMLError("Insufficient Permissions")
    used = int(handle.kind[5:]) if handle.kind.startswith("used:") else handle.card + 1
    return SimpleNamespace(total=80 << 30, used=used << 30)


def nvmlDeviceGetUtilizationRates(handle):
    if handle.kind == "slice":
        raise NVMLError("Not Supported")
    return SimpleNamespace(gpu=37)


def nvmlDeviceGetCudaComputeCapability(handle):
    if handle.kind == "slice":
        raise NVMLError("Invalid Argument")
    whole = divmod(int(os.environ.get("NVIDIA_FAKE_CAPABILITY", "90")), 10)
    return (8, 0) if handle.kind.startswith("mig") else whole


def nvmlDeviceGetMigMode(handle):
    if not handle.kind.startswith("mig"):
        raise NVMLError("Not Supported")
    return [NVML_DEVICE_MIG_ENABLE, NVML_DEVICE_MIG_ENABLE]


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle, position):
    state = _positions(handle.card).ljust(7, "-")[position]
    if state == "-":
        raise NVMLError_NotFound("Not Found")
    if state == "x":
        raise NVMLError("Unknown Error")
    return _Handle(handle.card, position)


def nvmlSystemGetDriverVersion():
    return os.environ.get("NVIDIA_FAKE_DRIVER", "580.1")
