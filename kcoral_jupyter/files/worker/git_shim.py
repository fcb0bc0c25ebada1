"""The worker's `git` command. Outside a skeleton of the laptop's repository, it is git itself.

The copy is no working tree to show to git. It lacks files that the laptop has, which would look
deleted, and it has others in a form that only the laptop's filters can read. So a command that
looks at the working tree runs in a scratch one. That holds only what differs from the index: first
as the laptop has it, and over that what the worker has changed since.

A command that would change the repository is refused, since nothing in `.git` is downloaded.

This file runs as a script, with only the standard library. Its first argument is the real git.
"""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

_PLAIN = (
    "apply", "cat-file", "check-ref-format", "clone", "credential", "for-each-ref", "hash-object",
    "help", "init", "ls-remote", "rev-parse", "var", "version",
)  # fmt: skip
"""The commands that git can run on a skeleton as it is."""
_READS_HISTORY = (
    "log", "ls-tree", "merge-base", "name-rev", "rev-list", "shortlog", "show", "show-ref",
)  # fmt: skip
_DIFFS = "diff", "diff-files", "diff-index"
_READS_WORKTREE = *_DIFFS, "status", "describe", "ls-files", "check-ignore", "check-attr"
_READS_OR_WRITES = "branch", "config", "remote", "symbolic-ref", "tag"
_SHOWS_NO_CONTENT = {"--name-only", "--name-status", "--raw", "--quiet", "--no-patch", "-s"}
_READS_EACH_TIP = re.compile(r"-[ar]*v+[ar]*|--(verbose|(no-)?(merged|contains))(=.*)?")
"""The options with which git leaves out, in silence, a branch whose commit it lacks."""
_NO_HISTORY = "The worker has no history, and no content but that of changed files."
_WHERE = {"--is-inside-work-tree", "--show-prefix", "--show-cdup"}
_FILE = "100644"
_LINK = "120000"
_SUBMODULE = "160000"
_SMALL = 1 << 20
_TAKES_A_VALUE = "-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env"


def main(git: str, words: list[str]) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Or an interrupt would show a traceback.
    at = 0
    while at < len(words) and words[at].startswith("-"):
        at += 2 if words[at] in _TAKES_A_VALUE else 1
    options = words[:at]
    command, *arguments = words[at:] or ["help"]
    os.environ["GIT_DISCOVERY_ACROSS_FILESYSTEM"] = "1"  # In a sandbox, the copy is a mount.
    found = subprocess.run([git, *options, "rev-parse", "--absolute-git-dir"], capture_output=True)
    skeleton = Path(os.fsdecode(found.stdout[:-1]))
    is_ours = found.returncode == 0 and os.path.exists(skeleton / "copy.json")
    if is_ours:  # The graph names commits that are not here, which later gits would check.
        os.environ["GIT_COMMIT_GRAPH_PARANOIA"] = "0"
    lists_branches = is_ours and command in ("branch", "for-each-ref")
    if lists_branches and any(map(_READS_EACH_TIP.fullmatch, arguments)):
        tips = subprocess.run([git, *options, "show-ref"], capture_output=True)
        if tips.returncode == 128:
            _fail(_NO_HISTORY)
    asks_where = command == "rev-parse" and _WHERE.issuperset(arguments)
    is_plain = command in _PLAIN and not asks_where
    if not is_ours or is_plain or "--no-index" in words or words[at : at + 2] == ["lfs", "install"]:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execv(git, [git, *words])

    is_refresh = command == "update-index" and set(arguments) <= {"-q", "--refresh"}
    if command == "show" and not {"-s", "--no-patch", "--quiet"}.isdisjoint(arguments):
        words[at : at + 1] = "log", "--no-walk"  # `show` would read the parent's files anyway.
    if command in _READS_HISTORY:
        status = subprocess.call([git, *words], close_fds=False)
    elif command in (*_READS_WORKTREE, *_READS_OR_WRITES) or is_refresh or asks_where:
        with tempfile.TemporaryDirectory() as top:
            status = Scratch(git, skeleton, Path(top).resolve()).run(options, command, arguments)
    else:
        _refuse(command)
    has_commits = (skeleton / "objects/info/commit-graph").exists()
    if status == 128 and has_commits and command in (*_DIFFS, *_READS_HISTORY):
        _fail(_NO_HISTORY)
    sys.exit(status)


class Scratch:
    """A repository for one command, with a skeleton's index and the working tree's changes."""

    def __init__(self, git: str, skeleton: Path, top: Path) -> None:
        self._git = git
        self._skeleton = skeleton
        self._top = top
        self._laptop: dict[str, Any] = json.loads((skeleton / "worktree.json").read_bytes())
        self._copy: dict[str, Any] = json.loads((skeleton / "copy.json").read_bytes())
        self._root = Path(self._copy["root"])
        self._env = os.environ | {"GIT_DIR": str(top / ".git"), "GIT_WORK_TREE": str(top)}
        self._unchanged = set(self._laptop["unchanged"])
        self._own = _small_files(skeleton)
        for path, content in self._own.items():
            _write(top / ".git" / path, content)
        (top / ".git/refs").mkdir(exist_ok=True)
        (top / ".git/objects").symlink_to(skeleton / "objects")

    def run(self, options: list[str], command: str, arguments: list[str]) -> int:
        """Run a command as if in the copy, and return its status."""
        settings = []
        for option, value in itertools.pairwise([*options, ""]):
            if option == "-C":
                os.chdir(value or ".")
            elif option == "-c":
                settings += [option, value]
            elif option in ("--no-pager", "-P", "--literal-pathspecs"):
                settings.append(option)
        cwd = self._counterpart(os.getcwd()) or self._top
        cwd.mkdir(parents=True, exist_ok=True)
        if command in _READS_WORKTREE:
            self._fill()
            arguments = [self._translated(each, cwd) for each in arguments]
        if command == "ls-files":  # It alone would take the unchanged files for deleted.
            self._update_index("--skip-worktree", self._unchanged)
        words = [self._git, *settings, command]
        has_content = command == "diff" or not {"-p", "-u", "--patch"}.isdisjoint(arguments)
        if command in _DIFFS and has_content and _SHOWS_NO_CONTENT.isdisjoint(arguments):
            self._refuse_withheld([*words, "--name-only", "-z", *arguments], cwd)
        status = subprocess.call([*words, *arguments], cwd=cwd, env=self._env, close_fds=False)
        if command in _READS_OR_WRITES and _small_files(self._top / ".git") != self._own:
            _refuse(command)
        return status

    def _refuse_withheld(self, listing: list[str], cwd: Path) -> None:
        withheld = set(self._laptop["withheld"])
        if withheld and (shown := withheld.intersection(self._output(listing, cwd, self._env))):
            _fail(
                f"This diff needs {', '.join(sorted(shown))}, which is private, too large or "
                f"outside the project. Add `-- ':(top,exclude){min(shown)}'` to leave it out."
            )

    def _fill(self) -> None:
        """Make the working tree."""
        prefix = self._laptop["prefix"]
        present = self._laptop["present"]
        # With no index, git lists each file of the copy that it does not ignore.
        env = self._env | {"GIT_WORK_TREE": str(self._root), "GIT_INDEX_FILE": f"{self._top}/none"}
        listed = self._output([self._git, "ls-files", "-oz", "--exclude-standard"], self._root, env)
        paths = {*self._unchanged, *present, *(prefix + path for path in listed)}
        inside = (path for path in paths if path.startswith(prefix))
        changed = {path for path in inside if self._has_changed(path.removeprefix(prefix))}

        for path in changed:
            source = self._root / path.removeprefix(prefix)
            if source.is_symlink():
                self._put(path, _LINK, os.fsencode(os.readlink(source)))
            elif source.is_file():
                # Of a new checkpoint, git needs only the name.
                is_tracked = path in self._unchanged or present.get(path, (_FILE, ""))[1]
                is_read = is_tracked or source.stat().st_size < _SMALL
                mode = "100755" if os.access(source, os.X_OK) else _FILE
                self._put(path, mode, source.read_bytes() if is_read else b"")
            elif path.endswith("/"):
                self._put(path, _SUBMODULE, b"")
        for path in present.keys() - changed:
            mode, name = present[path]
            content = (self._skeleton / "worktree" / name).read_bytes() if name else b""
            self._put(path, mode, content)
        if touched := changed & self._unchanged:
            self._unchanged -= touched
            self._update_index("--no-assume-unchanged", touched)
            self._update_index("--refresh", set())

    def _update_index(self, option: str, paths: set[str]) -> None:
        words = [self._git, "update-index", "-q", option, "-z", "--stdin"]
        names = os.fsencode("\0".join(paths))
        subprocess.run(words, input=names, cwd=self._top, env=self._env, capture_output=True)

    def _has_changed(self, path: str) -> bool:
        """Whether the laptop's account of a path of the copy no longer holds."""
        place = f"{self._root}/{path}"
        try:
            changed = os.lstat(place).st_ctime_ns
        except OSError:
            changed = 0
        if changed == self._copy["times"].get(path, 0):
            return False
        # A link may lead to the GPU machine's own data, or stand in for a file that was not sent.
        is_link = os.path.realpath(place) != os.path.normpath(place)
        is_own = not is_link or Path(os.path.realpath(place)).is_relative_to(self._root)
        return is_own and (is_link or path.endswith("/") or not os.path.isdir(place))

    def _put(self, path: str, mode: str, content: bytes) -> None:
        place = self._top / path
        if place.parent.resolve() != place.parent:
            return  # A link has taken a folder's place, and may lead into the copy.
        # The worker may have put a file in place of a folder, or the reverse.
        with contextlib.suppress(FileExistsError, NotADirectoryError):
            if mode == _SUBMODULE or path.endswith("/"):
                own = self._root / path.removeprefix(self._laptop["prefix"]) / ".git"
                found = own if own.is_dir() else self._skeleton
                _write(place / ".git", b"gitdir: " + os.fsencode(found))
            elif mode == _LINK:
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(os.fsdecode(content))
            else:
                _write(place, content, int(mode[3:], 8))

    def _translated(self, argument: str, cwd: Path) -> str:
        """An argument for the scratch tree. Git tells a path from a revision by its being there."""
        if argument.startswith("--output="):
            return f"--output={os.path.abspath(argument.partition('=')[2])}"
        is_absolute = os.path.isabs(argument)
        place = self._counterpart(argument) if is_absolute else cwd / argument
        if place is None:
            return argument
        path = os.path.relpath(place, self._top)
        if path in self._unchanged:
            self._put(path, _FILE, b"")
        elif os.path.isdir(argument) and place.resolve().is_relative_to(self._top):
            place.mkdir(parents=True, exist_ok=True)
        return str(place) if is_absolute else argument

    def _counterpart(self, place: str) -> Path | None:
        """Where the scratch tree has what is at a place here."""
        for start, prefix in (self._root, self._laptop["prefix"]), (self._copy["top"], ""):
            if Path(place).is_relative_to(start):
                return Path(self._top, prefix, Path(place).relative_to(start))
        return None

    def _output(self, words: list[str], cwd: Path, env: dict[str, str]) -> list[str]:
        output = subprocess.run(words, cwd=cwd, env=env, capture_output=True).stdout
        return os.fsdecode(output).split("\0")[:-1]


def _small_files(git: Path) -> dict[Path, bytes]:
    """The files of a repository that are not objects."""
    names = "HEAD", "config", "index", "packed-refs", "shallow", "info/exclude", "logs/HEAD"
    found = [*(git / name for name in names), *git.glob("refs/**/*")]
    return {each.relative_to(git): each.read_bytes() for each in found if each.is_file()}


def _write(place: Path, content: bytes, mode: int = 0o644) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    with open(place, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
        file.write(content)


def _refuse(command: str) -> NoReturn:
    _fail(f"`git {command}` was refused, and nothing has changed. The repository is the laptop's.")


def _fail(reason: str) -> NoReturn:
    advice = "Run it on the laptop: in a local cell or a terminal."
    print(f"kcoral: {reason} {advice}", file=sys.stderr)
    sys.exit(128)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
