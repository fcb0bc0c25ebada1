"""Where the functions and classes that stored pickles name have moved to.

A saved session names our own functions by module, as any pickle does, and must open in every later
release. So whoever moves or renames one that `tests/compat/schema.py` lists adds a row here.
`Unpickler.find_class` is the only reader of the table.
"""

RENAMED = {
    "kcoral_jupyter.namespace.own_attributes:Deleted": "kcoral_jupyter.namespace.mirrors:Deleted",
    "kcoral_jupyter.programs.client": "kcoral_jupyter.jobs.client",
    "kcoral_jupyter.programs.functions": "kcoral_jupyter.jobs.functions",
    "kcoral_jupyter.programs.program": "kcoral_jupyter.jobs.program",
    "kcoral_jupyter.programs.result": "kcoral_jupyter.jobs.result",
    "kcoral_jupyter.programs.returned": "kcoral_jupyter.jobs.returned",
    "kcoral_jupyter.wire.jobs": "kcoral_jupyter.jobs.instructions",
    "kcoral_jupyter.values.archives": "kcoral_jupyter.values.libraries.archives",
    "kcoral_jupyter.values.arrays": "kcoral_jupyter.values.libraries.arrays",
    "kcoral_jupyter.values.derived_classes": "kcoral_jupyter.values.libraries.derived_classes",
    "kcoral_jupyter.values.device_arrays": "kcoral_jupyter.values.libraries.device_arrays",
    "kcoral_jupyter.values.event_writers": "kcoral_jupyter.values.libraries.event_writers",
    "kcoral_jupyter.values.figures": "kcoral_jupyter.values.libraries.figures",
    "kcoral_jupyter.values.jax_arrays": "kcoral_jupyter.values.libraries.jax_arrays",
    "kcoral_jupyter.values.numba_functions": "kcoral_jupyter.values.libraries.numba_functions",
    "kcoral_jupyter.values.stand_ins": "kcoral_jupyter.values.libraries.stand_ins",
    "kcoral_jupyter.values.storages": "kcoral_jupyter.values.libraries.storages",
    "kcoral_jupyter.values.tensors": "kcoral_jupyter.values.libraries.tensors",
    "kcoral_jupyter.values.triton_kernels": "kcoral_jupyter.values.libraries.triton_kernels",
    "kcoral_jupyter.values.wandb_runs": "kcoral_jupyter.values.libraries.wandb_runs",
    "kcoral_jupyter.values.library:find_set_up_value": "kcoral_jupyter.values.library:find_fixture",
    "kcoral_jupyter.values.standard:_find_fixture": "kcoral_jupyter.values.library:find_fixture",
}
"""Maps an old `module`, or an old `module:name`, to the present one in the same form.

Rows are not chained: when a module moves again, edit the rows that lead to it, and add one.
"""


def present_place(module: str, path: str) -> tuple[str, str]:
    """Return the present module and dotted path of what a pickle calls `path` in `module`."""
    name, dot, rest = path.partition(".")
    if moved := RENAMED.get(f"{module}:{name}"):
        module, name = moved.split(":")
        return module, name + dot + rest
    return RENAMED.get(module, module), path
