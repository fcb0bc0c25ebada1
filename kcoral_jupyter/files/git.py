"""Ask git what it ignores and what it tracks in a project."""

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

from kcoral_jupyter.files.folder import Folder, Stamp, escaped, root_of, unescaped
from kcoral_jupyter.files.paths import join, parents


class Git:
    """The git program's view of a project's root, with the rules of its parents and of the user.

    A project that is in no repository has its `.gitignore` files obeyed all the same.
    """

    def __init__(self, root: Path) -> None:
        self.is_installed = bool(shutil.which("git"))
        self._root = root
        self._tracked: set[str] = set()
        self._tracked_as_of: Stamp | None = None

    def ignored(self, paths: Collection[str]) -> set[str]:
        """The paths that git ignores. If git cannot say, all count as ignored, which is safer."""
        if not paths:
            return set()
        # The prefix keeps git from reading a leading colon as magic.
        asked = b"".join(os.fsencode(f"./{unescaped(path)}\0") for path in paths)
        words = "check-ignore", "--no-index", "--stdin", "-z"
        found = self.run(*words, stdin=asked) if self._index else self._run_outside(words, asked)
        if found is None:
            return set(paths)
        ignored = (path.removeprefix("./") for path in _split(found))
        return {path for path in ignored if not self.is_tracked(path)}

    def is_tracked(self, path: str) -> bool:
        """Whether git has a file at this path, or below it."""
        if not self._index:
            return False
        stamp = Folder(self._index.parent).stamp(self._index.name)
        if stamp != self._tracked_as_of:
            self._tracked_as_of = stamp
            files = _split(self.run("ls-files", "-z") or b"")
            self._tracked = {each for file in files for each in (file, *parents(file))}
        return path in self._tracked

    @functools.cached_property
    def _index(self) -> Path | None:
        """Where the repository lists its files, or None if there is no repository."""
        found = self.run("rev-parse", "--git-path", "index")
        return self._root / os.fsdecode(found.rstrip(b"\r\n")) if found else None

    def _run_outside(self, words: tuple[str, ...], stdin: bytes) -> bytes | None:
        """Run git with an empty repository, which has the project in its working tree.

        There may be a real one that git will not open, as it is another user's. Its rules count.
        """
        folders = (self._root, *self._root.parents)
        top = next((each for each in folders if os.path.exists(each / ".git")), self._root)
        with tempfile.TemporaryDirectory() as empty:
            Path(empty, "HEAD").write_text("ref: refs/heads/main\n")
            for name in ("objects", "refs", "info"):
                Path(empty, name).mkdir()
            with contextlib.suppress(OSError):
                shutil.copy(top / ".git/info/exclude", Path(empty, "info"))
            return self.run(f"--git-dir={empty}", f"--work-tree={top}", *words, stdin=stdin)

    def run(self, *words: str, stdin: bytes = b"", env: Mapping[str, str] = {}) -> bytes | None:
        """Git's output, or None if it fails. The status 1 only means that nothing matched."""
        try:
            ran = subprocess.run(
                ["git", *words],
                input=stdin,
                capture_output=True,
                cwd=self._root,
                env={**os.environ, "GIT_FLUSH": "0", **env},
                start_new_session=True,  # Jupyter interrupts the kernel's whole process group.
            )
        except OSError:
            return None
        return ran.stdout if ran.returncode == 0 or not (ran.stderr or ran.returncode < 0) else None


def ignored_in(roots: Mapping[str, Git], paths: Collection[str]) -> set[str]:
    """The paths, of the project or of a mount, that git ignores. `roots` is by prefix."""
    found: set[str] = set()
    for root, git in roots.items():
        inside = [p.removeprefix(root).lstrip("/") for p in paths if root_of(p) == root]
        found.update(join(root, path) for path in git.ignored(inside))
    return found


def _split(output: bytes) -> list[str]:
    return [escaped(os.fsdecode(each)) for each in output.split(b"\0") if each]
