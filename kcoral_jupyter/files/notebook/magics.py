"""Carry out `%kcoral_send` and `%kcoral_fetch`, which move files of any size, private or not."""

import glob
import os
from collections.abc import Iterator

from msgspec.structs import replace

from kcoral_jupyter import formatting
from kcoral_jupyter.errors import CannotMove, UsageError
from kcoral_jupyter.files import selection
from kcoral_jupyter.files.decide import Action
from kcoral_jupyter.files.folder import FOLDER, root_of
from kcoral_jupyter.files.laptop_writer import Demand
from kcoral_jupyter.files.messages import Origin
from kcoral_jupyter.files.notebook.sync import FileSync
from kcoral_jupyter.files.paths import is_hidden, parent, parents
from kcoral_jupyter.files.patterns import PathSet, is_pattern
from kcoral_jupyter.files.privacy import SENT_BY_HAND, Reason
from kcoral_jupyter.files.selection import Plan


def send(files: FileSync, words: list[str], force: bool) -> None:
    state = files.state
    files.poll()
    state.look_again()
    plan = Plan()
    paths = {path for word in words for path in _to_send(files, word, plan)}
    files.uploads.unmovable -= paths
    state.forget_lost(paths)
    ends = (p for p in files.uploads.absent_of(paths) if not files.uploads.why_withheld(p))
    paths.update(ends, *map(parents, list(paths)))
    due = sorted(path for path in paths if _is_worth_sending(files, path, force))
    files.notices.explain(plan)

    # The user may bring back a file that the worker deleted.
    changed = [path for path in due if path in state.newer.paths and state.copy(path).exists]
    if changed and not force:
        raise CannotMove(
            f"The worker has changed {formatting.listed(map(files.folder.shown, changed))}, and "
            "sending would undo that. Use `%kcoral_fetch` to get its copy, or "
            "`%kcoral_send --force` to replace it."
        )
    plan.entries = [replace(state.laptop(path), origin=Origin.BY_HAND) for path in due]
    report, _ = files.exchange(plan, force=force)
    _report(files, has_moved=bool(due or plan.withheld))
    for path, reason in report.unwritten.items():
        raise CannotMove(f"Cannot write the worker's {files.folder.shown(path)}: {reason}.")
    if refused := state.newer.paths.intersection(due):
        raise CannotMove(selection.explain_conflict(state, sorted(refused)))


def _to_send(files: FileSync, word: str, plan: Plan) -> Iterator[str]:
    """The paths that a word names on either side. What must stay is added to the plan."""
    folder = files.folder
    place = os.path.expanduser(word)
    is_known = os.path.lexists(place) or files.state.is_known(_path_of(files, word))
    if not (found := [place] if is_known else sorted(glob.glob(place))):
        raise UsageError(f"There is no {word} in {os.getcwd()}.")
    known = PathSet(files.state.known_paths())
    for top in (_path_of(files, each) for each in found):
        if folder.ignores_case and not (is_pattern(word) or files.state.is_known(top)):
            top = folder.spelling(top)
        if top.removeprefix(root_of(top)).lstrip("/").partition("/")[0] == ".git":
            raise UsageError(
                f"{folder.shown(top)} is not sent. The worker gets by itself what git needs to "
                "tell the current commit and your changes."
            )
        # What is private goes if it is named, and not because a folder or `*` holds it.
        stamp = folder.stamp(top)
        is_private = bool(top and stamp and files.state.privacy.why_withheld(top, stamp))
        overruled = SENT_BY_HAND if is_private and os.path.basename(word) != "*" else ()

        def stays(path: str, overruled: tuple[Reason, ...] = overruled) -> bool:
            stamp = folder.stamp(path)
            reason = files.state.privacy.why_withheld(path, stamp) if stamp else None
            if reason and reason not in overruled and not is_hidden(path):
                plan.withheld[path] = reason
            return bool(reason) and reason not in overruled

        if not (top and stays(top)):
            below = [path for path, _ in folder.walk(top, stays)] if stamp == FOLDER else []
            yield from (path for path in [top, *below] if path and not stays(path))
            yield from (path for path in known.find(top, deep=True) if not stays(path))


def _is_worth_sending(files: FileSync, path: str, force: bool) -> bool:
    state = files.state
    state.index.open(parent(path))
    state.compare()
    is_only_there = path not in state.index.stamps and not state.agreed(path).exists
    if is_only_there and state.action(path) is not Action.SEND:
        return False  # Sending a folder deletes no result that is in it.
    if path in files.folder.roots or (state.is_shadowed(path) and not force):
        return False
    if state.action(path) is Action.LEAVE and state.copy(path).leads_elsewhere:
        return force
    return state.action(path) is not Action.AGREE


def fetch(files: FileSync, words: list[str], force: bool) -> None:
    state = files.state
    names = {_path_of(files, word) for word in words}
    files.poll(to_track=names)
    state.look_again()
    files.apply_renames()
    known = PathSet(filter(state.is_known, state.known_paths()))
    paths = {path for name in names for path in _to_fetch(files, known, name)}
    due = [path for path in sorted(paths) if _is_worth_fetching(files, path, force)]
    state.forget_lost(due)
    if not force:
        selection.refuse_unsettled(state, due)
    entries = files.downloads.with_prerequisites(list(map(state.copy, due)))
    files.fetch_all((each.path for each in entries), Demand.FORCE if force else Demand.USER)
    _report(files, has_moved=bool(due))


def _to_fetch(files: FileSync, known: PathSet, name: str) -> Iterator[str]:
    """The copy's paths that a name matches, with their folders and all that is below them."""
    state = files.state
    depth = name.count("/")
    tops = [path for path in known.find(name) if path.count("/") >= depth] if name else [""]
    if name in files.folder.roots:
        tops = [name]
    if not tops:
        raise CannotMove(f"There is no {files.folder.shown(name)} on the worker.")
    for top in tops:
        if state.copy(top).leads_elsewhere:
            raise CannotMove(f"The worker's {top} leads outside the project, so it cannot move.")
        is_private = top == name and bool(top and state.privacy.why_it_stays(top, is_folder=True))
        for path in known.find(top, deep=True):
            entry = state.copy(path)
            stays = state.privacy.why_it_stays(path, entry.folder) and not is_private
            if not stays and not entry.leads_elsewhere:
                yield path


def _is_worth_fetching(files: FileSync, path: str, force: bool) -> bool:
    state = files.state
    action = state.action(path)
    if action is Action.AGREE:
        return False
    is_missing = path not in state.index.stamps and state.copy(path).exists
    return force or is_missing or action in (Action.FETCH, Action.CONFLICT)


def _path_of(files: FileSync, word: str) -> str:
    """The path for a place that the user typed. Raises if it is outside the project."""
    folder = files.folder
    place = os.path.abspath(os.path.expanduser(word))
    path = folder.path_of_name(place)
    if path is None:
        path = folder.resolve(place)
    if path is None:
        raise UsageError(
            f"{word} is outside the project, {folder.root}. Only what is inside can move; "
            "add another folder with `%kcoral_connect --mount`."
        )
    return path


def _report(files: FileSync, has_moved: bool) -> None:
    files.notices.flush()
    if not has_moved:
        files.notices.say("Already up to date.")
