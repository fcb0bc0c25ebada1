"""Choose the builds of torch, JAX and TensorFlow that this machine's driver and cards can run.

One version of torch has several builds, one for each version of CUDA. PyPI has one of them, with no
label. PyTorch's own index has them all, with labels such as `2.14.1+cu126`, and so may a mirror or
a folder of wheels. A build needs a driver as new as its major version of CUDA, and has code only
for a range of cards. JAX has an extra for each major version. TensorFlow has CUDA 12 alone.

An environment can hold one major version, since `nvidia-nccl-cu12` and `-cu13` write the same
files. So the first framework to be installed decides for all, with an eye on the notebook's others.

Only the resolver can tell what an index has. So `choose` gives a list of `Builds`, best first, and
the installer takes the first that resolves with no `conflict`. If none does, the last one's error
is the one to show. PyTorch's index comes after the host's own, because uv fails if it cannot reach
an index that it was told of, and many hosts have no route to that one.

    for builds in choose(notebook, installed, chosen, gpus_here()):
        resolve with builds.extras, .pins and .uv_options; on failure, try the next
        if a resolved name is in builds.refusals, fail with its message
        if builds.conflict(resolved), try the next
        uninstall builds.stale(resolved, installed)
        install all that is resolved but builds.left_out(resolved), with .pins and .uv_options
"""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from kcoral_jupyter.devices import Gpu

_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_OPEN = 999
"""The end of a range that has not ended yet."""
_CUDA_IN_NAME = re.compile(r"(?:nvidia-.+-cu|jax-cuda|cupy-cuda)(1\d)(?:x|-plugin|-pjrt)?")
_LIBRARY = re.compile(r"nvidia-.+-cu1\d")
_NO_REMEDY = "Update the driver, or use a machine with a newer card."
_UV_BACKEND = re.compile(r"cu\d+|cpu|xpu|rocm[\d.]+")


class _TorchBuild(NamedTuple):
    """A row of PyTorch's release matrix. Versions are the `N` of torch `2.N`."""

    label: str
    versions: range
    on_pypi: range
    """The versions for which this is the build with no label."""
    capabilities: range
    on_arm_from: int
    newest: str

    @property
    def cuda(self) -> int:
        return int(self.label[2:4])


# A version newer than these is taken to be built as the newest are. If that is wrong, the check at
# the first use of torch says so.
_TORCH_BUILDS = [
    _TorchBuild("cu118", range(8), range(0), range(37, 100), _OPEN, "2.7.1"),
    _TorchBuild("cu121", range(1, 6), range(1, 5), range(50, 100), _OPEN, "2.5.1"),
    _TorchBuild("cu124", range(4, 7), range(5, 7), range(50, 100), _OPEN, "2.6.0"),
    _TorchBuild("cu126", range(6, 15), range(7, 8), range(50, 100), 9, "2.14.1"),
    _TorchBuild("cu128", range(7, 8), range(0), range(75, _OPEN), 7, "2.7.1"),
    _TorchBuild("cu128", range(8, 11), range(8, 11), range(70, _OPEN), 9, "2.10.0"),
    _TorchBuild("cu128", range(11, 12), range(0), range(75, _OPEN), 11, "2.11.0"),
    _TorchBuild("cu129", range(8, 10), range(0), range(75, _OPEN), 8, "2.9.1"),
    _TorchBuild("cu129", range(13, 14), range(0), range(75, _OPEN), 13, "2.13.0"),
    _TorchBuild("cu130", range(9, _OPEN), range(11, _OPEN), range(75, _OPEN), 9, "2.14.1"),
    _TorchBuild("cu132", range(12, _OPEN), range(0), range(75, _OPEN), 12, "2.14.1"),
]


@dataclass(frozen=True)
class Builds:
    """One way to install the GPU's frameworks. All keys are normalised names of packages."""

    extras: dict[str, str] = field(default_factory=dict)
    """The extra to add to a package, whether it is asked for or comes as a dependency."""
    uv_options: list[str] = field(default_factory=list)
    """For both `uv pip compile` and `uv pip install`."""
    pins: dict[str, str] = field(default_factory=dict)
    """The full version that a package must have, if the resolution includes it.

    Write these with `===`, in both steps: `torch==2.14.1` would take `2.14.1+cpu` if an index had
    it, and `uv pip compile` writes `==`. A package at another full version has to be replaced.
    """
    refusals: dict[str, str] = field(default_factory=dict)
    """Why a package cannot be installed, if the resolution includes it. Each `Builds` has all."""
    cuda: int | None = None
    """The major version of CUDA that the environment has already, and keeps."""

    def conflict(self, resolved: Collection[str]) -> str:
        """Why the `resolved` packages cannot be installed, or "" if they can."""
        majors = self._majors(set(resolved) - self.left_out(resolved))
        if len(majors) < 2:
            return ""
        return (
            f"That would put the libraries of CUDA {' and '.join(sorted(map(str, majors)))} in one "
            "environment, where they overwrite each other's files. Give the notebook versions of "
            "its frameworks that have builds for the same CUDA (torch up to 2.14 has one for 12), "
            "or run each framework from an environment of its own."
        )

    def left_out(self, resolved: Collection[str]) -> set[str]:
        """The packages of a resolution that are not to be installed.

        xgboost asks for the NCCL of one CUDA, and works with that of another.
        """
        nccl = {name for name in resolved if name.startswith("nvidia-nccl-")}
        majors = self._majors(set(resolved) - nccl)
        if "xgboost" not in resolved or not majors:
            return set()
        return {name for name in nccl if not _named_majors([name]) <= majors}

    def stale(self, resolved: Collection[str], installed: Collection[str]) -> set[str]:
        """The packages to uninstall first, since a library of the resolution has the same files.

        They are there if a build is being replaced, as when a cluster gives another kind of card.
        Uninstalling one takes the files of its twin, so the twin is named too.
        """
        found = set()
        for name in filter(_LIBRARY.fullmatch, set(resolved) - self.left_out(resolved)):
            twins = {each for each in installed if each[:-1] == name[:-1]}
            if twins - {name}:
                found |= twins
        return found

    def _majors(self, names: Iterable[str]) -> set[int]:
        majors = _named_majors(filter(_LIBRARY.fullmatch, names))
        return majors | {self.cuda} if self.cuda else majors


def gpus_here() -> list[Gpu]:
    """This session's cards, as NVML describes them. It starts no CUDA context."""
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        return []
    from kcoral_jupyter import devices  # NVML's module is slow to import.

    found = devices.discover()
    # A sandbox or a cgroup may hide the other cards, and then NVML numbers ours anew.
    return [gpu for name in found.names() for gpu in found.named(name)] or found.gpus


def choose(
    notebook: Mapping[str, str],
    installed: Mapping[str, str],
    chosen: Mapping[str, str],
    gpus: Sequence[Gpu],
) -> list[Builds]:
    """The ways to install, best first. There is at least one.

    The mappings give full versions, with any label: of the notebook's packages, of all that the
    environment has, and of those among them that the user installed.
    """
    wanted = {**notebook, **chosen}
    release = wanted.get("torch", "").partition("+")[0]
    fitting = _fitting(release, gpus) if gpus else {}
    runnable = [major for major in (13, 12) if _runs(major, gpus)]
    present = installed.get("torch", "")
    is_usable = present in fitting or not gpus
    torch_stays = "torch" in chosen or (is_usable and present.partition("+")[0] == release)
    settled = None  # The major version of CUDA that what is installed has decided on.
    if present and torch_stays:
        settled = _cuda_of(present)
        fitting = {present: settled}
    elif not present:  # xgboost brings NCCL alone, which settles nothing.
        majors = _named_majors(name for name in installed if "nccl" not in name)
        settled = min(majors.intersection(runnable), default=None)

    needed = _named_majors(name for name in wanted if name.startswith("cupy"))
    if "tensorflow" in wanted or not _has_jax_for_13(wanted):
        needed.add(12)
    # Best first: no change, then what another framework needs, then PyPI's build, then the newest.
    order = [settled, *needed.intersection(runnable), fitting.get(release), *runnable, 11]

    refusals = {}
    if gpus and _minor(release) >= 0 and not fitting:
        remedy = torch_remedy(release, wanted, gpus)
        refusals["torch"] = f"torch {release} has no build for {described(gpus)}. {remedy}"
    if not runnable:
        for name in {"jax", "tensorflow"} - chosen.keys():
            refusals[name] = f"{name} has no build for {described(gpus)}. {_NO_REMEDY}"

    ways = []
    last_resort: list[Builds] = []
    for major in dict.fromkeys(filter(None, order)):
        extras = _extras(settled or major, wanted, chosen) if gpus else {}
        unpinned = Builds(extras, refusals=refusals, cuda=settled)
        if not fitting:
            return [unpinned]
        versions = [version for version, cuda in fitting.items() if cuda in (major, None)]
        pinned = [replace(unpinned, pins=_pins(each, notebook, chosen)) for each in versions]
        ways += pinned
        label = versions[0].partition("+")[2] if versions else ""
        if _UV_BACKEND.fullmatch(label) and not last_resort:
            ways.append(replace(pinned[0], uv_options=[f"--torch-backend={label}"]))
        elif release in versions and not torch_stays:
            # PyPI's build fits. A cluster's own wheels have labels such as `+computecanada`.
            last_resort = [unpinned]
        if versions and torch_stays:
            break
    return ways + last_resort


def is_unfit(version: str, gpus: Sequence[Gpu]) -> bool:
    """Whether a full version of torch is a build that `gpus` are known not to run."""
    release = version.partition("+")[0]
    is_known = version.endswith("+cpu") or version in _fitting(release, [])
    return is_known and version not in _fitting(release, gpus)


def described(gpus: Sequence[Gpu]) -> str:
    """Such as "Tesla V100 (sm_70) with driver 535.104"."""
    cards = dict.fromkeys(f"{gpu.name} ({gpu.arch})" for gpu in gpus)
    return f"{' and '.join(cards)} with driver {gpus[0].driver}" if gpus else "unknown to NVML"


def torch_remedy(
    version: str, packages: Mapping[str, str], gpus: Sequence[Gpu], flags: str = ""
) -> str:
    """How to get a torch that `gpus` can run: this version if possible, or else the newest.

    The line names torchvision and torchaudio too, if they are among `packages`.
    """
    newest = sorted({build.newest for build in _TORCH_BUILDS}, key=_numbers, reverse=True)
    for release in (version.partition("+")[0], *newest):
        # With no label, pip would be content with any build that is installed.
        for labelled in (each for each in _fitting(release, gpus) if "+" in each):
            pins = " ".join(map("==".join, _pins(labelled, packages, {}).items()))
            index = f"https://download.pytorch.org/whl/{labelled.partition('+')[2]}"
            line = f"%kcoral %pip install {flags}{pins} --extra-index-url {index}"
            return f"For a build that it can run, use `{line}`."
    return _NO_REMEDY


def _fitting(release: str, gpus: Sequence[Gpu]) -> dict[str, int | None]:
    """The full versions of a release of torch that `gpus` can run, PyPI's first, and their CUDA."""
    minor = _minor(release)
    is_arm = platform.machine() == "aarch64"
    plain: dict[str, int | None] = {}
    labelled: dict[str, int | None] = {}
    for build in _TORCH_BUILDS:
        if minor not in build.versions or (is_arm and minor < build.on_arm_from):
            continue
        if _runs(build.cuda, gpus, build.capabilities):
            labelled[f"{release}+{build.label}"] = build.cuda
            if minor in build.on_pypi and (minor >= 11 or not is_arm):  # Earlier, it had no CUDA.
                plain[release] = build.cuda
    return plain | labelled


def _runs(cuda: int, gpus: Sequence[Gpu], capabilities: range | None = None) -> bool:
    """Whether the driver and every card suit a major version of CUDA. What is unknown does."""
    capabilities = capabilities or range(75 if cuda >= 13 else 50, _OPEN)
    return all(
        (not gpu.driver or _numbers(gpu.driver)[0] >= _OLDEST_DRIVER[cuda])
        and (not gpu.arch or _numbers(gpu.arch)[0] in capabilities)
        for gpu in gpus
    )


def _cuda_of(version: str) -> int | None:
    """The major version of CUDA in a build of torch, if it has one."""
    if label := re.search(r"\+cu(1\d)", version):
        return int(label[1])
    return _fitting(version, []).get(version) if "+" not in version else None


def _pins(torch: str, packages: Mapping[str, str], chosen: Mapping[str, str]) -> dict[str, str]:
    """A full version of torch, and the same build of its companions among `packages`."""
    release, plus, label = torch.partition("+")
    pins = {"torch": torch}
    if label and not _UV_BACKEND.fullmatch(label):
        return pins
    minor = _minor(release)
    # torchaudio 2.11 serves every later torch.
    matching = {
        "torchvision": f"0.{minor + 15}.{release.split('.', 2)[-1]}",
        "torchaudio": release if minor <= 11 else "2.11.0",
    }
    for name in sorted(matching.keys() & packages.keys()):
        if packages.get("torch", "").partition("+")[0] == release:
            matching[name] = packages[name].partition("+")[0]
        pins[name] = chosen.get(name, matching[name] + plus + label)
    return pins


def _extras(cuda: int, wanted: Mapping[str, str], chosen: Mapping[str, str]) -> dict[str, str]:
    has_13 = cuda >= 13 and _has_jax_for_13(wanted)
    extras = {"jax": "cuda13" if has_13 else "cuda12", "tensorflow": "and-cuda"}
    return {name: extra for name, extra in extras.items() if name not in chosen}


def _has_jax_for_13(packages: Mapping[str, str]) -> bool:
    """Whether JAX, if it is among `packages`, is new enough to have a plugin for CUDA 13."""
    return "jax" not in packages or _numbers(packages["jax"]) >= [0, 7, 2]


def _named_majors(names: Iterable[str]) -> set[int]:
    """The major versions of CUDA that packages are named for."""
    return {int(match[1]) for match in map(_CUDA_IN_NAME.fullmatch, names) if match}


def _minor(release: str) -> int:
    """The `N` of torch `2.N`. Any torch 3 is later than the table's rows, and torch 1 earlier."""
    major, minor, *_ = [*_numbers(release), 0, 0]
    return (major - 2) * 100 + minor


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
