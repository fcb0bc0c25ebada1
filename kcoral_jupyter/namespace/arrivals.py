"""Tell the user about values that have arrived: what they lack, and where they name a device."""

import re
import sys
from collections.abc import Iterable

from kcoral_jupyter.namespace.analysis.bytecode import CodeUsage
from kcoral_jupyter.values import diagnose, hooks, objects
from kcoral_jupyter.values.context import Context

_MOST_SEARCHED = 3000
_DEVICE_WORD = re.compile(r"(dev|accelerator)[\w\"\]]*$", re.IGNORECASE)
_HERE = {
    "cpu": "this worker has a GPU. To use it",
    "mps": "only a Mac has that. Tensors go to this worker's device instead. For code that tests "
    "the name, as `autocast` does",
}


class Arrivals:
    """Adds the warnings to a context, each once."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._told_of_parts: set[tuple[str, str]] = set()
        self._told_of_devices: set[str] = set()
        self._may_say_mps: set[str] = set()

    def check_parts(self, names: Iterable[str]) -> None:
        """Name each attribute that stayed behind, by its path from one of these variables."""
        context = self._context
        new = {}
        for owner, attribute, reason in context.left_behind:
            if (kind := (type(owner).__qualname__, attribute)) not in self._told_of_parts:
                self._told_of_parts.add(kind)
                new[id(owner), attribute] = kind[0], reason
        owners = {address for address, _ in new}
        found: dict[int, str] = {}
        for name in filter(context.namespace.__contains__, names if new else ()):
            for path, obj in diagnose.paths(name, context.namespace[name], _MOST_SEARCHED):
                if id(obj) in owners:
                    found.setdefault(id(obj), path)
        for (address, attribute), (cls, reason) in new.items():
            path = f"{found.get(address, cls)}.{attribute}"
            context.warnings.append(f"`{path}` {reason}, so it stayed behind. The rest has moved.")
        context.left_behind.clear()

    def check_devices(self, names: Iterable[str], has_gpu: bool) -> None:
        """Name each variable that says "mps" anywhere inside, or "cpu" on a worker with a GPU.

        `device = "cuda" if torch.cuda.is_available() else "cpu"` gave "cpu" on the laptop.
        """
        if not (has_gpu or "torch" in sys.modules):
            return
        namespace = self._context.namespace
        for name in sorted(namespace.keys() & names):
            is_shared = False
            for path, obj in diagnose.paths(name, namespace[name], _MOST_SEARCHED):
                is_shared |= bool(objects.dict_of_class(obj, hooks.facts(type(obj), self._context)))
                device = _device_named(path, obj)
                if device == "mps" and sys.platform != "darwin":
                    self._may_say_mps.add(name)
                    self._tell_of_device(name, path, device, is_shared)
                elif device == "cpu" and has_gpu:
                    self._tell_of_device(name, path, device, is_shared)

    def uses_mps(self, usage: CodeUsage) -> bool:
        """Whether a cell may give torch a Mac's device, which this side does not have.

        A cell that makes its own choice here, by `torch.backends.mps`, does not count.
        """
        for name in self._may_say_mps & usage.names:
            inside = diagnose.paths(name, self._context.namespace.get(name), _MOST_SEARCHED)
            if not any(_device_named(*each) == "mps" for each in inside):
                self._may_say_mps.remove(name)
        is_in_text = "mps" in usage.texts and "mps" not in usage.words and sys.platform != "darwin"
        if is_in_text or self._may_say_mps & usage.names:
            self._may_say_mps |= usage.writes  # trainer = Trainer(device)
            return True
        return False

    def _tell_of_device(self, name: str, path: str, device: str, is_shared: bool) -> None:
        if name in self._told_of_devices:
            return
        self._told_of_devices.add(name)
        verb = "set that variable" if path == name else f"make `{name}`"
        text = f'`{path}` says "{device}", as it was set in the notebook, but {_HERE[device]}, '
        text += f"{verb} in a %%kcoral cell."
        if is_shared:
            text += " Run %kcoral_restart first, as its library keeps the choice."
        self._context.warnings.append(text)


def _device_named(path: str, obj: object) -> str:
    """The type of device that an object stands for, or ""."""
    if type(obj) is str:
        return obj if obj in _HERE and _DEVICE_WORD.search(path) else ""
    # Lightning's and torchmetrics' modules keep `_device` up to date as they are moved.
    if type(obj).__name__ == "device" and not path.endswith("._device"):
        return str(obj).partition(":")[0]
    return ""
