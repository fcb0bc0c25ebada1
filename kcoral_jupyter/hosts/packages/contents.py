"""A package's files: list them, hash them, and pack them as a wheel."""

import base64
import contextlib
import csv
import hashlib
import io
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

from kcoral_jupyter.hosts.packages import editable, installed
from kcoral_jupyter.hosts.packages.messages import Fingerprint

_NOT_CONTENT = re.compile(r"^(\.\.|/|bin/)|\.(dist|egg)-info/|__pycache__/|\.pyc$")
"""Commands, metadata and bytecode, all of which depend on the installer."""
_BESIDE = re.compile(r"(?:\.\./)+(?:(?:bin|Scripts)/([^/]+)|(?!.*__pycache__)(.+))")
"""A command, or else a data file, that is in the environment but not in `site-packages`."""
_PYTHON_SHEBANG = re.compile(rb"\A#!(.*python.*|/bin/sh\n'''exec'.*\n' ''')")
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
        self.is_editable = editable.is_editable(package)
        self.places: dict[str, str] = {}
        self.beside: dict[str, str] = {}
        """The scripts and data files, by their paths in a wheel's `.data` folder."""
        points = package.entry_points
        self.commands = {each.name for each in points if each.group.endswith("_scripts")}
        self._recorded: dict[str, tuple[str, str]] = {}
        self._recorded_at = 0.0
        site = str(package.locate_file(""))
        record = package.read_text("RECORD") or ""
        for path, digest, size, *_ in (row for row in csv.reader(record.splitlines()) if row[2:]):
            if path.endswith(".dist-info/RECORD"):
                with contextlib.suppress(OSError):
                    self._recorded_at = os.stat(f"{site}/{path}").st_mtime
            elif not _NOT_CONTENT.search(path):
                self.places[path] = f"{site}/{path}"
                self._recorded[path] = digest, size
            elif match := _BESIDE.fullmatch(path):
                self._add_beside(match[1], match[2], f"{site}/{path}")
        if self.is_editable or not record:
            self.places = dict(_found_on_disk(package))

    def _add_beside(self, script: str | None, data: str | None, place: str) -> None:
        if not script:
            self.beside[f"data/{data}"] = place
        elif (command := script.removesuffix(".exe")) not in self.commands:
            self.commands.add(command)
            self.beside[f"scripts/{script}"] = place

    def modules(self) -> list[str]:
        """The outermost modules, with those in a folder that one of its `.pth` files adds."""
        paths = list(self.places)
        for hook in [path for path in paths if path.endswith(".pth") and "/" not in path]:
            with contextlib.suppress(OSError):
                for line in Path(self.places[hook]).read_text("utf-8", "replace").splitlines():
                    folder = f"{Path(line.strip()).as_posix()}/"
                    paths += [p.removeprefix(folder) for p in self.places if p.startswith(folder)]
        return installed.modules_in("".join(f"{path},\n" for path in paths))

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
                lines = (line for line in text.splitlines() if line.strip())
                hashes[path] = _sha256(b"\n".join(lines))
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


def wheel(
    package: metadata.Distribution, files: Mapping[str, bytes], beside: Mapping[str, bytes] = {}
) -> tuple[str, bytes]:
    """The name and content of a wheel that has the `files`, and the metadata of `package`."""
    header = dict(installed.fields(package))
    stem = "-".join(re.sub(r"[^\w.+!]+", "_", header[key]) for key in ("Name", "Version"))
    about = {
        "METADATA": package.read_text("METADATA") or package.read_text("PKG-INFO"),
        "entry_points.txt": package.read_text("entry_points.txt"),
        "top_level.txt": package.read_text("top_level.txt"),
        "WHEEL": _PURE_WHEEL,
    }
    files = {**files, **{f"{stem}.dist-info/{k}": v.encode() for k, v in about.items() if v}}
    for path, content in beside.items():
        if path.startswith("scripts/"):  # The installer puts the host's Python in its place.
            content = _PYTHON_SHEBANG.sub(b"#!python", content)
        files[f"{stem}.data/{path}"] = content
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


def _found_on_disk(package: metadata.Distribution) -> Iterator[tuple[str, str]]:
    """The path and place of each file, for a package that keeps no list of them."""
    for path, top in editable.module_places(package).items():
        if top.is_file():
            yield path, str(top)
        for folder, below, names in os.walk(top):
            below[:] = [each for each in below if not each.startswith((".", "__pycache__"))]
            for place in (Path(folder, each) for each in names if not each.startswith(".")):
                yield (path / place.relative_to(top)).as_posix(), str(place)


def _is_source(path: str) -> bool:
    return path.endswith(".py") and not _WRITTEN_BY_A_BUILD.search(path)


def _sha256(content: bytes) -> str:
    """In the form that `RECORD` has."""
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


def _digest(hashes: dict[str, str]) -> str:
    return _sha256(repr(sorted(hashes.items())).encode())
