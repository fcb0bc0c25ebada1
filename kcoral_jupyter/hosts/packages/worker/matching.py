"""Decide whether a package on the host has the notebook's code.

A name and a version do not say so. A company's `core 1.0` and PyPI's are unrelated, and a fork from
git keeps the version that it was forked at. So the files are compared:

- A pure-Python package must have all the same files.
- So must a compiled one that the notebook's user has built, or whose wheel is for this platform.
- A wheel for another platform has other binaries. Its description and its Python files must be the
  same, but for the few that a build writes, such as `version.py`.
- conda and the like patch some files of a public project. There, nearly all must be the same.
"""

from collections.abc import Callable
from importlib import metadata

from kcoral_jupyter import formatting
from kcoral_jupyter.hosts.packages.contents import Contents
from kcoral_jupyter.hosts.packages.installed import fields, version_of
from kcoral_jupyter.hosts.packages.messages import CatalogEntry, Origin

_MOST_PATCHED = 0.1


def difference(
    theirs: CatalogEntry, files: Contents, ask_for_hashes: Callable[[], dict[str, str]]
) -> str:
    """How `files` differ from the notebook's package, or "" if they can stand for it."""
    version = version_of(files.package)
    if version.partition("+")[0] != theirs.release:
        return f"is version {version}"
    wanted = theirs.fingerprint
    found = files.fingerprint(trusts_record=not wanted.is_pure)
    if found.digest == wanted.digest:
        return ""
    is_rebuilt = theirs.origin is Origin.REBUILT or "+" in version
    is_same_build = found.tags == wanted.tags and not is_rebuilt
    if wanted.is_pure or is_same_build or theirs.origin in (Origin.OWN, Origin.EDITABLE):
        return "has other files"
    if not wanted.source_digest:
        return "has other binaries, and there is nothing else to compare"
    if found.source_digest == wanted.source_digest:
        return ""
    hashes = ask_for_hashes()
    ours = files.source_hashes()
    changed = [path for path in hashes if ours.get(path, hashes[path]) != hashes[path]]
    missing = [path for path in hashes if path not in ours]  # Some are for one platform only.
    if len(changed + missing) > _MOST_PATCHED * len(hashes) or (changed and not is_rebuilt):
        return f"differs in {formatting.listed(changed + missing)}"
    return ""


def is_meant(package: metadata.Distribution, theirs: CatalogEntry | None) -> bool:
    """Whether a package that the user's own `pip install` has brought is to stay, uncompared.

    One that the user named is. So is a dependency that had to be another version of the same public
    project. Any other dependency may be the index's namesake of a private package.
    """
    if not theirs or package.read_text("REQUESTED") is not None:
        return True
    return _is_same_public_project(package, theirs) and version_of(package) != theirs.version


def may_serve_as_dependency(package: metadata.Distribution, theirs: CatalogEntry | None) -> bool:
    """Whether a package in someone else's environment is left alone, unless the user names it.

    Replacing a build of numpy or torch there could break much. Comparing a pure package costs
    nothing, and a namesake of a private one must not stay.
    """
    if not theirs:
        return True
    is_comparable = theirs.fingerprint.is_pure and version_of(package) == theirs.version
    return _is_same_public_project(package, theirs) and not is_comparable


def _is_same_public_project(package: metadata.Distribution, theirs: CatalogEntry) -> bool:
    described = theirs.metadata["METADATA"].splitlines()
    summaries = [f"{key}: {value}" for key, value in fields(package) if key == "Summary"]
    is_same = summaries == [line for line in described if line.startswith("Summary: ")]
    return is_same and theirs.origin in (Origin.INDEX, Origin.REBUILT)
