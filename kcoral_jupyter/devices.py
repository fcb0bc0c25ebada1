"""Find GPUs and MIG slices with NVML, which starts no CUDA context."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import pynvml

from kcoral_jupyter import formatting
from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.link.admin import Device
from kcoral_jupyter.link.packets import Gauge

_UUID_PREFIXES = ("GPU-", "MIG-")
_READ_ERRORS = (pynvml.NVMLError, UnicodeDecodeError)


@dataclass(frozen=True)
class Gpu:
    """A whole card, or one MIG slice of a card."""

    index: int
    """A card's number in `nvidia-smi`, or what `_slice_number` gives."""
    uuid: str
    name: str
    memory: int
    arch: str | None = None
    driver: str | None = None
    node: str = ""
    """On a cluster, the machine that has the device."""
    parent: "Gpu | None" = None
    """The card of a MIG slice."""
    needs_uuid: bool = False
    """Whether CUDA may number this machine's devices differently from NVML."""

    @property
    def label(self) -> str:
        return f"GPU {self.index}: {self.name}"

    @property
    def cuda_name(self) -> str:
        """The device's entry in `CUDA_VISIBLE_DEVICES`. Some libraries read only numbers there."""
        return self.uuid if self.needs_uuid else str(self.index)

    def __str__(self) -> str:
        return f"{self.label}, {formatting.size(self.memory)}" if self.memory else self.label

    def is_named(self, name: str) -> bool:
        """Whether `name`, a number or the start of a UUID, is that of this device or its card."""
        if name == str(self.index) or (self.parent and self.parent.is_named(name)):
            return True
        return name.startswith(_UUID_PREFIXES) and self.uuid.startswith(name)

    def gauge(self) -> Gauge:
        """Read the device's memory use and utilisation now."""
        used = 0
        utilisation = None
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(self.uuid)
            used = pynvml.nvmlDeviceGetMemoryInfo(handle).used
            utilisation = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        except pynvml.NVMLError:
            pass  # Not every card reports these, and no slice reports its utilisation.
        return Gauge(self.label, used, self.memory, utilisation)

    def device(self, host: str, slots: int, taken: int, gauge: Gauge | None = None) -> Device:
        """Describe the device for a client.

        A card on another machine has no readings but those in `gauge`.
        """
        if not self.uuid:  # Ray was told of the card, and no driver has described it.
            return Device(host, self.index, self.name, slots, taken)
        if not self.node:
            gauge = self.gauge()
        used = gauge.used if gauge else None
        utilisation = gauge.utilisation if gauge else None
        readings = self.memory, used, utilisation, self.driver
        return Device(host, self.index, self.name, slots, taken, self.uuid, self.arch, *readings)


@dataclass
class DeviceList:
    """All that NVML lists on this machine, whatever `CUDA_VISIBLE_DEVICES` says."""

    card_count: int = 0
    gpus: list[Gpu] = field(default_factory=list)
    left_out: dict[str, set[str]] = field(default_factory=dict)
    """A sentence about each device that cannot be used, with its number and its card's."""
    failure: str = ""
    """Why there is no card at all."""

    def named(self, name: str) -> list[Gpu]:
        """The devices that one entry of `CUDA_VISIBLE_DEVICES` stands for."""
        return [gpu for gpu in self.gpus if gpu.is_named(name)]

    def names(self) -> list[str]:
        """The entries of `CUDA_VISIBLE_DEVICES`, which NVML ignores, or else every card's."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None or self.failure:
            return list(map(str, range(self.card_count)))
        words = (word.strip() for word in listed.split(","))
        return [_canonical(w) for w in words if w.isdecimal() or w.startswith(_UUID_PREFIXES)]

    def unlisted(self, names: list[str]) -> list[str]:
        """The `names` that are neither usable nor known to be left out."""
        known = set[str]().union(*self.left_out.values())
        return [name for name in names if name not in known and not self.named(name)]

    def problems(self, names: list[str]) -> list[str]:
        """A sentence about each device among `names` that cannot be used."""
        found = [text for text, numbers in self.left_out.items() if numbers.intersection(names)]
        return found + [
            f"CUDA_VISIBLE_DEVICES names {name}, which NVML does not list or cannot read"
            for name in self.unlisted(names)
        ]


def choose(device: str, indices: list[int] | None) -> tuple[list[Gpu], str]:
    """The GPUs to serve, and why any that were hoped for are not among them."""
    if device == "cpu":
        if indices:
            raise UsageError("--gpus makes no sense with --device cpu.")
        return [], ""
    found = discover()
    names = found.names() if indices is None else list(map(str, indices))
    if indices and found.gpus and (missing := found.unlisted(names)):
        listed = "; ".join(map(str, found.gpus))
        raise UsageError(f"There is no GPU {missing[0]}. This machine has {listed}.")
    gpus = [gpu for gpu in found.gpus if any(map(gpu.is_named, names))]
    problems = found.problems(names) if found.gpus else list(found.left_out)
    warning = found.failure or ". ".join(problems)
    if gpus:
        return gpus, warning
    warning = f"No GPU was found: {warning or 'CUDA_VISIBLE_DEVICES hides them all'}"
    if device == "gpu" or indices:
        remedy = "Name some with --gpus" if found.gpus else "To serve the CPU, use --device cpu"
        raise UsageError(f"{warning}. {remedy}.")
    return [], warning


def discover() -> DeviceList:
    """Start NVML, and read each card on its own, so that one that fails costs no other."""
    try:
        pynvml.nvmlInit()
        found = DeviceList(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError as error:
        return DeviceList(
            failure=f"the NVIDIA driver is missing or not working (NVML says: {error})"
        )
    if not found.card_count:
        return DeviceList(failure="the NVIDIA driver reports none")
    for index in range(found.card_count):
        try:
            _add_card(found, index)
        except _READ_ERRORS as error:
            found.left_out[_unreadable(index, error)] = {str(index)}
    # CUDA does not count a card that it cannot open, and has no numbers for slices.
    is_irregular = found.left_out or any(gpu.parent for gpu in found.gpus)
    if is_irregular or not all(name.isdecimal() for name in found.names()):
        found.gpus = [replace(gpu, needs_uuid=True) for gpu in found.gpus]
    return found


def _add_card(found: DeviceList, index: int) -> None:
    """Add a card to `found`, or its slices if it has MIG on."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    card = _describe(handle, index)
    mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)  # The current one, and the pending one.
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        found.gpus.append(card)
        return
    for position in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        number = _slice_number(index, position)
        try:
            mig = _describe(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, position), number)
            found.gpus.append(replace(mig, arch=card.arch, parent=card))
        except pynvml.NVMLError_NotFound:
            pass  # No slice has been made in this position.
        except _READ_ERRORS as error:
            found.left_out[_unreadable(number, error)] = {str(number), str(index)}
    if found.unlisted([str(index)]):
        found.left_out[f"GPU {index} is left out, as it has MIG on and no slices"] = {str(index)}


def _slice_number(card: int, position: int) -> int:
    """The index by which a MIG slice is known.

    Slice 2 of card 1 is 112, whatever happens to other slices. A card has at most seven.
    """
    return 100 + 10 * card + position


def _describe(handle: Any, index: int) -> Gpu:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    name = _optional(pynvml.nvmlDeviceGetName, handle)  # On WSL2, some drivers' is not text.
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)  # Some cards share the host's.
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    arch = "sm_{}{}".format(*capability) if capability else None
    driver = _optional(pynvml.nvmlSystemGetDriverVersion)
    return Gpu(index, uuid, name or "NVIDIA GPU", memory.total if memory else 0, arch, driver)


def _optional(read: Callable[..., Any], *arguments: Any) -> Any:
    """A reading that a working device may lack, in which case it is None."""
    try:
        return read(*arguments)
    except pynvml.NVMLError_GpuIsLost:
        raise
    except _READ_ERRORS:
        return None


def _unreadable(number: int, error: Exception) -> str:
    return f"GPU {number} is left out, as NVML cannot read it ({error})"


def _canonical(name: str) -> str:
    """A slice's own UUID, for a name in the older form `MIG-GPU-uuid/1/0`."""
    if not name.startswith("MIG-GPU-"):
        return name
    try:
        return str(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByUUID(name)))
    except _READ_ERRORS:
        return name
