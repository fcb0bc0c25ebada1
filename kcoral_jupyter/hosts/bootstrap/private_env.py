"""A virtual environment that we made in the user's cache folder, and may install into unasked.

kcoral-jupyter/MACHINE/uv, uv-cache/, pythons/
                       envs/NAME/              one for each environment of a laptop
                       envs/NAME/release.json  which release it has; written last
                       envs/NAME/pending.txt   what an unfinished step was installing
                       envs/NAME/ledger.json   what we have installed, and what each stands for
                       envs/NAME/catalogs/     the packages that the laptop had when last seen
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Callable, Iterator

from kcoral_jupyter.hosts.bootstrap.get_uv import dead_extra_indexes, download_uv
from kcoral_jupyter.hosts.bootstrap.indexes import has_index, normalized, uv_variables
from kcoral_jupyter.hosts.bootstrap.installer import run_installer
from kcoral_jupyter.hosts.bootstrap.messages import HostError, IndexUnreachable, without_credentials

_ANY_PYTHON = ">=3.10"


def is_private(prefix: str) -> bool:
    """Whether the environment at `prefix` is one of ours."""
    return Path(prefix, "release.json").exists() and Path(prefix).parent.name == "envs"


def names_in(requirements: "list[str]") -> "list[str]":
    """The name with which each requirement begins."""
    return [normalized(re.split(r"[^\w.-]", each)[0]) for each in requirements]


def remove_loose_bytecode(environment: Path) -> None:
    """Delete the bytecode of one-file packages, which uv leaves when it replaces them.

    Python would run it if the new file had the old one's size, and was unpacked in the same second.
    """
    for folder in environment.glob("lib/*/site-packages/__pycache__"):
        shutil.rmtree(folder, ignore_errors=True)


def _store(path: Path, value: object) -> None:
    """Write JSON whole or not at all."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value))
    draft.rename(path)


def _has_locks(folder: Path) -> bool:
    """Whether `flock` works in a folder. On NFS and Lustre, that is the site's choice."""
    with tempfile.TemporaryFile(dir=folder) as file, contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX)
        return True
    return False


class PrivateEnv:
    """One of our environments. All that changes it must be done under `locked`."""

    def __init__(
        self, path: Path, index_options: "list[tuple[str, str]]", progress: Callable[[str], None]
    ) -> None:
        self.path = path
        self.python = str(path / "bin" / "python")
        self._root = path.parent.parent
        self._pending = path / "pending.txt"
        self._record = path / "release.json"
        self._ledger = path / "ledger.json"
        self._index_options = index_options
        self._progress = progress
        self._dead_indexes: list[str] | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for other notebooks' installations, and finish any that was interrupted."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock(Path(f"{self.path}.lock")):
            if self._pending.exists() and self.record:
                self._finish_interrupted()
            yield

    @property
    def record(self) -> "dict[str, object]":
        """What was last given to `finish`. Empty if the environment has to be made anew."""
        with contextlib.suppress(OSError, ValueError):
            if os.path.exists(self.python):
                return dict(json.loads(self._record.read_text()))
        return {}

    def finish(self, record: "dict[str, object]") -> None:
        _store(self._record, record)

    def installed(self) -> "dict[str, str]":
        """The packages that we have installed, by version. An unfinished one is left out."""
        return {name: version for name, (version, _) in self._entries().items()}

    def matched(self) -> "dict[str, str]":
        """For each package of ours, the digest of the notebook's one that it stands for, or ""."""
        return {name: digest for name, (_, digest) in self._entries().items()}

    def changed_at(self) -> int:
        """A number that changes with each of our installations."""
        return self._ledger.stat().st_mtime_ns if self._ledger.exists() else 0

    def chosen(self) -> "dict[str, str]":
        """The packages that the user has installed, as with `%pip`. We leave them alone."""
        ours = {*self._entries(), *self._unfinished()}
        return {name: version for name, version, _ in self._listed() if name not in ours}

    def _entries(self) -> "dict[str, list[str]]":
        """The ledger, less what has been replaced since. Without one, all that uv has installed."""
        present = {name: version for name, version, is_by_uv in self._listed() if is_by_uv}
        ledger = {name: [version, ""] for name, version in present.items()}
        with contextlib.suppress(FileNotFoundError):
            ledger = json.loads(self._ledger.read_text())
        names = ledger.keys() - self._unfinished()
        return {name: ledger[name] for name in names if ledger[name][0] == present.get(name)}

    def _unfinished(self) -> "list[str]":
        with contextlib.suppress(FileNotFoundError):
            return names_in(self._pending.read_text("utf-8").splitlines())
        return []

    def _listed(self) -> "Iterator[tuple[str, str, bool]]":
        """Each package's name and version, and whether uv has installed it."""
        for installer in self.path.glob("lib/*/site-packages/*.dist-info/INSTALLER"):
            name, _, version = installer.parent.stem.partition("-")
            with contextlib.suppress(FileNotFoundError):  # Another notebook is replacing it.
                yield normalized(name), version, installer.read_text().strip() == "uv"

    def create(self, python: str) -> None:
        """Start afresh, with that version of Python if the host has it or uv can download it.

        Triton and `torch.compile` build against `Python.h`, which a system's Python often lacks.
        Then another on the PATH, or one of uv's, is taken if it can be had.
        """

        def make(*options: str) -> bool:
            """Make the environment, and return whether its Python has headers."""
            shutil.rmtree(self.path, ignore_errors=True)
            self._uv("venv", "--quiet", "--no-project", *options, str(self.path))
            ask = "import sysconfig; print(sysconfig.get_path('include'))"
            include = os.fsdecode(subprocess.check_output([self.python, "-Ic", ask]).strip())
            return Path(include, "Python.h").exists()

        self._uv("--version")  # A failure to get uv is not one to get Python.
        try:
            if make("--python", python):
                return
            self._progress(f"The host's Python {python} has no headers. Looking for one that has")
            on_path = (shutil.which(f"python{python}", path=each) for each in os.get_exec_path())
            others = [["--python", each] for each in on_path if each]
            for options in [*others, ["--python-preference=only-managed", "--python", python]]:
                with contextlib.suppress(HostError):
                    if make(*options):
                        return
            make("--python", python)
        except HostError:
            self._progress(f"Python {python} cannot be had here. Looking for another")
            only_present = "--no-python-downloads", "--no-project"
            try:
                self._uv("venv", "--quiet", *only_present, "--python", _ANY_PYTHON, str(self.path))
            except HostError:
                raise HostError(
                    f"The host has no Python {_ANY_PYTHON}, and uv could not download one. Put one "
                    "on the PATH there, or set UV_PYTHON_INSTALL_MIRROR."
                ) from None

    def unpack(self, pins: "list[str]", folder: str, options: "list[str]") -> None:
        """Put the index's wheels under a prefix of their own, where nothing in them runs.

        `--target` would mix a wheel's other data, such as a manual page, with its modules.
        """
        only_wheels = "--no-deps", "--no-build", "--link-mode=symlink", "--no-compile"
        self._pip("install", *only_wheels, "--prefix", folder, *options, *pins)

    def resolve(
        self, requirements: "list[str]", preferred: "dict[str, str]", options: "list[str]"
    ) -> "list[str]":
        """Pins for `requirements` and all they need, at the `preferred` versions where they fit."""
        versions = {**self.installed(), **preferred, **self.chosen()}
        with tempfile.TemporaryDirectory() as folder:
            asked = Path(folder, "requirements.in")
            asked.write_text("\n".join(requirements), "utf-8")
            resolved = Path(folder, "requirements.txt")
            # uv keeps what it can of an earlier result.
            resolved.write_text("".join(f"{name}=={at}\n" for name, at in versions.items()))
            plain = "--quiet", "--no-header", "--no-annotate"
            self._pip("compile", *plain, *options, str(asked), "-o", str(resolved))
            return resolved.read_text("utf-8").splitlines()

    def install(
        self, pins: "list[str]", digests: "dict[str, str]", stale: "list[str]", options: "list[str]"
    ) -> None:
        """Uninstall the `stale` packages, install exactly the `pins`, and enter the `digests`."""
        entries = self._entries()
        # Another notebook may have been quicker.
        done = [f"{n}==={at}" for n, (at, digest) in entries.items() if digests.get(n) == digest]
        pins = [pin for pin in pins if pin not in done]
        # uv would take a package of the same version for the same package.
        present = {name for name, _, _ in self._listed()} & digests.keys()
        again = [f"--reinstall-package={name}" for name in names_in(pins) if name in present]
        if stale:
            self._uv("pip", "uninstall", "--python", self.python, *stale)
        if pins:
            self._pending.write_text("\n".join(pins), "utf-8")
            try:
                self._install_pending(*options, *again)
            except HostError:  # uv changes nothing until it has all the files.
                self._pending.unlink()
                raise
        entries = self._entries()
        self._write_ledger({n: [entries[n][0], digests[n]] for n in digests if n in entries})

    def _finish_interrupted(self) -> None:
        """Repeat an interrupted step. If it cannot succeed, what it has left is checked later."""
        try:
            self._install_pending("--reinstall")
        except IndexUnreachable:
            raise
        except HostError:
            self._end_pending()

    def _install_pending(self, *options: str) -> None:
        remove_loose_bytecode(self.path)
        self._pip("install", "--no-deps", "--compile-bytecode", *options, "-r", str(self._pending))
        self._end_pending()

    def _end_pending(self) -> None:
        names = self._unfinished()
        self._write_ledger({name: [at, ""] for name, at, _ in self._listed() if name in names})
        self._pending.unlink()

    def _write_ledger(self, changes: "dict[str, list[str]]") -> None:
        _store(self._ledger, {**self._entries(), **changes})

    def _pip(self, verb: str, *arguments: str) -> None:
        if not has_index(uv_variables(self._index_options)):
            arguments = ("--no-index", *arguments)
        self._uv("pip", verb, "--python", self.python, *arguments)

    def _uv(self, *arguments: str) -> None:
        variables = uv_variables(self._index_options)
        variables.setdefault("UV_CACHE_DIR", str(self._root / "uv-cache"))
        variables.setdefault("UV_PYTHON_INSTALL_DIR", str(self._root / "pythons"))
        # uv compiles with a Python for each core, and a login node limits a user's processes.
        variables.setdefault("UV_CONCURRENT_INSTALLS", str(min(os.cpu_count() or 1, 8)))
        self._skip_dead_indexes(variables)
        uv = self._root / "uv"
        if not _has_locks(self._root):  # uv's cache needs them.
            variables.setdefault("UV_NO_CACHE", "1")
        with self._lock(self._root / "uv.lock"):
            if not (uv.exists() or shutil.which("uv")):
                self._progress("Downloading uv")
                download_uv(uv, variables)
        command = [str(uv) if uv.exists() else "uv", "--color=never", *arguments]
        run_installer(command, variables, self._progress)

    def _skip_dead_indexes(self, variables: "dict[str, str]") -> None:
        """Do without the host's extra indexes that are down, as pip does. uv would fail."""
        if self._dead_indexes is None:
            named = [value for _, value in self._index_options]
            self._dead_indexes = [url for url in dead_extra_indexes(variables) if url not in named]
            for url in self._dead_indexes:
                self._progress(f"Skipping {without_credentials(url)}, which does not answer")
        if self._dead_indexes:
            extras = variables.get("UV_EXTRA_INDEX_URL", "").split()
            alive = (url for url in extras if url not in self._dead_indexes)
            variables["UV_EXTRA_INDEX_URL"] = " ".join(alive)

    @contextlib.contextmanager
    def _lock(self, path: Path) -> Iterator[None]:
        if not _has_locks(path.parent):  # Then only this machine's installations take turns.
            path = Path(tempfile.gettempdir(), f"kcoral-{os.getuid()}-{path.name}")
        with open(path, "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._progress("Waiting for another notebook's installation")
                fcntl.flock(file, fcntl.LOCK_EX)
            yield
