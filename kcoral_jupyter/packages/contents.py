"""A package's files: list them, hash them, and pack them as a wheel."""

import base64
import contextlib
import csv
import hashlib
import io
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

from kcoral_jupyter.packages import installed
from kcoral_jupyter.wire.packages import Fingerprint

_NOT_CONTENT = re.compile(r"^(\.\.|/|bin/)|\.(dist|egg)-info/|__pycache__/|\.pyc$")
"""Commands, metadata and bytecode, all of which depend on the installer."""
_COMPILED = (".so", ".pyd", ".dylib")
_WRITTEN_BY_A_BUILD = re.compile(
    r"(^|/)_*(version|(build_?)?(config|info)|distributor_init)_*\.py$|^cv2/typing/"
)
_WINDOWS_PATCH = re.compile(rb'("""""" )?# start delvewheel patch.*?# end delvewheel patch', re.S)
_TAG = re.compile(r"^Tag: *(\S+)", re.MULTILINE)
_PURE_WHEEL = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


class Contents:
    """The files of one installed package, by their paths from the folder that it imports from.

    Hashing a whole environment would take many seconds. So a file has the hash that the package's
    `RECORD` gives, unless its size or its date shows that it has been edited since.
    """

    def __init__(self, package: metadata.Distribution) -> None:
        self.package = package
        self.is_editable = _is_editable(package)
        self.places: dict[str, str] = {}
        self._recorded: dict[str, tuple[str, str]] = {}
        self._recorded_at = 0.0
        site = str(package.locate_file(""))
        record = "" if self.is_editable else package.read_text("RECORD") or ""
        for path, digest, size, *_ in (row for row in csv.reader(record.splitlines()) if row[2:]):
            if path.endswith(".dist-info/RECORD"):
                with contextlib.suppress(OSError):
                    self._recorded_at = os.stat(f"{site}/{path}").st_mtime
            elif not _NOT_CONTENT.search(path):
                self.places[path] = f"{site}/{path}"
                self._recorded[path] = digest, size
        if not record:
            self.places = dict(_found_on_disk(package))

    def fingerprint(self, trusts_record: bool = True) -> Fingerprint:
        tags = sorted(_TAG.findall(self.package.read_text("WHEEL") or ""))
        is_portable = not tags or any(tag.endswith("-any") for tag in tags)
        is_pure = is_portable and not any(path.endswith(_COMPILED) for path in self.places)
        hashes = {}
        for path in self.places:
            with contextlib.suppress(OSError):  # A file that has been deleted is not part of it.
                hashes[path] = self._hash(path, trusts_record)
        sources = self._telling({k: v for k, v in hashes.items() if _is_source(k)})
        hashes["entry points"] = "".join((self.package.read_text("entry_points.txt") or "").split())
        return Fingerprint(tags, is_pure, _digest(hashes), _digest(sources) if sources else "")

    def source_hashes(self) -> dict[str, str]:
        """A hash of each Python file, which leaves out what a build for Windows changes."""
        hashes = {}
        for path in filter(_is_source, self.places):
            with contextlib.suppress(OSError):
                text = _WINDOWS_PATCH.sub(b"", Path(self.places[path]).read_bytes())
                hashes[path] = _sha256(
                    b"\n".join(line for line in text.splitlines() if line.strip())
                )
        return self._telling(hashes)

    def _telling(self, hashes: dict[str, str]) -> dict[str, str]:
        """What tells this project from another: files that are not empty, and its description."""
        found = {path: digest for path, digest in hashes.items() if digest != _sha256(b"")}
        if summary := dict(installed.fields(self.package)).get("Summary"):
            found["its description"] = summary
        return found

    def _hash(self, path: str, trusts_record: bool) -> str:
        found = os.stat(self.places[path])
        if self.is_editable:  # No index has it, so this need only change when the file does.
            return f"{found.st_size} {found.st_mtime_ns}"
        digest, size = self._recorded.get(path, ("", ""))
        is_untouched = size == str(found.st_size) and found.st_mtime <= self._recorded_at
        if trusts_record and is_untouched and digest.startswith("sha256="):
            return digest.removeprefix("sha256=")
        return _sha256(Path(self.places[path]).read_bytes())


def wheel(package: metadata.Distribution, files: Mapping[str, bytes]) -> tuple[str, bytes]:
    """The name and content of a wheel that has `files`, and the metadata of `package`."""
    header = dict(installed.fields(package))
    stem = "-".join(re.sub(r"[^\w.+!]+", "_", header[key]) for key in ("Name", "Version"))
    about = {
        "METADATA": package.read_text("METADATA") or package.read_text("PKG-INFO"),
        "entry_points.txt": package.read_text("entry_points.txt"),
        "top_level.txt": package.read_text("top_level.txt"),
        "WHEEL": _PURE_WHEEL,
    }
    files = {**files, **{f"{stem}.dist-info/{k}": v.encode() for k, v in about.items() if v}}
    record = io.StringIO()
    rows = csv.writer(record)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = (0o100755 if content.startswith(b"#!") else 0o100644) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED, compresslevel=1)
            rows.writerow([path, f"sha256={_sha256(content)}", len(content)])
        rows.writerow([f"{stem}.dist-info/RECORD", "", ""])
        archive.writestr(f"{stem}.dist-info/RECORD", record.getvalue())
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def _is_editable(package: metadata.Distribution) -> bool:
    """Whether a package is imported straight from its source, where it may be edited."""
    with contextlib.suppress(ValueError, KeyError):
        return bool(json.loads(package.read_text("direct_url.json") or "")["dir_info"]["editable"])
    return not package.read_text("RECORD") and installed.source_of(package) != Path()


def _found_on_disk(package: metadata.Distribution) -> Iterator[tuple[str, str]]:
    """The path and place of each file, for a package that keeps no list of them."""
    source = installed.source_of(package)
    roots = [Path(str(package.locate_file("")))]
    if source != Path():
        pth_files = re.findall(r"^[^,\n]+\.pth(?=,)", package.read_text("RECORD") or "", re.M)
        lines = (line for each in pth_files for line in _lines(roots[0] / each))
        roots = [*map(Path, filter(os.path.isabs, lines)), source / "src", source]
    names = (package.read_text("top_level.txt") or "").split()
    for root in roots:
        inits = root.glob("*/__init__.py") if source != Path() else ()
        own = dict(installed.fields(package))["Name"].lower().replace("-", "_")
        for candidates in (names, [own], [each.parent.name for each in inits]):
            tops = [root / f"{name}{end}" for name in candidates for end in ("", ".py")]
            if places := [place for top in tops for place in _files_at(top)]:
                yield from ((each.relative_to(root).as_posix(), str(each)) for each in places)
                return


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines() if path.exists() else []


def _files_at(top: Path) -> Iterator[Path]:
    if top.is_file():
        yield top
    for folder, below, names in os.walk(top):
        below[:] = [each for each in below if not each.startswith((".", "__pycache__"))]
        yield from (Path(folder, each) for each in names if not each.startswith("."))


def _is_source(path: str) -> bool:
    return path.endswith(".py") and not _WRITTEN_BY_A_BUILD.search(path)


def _sha256(content: bytes) -> str:
    """In the form that `RECORD` has."""
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


def _digest(hashes: dict[str, str]) -> str:
    return _sha256(repr(sorted(hashes.items())).encode())
