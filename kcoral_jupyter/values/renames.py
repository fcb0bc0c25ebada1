"""Where the functions and classes that stored pickles name have moved to.

A saved session names our own functions by module, as any pickle does, and must open in every later
release. So whoever moves or renames one that `tests/compat/schema.py` lists adds a row here.
`Unpickler.find_class` is the only reader of the table.
"""

RENAMED: dict[str, str] = {}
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
