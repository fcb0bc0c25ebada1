"""The worker in a private environment runs the notebook's packages, and no others."""

import io
import json
import tarfile
from types import SimpleNamespace

import pytest

from tests.support.packages import LINUX, MAC, Made, uninstall
from tests.support.sshd import WHEELHOUSE, Host, wheelhouse

pytestmark = pytest.mark.xdist_group("packages")
FROM_GIT = json.dumps({"url": "https://example.com/fork", "vcs_info": {"vcs": "git"}})


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """One for all tests, as making its environment takes most of the time."""
    folder = tmp_path_factory.mktemp("host")
    for name in ("index", "modules", "cuda", "driver"):
        (folder / name).mkdir()
    (folder / "modules/msgspec.py").write_text("raise SystemExit('the server was shadowed')")
    (folder / "modules/shadowed.py").write_text("WHOSE = 'the host'")
    (folder / "modules/lab_tools.py").write_text("WHOSE = 'the lab'")
    (folder / "cuda/libcudnn.so.9").touch()
    (folder / "driver/libcuda.so.1").touch()
    variables = wheelhouse() | {
        "PIP_FIND_LINKS": f"{WHEELHOUSE} {folder}/index",
        "PYTHONPATH": folder / "modules",
        "LD_LIBRARY_PATH": f"{folder}/cuda:{folder}/driver",
    }
    with Host(folder, **variables).running() as host:
        yield host


@pytest.fixture
def stage(host, open_notebook, tmp_path):
    """The host's index, the notebook's `site-packages`, and how to connect a notebook."""
    site = tmp_path / "laptop" / "site-packages"
    site.mkdir(parents=True)

    def connect(**options):
        notebook = open_notebook(PYTHONPATH=str(site), **options, **host.env)
        notebook.run("%kcoral_connect ssh://GpuBox")
        return notebook

    def both(*about, **more):
        return Made(*about, **more).publish(host.folder / "index").install(site)

    def is_installed(name):
        return any(host.home.glob(f".cache/*/*/envs/*/lib/*/site-packages/{name}-*.dist-info"))

    index = host.folder / "index"
    return SimpleNamespace(index=index, site=site, connect=connect, both=both, has=is_installed)


def trap(marker):
    """Code that leaves a file if it is ever run, in a module or in a `.pth` file."""
    return f"import os; open({str(marker)!r}, 'w').close()\n"


def test_a_pure_package_is_the_notebooks_whatever_the_index_has(stage, tmp_path):
    ran = tmp_path / "ran"
    for name in ("private", "forked", "patched"):
        Made(name, {f"{name}.py": trap(ran), f"{name}.pth": trap(ran)}).publish(stage.index)
    with tarfile.open(stage.index / "only_source-1.0.tar.gz", "w:gz") as archive:
        entry = tarfile.TarInfo("only_source-1.0/setup.py")
        entry.size = len(trap(ran))
        archive.addfile(entry, io.BytesIO(trap(ran).encode()))
    mine = "WHOSE = 'mine'"
    Made("private", {"private/__init__.py": mine, "private/données.txt": "é"}).install(stage.site)
    Made("forked", mine).install(stage.site, direct_url=FROM_GIT)
    Made("patched", mine).install(stage.site, installer="conda")
    Made("only_source", mine).install(stage.site)
    Made("unlisted", mine, "2.0+acme").install(stage.site)
    stage.both("edited", "WHOSE = 'ours'")
    (stage.site / "edited.py").write_text(mine)
    names = ["private", "forked", "patched", "only_source", "unlisted", "edited"]
    stage.both("public", f"import {', '.join(names)}", needs=names)
    notebook = stage.connect()
    cell = notebook.remote(f"import public\n{{getattr(public, n).WHOSE for n in {names}}}")
    assert cell.result == "{'mine'}" and "with 6 more as dependencies" in cell.notices
    read = "from importlib.resources import files\n(files('private') / 'données.txt').read_bytes()"
    assert notebook.remote(read).result == repr("é".encode())
    assert not ran.exists()
    assert "nstall" not in stage.connect().remote("import public").notices


def test_a_value_and_the_proxy_kernel_bring_a_private_package(stage):
    Made("shapes", "class Box:\n    side = 2").install(stage.site)
    Made("colours", "RED = 1").install(stage.site)
    notebook = stage.connect()
    notebook.run("from shapes import Box\nboxes = [Box()]\ndel Box")
    assert notebook.remote("boxes[0].side").result == "2"
    assert stage.connect(kernel="kcoral").remote("import colours\ncolours.RED").result == "1"


def test_a_compiled_package_is_matched_or_refused(stage, tmp_path):
    ran = tmp_path / "ran"

    def files(name, code, binary):
        return {f"{name}/__init__.py": code, f"{name}/_c.so": binary, f"{name}/version.py": binary}

    Made("fast", files("fast", "V = 1\n", "linux"), tag=LINUX).publish(stage.index)
    Made("fast", files("fast", "V = 1\r\n", "mac"), tag=MAC).install(stage.site)
    Made("secret", files("secret", trap(ran), "linux"), tag=LINUX).publish(stage.index)
    Made("secret", files("secret", "V = 2", "mac"), tag=MAC).install(stage.site)
    Made("absent", files("absent", "V = 3", "mac"), tag=MAC).install(stage.site)
    page = {"manual-1.0.data/data/share/man/man1/manual.1": ".TH"}
    Made("manual", files("manual", "V = 5", "linux") | page, tag=LINUX).publish(stage.index)
    Made("manual", files("manual", "V = 5", "linux"), tag=LINUX).install(stage.site)
    stage.both("wrapper", "import secret", needs=["secret"])
    notebook = stage.connect()
    assert notebook.remote("import fast, manual\nfast.V, manual.V").result == "(1, 5)"
    for name, why in [("secret", "differs in"), ("wrapper", "secret 1.0"), ("absent", "no wheel")]:
        said = notebook.fails(f"%%kcoral\nimport {name}", "ModuleNotFoundError").traceback
        assert why in said and "%kcoral %pip install" in said
    assert not (ran.exists() or stage.has("secret") or stage.has("wrapper"))
    own = Made("secret", files("secret", "V = 4", "linux"), tag=LINUX).publish(tmp_path / "own")
    notebook.remote(f"%pip install -q {tmp_path}/own/secret-1.0-{own.tag}.whl")
    assert notebook.remote("import wrapper\nwrapper.secret.V").result == "4"


def test_what_the_users_pip_brings_does_not_displace_a_private_package(stage):
    Made("tool", "", needs=["inhouse", "renumbered", "common>=2"]).publish(stage.index)
    for name, version in [("inhouse", "1.0"), ("renumbered", "3.0")]:
        Made(name, "WHOSE = 'a stranger'", version, summary="Theirs").publish(stage.index)
        Made(name, "WHOSE = 'mine'", summary="Ours").install(stage.site)
    Made("common", "WHOSE = 'the tool'", "2.0", summary="Public").publish(stage.index)
    stage.both("common", "WHOSE = 'mine'", summary="Public")
    notebook = stage.connect()
    notebook.remote("%pip install -q tool")
    whose = "[__import__(each).WHOSE for each in ('inhouse', 'renumbered', 'common')]"
    for each in (notebook, stage.connect()):
        assert each.remote(whose).result == "['mine', 'mine', 'the tool']"


def test_an_editable_package_outside_the_project(stage, tmp_path):
    source = tmp_path / "elsewhere"
    (source / "src/mylib").mkdir(parents=True)
    (source / "src/mylib/__init__.py").write_text("V = 1")
    (source / "src/mylib/secrets.json").write_text("{}")
    origin = json.dumps({"url": source.as_uri(), "dir_info": {"editable": True}})
    Made("mylib", {"_mylib.pth": f"{source}/src"}).install(stage.site, direct_url=origin)
    notebook = stage.connect()
    listing = "import mylib, os\nmylib.V, 'secrets.json' in os.listdir(mylib.__path__[0])"
    assert notebook.remote(listing).result == "(1, False)"
    notebook.remote("del mylib")
    (source / "src/mylib/__init__.py").write_text("V = 22")
    assert "%kcoral_restart" in notebook.remote("pass").notices
    notebook.run("%kcoral_restart")
    (source / "src/mylib/__init__.py").write_text("V = 333")
    alone = "[sys.executable, '-c', 'import mylib; print(mylib.V)'], env={}"
    assert notebook.remote(f"import subprocess, sys\nsubprocess.check_output({alone})").result == (
        "b'333\\n'"
    )
    notebook.run("%load_ext autoreload\n%autoreload 2")
    assert notebook.remote("__import__('mylib').V").result == "333"
    (source / "src/mylib/__init__.py").write_text("V = 4444")
    cell = notebook.remote("__import__('mylib').V")
    assert cell.result == "4444" and "restart" not in cell.notices


def test_the_projects_own_package_comes_before_an_installed_copy(stage):
    stage.both("promoted", {"promoted/__init__.py": "V = 'old'"})
    assert stage.connect().remote("__import__('promoted').V").result == "'old'"
    notebook = stage.connect()
    source = notebook.folder / "libs/promoted"
    (source / "promoted").mkdir(parents=True)
    (source / "promoted/__init__.py").write_text("V = 'new'\ndef main():\n    print(V, 'tool')")
    origin = json.dumps({"url": source.as_uri(), "dir_info": {"editable": True}})
    hook = {"__editable___finder.py": f"MAPPING: dict = {{'promoted': '{source}/promoted'}}"}
    command = "[console_scripts]\npromoted-tool = promoted:main"
    Made("promoted", hook, entry_points=command).install(stage.site, direct_url=origin)
    notebook.run("%kcoral_restart")
    show = "print(__import__('promoted').V)"
    cell = notebook.remote(f'{show}\n!cd /; python -c "{show}"; promoted-tool')
    assert cell.stdout.split() == ["new", "new", "new", "tool"]


def test_the_worker_follows_an_uninstall_and_an_edit(stage):
    original = stage.both("grain", {"grain.py": "V = 'original'"})
    stage.both("dropped", "")
    stage.both("mended", "V = 1")
    notebook = stage.connect()
    show = "print(__import__('grain').V)"
    notebook.run("%kcoral_install grain dropped mended")
    uninstall("grain", stage.site)
    Made("grain_fork", {"grain.py": "V = 'fork'"}).install(stage.site)
    assert notebook.remote(f'!python -c "{show}"').stdout.strip() == "fork"
    uninstall("grain_fork", stage.site)
    uninstall("dropped", stage.site)
    original.install(stage.site)
    notebook = stage.connect()
    assert notebook.remote(show).stdout == "original\n"
    notebook.fails("%%kcoral\nimport dropped", "ModuleNotFoundError")
    (stage.site / "mended.py").write_text("V = 22")
    notebook.run("%kcoral_restart")
    assert notebook.remote("__import__('mended').V").result == "22"


def test_another_environment_of_the_laptop_removes_nothing(stage, host, open_notebook):
    stage.both("in_training", "")
    stage.connect().run("%kcoral_install in_training")
    other = open_notebook(**host.env)
    other.run("%kcoral_connect ssh://GpuBox")
    other.remote("pass")
    assert stage.has("in_training")


def test_a_package_comes_with_all_its_parts(stage):
    stage.both("core", {"acme/core/__init__.py": ""})
    stage.both("extra", {"acme/extra/__init__.py": ""})
    stage.both("tagger", {"tagger/__init__.py": ""})
    stage.both("tagger_english", {"tagger/models/en.txt": "words"})
    stage.both("tagger_plugin", {"tagger/plugins/loud.py": ""})
    stage.both("hooked", {"hooked.pth": "hooked_sdk\n", "hooked_sdk/inner/__init__.py": "V = 7"})
    script = "#!/laptop/bin/python\nimport sys; print(open(sys.prefix + '/share/motto').read())"
    Made("oldstyle", {"../bin/motto": script, "../share/motto": "onward"}).install(stage.site)
    Made("binary", {"binary-1.0.data/scripts/fast-tool": "#!/bin/sh\necho $1"}).publish(stage.index)
    Made("binary", {"../bin/fast-tool": "#!/bin/sh\necho $1"}).install(stage.site)
    Made("refused", {"../bin/refused-tool": "", "_r.so": ""}, tag=MAC).install(stage.site)
    notebook = stage.connect()
    cell = notebook.remote(
        "import acme, pathlib, pkgutil, tagger\n"
        "print([each.name for each in pkgutil.iter_modules(acme.__path__)])\n"
        "print('hooked_sdk' in [each.name for each in pkgutil.iter_modules()])\n"
        "print(sorted(p.name for p in pathlib.Path(tagger.__path__[0]).glob('[mp]*/*.*')))\n"
        "print(__import__('inner').V)\n"
        "!motto; fast-tool 'two words'"
    )
    lines = ["['core', 'extra']", "True", "['en.txt', 'loud.py']", "7", "onward", "two words"]
    assert cell.stdout.splitlines() == lines
    assert "compiled code" in notebook.remote("!refused-tool").stdout


def test_the_worker_follows_an_upgrade_or_asks_for_a_restart(stage):
    stage.both("in_use", "V = 1")
    stage.both("at_rest", "V = 1")
    notebook = stage.connect()
    notebook.run("%kcoral_install at_rest")
    # Bytecode that always looks current, as it does for two files of one size and second.
    notebook.remote(
        "import py_compile\n"
        "never = py_compile.PycInvalidationMode.UNCHECKED_HASH\n"
        "py_compile.compile(__import__('in_use').__file__, optimize=1, invalidation_mode=never)"
    )
    stage.both("in_use", "V = 2", "2.0")
    stage.both("at_rest", "V = 2", "2.0")
    cell = notebook.remote("__import__('at_rest').V")
    assert cell.result == "2" and "in-use" in cell.notices and "%kcoral_restart" in cell.notices
    assert "%kcoral_restart" in notebook.remote("pass").notices
    notebook.run("%kcoral_restart")
    cell = notebook.remote("__import__('in_use').V")
    assert cell.result == "2" and "restart" not in cell.notices
    assert notebook.remote("!python -Oc 'import in_use; print(in_use.V)'").stdout.split() == ["2"]


def test_a_probe_installs_nothing_and_answers_as_at_home(stage):
    plugin = "[demo.plugins]\nloud = plugin:shout"
    stage.both("tensorflow", {"tensorflow/__init__.py": "V = 'tf'"}, "2.20.0")
    stage.both("mlx", {"mlx/__init__.py": ""})
    stage.both("plugin", "def shout():\n    return 'HEY'", "3.1", entry_points=plugin)
    stage.both("lazy", "V = 5")
    stage.both(
        "tolerant", "try:\n    import tensorflow\nexcept ImportError:\n    tensorflow = None"
    )
    notebook = stage.connect()
    cell = notebook.remote(
        "from importlib import metadata, util\n"
        "(point,) = metadata.entry_points(group='demo.plugins')\n"
        "print([bool(util.find_spec(each)) for each in ('tensorflow', 'plugin', 'mlx', 'none')])\n"
        "print(metadata.version('TensorFlow'), point.name, point.dist.version)\n"
        "print(__import__('tolerant').tensorflow)\n"
        "del point"
    )
    assert cell.stdout == "[True, True, False, False]\n2.20.0 loud 3.1\nNone\n"
    assert not (stage.has("tensorflow") or stage.has("plugin"))
    load = "[each.load()() for each in metadata.entry_points(group='demo.plugins')]"
    assert notebook.remote(load).result == "['HEY']"
    assert notebook.remote("open(util.find_spec('lazy').origin).read()").result == "'V = 5'"
    assert notebook.remote("__import__('tensorflow').V").result == "'tf'"
    assert "local cell" in notebook.fails("%%kcoral\nimport mlx", "ModuleNotFoundError").traceback


def test_a_child_process_has_the_notebooks_packages(stage):
    for name in ("for_script", "for_spawn", "for_fork", "for_own_path"):
        Made(name, f"V = {name!r}").install(stage.site)
    command = "[console_scripts]\ngreet = greeter:main"
    stage.both("greeter", "def main():\n    print('hello')", entry_points=command)
    notebook = stage.connect()
    (notebook.folder / "train.py").write_text(
        "import importlib.metadata, sys\n"
        "print(importlib.metadata.version(sys.argv[1]), __import__(sys.argv[1]).V)"
    )
    (notebook.folder / "rows.py").write_text("def load(name):\n    return __import__(name).V")
    assert notebook.remote("!python train.py for_script").stdout.split() == ["1.0", "for_script"]
    assert (
        "1.0 for_own_path" in notebook.remote("!PYTHONPATH=. python train.py for_own_path").stdout
    )
    assert notebook.remote("!greet").stdout.strip() == "hello"
    for method in ("spawn", "fork"):
        cell = notebook.remote(
            "import multiprocessing, rows\n"
            f"with multiprocessing.get_context({method!r}).Pool(2) as pool:\n"
            f"    print(set(pool.map(rows.load, ['for_{method}'] * 4)))\n"
            "del pool"
        )
        assert cell.stdout == f"{{'for_{method}'}}\n"


def test_the_hosts_paths_shadow_nothing(stage, host):
    stage.both("shadowed", "WHOSE = 'the notebook'")
    notebook = stage.connect()
    show = "print(__import__('shadowed').WHOSE, __import__('lab_tools').WHOSE)"
    for code in (show, f'!python -c "{show}"'):
        assert notebook.remote(code).stdout.strip() == "the notebook the lab"
    libraries = notebook.remote("import os\nprint(os.environ['LD_LIBRARY_PATH'])").stdout
    assert libraries == f"{host.folder}/driver\n"
