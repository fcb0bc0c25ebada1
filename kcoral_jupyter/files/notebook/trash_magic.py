"""Carry out `%kcoral_trash`, which needs no server."""

import fnmatch
import os
import time
from collections import Counter
from pathlib import Path

from kcoral_jupyter import formatting
from kcoral_jupyter.display import notices
from kcoral_jupyter.display.notices import Notice
from kcoral_jupyter.errors import KCoralError, UsageError
from kcoral_jupyter.files.project import LocalProject
from kcoral_jupyter.files.trash import RETENTION_DAYS, Item, Trash

_MOST_ROWS = 40


def listing(project: LocalProject, words: list[str]) -> Notice:
    """What the trash has of the paths in `words`, or else of the project."""
    trash = Trash()
    items = trash.items()
    words = words or [str(each) for each in (project.root, *project.mounts)]
    chosen = {item for word in words for item in _matching(items, word, project)}
    summary = f"{trash.describe(items)}. Your own files stay there for {RETENTION_DAYS} days."
    if others := len(items) - len(chosen):
        summary += f" It has {formatting.counted(others, 'file')} from elsewhere."
    if not chosen:
        return notices.quiet(f"The trash has nothing from here. {summary}")

    numbered = [(item, version) for item, version in _numbered(items) if item in chosen]
    numbered.sort(key=lambda each: (-each[0].trashed_ns, each[0].place))
    rows = [["Path", "Version", "Size", "Made by", "Trashed"]]
    for item, version in numbered[:_MOST_ROWS]:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(item.trashed_ns / 1e9))
        maker = "you" if item.is_own else "a remote cell"
        rows.append([_shown(item.place), str(version), formatting.size(item.size), maker, when])
    how = "`%kcoral_trash restore PATH` brings back version 1, or another with `--version`."
    if (more := len(numbered) - _MOST_ROWS) > 0:
        how = f"For the {more:,} older ones, run `%kcoral_trash list PATH`. {how}"
    footer = notices.quiet(f"{how}\n{summary}")
    table = notices.table(rows, right=[1, 2])
    html = f'<div style="{notices.FONT}">{table.html}</div>{footer.html}'
    return Notice(f"{table.text}\n{footer.text}", html)


def restore(project: LocalProject, words: list[str], version: int) -> Notice:
    """Put back a version of each file that is named, and what last went from each folder."""
    if not words:
        raise UsageError("Say what to restore, as in `%kcoral_trash restore data/labels.csv`.")
    trash = Trash()
    items = trash.items()
    chosen: set[Item] = set()
    older = 0
    for word in words:
        found = _matching(items, word, project)
        if len({item.place for item in found}) > 1 and version == 1:
            # Files that went at other times were never in the folder together with these.
            latest = [item for item in found if item.trashed_ns == found[0].trashed_ns]
            older += len({item.place for item in found}) - len(latest)
        else:
            latest = [item for item, number in _numbered(found) if number == version]
        if not latest:
            what = word if version == 1 else f"version {version} of {word}"
            raise UsageError(f"The trash has no {what}. `%kcoral_trash` lists what it has.")
        chosen.update(latest)

    displaced = []
    for item in sorted(chosen, key=lambda each: (each.trashed_ns, each.is_own)):
        try:
            displaced += trash.restore(item, [project.root, *project.mounts])
        except OSError as error:
            raise KCoralError(f"Cannot restore {_shown(item.place)}: {error.strerror}.") from None
    text = f"Restored {formatting.listed(sorted(_shown(item.place) for item in chosen))}."
    if displaced:
        text += f" What was at {formatting.listed(map(_shown, displaced))} is now in the trash."
    if older > 0:
        text += f" The trash still has {formatting.counted(older, 'file')} that went earlier."
    return notices.quiet(text)


def _numbered(items: list[Item]) -> list[tuple[Item, int]]:
    """Each item with its number among the versions of its place, which is newest first.

    But for a file that has been replaced, the user's own versions come before any result.
    """
    counts: Counter[Path] = Counter()
    found = []
    for item in sorted(items, key=lambda each: not each.is_own and os.path.lexists(each.place)):
        counts[item.place] += 1
        found.append((item, counts[item.place]))
    return found


def _matching(items: list[Item], word: str, project: LocalProject) -> list[Item]:
    """The items at or below a path or a pattern, from the working directory or else the root."""
    for start in (Path.cwd(), project.root):
        typed = Path(os.path.normpath(start / os.path.expanduser(word)))
        for place in (typed, typed.resolve()):
            # The user's file comes before the results in a folder that took its name.
            found = [item for item in items if item.place.is_relative_to(place)]
            if {item.place for item in found if item.is_own} == {place}:
                found = [item for item in found if item.place == place]
            if found := found or [item for item in items if _is_matched(item.place, place)]:
                return found
    return []


def _is_matched(place: Path, pattern: Path) -> bool:
    is_deep_enough = len(place.parts) >= len(pattern.parts)
    return is_deep_enough and all(map(fnmatch.fnmatch, place.parts, pattern.parts))


def _shown(place: Path) -> str:
    """A place from the working directory, unless that is far from it."""
    shown = os.path.relpath(place) if place.anchor == Path.cwd().anchor else str(place)
    return shown if shown.count("..") <= 2 else str(place)
