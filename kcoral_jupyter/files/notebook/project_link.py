"""How the notebook's folders correspond to those of the worker that it has reached."""

import contextlib

from kcoral_jupyter import home
from kcoral_jupyter.errors import KCoralError
from kcoral_jupyter.files import project
from kcoral_jupyter.files.folder import Folder, Stamp, escaped
from kcoral_jupyter.files.messages import ProjectView
from kcoral_jupyter.files.project import LocalProject
from kcoral_jupyter.hosts.packages import editable, installed
from kcoral_jupyter.link.packets import Ready
from kcoral_jupyter.link.project import Project

_WORTH_REMEMBERING = 64 << 10


class ProjectLink:
    """Pairs the notebook's project with a worker's copy, which may be of another project.

    That is so after `--attach` from another folder. A session that release 0.1.0 opened has no
    project, and its folder stands for the one that the notebook connected from.
    """

    def __init__(self, local: LocalProject, ready: Ready) -> None:
        ours = local.for_server()
        theirs = ready.project
        self.is_own = bool(theirs and theirs.key == ours.key)
        self.prefetches = self.is_own and local.is_marked
        copies = dict(zip(theirs.prefixes, ready.copies, strict=True)) if theirs else {}
        mounts = dict(zip(ours.prefixes[1:], local.mounts, strict=True))
        self.unmounted = [str(each) for prefix, each in mounts.items() if prefix not in copies]
        """The mounts that were asked for, and that the session was opened without."""
        mounts = {prefix: each for prefix, each in mounts.items() if prefix in copies}
        self.folder = Folder(local.root if theirs else local.start, mounts, follows_links=True)
        self._local = local
        folders = [escaped(each.as_posix()) for each in self.folder.roots.values()]
        self._project = Project(ours.key, folders, ours.aliases)
        self.worker_paths = {
            copies.get(prefix, ready.folder): each.as_posix()
            for prefix, each in self.folder.roots.items()
        } | {remote: here for here, remote in local.aliases.items()}
        """The notebook's path for each folder, by the worker's path for it."""
        self._digest_file = home.folder("client", "digests", f"{ours.key}.json")
        with contextlib.suppress(KCoralError):
            known = (home.load(self._digest_file, "files") or {}).get("files", {})
            self.folder.digests = {path: (Stamp(*stamp), d) for path, (stamp, d) in known.items()}
        self._remembered = dict(self.folder.digests)

    def view(self) -> ProjectView:
        """What a `Join` says of the project."""
        folder = self.folder
        cwd = folder.resolve(".") or ""
        imports = [path for path in project.import_roots(folder) if path != cwd]
        # A script, or a cell that has changed directory, finds these too.
        for root in editable.import_roots_within(folder.roots.values()):
            if (path := folder.resolve(str(root))) is not None and path not in imports:
                imports.append(path)
        aliases = self._local.aliases
        metadata = self.metadata()
        return ProjectView(self._project, cwd, imports, aliases, metadata, folder.ignores_case)

    def metadata(self) -> dict[str, str]:
        """The files that describe the project's own packages."""
        return installed.own_metadata(tuple(self.folder.roots.values()))

    def aliased_paths(self) -> list[str]:
        """The project's own folders that the worker has elsewhere, and so are not sent."""
        return list(filter(None, map(self.folder.path_of, self._local.aliases)))

    def note_results_left(self) -> None:
        """Tell this project's other notebooks that the server has results which the laptop lacks.

        One whose session is saved has no worker to hear that from.
        """
        with contextlib.suppress(KCoralError):
            home.store(self._digest_file.with_suffix(".left"), {})

    def results_left_at(self) -> float:
        try:
            return self._digest_file.with_suffix(".left").stat().st_mtime
        except OSError:
            return 0

    def remember_digests(self) -> None:
        """Keep the digests of large files, so that the next session need not read them again."""
        large = {p: e for p, e in self.folder.digests.items() if e[0][0] >= _WORTH_REMEMBERING}
        if large != self._remembered:
            self._remembered = large
            with contextlib.suppress(KCoralError):
                home.store(self._digest_file, {"files": large})
