"""Stands in for `pynvml` in a server that is given this file under that name: two cards."""

from types import SimpleNamespace


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return 2


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetUUID(handle):
    return f"GPU-{handle}abc"


def nvmlDeviceGetName(handle):
    return "Simulated <b>80GB</b>"


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=80 << 30, used=(handle + 1) << 30)


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=37)


def nvmlDeviceGetCudaComputeCapability(handle):
    return 9, 0


def nvmlSystemGetDriverVersion():
    return "580.1"
