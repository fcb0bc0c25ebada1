"""Installed outside the checkout, under other Pythons, with other NumPys and without torch."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import programs, scenarios

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """3.10 with NumPy 1.26 gets the package from a wheel, and 3.13 from a git URL."""
    scratch = tmp_path_factory.mktemp("installed")
    source = scratch / "source"
    for name in ("kcoral_jupyter", "server", "kernel_spec"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    for words in (
        "init -q",
        "add .",
        "-c user.name=test -c user.email=test@localhost commit -qm all",
    ):
        call("git", *words.split(), cwd=source)
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", scratch, cwd=source)
    found = {}
    for version, package in (("3.10", *scratch.glob("*.whl")), ("3.13", f"git+{source.as_uri()}")):
        base, env = ROOT / "build/pythons" / version, scratch / version
        call(programs.require(base / "bin/python"), "-m", "venv", "--without-pip", env)
        packages = f"lib/python{version}/site-packages"
        (env / packages / "dependencies.pth").write_text(str(base / packages))
        call(
            env / "bin/python",
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-index",
            "--no-build-isolation",
            package,
        )
        found[version] = env / "bin"
    return found


@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_an_installed_package_runs_a_cell(installed, version, open_notebook):
    notebook = open_notebook(python=installed[version] / "python")
    assert notebook.run("import sys\n'torch' in sys.modules").result == "False"
    assert notebook.remote("print(sys.prefix)").stdout.strip() == str(installed[version].parent)
    assert (installed[version].parent / "share/jupyter/kernels/kcoral/logo-svg.svg").exists()
    assert (
        open_notebook(kernel="kcoral", python=installed[version] / "python").run("1 + 1").result
        == "2"
    )


@pytest.mark.parametrize(("here", "there"), [("3.10", "3.13"), ("3.13", "3.10")])
def test_across_versions(installed, here, there, start_server, open_notebook):
    server = start_server(cli=installed[there] / "kcoral-jupyter", sandboxed=True)
    notebook = open_notebook(server, python=installed[here] / "python")
    assert f"Python is {here} here and {there} on the worker" in notebook.banner
    assert "numpy is" in notebook.banner
    notebook.run(
        "import contextlib, dataclasses, datetime, enum, pathlib, typing\nimport numpy as np\n"
        "class Mode(enum.IntFlag):\n    A = 1\n    B = 2\n"
        "class Point(typing.NamedTuple):\n    x: int = 0\n"
        "class Base:\n    def name(self):\n        return 'base'\n"
        "@dataclasses.dataclass(frozen=True)\nclass Config(Base):\n"
        "    tags: list = dataclasses.field(default_factory=lambda: [1])\n"
        "    def name(self):\n        return [super(Config, self).name() for _ in self.tags]\n"
        "@contextlib.contextmanager\ndef entered():\n    yield 'in'\n"
        "first, second = (lambda: 1), (lambda: 2)\n"
        "data = [np.arange(3.0)[::-1], np.float32(1.5), np.array(['é']), pathlib.Path('a/b'), "
        "datetime.date(2024, 2, 29)]\n"
        "exec('def hidden(): pass')"
    )
    show = "print(made, made[0].name(), first(), second(), *data, [type(d).__name__ for d in data])"
    there_says = notebook.remote(
        f"with entered() as word:\n    made = [Config(), Point(), int(Mode.A | Mode.B), word]\n"
        f"data[0] += 1; data.append(np.int16(3))\ndef double(v):\n    return 2 * v\n{show}"
    )
    assert there_says.stdout == notebook.run(show).stdout
    assert there_says.stdout.startswith(
        "[Config(tags=[1]), Point(x=0), 3, 'in'] ['base'] 1 2 [3. 2. 1.] 1.5"
    )
    assert notebook.run("double(4), made[0] == Config()").result == "(8, True)"
    refused = notebook.fails("%%kcoral\nhidden()", "CannotMove").traceback
    assert "`hidden`" in refused and "3.10" in refused and "3.13" in refused
    if here == "3.13":
        notebook.run("def newer[T](x: T):\n    return x")
        refused = notebook.fails("%%kcoral\nnewer(1)", "CannotMove").traceback
        assert "`newer`" in refused


def test_without_torch_tensors_arrive_as_arrays(installed, gpu_server, open_notebook):
    notebook = open_notebook(gpu_server(), python=installed["3.10"] / "python")
    assert "torch is not installed here" in notebook.banner
    made = notebook.remote(
        "import torch, simulated_device\nw = torch.ones(2, 3, requires_grad=True)\n"
        "half = torch.tensor([1.5, 2.5], dtype=torch.bfloat16)\n"
        "nested = {'row': w.detach()[1], 'gpu': [torch.arange(3).to('sim')], 'sparse': "
        "torch.eye(2).to_sparse()}\n"
        "model = torch.nn.Linear(1, 1)"
    )
    shown = notebook.run(
        "print(type(w).__name__, half.dtype, half, nested['gpu'], nested['sparse'].trace())"
    )
    assert shown.stdout == "ndarray float32 [1.5 2.5] [array([0, 1, 2])] 2.0\n"
    assert "bfloat16" in made.notices + shown.notices
    notebook.run("nested['row'][0] = 7; half[0] = 3; nested['gpu'][0] += 1; nested['new'] = w")
    assert notebook.remote("print(w[1], half, nested['gpu'], nested['new'] is w)").stdout == (
        "tensor([7., 1., 1.], grad_fn=<SelectBackward0>) tensor([3.0000, 2.5000], "
        "dtype=torch.bfloat16) "
        "[tensor([1, 2, 3], device='sim:0')] True\n"
    )
    assert "needs the package `torch`" in notebook.fails("model", "CannotMove").traceback


@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_the_language_scenarios_under_each_python(installed, version, start_server, open_notebook):
    """Reference counts and the insides of classes differ by version."""
    python = installed[version] / "python"
    server = start_server(cli=installed[version] / "kcoral-jupyter")
    stock, moved = open_notebook(python=python), open_notebook(server, python=python)
    for scenario in scenarios.read("language"):
        (steps,) = scenario.values
        if "torch" not in str(steps):
            scenarios.compare([*steps, ("local", "%reset -f")], stock, moved)
