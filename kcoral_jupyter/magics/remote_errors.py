"""Raise here the error that a cell raised on the worker."""

import builtins
from typing import Any

from IPython.core.error import InputRejected

from kcoral_jupyter.errors import KCoralError, describe, headline

# IPython shows these in ways of its own, which would ignore the worker's traceback.
_SPECIAL = (SyntaxError, getattr(builtins, "BaseExceptionGroup", SyntaxError))


def from_reply(reply: dict[str, Any]) -> BaseException:
    """It has the original's name, and is caught by `except` of the same built-in type."""
    name, text = reply["ename"], reply["evalue"]
    base = getattr(builtins, name, None)
    is_ordinary = isinstance(base, type) and issubclass(base, Exception | KeyboardInterrupt)
    if not is_ordinary or issubclass(base, _SPECIAL):  # type: ignore[arg-type]
        base = Exception
    return _imitation(name, base, text, reply["traceback"])


def refusal(error: BaseException) -> BaseException:
    """From an AST transformer, any other exception would be swallowed and the cell would run."""
    name = type(error).__name__
    if isinstance(error, KCoralError | KeyboardInterrupt):
        return _imitation(name, InputRejected, str(error), [])
    return _imitation(name, InputRejected, f"This cell was not run: {describe(error)}", [])


def _imitation(name: str, base: Any, text: str, lines: list[str]) -> BaseException:
    lines = lines or [headline(name, text)]
    body = {
        "__init__": BaseException.__init__,
        "__str__": lambda self: text,
        "_render_traceback_": lambda self: lines,
    }
    error: BaseException = type(name, (base,), body)(text)
    return error
