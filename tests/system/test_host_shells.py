"""The variables of a terminal, with real shells and the start-up files that people have."""

import os

import pytest

from kcoral_jupyter.hosts.bootstrap.login import login_environment
from tests.support import programs


@pytest.fixture
def log_in(tmp_path, monkeypatch):
    def log_in(shell, files, set_up=()):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        for name in ("XDG_CONFIG_HOME", "ZDOTDIR", "BASH_ENV"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("SHELL", programs.require(shell))
        return login_environment(list(set_up))

    return log_in


INTERACTIVE = {
    "bash": {".bashrc": "case $- in *i*) export B=2;; esac"},
    "zsh": {".zshrc": "export B=2"},
    "tcsh": {".tcshrc": "if ($?prompt) setenv B 2"},
    "fish": {".config/fish/config.fish": "status is-interactive; and set -x B 2"},
}


@pytest.mark.parametrize(
    ("shell", "profile", "set_up"),
    [
        ("bash", {".bash_profile": "export A=1"}, "export C=3"),
        ("zsh", {".zprofile": "export A=1"}, "export C=3"),
        ("tcsh", {".login": "setenv A 1", ".logout": "touch ~/left"}, "setenv C 3"),
        ("fish", {".config/fish/conf.d/a.fish": "status is-login; and set -x A 1"}, "set -x C 3"),
    ],
)
def test_each_login_shell(log_in, tmp_path, shell, profile, set_up):
    found = log_in(shell, profile | INTERACTIVE[shell], [set_up])
    assert [found.get(name) for name in "ABC"] == ["1", "2", "3"]
    assert not (tmp_path / "left").exists()


@pytest.mark.parametrize("file", [".bash_profile", ".bashrc"])
@pytest.mark.parametrize("start", ["exec zsh -l", "exec fish", "exec tcsh", "zsh"])
def test_a_file_that_starts_another_shell(log_in, file, start):
    shell = start.removeprefix("exec ").split()[0]
    programs.require(shell)
    found = log_in("bash", {file: f"export A=1\n{start}"} | INTERACTIVE[shell])
    assert [found.get(name) for name in "AB"] == ["1", "2"]


@pytest.mark.parametrize(
    "lines",
    [
        '[ -z "$TMUX" ] && exec /usr/bin/tmux new -A\nexport A=1',
        "export A=1\nexec tmux new -A",
        "export A=1\ntmux attach || tmux new; exit",
        "read -p 'Update?' one; read two\nexport A=1",
        "cat\nexport A=1",
    ],
)
def test_a_file_that_starts_tmux_or_asks(log_in, lines):
    found = log_in("bash", {".bashrc": lines})
    assert found["A"] == "1" and "TMUX" not in found
    assert all(os.path.isdir(each) for each in found["PATH"].split(":") if "/tmp/tmp" in each)


def test_lost_variables_are_reported(log_in, capsys):
    assert "A" not in log_in("bash", {".bashrc": "export A=1\nexec false"})
    assert "did not finish starting" in capsys.readouterr().out
