"""Fail where torch or JAX would quietly use the CPU, in a session that was given a GPU.

A torch that cannot use the card still imports, and `"cuda" if is_available() else "cpu"` then
trains on the CPU. We cannot simply try the GPU as a worker starts: that would import torch for
sessions that never use it, and start CUDA before the user has forked or set its variables. So there
are two checks, and neither starts CUDA unless the user's code has, or the build is known to be bad.

- Before a cell that imports torch or reaches one of its values, the build is compared with the
  table in `gpu_builds`. A mismatch is confirmed by asking torch, since a driver may be newer than
  it says (NVIDIA's containers bring their own `libcuda`).
- The functions by which code looks for a GPU raise in place of answering "none". That covers
  libraries, scripts, broken drivers, and builds that the table does not know.

Cells that do not use torch still run, and so does the line that installs another build.
"""

import contextlib
import functools
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from kcoral_jupyter.accelerator import GpuUnusable
from kcoral_jupyter.errors import describe
from kcoral_jupyter.hosts.packages.worker import gpu_builds
from kcoral_jupyter.link.environment import installed_versions
from kcoral_jupyter.namespace.process_state.import_hook import ImportHook

_JAX_BACKENDS = "jax._src.xla_bridge"
_WATCHED = ("torch", _JAX_BACKENDS)
_FRAMEWORKS = ("torch", "torchvision", "torchaudio", "jax", "tensorflow")
"""The packages whose versions bear on the choice of a build."""


class _Hook(ImportHook):
    """An `ImportHook` that leaves the search for all other modules alone."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return super().find_spec(name, path, target) if name in _WATCHED else None


class GpuCheck:
    """The checks of a worker, or of a Python that a cell starts. They wait for `start`."""

    def __init__(self) -> None:
        self._pid = 0
        self._is_available: Callable[[], bool] = lambda: True
        """torch's own function."""
        self._problem: str | None = None
        """Why torch cannot use the GPU. It is "" if it can, and None until torch has been asked."""

    def start(self) -> ImportHook:
        """Begin, as the session has been given a GPU. Returns the hook that this installs."""
        self._pid = os.getpid()
        for module in filter(None, map(sys.modules.get, _WATCHED)):  # As in a forked worker.
            self._guard(module)
        return _Hook(lambda name: None, lambda spec: True, self._around_import)

    def before_use(self, modules: Iterable[str]) -> None:
        """Raise if code that is about to run needs torch, and that cannot use the GPU."""
        if not (self._applies() and any(each.partition(".")[0] == "torch" for each in modules)):
            return
        if self._problem is None and "torch" not in sys.modules and self._is_suspect():
            with contextlib.suppress(ModuleNotFoundError):  # The cell's own import says why.
                importlib.import_module("torch")
        if "torch" in sys.modules and (self._problem is not None or self._is_suspect()):
            self._check_torch()

    def _applies(self) -> bool:
        """Not in a forked child, which cannot start CUDA, nor if the user has hidden the GPU."""
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        return self._pid == os.getpid() and not is_hidden

    @functools.cached_property
    def _gpus(self) -> list[Any]:
        return gpu_builds.gpus_here()

    def _is_suspect(self) -> bool:
        return not _torch_cuda() or gpu_builds.is_unfit(_torch_version(), self._gpus)

    @contextlib.contextmanager
    def _around_import(self, module: ModuleType) -> Iterator[None]:
        try:
            yield
        except (ImportError, OSError) as error:
            if module.__name__ != "torch":
                raise
            raise GpuUnusable(self._explain(f"Its import failed: {describe(error)}")) from error
        self._guard(module)

    def _guard(self, module: Any) -> None:
        if module.__name__ == _JAX_BACKENDS:
            self._after_calls(module, "backends", self._check_jax)
        elif hasattr(module, "cuda"):  # A project may have a `torch.py` of its own.
            self._is_available = module.cuda.is_available
            for owner in (module.cuda, getattr(module, "accelerator", None)):
                for name in ("is_available", "device_count"):
                    self._after_calls(owner, name, lambda _: self._check_torch())

    def _after_calls(self, owner: Any, name: str, check: Callable[[Any], None]) -> None:
        """Have `check` see the result of each call of a library's function, if it has that."""
        if not (original := getattr(owner, name, None)):
            return

        @functools.wraps(original)
        def checked() -> Any:
            result = original()
            # To count devices starts no CUDA, so a count that looks right is not looked into.
            if self._applies() and not (name == "device_count" and result):
                check(result)
            return result

        setattr(owner, name, checked)

    def _check_torch(self) -> None:
        if self._problem is None:
            self._problem = ""  # torch calls the guarded functions while it is asked.
            if cause := self._ask_torch():
                self._problem = self._explain(cause)
        if self._problem:
            raise GpuUnusable(self._problem)

    def _ask_torch(self) -> str:
        if not self._is_available():
            if _torch_cuda():
                return f"It is built for CUDA {_torch_cuda()}, which does not start."
            return "It is built without CUDA."
        code: list[str] = getattr(sys.modules.get("torch.cuda"), "get_arch_list", list)()
        if code and not all(_has_code(code, gpu.arch) for gpu in self._gpus if gpu.arch):
            return f"It has code only for {', '.join(code)}."
        return ""

    def _explain(self, cause: str) -> str:
        versions = installed_versions(_FRAMEWORKS)
        version = _torch_version()
        flags = ""
        if not self._is_suspect():  # By the table it should work, so pip may see nothing to do.
            cause += " See that `nvidia-smi` works, and that LD_LIBRARY_PATH has no other CUDA."
            flags = "--force-reinstall "
        remedy = gpu_builds.torch_remedy(version, versions, self._gpus, flags)
        return (
            f"The worker's torch {version} cannot use its GPU, {gpu_builds.described(self._gpus)}. "
            f"{cause} {remedy} Then run `%kcoral_restart`. To use the CPU, connect with `--gpus 0`."
        )

    def _check_jax(self, backends: dict[str, Any]) -> None:
        if list(backends) != ["cpu"] or sys.modules["jax"].config.jax_platforms:
            return
        versions = installed_versions(_FRAMEWORKS)
        extra = gpu_builds.choose(versions, versions, {}, self._gpus)[0].extras.get("jax", "cuda12")
        raise GpuUnusable(
            f"The worker's JAX cannot use its GPU, {gpu_builds.described(self._gpus)}. For its "
            f'plugin, use `%kcoral %pip install "jax[{extra}]=={versions.get("jax")}"`. Then run '
            "`%kcoral_restart`. To use the CPU, set JAX_PLATFORMS=cpu."
        )


def _has_code(code: list[str], arch: str) -> bool:
    """Whether a card runs any of a build's code.

    Machine code, as `sm_80`, runs on later cards of one generation. PTX, as `compute_80`, runs on
    all later cards.
    """
    card = int(re.sub(r"\D", "", arch))
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(code)):
        if int(number) <= card and (kind == "compute" or int(number) // 10 == card // 10):
            return True
    return False


def _torch_version() -> str:
    """The version of the imported torch, which always has its label, or of the installed one."""
    imported = getattr(sys.modules.get("torch"), "__version__", "")
    return str(imported or installed_versions(_FRAMEWORKS).get("torch", ""))


def _torch_cuda() -> str | None:
    """The version of CUDA that the imported torch is built for, or None if it has none."""
    return getattr(sys.modules.get("torch.version"), "cuda", "of some version")
