"""Made-up packages: as wheels in a folder that serves as an index, and as installed files."""

import base64
import hashlib
import shutil
import zipfile
from dataclasses import dataclass, field

PURE = "py3-none-any"
LINUX = "py3-none-linux_x86_64.linux_aarch64"
MAC = "py3-none-macosx_14_0_arm64"


@dataclass
class Made:
    """A package. `files` is the code of its one module, or else a dict by path."""

    name: str
    files: str | dict
    version: str = "1.0"
    needs: list = field(default_factory=list)
    tag: str = PURE
    entry_points: str = ""
    summary: str = ""

    def publish(self, index):
        """Put its wheel in a folder."""
        index.mkdir(exist_ok=True)
        with zipfile.ZipFile(index / f"{self.name}-{self.version}-{self.tag}.whl", "w") as wheel:
            for path, text in self._listed({}).items():
                wheel.writestr(path, text)
        return self

    def install(self, site, installer="pip", direct_url=""):
        """Write it in a `site-packages`, in place of any other version."""
        uninstall(self.name, site)
        more = {"INSTALLER": installer} | ({"direct_url.json": direct_url} if direct_url else {})
        for path, text in self._listed(more).items():
            (site / path).parent.mkdir(parents=True, exist_ok=True)
            (site / path).write_bytes(text.encode())
        return self

    def _listed(self, more):
        header = [f"Name: {self.name}", f"Version: {self.version}", f"Summary: {self.summary}"]
        header += [f"Requires-Dist: {each}" for each in self.needs]
        python, abi, platforms = self.tag.split("-")
        tags = "".join(f"Tag: {python}-{abi}-{each}\n" for each in platforms.split("."))
        about = {
            "METADATA": "\n".join(["Metadata-Version: 2.1", *header, ""]),
            "WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\n{tags}",
            "entry_points.txt": self.entry_points,
            **more,
        }
        info = f"{self.name}-{self.version}.dist-info"
        files = self.files if isinstance(self.files, dict) else {f"{self.name}.py": self.files}
        files = files | {f"{info}/{name}": text for name, text in about.items()}
        record = "".join(_row(path, text.encode()) for path, text in files.items())
        return files | {f"{info}/RECORD": f"{record}{info}/RECORD,,\n"}


def uninstall(name, site):
    for info in site.glob(f"{name}-*.dist-info"):
        for row in (info / "RECORD").read_text().splitlines():
            (site / row.partition(",")[0]).unlink(missing_ok=True)
        shutil.rmtree(info)


def _row(path, content):
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{path},sha256={digest},{len(content)}\n"
