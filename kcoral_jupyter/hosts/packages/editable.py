"""Find the source files of a package that was installed with `pip install -e`.

Such an installation lists only a hook, which each build backend writes in its own way:

    a `.pth` file that names a folder   most backends; all that is in the folder can be imported
    `MAPPING = {"name": "path"}`        setuptools, for a flat layout or a `package-dir`
    `map_module("name", "path")`        hatchling and PDM, if asked to be exact
"""

import ast
import os
import re
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from kcoral_jupyter.hosts.packages import installed

_HOOK_FILE = re.compile(r"^[^,/\n]+\.(?:pth|py)(?=,)", re.MULTILINE)
_MAPPING = re.compile(r"^MAPPING\b.*?= (\{.*\})$", re.MULTILINE)
_MAP_MODULE = re.compile(r"\.map_module(\(.*\))$", re.MULTILINE)
_DECLARED = re.compile(r"^\s*(?:packages|only-include|includes)\s*=\s*\[([^]]*)", re.MULTILINE)


def is_editable(package: metadata.Distribution) -> bool:
    """Whether a package is imported straight from its source, where it may be edited."""
    if "editable" in (folder := installed.direct_url(package).get("dir_info", {})):
        return bool(folder["editable"])
    return not package.read_text("RECORD") and installed.source_of(package) != Path()


def module_places(package: metadata.Distribution) -> dict[str, Path]:
    """The folder or file of each outermost module, by its path from an import root.

    This also serves a system's package that keeps no list of its files.
    """
    site = Path(str(package.locate_file("")))
    source = installed.source_of(package)
    hooks = (site / each for each in _HOOK_FILE.findall(package.read_text("RECORD") or ""))
    text = "\n".join(map(_text, hooks))
    mapped = dict(map(ast.literal_eval, _MAP_MODULE.findall(text)))
    for mapping in _MAPPING.findall(text):
        mapped |= ast.literal_eval(mapping)
    if mapped:
        return dict(each for name, place in mapped.items() for each in _existing(name, place))
    listed = [Path(line) for line in text.splitlines() if os.path.isabs(line)]
    guessed = [source / "src", source] if source != Path() else [site]
    found: dict[str, Path] = {}
    for root in listed or guessed:
        found = _modules_at(root, package, is_for_imports=root not in (source, site)) | found
        if found and not listed:
            break
    return found


def import_roots(package: metadata.Distribution) -> list[Path] | None:
    """The folders that would import a package. None if a module's folder has another name."""
    roots = []
    for path, place in module_places(package).items():
        if not place.as_posix().endswith(f"/{path}"):
            return None
        roots.append(place.parents[path.count("/")])
    return roots


def import_roots_within(folders: Iterable[Path]) -> Iterator[Path]:
    """The import roots of each editable package whose source is in one of `folders`."""
    for package in metadata.distributions():
        if any(map(installed.source_of(package).is_relative_to, folders)) and is_editable(package):
            yield from import_roots(package) or ()


def _modules_at(
    root: Path, package: metadata.Distribution, is_for_imports: bool
) -> dict[str, Path]:
    """A package's modules in a folder. The top of a repository also holds tests and data."""
    own = dict(installed.fields(package))["Name"].lower().replace("-", "_")
    declared = " ".join(_DECLARED.findall(_text(root / "pyproject.toml")))
    choices: list[Iterable[str]] = [(package.read_text("top_level.txt") or "").split()]
    if is_for_imports:
        choices.append(each.stem for each in root.glob("*") if each.stem.isidentifier())
    choices.append([own, *re.findall(r"""["'](\w[\w/]*)""", declared)])
    if installed.source_of(package) != Path():
        choices.append(each.parent.name for each in root.glob("*/__init__.py"))
    for names in choices:
        if found := dict(each for name in names for each in _existing(name, f"{root}/{name}")):
            return found
    return {}


def _existing(module: str, place: str) -> Iterator[tuple[str, Path]]:
    """A module's path and place, as a folder or as one file."""
    path = module.replace(".", "/")
    stem = re.sub(r"([/\\]__init__)?\.py$", "", place)
    if os.path.isdir(stem):
        yield path, Path(stem)
    elif os.path.isfile(f"{stem}.py"):
        yield f"{path}.py", Path(f"{stem}.py")


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""
