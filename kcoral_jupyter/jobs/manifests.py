"""Read KRATOS `CUDAExperiment` manifests, for `kcoral-jupyter submit`."""

import argparse
import difflib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml  # type: ignore[import-untyped]

from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.link.admin import Resources
from kcoral_jupyter.syntax import options

_T = TypeVar("_T")
_IDENTITY = {"apiVersion": "gpu.scheduler.io/v1alpha1", "kind": "CUDAExperiment"}
_LARGEST = 1 << 20
_MOST_REPLICAS = 100
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass
class Experiment:
    """What a manifest asks for. `unused` has the paths of the fields that mean nothing here."""

    name: str
    words: list[str]
    resources: Resources
    replicas: int
    is_profiled: bool
    unused: list[str]
    hints: list[str] = field(default_factory=list)
    """For each unused field that looks like a misspelling, what may have been meant."""


def read(path: Path) -> list[Experiment]:
    """Each document of a file. Every value is read as text, so `010` and `no` stay as written."""
    place = str(path)
    try:
        with open(path, "rb") as file:
            if len(content := file.read(_LARGEST + 1)) > _LARGEST:
                raise UsageError("it is larger than 1 MiB")
        documents = list(filter(None, yaml.load_all(content, _Loader)))
        if not documents:
            raise UsageError("it is empty")
        experiments = []
        for number, each in enumerate(documents, 1):
            place = f"{path}, document {number}" if len(documents) > 1 else place
            experiments.append(_experiment(_Fields(each, "")))
        return experiments
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        why = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else "not UTF-8 text"
        raise UsageError(f"{path} is not valid YAML: {why}.") from None
    except UsageError as error:
        raise UsageError(f"{place}: {error}.") from None


class _Loader(yaml.BaseLoader):  # type: ignore[misc]
    """Refuses a repeated key, of which PyYAML would keep the last."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key.value, str)):
            if key.value in seen:
                raise UsageError(f"{key.value} is given twice, at line {key.start_mark.line + 1}")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Fields:
    """A mapping, whose fields are taken out as they are read. `path` is its place, as `spec.`."""

    def __init__(self, value: object, path: str) -> None:
        if not isinstance(value, dict):
            raise UsageError(f"{path[:-1] or 'the document'} must have fields, as `name: value`")
        self._left = {key: each for key, each in value.items() if each not in ("", "null", "~")}
        self._path = path
        self._known: list[str] = []

    def section(self, name: str) -> "_Fields":
        return _Fields(self._left.pop(name, {}), f"{self._path}{name}.")

    def value(self, name: str, parse: Callable[[str], _T]) -> _T | None:
        self._known.append(name)
        if (text := self._left.pop(name, None)) is None:
            return None
        try:
            if not isinstance(text, str):
                raise argparse.ArgumentTypeError("it must be a single value")
            return parse(text)
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"{self._path}{name}: {error}") from None

    def words(self, name: str) -> list[str]:
        self._known.append(name)
        found = self._left.pop(name, [])
        if not (isinstance(found, list) and all(isinstance(each, str) for each in found)):
            raise UsageError(f'{self._path}{name} must be a list, as ["python", "train.py"]')
        if any("\0" in each for each in found):
            raise UsageError(f"{self._path}{name} has a NUL character")
        return found

    def unused(self) -> list[str]:
        return [f"{self._path}{name}" for name in self._left]

    def hints(self) -> list[str]:
        return [
            f"For {name!a}, did you mean {self._path}{meant}?"
            for name in self._left
            for meant in difflib.get_close_matches(name, self._known, 1)
        ]


def _experiment(top: _Fields) -> Experiment:
    for name, expected in _IDENTITY.items():
        if (top.value(name, str) or "").casefold() != expected.casefold():
            raise UsageError(f"{name} must be {expected}")
    metadata, spec = top.section("metadata"), top.section("spec")
    name = metadata.value("name", options.label) or ""
    if not (command := spec.words("command")):
        raise UsageError("spec.command is missing. No image is used, so it must say what to run")
    counts = [spec.value(each, options.within(0, 999)) for each in ("gpuRequired", "numberOfGPUs")]
    resources = Resources(
        max((count for count in counts if count is not None), default=None),
        memory=spec.value("minimumMemory", options.memory) or 0,
        capability=spec.value("minimumComputeCapability", options.capability) or 0,
    )
    words = command + spec.words("arguments")
    replicas = spec.value("replicas", options.within(1, _MOST_REPLICAS)) or 1
    is_profiled = bool(spec.value("profilingEnabled", _truth))
    unused = [path for each in (spec, metadata, top) for path in each.unused()]
    return Experiment(name, words, resources, replicas, is_profiled, unused, spec.hints())


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return _TRUTH[text.lower()]
