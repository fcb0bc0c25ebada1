"""Git on the worker gives the laptop's answers, from no more than they need."""

import os
import shutil
import signal
import subprocess
import zlib

import pytest

from tests.support.files import contents, copy_of

AUTHOR = {
    f"GIT_{who}_{what}": "r@x.invalid"
    for who in ("AUTHOR", "COMMITTER")
    for what in ("NAME", "EMAIL")
}
START = """
git init -q -b main . && echo 1 > a.py && echo 1 > b.py && echo '{}' > n.ipynb && echo 1 > run.sh
mkdir -p notebooks pkg/sub && echo 1 > pkg/c.py && echo 1 > pkg/sub/d.py && touch notebooks/e.py
echo OLD-CONTENT > old.txt && echo KEY=FIRST-SECRET > .env && printf 'runs/\\n*.log' > .gitignore
git add -A && git commit -qm one && git tag -a v1 -m first
git rm -q old.txt && git commit -qm OLD-MESSAGE && echo 2 >> b.py && git commit -qam three
"""
QUESTIONS = [
    "rev-parse HEAD", "rev-parse --short HEAD", "rev-parse --abbrev-ref HEAD",
    "branch --format='%(refname) %(HEAD)'", "tag",
    "status", "status --porcelain -b -uall", "diff", "diff HEAD --stat", "diff --cached",
    "describe --tags --always --dirty", "log -1 --decorate", "rev-list --count HEAD", "ls-files",
    "rev-parse --show-prefix", "diff --quiet", "check-ignore x.log",
]  # fmt: skip
ASK = """
import subprocess
for line in {}:
    ran = subprocess.run(f"git {{line}}", shell=True, capture_output=True, text=True)
    print("$", line, ran.returncode, ran.stdout, ran.stderr)
"""


def shell(folder, script):
    env = os.environ | AUTHOR
    subprocess.run(["sh", "-ec", script], cwd=folder, env=env, check=True, capture_output=True)


def assert_same(notebook, code):
    there = notebook.remote(code)
    assert there.stdout == notebook.run(code).stdout
    assert "did not go" not in there.notices


def assert_same_answers(notebook, questions=QUESTIONS):
    assert_same(notebook, ASK.format(questions))


@pytest.fixture
def repository(tmp_path, notebook_in):
    """Opens a notebook in a repository with three commits, after a further `script`."""

    def open_(server, script="", kernel="python3", cwd="", **env):
        (root := tmp_path / "prö ject").mkdir()
        shell(root, START + script)
        return notebook_in({}, server, kernel, cwd, **AUTHOR, **env)

    return open_


@pytest.fixture(params=["server", pytest.param("sandboxed_server", marks=pytest.mark.system)])
def any_server(request):
    return request.getfixturevalue(request.param)


@pytest.mark.system
def test_the_answers_follow_each_step_at_home(any_server, repository):
    notebook = repository(any_server, cwd="notebooks")
    for step in (
        "",
        "echo 2 >> a.py; echo 2 >> n.ipynb; rm b.py; chmod +x run.sh; ln -s a.py link",
        "mkdir -p .vscode new/deep runs; touch .vscode/x new/deep/y.ipynb runs/z .env.local 'ü b'",
        "git add a.py link; echo 3 >> a.py; git mv pkg/c.py pkg/moved.py; git add -N new",
        "git commit -qam four; git switch -qc other; git tag light",
        "git remote add o /x; git update-ref refs/remotes/o/m HEAD~2; git branch -u o/m",
        "git branch -m other/x",
        "git checkout -q --detach v1",
        "git checkout -q --orphan fresh; git rm -q --cached .env",
    ):
        shell(notebook.root, step)
        assert_same_answers(notebook)


def test_what_a_cell_has_just_changed_shows(server, repository):
    notebook = repository(server)
    look = "git status --short; git diff; git diff b.py"
    for change in (
        "open('a.py', 'a').write('more')\n!",
        "import os; os.remove('pkg/c.py')\n!",
        "!echo 5 >> b.py; mkdir runs out; touch runs/x out/y; rm run.sh; ",
    ):
        assert notebook.remote(change + look).stdout == notebook.run(f"!{look}").stdout


def test_code_finds_the_root_and_the_commit(any_server, repository):
    notebook = repository(any_server, cwd="notebooks")
    for code in (
        "import os; print('.git' in os.listdir('..'))",
        "from pathlib import Path\n"
        "root = next(p for p in Path.cwd().parents if (p / '.git').is_dir())\n"
        "print((root / '.git' / (root / '.git/HEAD').read_text().split()[1]).read_text())",
        "!cat ../.git/HEAD",
    ):
        assert_same(notebook, code)
        notebook.run("!git switch -qc b$$ && git commit -q --allow-empty -m next")


@pytest.mark.system
def test_gitpython(sandboxed_server, repository):
    notebook = repository(sandboxed_server, "echo 2 >> a.py; touch new", cwd="notebooks")
    code = """
import git
def look():
    with git.Repo(search_parent_directories=True) as r:
        print(r.head.commit.hexsha, r.head.commit.message, r.active_branch, r.is_dirty())
        print(r.untracked_files, r.git.diff("HEAD"), [d.a_path for d in r.index.diff(None)])
        print(r.ignored(r.working_dir + "/x.log") != [], len(r.index.entries), r.tags, r.heads)
look()"""
    assert_same(notebook, code)
    notebook.fails("%%kcoral\ngit.Repo('..').index.commit('x')", "CannotMove")
    child = """!python -c "import git; git.Repo('..').index.commit('x')" || echo failed"""
    assert "failed" in notebook.remote(child).stdout


@pytest.mark.system
def test_in_the_kernel(sandboxed_server, repository):
    notebook = repository(sandboxed_server, "echo 2 >> a.py", "kcoral")
    assert notebook.run("!git status --short").stdout.strip().endswith("a.py")
    shell(notebook.root, "git commit -qam four")
    assert notebook.run("!git status --short; git log -1 --format=%s").stdout.strip() == "four"


@pytest.mark.parametrize("project", ["pkg", "pkg/sub"])
def test_a_project_within_a_repository(project, any_server, repository):
    script = f"touch {project}/pyproject.toml outside {project}/x.log; echo 2 >> pkg/sub/d.py"
    notebook = repository(any_server, script, cwd=project)
    assert_same_answers(notebook)
    assert_same(notebook, '!cat "$(git rev-parse --show-toplevel)/pkg/sub/d.py"')
    shell(notebook.root, "echo 2 >> a.py; rm b.py")
    assert_same_answers(notebook, ["status", "diff --name-only", "diff ."])


def test_a_linked_worktree_with_a_submodule(server, repository):
    script = """
    git clone -q . ../lib && git worktree add -q -b side ../side && cd ../side
    git -c protocol.file.allow=always submodule -q add "$PWD/../lib" lib && git commit -qm lib
    """
    notebook = repository(server, script, cwd="../side")
    inside = ["-C lib rev-parse HEAD", "-C lib status --short", "status", "describe --dirty"]
    assert_same_answers(notebook, QUESTIONS + inside)
    for step in ("echo 2 >> a.py", "git commit -qam four"):
        shell(notebook.folder / "lib", step)
        assert_same_answers(notebook, [*inside, "diff"])


def test_the_laptops_own_settings_count(server, repository, tmp_path):
    script = """
    mkdir -p ../config/git && echo '*.notes' > ../config/git/ignore && echo mine > .git/info/exclude
    git config core.autocrlf true && git config filter.up.clean 'tr a-z A-Z'
    git config filter.up.required true && echo '*.bin filter=up' > .gitattributes
    printf 'a\\r\\n' > crlf.txt && echo a > same.bin && echo a > edited.bin
    git add -A && git commit -qm four && echo b >> edited.bin && printf 'b\\r\\n' >> crlf.txt
    touch my.notes mine && git config core.safecrlf false
    """
    assert_same_answers(repository(server, script, XDG_CONFIG_HOME=str(tmp_path / "config")))


def test_no_listing_leaves_out_a_branch_whose_commit_stays(server, repository):
    notebook = repository(server, "git branch same")
    assert_same_answers(notebook, ["branch -v", "branch --merged", "show-ref"])
    shell(notebook.root, "git branch older HEAD~1")
    assert_same_answers(notebook, ["branch", "branch -a"])
    for line in ("branch -avv", "branch --merged", "for-each-ref --contains=HEAD", "show-ref"):
        assert "has no history" in notebook.remote(f"!git {line}").stdout


def test_nothing_private_or_past_travels(server, repository):
    script = """
    echo KEY=SECOND-SECRET > .env && git add .env && echo KEY=THIRD-SECRET > .env
    echo IGNORED-SECRET > x.log && echo HOOK-SECRET > .git/hooks/pre-push && echo 2 >> a.py
    git remote add origin https://me:URL-SECRET@x.invalid/r.git
    git remote add token https://TOKEN-SECRET@x.invalid/r.git && git remote add ssh ssh://git@x.invalid/r
    git config http.extraHeader 'Authorization: HEADER-SECRET'
    """
    notebook = repository(server, script)
    assert_same_answers(notebook, ["status", "diff --name-only", "diff a.py", "remote get-url ssh"])
    assert notebook.remote("!git remote get-url origin").stdout.strip() == "https://x.invalid/r.git"
    assert "This diff needs .env" in notebook.remote("!git diff HEAD").stdout
    for line in ("log", "show", "diff HEAD~1"):
        assert "has no history" in notebook.remote(f"!git {line}").stdout
    for file in filter(os.path.isfile, copy_of(notebook).parents[1].rglob("*")):
        content = file.read_bytes()
        if file.parents[1].name == "objects" and file.parent.name != "info":
            content = zlib.decompress(content)
        assert b"-SECRET" not in content and b"OLD-" not in content, file


def test_changes_to_the_repository_are_refused(server, repository):
    notebook = repository(server, "echo 2 >> a.py; touch new")
    before = contents(notebook.root), notebook.run(ASK.format(QUESTIONS)).stdout
    for line in (
        "commit -am x", "add .", "checkout -- a.py", "switch -c x", "stash", "reset --hard", "push",
        "-C pkg clean -fdx", "tag v2", "branch x", "config user.name x", "remote add x y",
    ):  # fmt: skip
        told = notebook.remote(f"!git {line} || echo failed").stdout
        assert "was refused" in told and "failed" in told
    for line in ("commit -am x", "reset --hard", "checkout -- a.py"):
        assert "failed" in notebook.remote(f"!{shutil.which('git')} {line} || echo failed").stdout
    notebook.fails("%kcoral_send .git", "UsageError")
    notebook.remote("!echo x > .git/HEAD; touch .git/new; rm -rf .git/")
    assert (contents(notebook.root), notebook.run(ASK.format(QUESTIONS)).stdout) == before
    assert_same_answers(notebook)


def test_a_cells_own_repository_works(server, repository):
    notebook = repository(server)
    make = "git init -q own && cd own && touch f && git add f"
    commit = "git -c user.name=r -c user.email=r@x.invalid commit -qm mine"
    notebook.remote(f"!{make} && {commit} && git clone -q . ../clone")
    assert notebook.remote("!git -C clone log --format=%s").stdout.strip() == "mine"
    assert not (notebook.root / "own/.git").exists()


def test_two_notebooks_and_a_purge(server, repository, notebook_in):
    first = repository(server)
    second = notebook_in({}, server)
    for notebook in (first, second, first):
        shell(first.root, "echo more >> a.py; git commit -qam more; echo more >> b.py")
        assert_same_answers(notebook, ["rev-parse HEAD", "diff"])
    shutil.rmtree(copy_of(first).parents[1])
    assert_same_answers(first, ["rev-parse HEAD", "diff"])
    shutil.rmtree(first.root / ".git")
    assert first.remote("import os; os.path.lexists('.git')").result == "False"


def test_a_long_cell_needs_no_laptop_to_use_git(server, repository, gate, tmp_path):
    notebook = repository(server, "echo 2 >> a.py")
    record = copy_of(notebook).parents[1] / "record"
    cell = notebook.start(f"%%kcoral\n{gate.code}!git status --short > {tmp_path}/status")
    notebook.wait_until(lambda: (record / "git/bin/git").exists())
    os.kill(notebook.pid, signal.SIGSTOP)
    try:
        gate.open()
        status = tmp_path / "status"
        notebook.wait_until(lambda: status.exists() and status.read_text() == " M a.py\n")
    finally:
        os.kill(notebook.pid, signal.SIGCONT)
    assert notebook.finish(cell).status == "ok"


def test_a_thread_runs_git_after_its_cell(server, repository, gate, tmp_path):
    notebook = repository(server, "echo 2 >> a.py")
    status = tmp_path / "status"
    code = f"{gate.code}os.system(command + ' > {status}')"
    start = f"threading.Thread(target=exec, args=({code!r}, dict(command='git status -s'))).start()"
    notebook.remote(f"import threading\n{start}")
    gate.open()
    notebook.wait_until(lambda: status.exists() and status.read_text() == " M a.py\n")


def test_a_laptop_with_no_git(server, repository):
    notebook = repository(server, PATH="/nowhere")
    assert_same(notebook, "print(open('.git/HEAD').read(), open('.git/refs/heads/main').read())")


def test_the_functions_of_os_seem_unchanged(notebook, stock):
    code = """
import inspect, os, pickle, shutil
for f in (os.stat, os.lstat, os.access):
    sets = [getattr(os, name) for name in sorted(dir(os)) if name.startswith("supports_")]
    print(f, [f in each for each in sets if isinstance(each, set)], inspect.signature(f))
    print(f.__name__, f.__doc__[:20], pickle.loads(pickle.dumps(f)) is f)
print(shutil.rmtree.avoids_symlink_attacks, {os.open, os.stat} <= os.supports_dir_fd)"""
    assert notebook.remote(code).stdout == notebook.run(code).stdout == stock.run(code).stdout
