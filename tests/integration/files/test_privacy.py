"""What is private stays on the laptop, unless the user sends it."""

import os
import subprocess

import pytest

from tests.support.files import MARKED, copy_of, listing, unseen

KEY = '{"private_key": "-----BEGIN PRIVATE KEY-----\\n' + "madeUp" * 20 + '"}'
SECRETS = ["id_rsa", "server.pem", "conf/credentials.json", "conf/kaggle.json", "prod.env", ".env"]


def git(folder, *words):
    subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


def test_credentials_go_only_by_name(server, notebook_in, kernel):
    files = dict.fromkeys(SECRETS, "x") | {"conf/project-12.json": KEY, "conf/a": ""} | MARKED
    notebook = notebook_in(files, server, kernel)
    notebook.remote("!ls -R; cp -r . /dev/null/x\nimport glob\nglob.glob('conf/*.json')")
    notebook.run("%kcoral_send . * conf")
    assert listing(notebook) == "['conf/a', 'pyproject.toml']"
    for name in [*SECRETS, "conf/project-12.json"]:
        told = notebook.fails(f"{notebook.magic}open({unseen(name)})", "FileNotFoundError").notices
        assert "looks like a credential" in told and f"`%kcoral_send {name}`" in told
    notebook.run("%kcoral_send prod.env")
    assert notebook.remote("open('prod.env').read()").result == "'x'"
    (notebook.root / "prod.env").write_text("rotated")
    told = notebook.fails(f"{notebook.magic}open('prod.env')", "FileNotFoundError").notices
    assert "`%kcoral_send prod.env`" in told


@pytest.mark.parametrize(
    "code",
    [
        "!ls",
        "!ls -l .",
        "!find",
        "import os; print(os.listdir())",
        "import os; print(list(os.walk('.')))",
        "import glob; print(glob.glob('*'))",
    ],
)
def test_a_listing_gets_only_the_name_of_an_ignored_file(code, server, notebook_in):
    files = {"diary.txt": "dear", "notes/b": "", ".gitignore": "diary.txt\nnotes"} | MARKED
    notebook = notebook_in(files, server)
    assert "diary.txt" in notebook.remote(code).stdout
    assert listing(notebook) == "['pyproject.toml']"
    assert notebook.remote(f"{code}\nopen({unseen('diary.txt')}).read()").result == "'dear'"


def test_git_says_what_is_ignored(server, notebook_in, tmp_path):
    files = {
        "../.gitignore": "salaries.csv\n*.bin", "../config/git/ignore": "*.notes",
        "salaries.csv": "", "my.notes": "", "excluded": "", "forced.bin": "", ":odd [name]": "",
        ".tracked": "", ".untracked": "",
    }  # fmt: skip
    (tmp_path / "prö ject").mkdir()
    git(tmp_path, "init")
    (tmp_path / ".git/info/exclude").write_text("excluded")
    for name in ("forced.bin", ".tracked"):
        (tmp_path / "prö ject" / name).touch()
        git(tmp_path / "prö ject", "add", "--force", name)
    notebook = notebook_in(files | MARKED, server, XDG_CONFIG_HOME=str(tmp_path / "config"))
    assert listing(notebook) == "['.tracked', ':odd [name]', 'forced.bin', 'pyproject.toml']"


def test_a_link_does_not_reveal_a_hidden_folder(server, notebook_in, tmp_path):
    notebook = notebook_in({"../.private/notes": "x"}, server)
    (notebook.root / "keys").symlink_to(tmp_path / ".private")
    told = notebook.fails("%%kcoral\nopen('keys/notes')", "FileNotFoundError").notices
    assert "keys did not go" in told and listing(notebook) == "[]"


def test_a_listing_has_the_true_times(server, notebook_in):
    notebook = notebook_in({"runs/a": "", "runs/b": "", ".gitignore": "runs"} | MARKED, server)
    os.utime(notebook.root / "runs/a", (0, 0))
    assert notebook.remote("!ls -t runs").stdout.split() == ["b", "a"]
    assert listing(notebook) == "['pyproject.toml']"
    assert notebook.remote("!find runs -type f | wc -l").stdout.strip() == "2"


def test_nothing_takes_back_an_excluded_folder(server, notebook_in, tmp_path):
    files = {"private/p.csv": "", "../big/q.csv": "", ".kcoralignore": "private/\nfar\n!*.csv"}
    notebook = notebook_in(files, server)
    (notebook.root / "far").symlink_to(tmp_path / "big")
    (notebook.root / "current").symlink_to("far")
    for path in ("private/p.csv", "current/q.csv"):
        notebook.fails(f"%%kcoral\nopen({path!r})", "FileNotFoundError")
    assert listing(notebook) == "[]"


def test_ignored_files_stay_in_a_mount_and_in_a_package(server, notebook_in, tmp_path):
    files = {"../lib/.gitignore": "diary", "../lib/diary": "", ".gitignore": "diary"}
    notebook = notebook_in(files | {"pkg/__init__.py": "", "pkg/diary": ""}, server)
    notebook.run("%kcoral_connect --mount ../lib")
    assert "diary" in notebook.remote(f"import pkg\n!ls {tmp_path}/lib").stdout
    assert not [each for each in copy_of(notebook).parents[1].rglob("diary") if each.exists()]
