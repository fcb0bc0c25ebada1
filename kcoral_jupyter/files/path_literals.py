"""Guess which files a cell may use, from its strings and from the scripts and settings it names.

This serves code whose use of files cannot be seen as it happens: C libraries and other programs.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator

from kcoral_jupyter.files import LISTING, patterns
from kcoral_jupyter.files.folder import Folder
from kcoral_jupyter.files.paths import is_transient, join, parent, parents

_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%[-0-9.]*[sdif]")
_URL = re.compile(r"(?:file:(?://)?|[\w+]+:///)([^?]+)")
_QUOTED = re.compile(r"""(["'])([^"'\n]{1,300})\1""")
_KEY = re.compile(r"""(?<=[\w)\]])\[(["'])\w+\1\]|(["'])\w+\2:""")
_WORD = re.compile(r"""[^\s"'`,;=<>|&()\[\]{}]+""")
_FILE_NAME = re.compile(r"/|[\w*]\.[A-Za-z]\w{0,10}$")
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_SETTINGS = (".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".conf", ".sh", ".sql", "Makefile")
_TABLES = (".csv", ".tsv", ".jsonl", ".lst")
_NAME_FILES = (".py", *_SETTINGS, *_TABLES)
"""The ends of the names of files that `mentioned_in` reads."""
_OPENED_BY_DEFAULT = {"mlflow": ["mlflow.db"]}
"""By library, the files that a script uses without naming them, and would otherwise make anew."""
_LISTERS = dict.fromkeys(["ls", "ll", "dir"], LISTING)
_LISTERS |= dict.fromkeys(["find", "du", "tree"], f"**/{LISTING}")
_SEPARATORS = ("|", "||", "&", "&&", ";")
_IN_BYTES = re.compile(rb"[\w./*-]{1,300}\.[A-Za-z]\w{0,10}")
_SAMPLE = 64 << 10


def places(texts: Iterable[str]) -> set[str]:
    """The paths and patterns in some strings: whole, or within a URL, a query or a command."""
    found = set()
    for text in texts:
        for form in {text, re.sub(r"\*\*\*+", "*", _PLACEHOLDER.sub("*", text))}:
            forms = {form, *literals(form), *filter(looks_like_file, _WORD.findall(form))}
            for each in forms | {each.replace("\\", "/") for each in forms}:
                found.add(url[1] if (url := _URL.match(each)) else each)
    return {each for each in found if _is_specific(each) and "\0" not in each}


def inside(folder: Folder, texts: Iterable[str], start: str = ".") -> set[str]:
    """The paths and patterns of the project that strings may name, from `start` or from its root.

    The working directory and those above it are in too many objects to count as named.
    """
    found = set()
    for place in places(texts):
        for base in (start, folder.root):
            path = folder.path_of(os.path.join(base, os.path.expanduser(place)))
            if path is not None and not is_transient(path):
                found.add(path)
    cwd = folder.path_of(".") or ""
    return found - {"", cwd, *parents(cwd)}


def in_command(words: list[str]) -> list[str]:
    """A command's words, with a pattern in place of each folder that it only lists."""
    found = []
    # What a listing is piped into, or what `find` runs, may well read the files.
    only_lists = not {"xargs", "-exec", "-execdir", "-delete"}.intersection(words)
    for _, group in itertools.groupby(words, _SEPARATORS.__contains__):
        command = list(group)
        listing = _LISTERS.get(command[0]) if only_lists else None
        if listing and not any(word.startswith(">") for word in command):
            if command[0] == "du" or {"-type", "-size"}.intersection(command):
                found += command[1:]  # Only a file itself has its kind and size.
            if any(re.match(r"-\w*R", word) for word in command):
                listing = f"**/{LISTING}"
            operands = [word for word in command[1:] if not word.startswith("-")] or ["."]
            found += [f"{each.rstrip('/')}/{listing}" for each in operands]
        else:
            found += command
            if {".", "./", "*"}.intersection(command):
                found.append("./*")
    return found


def is_listing(pattern: str) -> bool:
    return pattern == LISTING or pattern.endswith(f"/{LISTING}")


def looks_like_file(text: str) -> bool:
    return bool(_FILE_NAME.search(text))


def literals(source: str) -> set[str]:
    """The short quoted strings in some code, which may be of any language and so is not parsed."""
    return {text for _, text in _QUOTED.findall(source)}


def in_bytes(data: bytes) -> list[str]:
    """What looks like a file's name in some binary data."""
    words = re.findall(rb"[\w./*-]{3,}", data)
    return [word.decode() for word in words if _IN_BYTES.fullmatch(word)]


def mentioned_in(folder: Folder, path: str) -> set[str]:
    """The paths and patterns that the start of a script, a settings file or a table names."""
    try:
        with open(folder.place(path), encoding="utf-8-sig", errors="replace") as file:
            source = file.read(_SAMPLE)
    except (OSError, ValueError):
        return set()
    keyless = _KEY.sub("", source)
    texts = literals(keyless)
    if path.endswith(".py"):
        for module in _imported_modules(source):
            texts |= {f"{module}.py", f"{module}/**/*.py", *_OPENED_BY_DEFAULT.get(module, ())}
    elif path.endswith(_TABLES):
        texts = set(filter(looks_like_file, [*texts, *re.split(r"[,;\t\n]", source)]))
    else:
        texts.update(re.findall(r"[:=-] +(.{1,300}?) *$", source, re.M), _WORD.findall(keyless))
    beside = inside(folder, texts, folder.place(parent(path))) - set(parents(path))
    return inside(folder, texts) | beside


def follow(folder: Folder, paths: Iterable[str], seen: set[str]) -> set[str]:
    """The paths that some files mention. A file in `seen` is skipped, and the rest are added."""
    readable = (path for path in paths if path.endswith(_NAME_FILES) and path not in seen)
    unseen = {path for path in readable if not patterns.is_pattern(path) and folder.exists(path)}
    seen |= unseen
    return {each for path in unseen for each in mentioned_in(folder, path)}


def within(folders: Iterable[str], paths: Iterable[str]) -> list[str]:
    """Each path in each folder, for `os.path.join(folder, "x.csv")` and `Path("data") / name`."""
    return [join(folder, path) for folder in folders for path in paths if path[0] != "/"]


def _imported_modules(source: str) -> Iterator[str]:
    for one, several in _IMPORT.findall(source):
        for words in filter(None, map(str.split, (one or several).split(","))):
            yield words[0].partition(".")[0]


def _is_specific(text: str) -> bool:
    """An f-string leaves patterns such as `*/*` or `*s`, which would match nearly anything."""
    if text == "./*" or is_listing(text):
        return True
    return bool(re.search(r"\w\w" if patterns.is_pattern(text) else r"\w", text))
