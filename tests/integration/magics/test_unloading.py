"""`%unload_ext` undoes each patch that `kcoral_jupyter.patches` lists."""

import ast
import types

import pytest

from kcoral_jupyter.patches import Patch, Patches
from tests.support.notebook import Notebook

# For each patch, an expression whose value the patch changes.
PROBES = {
    "MAGICS": "[n for each in shell.magics_manager.magics.values() for n in each if 'kcoral' in n],"
    "list(shell.input_transformers_cleanup), 'KCoral' in str(shell.configurables)",
    "LOCAL_CELLS": "shell.user_expressions, [*map(len, shell.events.callbacks.values())]",
    "CLASS_DECORATORS": "list(shell.ast_transformers)",
    "TRACEBACKS": "shell.showtraceback, shell._showtraceback",
    "AUTOMAGIC": "list(shell.prefilter_manager.checkers)",
    "COMPLETION": "list(shell.Completer.custom_matchers), shell.kernel.do_inspect",
    "SPYDER_VIEW": "shell._get_current_namespace",
    "COMMS": "shell.kernel.shell_handlers['comm_open']",
    "INTERRUPTS": "shell.kernel.pre_handler_hook",
    "BUILD_CLASS": "builtins.__build_class__",
    "IMPORTS": "[each for each in sys.meta_path if 'kcoral' in type(each).__module__]",
    "STAT": "type(os.stat), type(os.lstat), type(os.access)",
    "WINDOWS_JOIN": "ntpath.join",
    "LIGHTNING_PATHS": "callbacks.ModelCheckpoint.load_state_dict",
    "TRITON_EDITS": "list(kernel.pre_run_hooks)",
    "WANDB_RUN": "vars(wandb).get('__getattr__'), 'log' in vars(wandb)",
}
ON_A_WORKER_ONLY = {"MLFLOW_STORES", "MLFLOW_EXIT", "TORCH_LOAD_MPS"}

BEFORE = f"""
import builtins, ntpath, os, sys, types
import triton, wandb
shell = get_ipython()
shell._get_current_namespace = dict  # As Spyder's kernel has.
name = "lightning.pytorch.callbacks"  # The real one takes many seconds to import.
callbacks = sys.modules.setdefault(name, types.ModuleType(name))
exec("class ModelCheckpoint: load_state_dict = print", vars(callbacks))

@triton.jit
def kernel(): pass

def probe(probes={PROBES}):
    return {{name: eval(code, scope) for name, code in probes.items()}}

def changed():
    return sorted(name for name, value in probe().items() if value != original[name])

scope = dict(globals())
original = probe()
"""
USE = """
from kcoral_jupyter.files import access_hook
from kcoral_jupyter.values import windows_paths
from kcoral_jupyter.values.libraries import wandb_runs
windows_paths.watch_joins()
wandb_runs.write(wandb, dict(run=dict(id="elsewhere", mode="online")))
"""


def test_each_patch_has_a_probe():
    assert PROBES.keys() | ON_A_WORKER_ONLY == Patch.__members__.keys()


def test_unloading_undoes_each_patch(server, tmp_path, cleanup):
    pytest.importorskip("triton")
    pytest.importorskip("wandb")

    stock = cleanup(Notebook(tmp_path / "n", KCORAL_TOKEN=server.token, KCORAL_URL=server.url))

    def changed():
        return set(ast.literal_eval(stock.run("changed()").result))

    stock.run(BEFORE)
    for _ in range(2):  # What has been undone must be done again at the next load.
        stock.run("%load_ext kcoral_jupyter")
        stock.run("%kcoral_connect")
        stock.remote("open('made.txt', 'w').close()")
        stock.run(USE)
        assert changed() == PROBES.keys()
        stock.run("%unload_ext kcoral_jupyter")
        assert changed() == set()
        assert stock.run("access_hook.listeners").result == "[]"


def test_a_patch_that_another_package_has_made_over_ours_stays():
    owner = types.SimpleNamespace(hook="original")
    made = Patches()
    made.replace(Patch.TRACEBACKS, owner, "hook", "ours")
    owner.hook = "theirs"
    made.undo()
    assert owner.hook == "theirs"
    assert Patch.TRACEBACKS not in made
