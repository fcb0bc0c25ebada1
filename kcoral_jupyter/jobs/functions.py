"""`@client.function()`: a function whose source and arguments become a program at each call."""

import ast
import builtins
import functools
import inspect
import json
import symtable
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

from kcoral_jupyter import formatting
from kcoral_jupyter.jobs import definitions, tensors
from kcoral_jupyter.jobs.program import Program, Register
from kcoral_jupyter.jobs.result import ProgramResult, RemoteExecutionError

P = ParamSpec("P")
R = TypeVar("R")

# An instruction has only positional arguments, so this sorts them out on the worker.
_CALLER = """\
def call(function, keywords, *given):
    values = [each[0] if isinstance(each, list) else each for each in given]
    count = len(values) - len(keywords)
    return function(*values[:count], **dict(zip(keywords, values[count:])))
"""


class RemoteFunction(Generic[P, R]):
    """A function that runs here when it is called, and on the server by `remote` or `execute`."""

    def __init__(
        self, function: Callable[P, R], execute: Callable[[Program], ProgramResult], cpu_only: bool
    ) -> None:
        if not isinstance(cpu_only, bool):
            raise TypeError("`cpu_only` takes a bool: True or False.")
        self._name, self._source = _name_and_source(function)
        self._function = function
        self._execute = execute
        self._cpu_only = cpu_only
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def remote(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """The function's value, with tensors as NumPy arrays. Raises `RemoteExecutionError`."""
        result = self.execute(*args, **kwargs)
        if not result.completed:
            raise RemoteExecutionError(result)
        return result["output"]

    def execute(self, /, *args: P.args, **kwargs: P.kwargs) -> ProgramResult:
        """The whole result, which has the function's value under "output"."""
        return self._execute(self.build_program(*args, **kwargs))

    def build_program(self, /, *args: P.args, **kwargs: P.kwargs) -> Program:
        """The program for one call, with the defaults that the function has here.

        Each argument is bytes, a tensor, or a JSON value.
        """
        bound = inspect.signature(self._function).bind(*args, **kwargs)
        bound.apply_defaults()
        program = Program()
        module = program.upload(id=self._name, kind="module", source=self._source)
        function = program.get_function(module=module, name=self._name)
        caller = program.upload(kind="module", source=_CALLER)
        call = program.get_function(module=caller, name="call", cpu_only=self._cpu_only)
        values = [_argument(program, each) for each in (*bound.args, *bound.kwargs.values())]
        output = program.run(fn=call, args=[function, list(bound.kwargs), *values])
        program.return_(key="output", value=output)
        return program


def _argument(program: Program, value: object) -> Register | list[Any]:
    """Upload bytes or a tensor. Wrap a JSON value in a list, lest it be taken for a reference."""
    if isinstance(value, bytes | bytearray | memoryview):
        return program.upload(kind="bytes", value=value)
    if tensors.is_tensor(value):
        return program.upload(kind="tensor", value=value)
    text = json.dumps(value, allow_nan=False, default=_check_json)
    _check_json(value)
    return [json.loads(text)]


def _check_json(value: Any) -> None:
    """Raise for what JSON would change in silence: a tuple to a list, or a key to a string."""
    if type(value) is dict:
        if not all(isinstance(key, str) for key in value):
            raise TypeError("A dict that is passed to a remote function must have string keys.")
        value = list(value.values())
    if type(value) is list:
        for each in value:
            _check_json(each)
    elif value is not None and type(value) not in (bool, int, float, str):
        raise TypeError(
            f"An argument is or holds an unsupported {type(value).__name__}. A remote function "
            "takes JSON values, and bytes and tensors as arguments of their own. For a NumPy "
            "scalar, pass its `.item()`."
        )


def _name_and_source(function: Any) -> tuple[str, str]:
    """The function's name, and a module that defines it. Raises if it needs anything from here."""
    node = _definition(function)
    if captured := function.__code__.co_freevars:
        names = formatting.names(captured)
        raise ValueError(f"A remote function cannot capture {names}. Pass it as an argument.")
    node.decorator_list = []
    node.returns = None
    node.args.defaults = []
    node.args.kw_defaults = [None for _ in node.args.kwonlyargs]
    for parameter in ast.walk(node.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    source = f"from __future__ import annotations\n{ast.unparse(node)}\n"
    outside = {
        name
        for name, is_declared in _globals_in(symtable.symtable(source, node.name, "exec"))
        if is_declared or not (name == node.name or _is_builtin(name, function.__globals__))
    }
    if outside:
        raise ValueError(
            f"`{node.name}` uses external globals, which stay here: {formatting.names(outside)}. "
            "Import modules inside the function, and pass values as arguments."
        )
    return node.name, source


def _definition(function: Any) -> ast.FunctionDef:
    """A function's `def`. Raises if the function is of a kind that cannot be remote."""
    unusual = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    if not inspect.isfunction(function) or function.__code__.co_flags & unusual:
        raise TypeError("Only a synchronous Python function can be remote, and no generator.")
    if function.__code__.co_name == "<lambda>":
        raise ValueError("A remote function needs a `def`, and cannot be a lambda.")
    node = definitions.find(function)
    is_plain = isinstance(node, ast.FunctionDef) and len(node.decorator_list) <= 1
    if not is_plain or hasattr(function, "__wrapped__"):
        raise ValueError("A remote function can have no other decorators.")
    assert isinstance(node, ast.FunctionDef)
    return node


def _globals_in(outer: symtable.SymbolTable) -> Iterator[tuple[str, bool]]:
    """Each global that the scopes below use, and whether by a `global` statement."""
    for scope in outer.get_children():
        for symbol in scope.get_symbols():
            if symbol.is_global() and not (symbol.is_local() or symbol.is_free()):
                yield symbol.get_name(), symbol.is_declared_global()
        yield from _globals_in(scope)


def _is_builtin(name: str, namespace: dict[str, Any]) -> bool:
    """Whether a name means a builtin, which the function's module has not shadowed."""
    known = vars(builtins)
    return name in known and namespace.get(name, known[name]) is known[name]
