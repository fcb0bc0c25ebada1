"""Record what a release writes: `python -m tests.compat.record VERSION`, once for each release.

The keys in the record were made for it, and guard nothing.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.compat import releases, values
from tests.support.notebook import Notebook
from tests.support.server import Server, command, eventually

DESCRIBE = """
import json, schema
print(json.dumps({"pickled": schema.pickled_names()}, indent=1))
"""


def record(version, scratch):
    programs, target = releases.install(version, scratch), releases.recorded(version)
    cli, python = programs / "kcoral-jupyter", programs / "python"
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    described = subprocess.check_output([python, "-c", DESCRIBE], cwd=target.parent)
    (target / "formats.json").write_bytes(described)

    home = scratch / "home"
    preset = {"TORCHINDUCTOR_CACHE_DIR": str(scratch)}  # Or torch sets it, and it is saved.
    with contextlib.closing(
        Server(home, "--device=cpu", "--sandbox=none", cli=cli, **preset)
    ) as server:
        token = command(home, "token", "create", "zoë", "--workspace=vision", cli=cli).stdout
        (target / "token.txt").write_text(token)
        notebook = Notebook(scratch / "notebook", python=python, KCORAL_TOKEN=token)
        save_a_session(server, notebook, token)
    for name in ("server", "sessions"):
        shutil.copytree(home / name, target / "home" / name)

    command(home, "install-kernel", "--url=local", "--name=old", cli=cli, JUPYTER_DATA_DIR=scratch)
    spec = json.loads((scratch / "kernels/old/kernel.json").read_text())
    spec["argv"][0] = "python"
    (target / "kernel.json").write_text(json.dumps(spec, indent=1))


def save_a_session(server, notebook, token):
    with contextlib.closing(notebook):
        notebook.run(f"%load_ext kcoral_jupyter\n%kcoral_connect {server.url} --name kept")
        notebook.remote(values.MAKE)
        server.ask("release", "kept", token=token)
        eventually(lambda: "session ended" in server.console)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(sys.argv[1], Path(folder))
