"""Make the skeleton of a repository: as much of its `.git` as tells which code is running.

A whole `.git` is too large and too private to send, and a shallow clone still has every file of a
commit. So git is asked for just these parts:

- The names of branches and tags, a few harmless settings, and the rules for what is ignored.
- HEAD's commit and its trees, which hold names and hashes but no content.
- The commit graph, which holds only hashes and dates, and the commits that tags and the upstream
  name. With those, git counts commits for `describe` and `status`, and can show no other.
- The index. Each unchanged file is marked "assume unchanged", so that git never looks for it.
- Each version of the files that have changed. A line of text stands in for one that must stay.

`worktree.json` and `worktree/` describe the working tree, for the worker's `git_shim`.
All of git's writing goes to a scratch folder, and none to the user's repository.
`Repositories` answers a worker's request, with a `Skeleton` for each repository in use.
"""

import contextlib
import functools
import json
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from kcoral_jupyter.errors import CannotMove
from kcoral_jupyter.files import private_names, selection
from kcoral_jupyter.files.folder import Folder, Stamp, escaped, unescaped
from kcoral_jupyter.files.git import Git
from kcoral_jupyter.files.messages import GetSkeletons, Skeletons
from kcoral_jupyter.files.paths import join, parent
from kcoral_jupyter.files.privacy import Reason
from kcoral_jupyter.files.project import repository_of
from kcoral_jupyter.files.sync_state import SyncState

Files = dict[str, bytes]
"""The content of each file of a skeleton, by its path in `.git`."""

_SETTINGS = re.compile(
    r"remote\..+\.(url|fetch)|branch\..+\.(remote|merge)|user\.(name|email)|status\.\w+"
    r"|core\.(quotepath|autocrlf|eol|filemode|repositoryformatversion)|extensions\.objectformat"
    r"|diff\.(algorithm|context|renames|noprefix|mnemonicprefix)|log\.(date|decorate)"
)
# Over http, a token may be given as the user's name. Over ssh, that name is part of the address.
_LOGIN = re.compile(r"(?<=://)[^/]*:[^/]*@|(?<!ssh://)(?<=://)[^/]*@|\?.*")
_OPTIONS = (
    "--no-optional-locks", "-c", "core.hooksPath=/dev/null", "-c", "core.splitIndex=false",
    "-c", "core.untrackedCache=false", "-c", "core.fsmonitor=", "-c", "index.sparse=false",
)  # fmt: skip
_FIELDS = {"1": 8, "u": 10, "?": 1}
"""By its first letter, how many fields come before the path in a line of `git status`."""
_SUBMODULE = "160000"
_LARGEST = 64 << 20
_LARGEST_UNASKED = 256 << 10
"""Any program may run git, but `!ls` must not wait for each autosave of a large notebook."""


class Repositories:
    """The repositories of the project, of its mounts, and of the folders in use within them."""

    def __init__(self, state: SyncState) -> None:
        self._state = state
        self._skeletons: dict[tuple[Path, str], Skeleton] = {}
        self._sent: dict[str, Files] = {}
        self._version = ""

    def answer(self, request: GetSkeletons) -> Skeletons:
        state = self._state
        state.look_again()
        nested = (parent(path) for path in state.index.stamps if path.endswith("/.git"))
        known = self._sent if request.version == self._version else {}
        largest = _LARGEST if request.names_git else _LARGEST_UNASKED
        self._sent = {}
        self._version = uuid.uuid4().hex
        changes = {}
        for path in {*state.folder.roots, *filter(state.is_known, nested)}:
            root = Path(state.folder.place(path))
            if not (top := repository_of(root)):
                continue
            if (top, path) not in self._skeletons:
                is_private = functools.partial(self._stays, path)
                self._skeletons[top, path] = Skeleton(top, root, is_private)
            results, named = _within(path, state.newer.paths), _within(path, request.named)
            if files := self._skeletons[top, path].files(results, named, largest):
                self._sent[path] = files
                old = known.get(path, {})
                changes[path] = {p: None if old.get(p) == new else new for p, new in files.items()}
        return Skeletons(self._version, changes)

    def _stays(self, folder: str, name: str) -> bool:
        """Whether a tracked file is private. Git may have versions of one that has been deleted."""
        path = join(folder, escaped(name))
        reason = self._state.privacy.why_withheld(path, self._state.folder.stamp(path) or Stamp(0))
        return reason not in (None, Reason.HIDDEN, Reason.TOOLING)


class Skeleton:
    """Makes the skeleton of the repository at `top`, which holds the synced folder `root`.

    `is_private` tells whether the content of a path, from `root`, must stay on this machine.
    """

    def __init__(self, top: Path, root: Path, is_private: Callable[[str], bool]) -> None:
        self.top = top
        self._prefix = "".join(f"{name}/" for name in root.relative_to(self.top).parts)
        self._is_private = is_private
        self._git = Git(self.top)
        self._env: dict[str, str] = {}
        self._made: dict[str, tuple[object, Files]] = {}

    def files(self, results: set[str], named: set[str], largest: int) -> Files:
        """The skeleton as of now, with no version of a file that is over `largest` bytes.

        The worker has changed its `results`, and may be about to change what is `named`.
        """
        self._env = {}
        try:
            return self._ask_git(results, named, largest)
        except (CannotMove, OSError):
            # With no git that will open it, code can still find the folder and read the commit.
            git = self.top / ".git"
            found = [git / "HEAD", git / "packed-refs", *git.glob("refs/heads/**/*")]
            return {escaped(p.relative_to(git).as_posix()): _read(p) for p in found if p.is_file()}

    def _ask_git(self, results: set[str], named: set[str], largest: int) -> Files:
        options = "--porcelain=v2 -z --branch --no-ahead-behind --no-renames --untracked-files=all"
        lines = _split(self._run("status", *options.split()))
        branch = dict(line[2:].split(" ", 1) for line in lines if line[0] == "#")
        changes = [line.split(" ", _FIELDS[line[0]]) for line in lines if line[0] != "#"]
        refs = self._run("show-ref", "--dereference").decode(errors="surrogateescape")
        places = "--git-path index --git-path objects --git-path info/exclude"
        found = self._run("rev-parse", *places.split()).splitlines()
        index, objects, exclude = (self.top / os.fsdecode(each) for each in found)
        settings = self._settings(exclude)

        # The two halves are slow to make, so each is made again only if what it depends on changes.
        folder = Folder(self.top)
        edited = (row[-1] for row in changes if row[0] != "?" or "/.git" in f"/{row[-1]}")
        stamps = [(folder.stamp(path), self._stays(path)) for path in edited]
        wanted = {self._prefix + path for path in results | named}
        state = branch, changes, stamps, wanted, sorted(results), largest
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "info").mkdir()
            Path(scratch, "info/alternates").write_bytes(os.fsencode(objects))
            self._env = {"GIT_OBJECT_DIRECTORY": scratch, "GIT_INDEX_FILE": f"{scratch}/index"}
            if self._made.get("commit", [None])[0] != (branch, refs):
                self._made["commit"] = (branch, refs), self._commit(branch, refs, Path(scratch))
            if self._made.get("worktree", [None])[0] != state:
                with contextlib.suppress(FileNotFoundError):  # Nothing has been added yet.
                    shutil.copy2(index, scratch + "/index")
                self._made["worktree"] = state, self._worktree(changes, wanted, results, largest)
        files = self._made["commit"][1] | self._made["worktree"][1]
        return files | {"config": files["config"] + settings[0], "info/exclude": settings[1]}

    def _settings(self, exclude: Path) -> tuple[bytes, bytes]:
        """The settings that may go, and the user's own rules for what is ignored."""
        pairs = [each.partition("\n")[::2] for each in _split(self._run("config", "-z", "--list"))]
        config = ""
        for name, value in pairs:
            if _SETTINGS.fullmatch(name):
                section, _, key = name.rpartition(".")
                section, dot, subsection = section.partition(".")
                header = f"{section} {_quoted(subsection)}" if dot else section
                config += f"[{header}]\n{key} = {_quoted(_LOGIN.sub('', value or 'true'))}\n"
        default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
        ignore = self.top / os.path.expanduser(dict(pairs).get("core.excludesfile", default))
        return os.fsencode(config), _read(ignore) + b"\n" + _read(exclude)

    def _commit(self, branch: dict[str, str], refs: str, scratch: Path) -> Files:
        """The part that changes only with a commit, a switch or a tag."""
        head, name = branch["branch.oid"], branch["branch.head"]
        packed = "# pack-refs with: peeled fully-peeled \n"
        for oid, ref in re.findall(r"^(\w+) (refs/(?:heads|tags|remotes)/.+)", refs, re.MULTILINE):
            packed += f"^{oid}\n" if ref.endswith("^{}") else f"{oid} {ref}\n"
        texts = {"packed-refs": packed, "HEAD": f"ref: refs/heads/{name}\n"}
        texts["config"] = "[core]\nexcludesFile = /dev/null\nsafecrlf = false\ncommitGraph = true\n"
        files: Files = {}
        if name == "(detached)":  # Git tells where HEAD was detached by the last such line.
            form = "--format=%H %H - <> 1 +0000%x09%gs"
            last = self._run("log", "-g", "-1", "--grep-reflog=^checkout: moving", form)
            files["logs/HEAD"] = last
        if head != "(initial)":
            texts["HEAD" if name == "(detached)" else escaped(f"refs/heads/{name}")] = f"{head}\n"
            # The length of a short hash depends on how many objects there are.
            texts["config"] += f"abbrev = {len(self._run('rev-parse', '--short', head).strip())}\n"
            form = "--format=%(objectname) %(*objectname)"
            tags = self._run("for-each-ref", form, "refs/tags").decode().split()
            listed = self._run("ls-tree", "-rd", head).decode("latin-1")
            trees = re.findall(r"^\d+ tree (\w+)", listed, re.MULTILINE)
            tips = [head, branch.get("branch.upstream", head), *tags]
            commits = []
            for oid, kind, content in self._objects([*tips, f"{head}^{{tree}}", *trees]):
                files |= _loose(oid, kind, content)
                if kind == "commit":
                    commits.append(f"{oid}\n")
            with contextlib.suppress(CannotMove):
                words = "commit-graph", "write", "--stdin-commits", "--no-changed-paths"
                self._run(*words, stdin="".join(commits))
            if graph := _read(scratch / "info/commit-graph"):
                files["objects/info/commit-graph"] = graph
            else:  # Git makes none for a shallow clone.
                texts["shallow"] = "".join(commits)
        return files | {path: os.fsencode(text) for path, text in texts.items()}

    def _worktree(
        self, changes: list[list[str]], wanted: set[str], results: set[str], largest: int
    ) -> Files:
        """The index, and how the working tree differs from it."""
        staged = self._staged()
        tracked = [row for row in changes if row[0] != "?"]
        untracked = [row[-1] for row in changes if row[0] == "?"]
        edited = [row for row in tracked if row[0] == "u" or row[1][1] != "."]
        unchanged = sorted(staged.keys() - {row[-1] for row in edited})
        self._run("update-index", "--assume-unchanged", "-z", "--stdin", stdin="\0".join(unchanged))
        files = {"index": _read(Path(self._env["GIT_INDEX_FILE"]))} if staged else {}

        # Git stores each edited file as `git add` would, so the worker needs none of its filters.
        modes = {row[-1]: row[6 if row[0] == "u" else 5] for row in edited}
        modes = {path: mode for path, mode in modes.items() if int(mode)}
        sizes = {p: os.lstat(self.top / p).st_size for p in modes if modes[p] != _SUBMODULE}
        withheld = {path for path in sizes if sizes[path] > largest or self._stays(path)}
        self._run("update-index", "-z", "--stdin", stdin="\0".join(sizes.keys() - withheld))
        stored = self._staged()
        current = {path: stored[path] for path in sizes.keys() - withheld}
        versions = {(path, staged[path]) for path in wanted & staged.keys()}
        versions.update((row[-1], oid) for row in tracked for oid in row[6:-1] if len(oid) > 6)
        contents = self._contents(versions | set(current.items()), largest)

        for path, oid in versions:
            if oid.strip("0") and oid not in contents:
                withheld.add(path)
                files |= _loose(oid, "blob", f"{oid} stays on the laptop\n".encode())
            elif oid in contents:
                files |= _loose(oid, "blob", contents[oid])
        withheld.update(path for path, oid in current.items() if oid not in contents)
        present = dict.fromkeys(untracked, ("100644", ""))
        for path, mode in modes.items():
            present[path] = mode, (name := current.get(path, "withheld"))
            files[f"worktree/{name}"] = contents.get(name, b"This stays on the laptop.\n")
        for number, path in enumerate([*unchanged, *untracked]):
            if path.rpartition("/")[2] in (".gitignore", ".gitattributes", ".gitmodules"):
                present[path] = "100644", str(number)
                files[f"worktree/{number}"] = _read(self.top / path)
        submodules = {row[-1] for row in tracked if row[2] != "N..."}
        described = {
            "prefix": self._prefix,
            "unchanged": unchanged,
            "present": present,
            "withheld": sorted(withheld - submodules),
            "results": sorted(results),
        }
        return files | {"worktree.json": json.dumps(described).encode()}

    def _contents(self, versions: set[tuple[str, str]], largest: int) -> dict[str, bytes]:
        """By hash, the content of each version of a file that may go. The smallest go first."""
        asked = "".join(f"{oid}\n" for path, oid in versions if not self._stays(path))
        listed = self._run("cat-file", "--batch-check", stdin=asked).decode()
        room = selection.BUDGET
        chosen = []
        for size, oid in sorted((int(n), o) for o, n in re.findall(r"(\w+) blob (\d+)", listed)):
            room -= size
            if size <= largest and room >= 0:
                chosen.append(oid)
        found = self._objects(chosen)
        return {oid: data for oid, _, data in found if not private_names.has_private_key(data)}

    def _stays(self, path: str) -> bool:
        return not path.startswith(self._prefix) or self._is_private(path[len(self._prefix) :])

    def _staged(self) -> dict[str, str]:
        """The hash of each file in the index."""
        rows = (line.split("\t", 1) for line in _split(self._run("ls-files", "--stage", "-z")))
        return {path: fields.split()[1] for fields, path in rows}

    def _objects(self, names: Iterable[str]) -> Iterator[tuple[str, str, bytes]]:
        """The hash, kind and content of each named object that exists."""
        output = self._run("cat-file", "--batch", stdin="".join(f"{each}\n" for each in names))
        start = 0
        while start < len(output):
            end = output.index(b"\n", start)
            oid, kind, *size = os.fsdecode(output[start:end]).split()
            start = end + 1
            if size:
                yield oid, kind, output[start : start + int(size[0])]
                start += int(size[0]) + 1

    def _run(self, *words: str, stdin: str = "") -> bytes:
        env = self._env | {"GIT_NO_LAZY_FETCH": "1"}
        output = self._git.run(*_OPTIONS, *words, stdin=os.fsencode(stdin), env=env)
        if output is None:
            raise CannotMove(f"`git {words[0]}` failed in {self.top}.")
        return output


def _within(folder: str, paths: Iterable[str]) -> set[str]:
    """The paths that are in a folder, as git spells them from there."""
    start = join(folder, "")
    return {unescaped(path.removeprefix(start)) for path in paths if path.startswith(start)}


def _loose(oid: str, kind: str, content: bytes) -> Files:
    """An object, as the file that git keeps it in."""
    header = f"{kind} {len(content)}\0".encode()
    return {f"objects/{oid[:2]}/{oid[2:]}": zlib.compress(header + content, 1)}


def _split(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _read(place: Path) -> bytes:
    return place.read_bytes() if place.is_file() else b""
