import pytest

from kcoral_jupyter.client.frontend import Terminal
from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.hosts.launchers import schemes, url
from kcoral_jupyter.hosts.launchers.address import Scheme
from kcoral_jupyter.hosts.launchers.base import Launcher


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" LOCAL ", "local"),
        ("box", "tcp://box:8000"),
        ("'HTTP://Box:81/'\r\n", "tcp://box:81"),
        ("[::1]:9", "tcp://[::1]:9"),
        ("ssh://me@GpuBox:22?python=~/v/bin/python", "ssh://me@GpuBox:22?python=~/v/bin/python"),
    ],
)
def test_what_people_type(typed, meant):
    assert url.parse(typed).with_query == meant


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("box:port", "port is malformed"),
        ("box:99999", "port is malformed"),
        ("https://box", "https:// is not supported"),
        ("tcp://box/path", "more than a host"),
        ("ssh://-oProxyCommand=x", "host is missing or malformed"),
        ("ssh://-x@box", "user name"),
        ("ssh://me:secret@box", "cannot hold a password"),
    ],
)
def test_what_is_refused(typed, cause):
    with pytest.raises(UsageError, match=cause) as refused:
        url.parse(typed)
    assert "secret" not in str(refused.value)


def test_a_new_scheme_needs_only_a_launcher_and_a_row(monkeypatch):
    class Pod(Launcher):
        scheme = Scheme("pod://name", ("python",))

    monkeypatch.setitem(schemes.LAUNCHERS, "pod", Pod)
    address = url.parse("pod://trainer?python=/opt/python")
    launcher = schemes.launcher_for(address, Terminal())
    assert (type(launcher), launcher.address.python) == (Pod, "/opt/python")
    with pytest.raises(UsageError, match="or pod://name"):
        url.parse("pods://trainer")


@pytest.mark.parametrize(
    ("typed", "traits"),
    [
        ("local", {"is_embedded"}),
        ("box", set()),
        ("ssh://box", {"may_set_up_host"}),
        ("ssh://box?python=python3", set()),
        ("slurm://", {"may_set_up_host", "is_batch"}),
    ],
)
def test_an_address_says_what_kind_of_server_it_names(typed, traits):
    names = "is_embedded", "may_set_up_host", "is_batch"
    assert {name for name in names if getattr(url.parse(typed), name)} == traits


def test_options_survive_a_kernelspec():
    options = [("slurm", "-p gpu --comment 'a&b=é'"), ("setup", "module load a"), ("setup", "b")]
    address = url.parse("slurm://me@Login").with_options([*options, ("idle", "5m")])
    assert url.parse(address.with_query) == address
    assert (str(address), address.setup) == ("slurm://me@Login", ("module load a", "b"))


@pytest.mark.parametrize(
    ("text", "option", "cause"),
    [
        ("ssh://box", ("slurm", "-p gpu"), "only for a URL with slurm://"),
        ("box:1", ("python", "python3"), "ssh:// or slurm://"),
        ("slurm://", ("idle", "soon"), "--idle"),
        ("ssh://box", ("index_url", "https://me:hunter2@mirror/simple"), "password"),
    ],
)
def test_a_bad_option_is_named(text, option, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        url.parse(text).with_options([option])
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("ssh box", ["ssh://box"]),
        ("ssh -p 20544 root@192.0.2.7 -L 8080:localhost:8080", ["ssh://root@192.0.2.7:20544"]),
        ("ssh://me@box -p22 --name a", ["ssh://me@box:22"]),
        ("ssh -l me 2001:db8::1", ["ssh://me@[2001:db8::1]"]),
        (
            "ssh -tt -i 'C:\\my keys\\a' -J gate -o IdentitiesOnly=yes box",
            ["ssh://box", "Host box", 'IdentityFile "C:/my keys/a"', "ProxyJump gate"],
        ),
    ],
)
def test_an_ssh_command_is_answered_with_what_to_write(typed, advice):
    with pytest.raises(UsageError) as refused:
        url.parse(typed)
    assert set(advice) <= {line.strip() for line in str(refused.value).splitlines()}


def test_a_password_in_an_ssh_command_is_not_repeated():
    with pytest.raises(UsageError) as refused:
        url.parse("ssh://me:secret@box -p 22")
    assert "secret" not in str(refused.value)
