import contextlib
import shutil
import subprocess

import pytest

from tests.support.paths import SUPPORT
from tests.support.programs import require
from tests.support.server import Server


@contextlib.contextmanager
def serving(folder, *flags, **env):
    caches = {"XDG_CACHE_HOME": str(folder / "cache"), "TRITON_HOME": str(folder)}
    with contextlib.closing(Server(folder / "home", *flags, **caches, **env)) as server:
        server.token = server.new_token("tests")
        yield server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A CPU server whose compilers' caches start empty."""
    with serving(tmp_path_factory.mktemp("cpu"), "--device", "cpu") as started:
        yield started


@pytest.fixture(scope="session")
def simulated_server(tmp_path_factory):
    """It sees sm_90 cards and a fake driver. Its workers can import `metered_device`."""
    folder = tmp_path_factory.mktemp("gpu")
    shutil.copy(SUPPORT / "fake_nvml.py", folder / "pynvml.py")
    shutil.copy(SUPPORT / "no_gpu_check.py", folder / "sitecustomize.py")
    for name in ("simulated_device.py", "metered_device.py"):
        shutil.copy(SUPPORT / name, folder)
    flags = ["-shared", "-Xcompiler=-fPIC", "-cudart=none", "-o", folder / "libcuda.so.1"]
    subprocess.run([require("nvcc"), *flags, SUPPORT / "fake_driver.c"], check=True)
    paths = dict.fromkeys(("PYTHONPATH", "LD_LIBRARY_PATH"), str(folder))
    with serving(folder, "--device", "gpu", **paths) as started:
        yield started


@pytest.fixture
def on_a_card(start_server, open_notebook):
    return open_notebook(start_server("--device", "gpu"))
