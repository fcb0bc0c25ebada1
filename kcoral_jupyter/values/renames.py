"""Where the functions and classes that stored pickles name have moved to.

A saved session names our own functions by module, as any pickle does, and must open in every later
release. So whoever moves or renames one that `tests/compat/schema.py` lists adds a row here.
`Unpickler.find_class` is the only reader of the table.
"""

_NOW_IN_LIBRARIES = (
    "archives", "arrays", "derived_classes", "device_arrays", "event_writers", "figures",
    "jax_arrays", "numba_functions", "stand_ins", "storages", "tensors", "triton_kernels",
    "wandb_runs",
)  # fmt: skip

RENAMED = {
    "kcoral_jupyter.namespace.own_attributes:Deleted": "kcoral_jupyter.namespace.mirrors:Deleted",
    "kcoral_jupyter.programs.client": "kcoral_jupyter.jobs.client",
    "kcoral_jupyter.programs.functions": "kcoral_jupyter.jobs.functions",
    "kcoral_jupyter.programs.program": "kcoral_jupyter.jobs.program",
    "kcoral_jupyter.programs.result": "kcoral_jupyter.jobs.result",
    "kcoral_jupyter.programs.returned": "kcoral_jupyter.jobs.returned",
    "kcoral_jupyter.wire.jobs": "kcoral_jupyter.jobs.instructions",
    **{f"{__package__}.{name}": f"{__package__}.libraries.{name}" for name in _NOW_IN_LIBRARIES},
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
