"""Record what a release writes: `python -m tests.compat.record VERSION`, once for each release.

The keys in the record were made for it, and guard nothing.
"""

import contextlib
import functools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.compat import releases, values
from tests.support.files import with_budget
from tests.support.notebook import Notebook
from tests.support.server import Server, command, eventually

DESCRIBE = """
import json, schema
print(json.dumps({"pickled": schema.pickled_names(), "stored": schema.stored_fields()}, indent=1))
"""


def record(version, scratch):
    programs, target = releases.install(version, scratch), releases.recorded(version)
    cli, python = programs / "kcoral-jupyter", programs / "python"
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    described = subprocess.check_output([python, "-c", DESCRIBE], cwd=target.parent)
    (target / "formats.json").write_bytes(described)

    home = scratch / "home"
    preset = {
        "TORCHINDUCTOR_CACHE_DIR": str(scratch),  # Or torch sets it, and it is saved.
        "PYTHONPATH": releases.folder_with_cupy(scratch),
    }
    with contextlib.closing(
        Server(home, "--device=cpu", "--sandbox=none", cli=cli, **preset)
    ) as server:
        token = command(home, "token", "create", "zoë", "--workspace=vision", cli=cli).stdout
        (target / "token.txt").write_text(token)
        client = {"KCORAL_TOKEN": token, "KCORAL_URL": server.url}
        ask = functools.partial(command, scratch / "laptop", cli=cli, **client)
        for name, work in SESSIONS.items():
            notebook = Notebook(scratch / "notebook", python=python, **client)
            save_a_session(server, ask, notebook, name, work)
        finish_a_job(ask)
        server.stop()
    keep_home(home, target)

    command(home, "install-kernel", "--url=local", "--name=old", cli=cli, JUPYTER_DATA_DIR=scratch)
    spec = json.loads((scratch / "kernels/old/kernel.json").read_text())
    spec["argv"][0] = "python"
    (target / "kernel.json").write_text(json.dumps(spec, indent=1))


def save_a_session(server, ask, notebook, name, work):
    with contextlib.closing(notebook):
        notebook.run(f"%load_ext kcoral_jupyter\n%kcoral_connect --name {name}")
        work(notebook)
        ended = server.console.count("session ended")
        assert ask("release", name).returncode == 0
        eventually(lambda: server.console.count("session ended") > ended)


def fill_the_copy(notebook):
    sent, came_home, left = values.FILES
    (notebook.folder / sent).parent.mkdir()
    (notebook.folder / sent).write_text(values.FILES[sent])
    notebook.remote(f"import os\nos.mkdir('out')\nopen({sent!r}).close()")
    notebook.remote(f"open({came_home!r}, 'w').write({values.FILES[came_home]!r});")
    with_budget(notebook, 0).remote(f"open({left!r}, 'w').write({values.FILES[left]!r});")
    assert (notebook.folder / came_home).exists() and not (notebook.folder / left).exists()


# They share a folder. The last leaves a file on the server, which a later one might fetch.
SESSIONS = {
    "kept": lambda notebook: notebook.remote(values.MAKE),
    "arrays": lambda notebook: notebook.remote(values.MAKE_ARRAYS),
    "files": fill_the_copy,
}


def finish_a_job(ask):
    ask("run", "python", "--detach", "--name=job", "--", "-c", values.JOB).check_returncode()
    assert ask("wait", "job").returncode == 3


def keep_home(home, target):
    """Copy what a server needs of its home folder, which is neither its logs nor its caches."""
    kept = target / "home"
    for name in ("server", "sessions", "projects"):
        shutil.copytree(home / name, kept / name)
    empty = [each for each in sorted(kept.rglob("*")) if each.is_dir() and not any(each.iterdir())]
    lines = [f"{each.relative_to(kept)}\n" for each in empty]
    (target / releases.EMPTY_FOLDERS).write_text("".join(lines))
    for each in empty:
        each.rmdir()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(sys.argv[1], Path(folder))
