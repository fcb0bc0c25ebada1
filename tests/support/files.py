"""Ways to look at, and to limit, the syncing of files."""

from pathlib import Path

MARKED = {"pyproject.toml": ""}


def listing(notebook):
    """The files that the worker has, as another program sees them."""
    command = b"""find "$(pwd)" -type f -printf "%P\\n" """
    code = "import os\nprint(sorted(os.popen(bytes.fromhex('{}').decode()).read().splitlines()))"
    return notebook.remote(code.format(command.hex())).stdout.strip()


def with_budget(notebook, size, limit=None):
    """A notebook of the magics, with smaller limits."""
    module = "__import__('sys').modules['kcoral_jupyter.files.selection']"
    notebook.run(f"{module}.BUDGET, {module}.LIMIT = {size}, {limit or 4 * size}")
    return notebook


def contents(folder):
    """The text of each file under a folder, by path."""
    files = (each for each in folder.rglob("*") if each.is_file() and not each.is_symlink())
    kept = (each for each in files if not {"__pycache__", ".git"} & set(each.parts))
    return {each.relative_to(folder).as_posix(): each.read_text("latin-1") for each in kept}


def copy_of(notebook):
    """Where a worker that is in no sandbox has its copy of the working directory."""
    code = "print(__import__('os').getcwd().encode().hex())"
    return Path(bytes.fromhex(notebook.remote(code).stdout).decode())


def unseen(text):
    """Code for a string that no search for names can find."""
    return f"bytes({list(text.encode())}).decode()"
