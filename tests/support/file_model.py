"""A project with two notebooks, driven by seeded steps, beside a plain folder that is its model.

Each step is taken on both. After it, two things must hold:

- Every version that the user wrote is in the project or the trash, unless the user removed it.
- A cell, on either side, sees what the model has.
"""

import json
import os
import random
import shutil
import signal
from pathlib import Path

from tests.support.files import with_budget
from tests.support.server import eventually, is_gone

# Paths are numbers until they are used, so that no search for names can find them.
CODE = """
import json, os, shutil

def at(roots, numbers):
    return os.path.join(roots[numbers[0]], *(("a", "b", ".c")[each] for each in numbers[1:]))

def clear(place):
    if os.path.isdir(place) and not os.path.islink(place):
        shutil.rmtree(place)
    elif os.path.lexists(place):
        os.remove(place)

def change(roots, verb, one, other, text):
    place, second = at(roots, one), at(roots, other)
    try:
        if verb == "file":
            clear(place)
        if verb in ("write", "append", "file", "replace"):
            os.makedirs(os.path.dirname(place), exist_ok=True)
            written = place + ".tmp" if verb == "replace" and not os.path.isdir(place) else place
            with open(written, "a" if verb == "append" else "w") as file:
                file.write(text)
            if written != place:
                os.replace(written, place)
        elif verb == "remove":
            clear(place)
        elif verb == "rename":
            os.rename(place, second)
        elif verb == "folder":
            clear(place)
            os.makedirs(place)
        elif verb == "link" and os.path.realpath(os.path.dirname(place)) == os.path.dirname(place):
            clear(place)
            os.symlink(os.path.basename(second), place)
    except OSError as error:
        return type(error).__name__
    return "done"

def tree(folder):
    found = {}
    for name in os.listdir(folder):
        place = os.path.join(folder, name)
        if os.path.islink(place):
            found[name] = ["link", os.readlink(place)]
        elif os.path.isdir(place):
            found[name] = tree(place)
        elif name not in ("pyproject.toml", ".gitignore"):
            with open(place) as file:
                found[name] = file.read()
    return found
"""
VERBS = ["write"] * 4 + [
    "append",
    "replace",
    "remove",
    "rename",
    "rename",
    "file",
    "folder",
    "link",
]
_functions = {}
exec(CODE, _functions)
at, change, tree = (_functions[name] for name in ("at", "change", "tree"))


def texts_under(*folders):
    places = (
        Path(above, name) for each in folders for above, _, names in os.walk(each) for name in names
    )
    return {place.read_text() for place in places if not place.is_symlink()}


class Driver:
    """`open_notebook` gives a notebook in `root`, which reaches `server` through `link`."""

    def __init__(self, seed, root, server, link, open_notebook, trash):
        self.rng = random.Random(seed)
        self.server = server
        self.link = link
        self.trash = trash
        self.roots = [str(root / "work"), str(root.with_name("mount"))]
        self.model = [str(root.with_name(name)) for name in ("model work", "model mount")]
        for folder in (*self.roots, *self.model):
            os.makedirs(folder)
        if seed % 3:
            (root / "pyproject.toml").touch()
            (root / ".gitignore").write_text("b\n")
        self.has_small_budget = seed % 4 == 3
        self.users_texts = set()
        self.history = []
        self.earlier = {}
        self.notebooks = [open_notebook(), open_notebook()]
        for number, notebook in enumerate(self.notebooks):
            notebook.run(f"%kcoral_connect --name n{number} --mount '{self.roots[1]}'")
            notebook.run(f"{CODE}\nROOTS = {self.roots!r}")
            if self.has_small_budget:
                with_budget(notebook, 1, limit=10_000)

    def run(self, count):
        steps = [self.user_changes] * 6 + [self.remote_change] * 6 + [self.local_change]
        steps += [self.undo, self.undo, self.edit_by_another_name, self.remake_mount, self.cut]
        steps += [self.kill, self.kill_in_a_cell, self.save, self.wipe, self.wipe_in_a_cell]
        steps += [self.damage, self.damage]
        for _ in range(count):
            step = self.rng.choice(steps)
            self.history.append(step.__name__)
            try:
                step()
                assert self.users_texts <= texts_under(*self.roots, self.trash)
                if self.rng.random() < 0.6:
                    self.look(self.rng.choice(self.notebooks), self.rng.random() < 0.7)
            except AssertionError as error:
                raise AssertionError("\n".join(map(str, self.history))) from error
        self.bring_all_home()

    def look(self, notebook, is_remote):
        self.history.append(f"  look: {self.notebooks.index(notebook)}, {is_remote=}")
        cell = self.cell(notebook, "print(json.dumps(list(map(tree, ROOTS))))", is_remote)
        assert json.loads(cell.stdout) == list(map(tree, self.model))

    def cell(self, notebook, code, is_remote=True):
        cell = notebook.remote(code) if is_remote else notebook.run(code)
        self.history += [f"    {line}" for line in cell.notices.splitlines()]
        return cell

    def bring_all_home(self):
        """Past the budget, the user's folder is the model's only once a local cell has read it."""
        if self.has_small_budget:
            self.look(self.rng.choice(self.notebooks), is_remote=False)
        assert list(map(tree, self.roots)) == list(map(tree, self.model))

    # Changes

    def pick(self):
        root = int(self.rng.random() < 0.25)
        one, other = ([root, *self.rng.choices(range(3), k=self.rng.randint(1, 2))] for _ in "12")
        picked = self.rng.choice(VERBS), one, other, f"v{len(self.history):04}"
        self.history.append(f"  {picked}")
        return picked

    def as_user(self, action):
        """Do something to the project and the model. What that removes need not be kept."""
        self.bring_all_home()
        before = texts_under(*self.roots)
        assert action(self.roots) == action(self.model)
        after = texts_under(*self.roots)
        self.users_texts = (self.users_texts - (before - after)) | (after - before)

    def user_changes(self):
        picked = self.pick()
        if os.path.isfile(place := at(self.model, picked[1])):
            self.earlier[tuple(picked[1])] = Path(place).read_text()
        self.as_user(lambda roots: change(roots, *picked))

    def undo(self):
        """Edit a file, have one notebook send it, and put it back for the other to find."""
        _, one, _, text = self.pick()
        old = self.earlier.get(tuple(one), f"{text} at first")
        self.rng.shuffle(order := list(self.notebooks))
        for content, notebook in ((old, order[0]), (text, order[1]), (old, order[0])):
            self.as_user(lambda roots, content=content: change(roots, "write", one, one, content))
            self.look(notebook, is_remote=True)

    def edit_by_another_name(self):
        _, one, _, text = self.pick()

        def edit(roots):
            if os.path.isfile(place := os.path.realpath(at(roots, one))):
                os.link(place, second := Path(roots[1]).with_name("second name"))
                second.write_text(text)
                second.unlink()

        self.as_user(edit)

    def remake_mount(self):
        text = self.pick()[3]

        def remake(roots):
            shutil.rmtree(roots[1])
            os.mkdir(roots[1])
            Path(roots[1], "a").write_text(text)

        self.as_user(remake)

    def remote_change(self, is_remote=True):
        picked = self.pick()
        notebook = self.rng.choice(self.notebooks)
        self.history.append(f"  in {self.notebooks.index(notebook)}")
        cell = self.cell(notebook, f"print(change(ROOTS, *{picked!r}))", is_remote)
        assert cell.stdout.strip() == change(self.model, *picked)

    def local_change(self):
        self.remote_change(is_remote=False)
        self.users_texts &= texts_under(*self.roots, self.trash)

    # Faults

    def cut(self):
        picked = self.pick()
        notebook = self.rng.choice(self.notebooks)
        code = f"print('on', flush=True)\n_ = change(ROOTS, *{picked!r})"
        cell = notebook.start_remote(code, "on")
        self.link.cut()
        self.link.mend()
        assert notebook.finish(cell).status == "ok", cell
        change(self.model, *picked)

    def kill(self):
        notebook = self.rng.choice(self.notebooks)
        pid = int(self.cell(notebook, "print(os.getpid())").stdout)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: is_gone(pid))
        notebook.attempt(notebook.magic + "pass")

    def kill_in_a_cell(self):
        """What the cell wrote counts. What it deleted may come back."""
        self.bring_all_home()
        picked = self.pick()
        notebook = self.rng.choice(self.notebooks)
        before = texts_under(*self.model)
        notebook.fails(f"{notebook.magic}change(ROOTS, *{picked!r}); os._exit(1)", "WorkerDied")
        change(self.model, *picked)
        after = texts_under(*self.model)
        self.cell(notebook, "pass")
        self.cell(notebook, "list(map(tree, ROOTS));", is_remote=False)
        assert after <= texts_under(*self.roots) <= before | after
        for ours, model in zip(self.roots, self.model, strict=True):
            shutil.rmtree(model)
            shutil.copytree(ours, model, symlinks=True)

    def save(self):
        number = self.rng.randrange(2)
        self.cell(self.notebooks[number], "pass")
        self.server.save(f"n{number}")

    def wipe(self):
        self.bring_all_home()
        projects = self.server.home / "projects"
        whole = [projects, *projects.glob("*/*/*"), *projects.glob("*/*/[!r]*/*")]
        self.history.append(f"  {(target := self.rng.choice(sorted(whole)))}")
        shutil.rmtree(target, ignore_errors=True)

    def wipe_in_a_cell(self):
        self.bring_all_home()
        notebook = self.rng.choice(self.notebooks)
        code = "print('on', flush=True)\nimport time\nwhile os.path.exists(ROOTS[0]) and "
        code += "os.stat(ROOTS[0]).st_nlink and time.time() < start + 0.5: time.sleep(0.01)"
        cell = notebook.start_remote(f"import time\nstart = time.time()\n{code}", "on")
        shutil.rmtree(self.server.home / "projects", ignore_errors=True)
        notebook.finish(cell)

    def damage(self):
        self.bring_all_home()
        projects = self.server.home / "projects"
        files = [Path(above, name) for above, _, names in os.walk(projects) for name in names]
        files = sorted(each for each in files if not each.name.startswith("run-"))
        for file in self.rng.sample(files, min(len(files), 3)):
            self.history.append(f"  {file}")
            if file.is_symlink() or self.rng.random() < 0.5:
                file.unlink()
            else:
                file.write_text("junk!")
