"""Recognise the forms of syntax that mean more than their parts: magics, targets and paths."""

import ast
import re
import shlex

from kcoral_jupyter.namespace.analysis.bytecode import LONGEST_PATH, Target

EXPANSION = re.compile(r"\{[^{}]*\}|\$[\w.]+")
"""What IPython replaces in a magic's line."""


def magic(node: ast.AST) -> tuple[str, str, str] | None:
    """The name, line and body in a call that IPython made from `%name line` or `!line`."""
    match node:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), args):
            texts = [str(each.value) for each in args if isinstance(each, ast.Constant)]
            if method in ("system", "getoutput"):
                texts.insert(0, "system")
            elif method not in ("run_line_magic", "run_cell_magic"):
                return None
            if len(texts) >= max(2, len(args)):
                return texts[0], texts[1], "".join(texts[2:])
    return None


def target(node: ast.AST) -> Target:
    """An expression as a name and the steps from it, or nothing if it is of another kind."""
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(inner, name):
            return (start := target(inner)) and (*start, f".{name}")
        case ast.Subscript(inner, ast.Constant(str() | int() as key)):
            return (start := target(inner)) and (*start, f"[{key!r}]")
    return ()


def is_key(node: ast.AST | None) -> bool:
    """Whether a key is a plain word, which is then not taken for a folder's name."""
    return isinstance(node, ast.Constant) and str(node.value).isidentifier()


def shell_words(line: str) -> list[str]:
    """A shell's words and operators, with `;` between its lines."""
    line = EXPANSION.sub("{}", line)
    lexer = shlex.shlex(line.replace("\\\n", " ").replace("\n", " ; "), None, True, "|&;")
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        words = list(lexer)
    except ValueError:
        words = line.split()
    return [word.rpartition("=")[2] for word in words if len(word) <= LONGEST_PATH]


def pattern(node: ast.AST) -> str:
    """The strings that an expression can give, with `*` for what is not known."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr(values):
            return "".join(map(pattern, values))
        case ast.BinOp(left, ast.Add(), right):
            return pattern(left) + pattern(right)
    return "*"
