"""What a cell may read and write, from its syntax tree after IPython has transformed it.

Too much costs time, and too little is a wrong answer, so every doubt counts as a read.
"""

import ast
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from kcoral_jupyter.files import path_literals
from kcoral_jupyter.namespace.analysis import bytecode, forms, strings
from kcoral_jupyter.namespace.analysis.bytecode import LONGEST_PATH, CodeUsage
from kcoral_jupyter.namespace.analysis.strings import IDENTIFIER

_RUN_PYTHON = {"time", "timeit", "capture", "prun", "debug"}
_RUN_NO_PYTHON = {
    "bash", "sh", "script", "sx", "system", "writefile", "file", "html", "markdown", "latex",
    "javascript", "js", "svg", "pip", "conda", "uv", "env", "set_env", "cd", "ls", "cat", "mkdir",
    "rm", "cp", "mv", "load_ext", "reload_ext", "matplotlib", "autoreload", "aimport", "run",
}  # fmt: skip
_RUN_SHELL = {"bash", "sh", "script", "sx", "system", "cat", "rm", "cp", "mv"}
_LIST_NAMES = {"who", "who_ls", "reset", "reset_selective"}
_DOTTED = re.compile(r"[^\W\d]\w*(?:\.\w+)+")


@dataclass
class CellUsage(CodeUsage):
    """What a cell may use, and which of it the cell certainly needs."""

    needs: set[str] = field(default_factory=set)
    """The names in the cell's own statements. Its functions and magics only may need theirs."""
    deletes: set[str] = field(default_factory=set)
    defines: dict[str, CodeUsage] = field(default_factory=dict)
    """What each function or class of the cell uses, which counts only if something reaches it."""
    origins: dict[str, str] = field(default_factory=dict)
    """For a name that only an import binds, what that is, as `torch.nn`. Otherwise it is ""."""
    lists_names: bool = False
    """Whether the cell looks at which names exist, as `dir()` and `%reset` do."""
    runs_shell: bool = False
    """Whether the cell has a shell command, whose use of files no hook can see."""
    remote_values: set[str] = field(default_factory=set)
    """Each `%kcoral EXPRESSION` whose value is assigned."""
    names_in_code: set[str] = field(default_factory=set)
    """The globals of the cell's functions and generators, which may outlast the cell."""
    objects: list[Any] = field(default_factory=list)
    """What the cell reaches other than by a name."""
    trees: list[ast.AST] = field(default_factory=list)
    """The syntax trees of the cell, and of the code in the cell's magics."""


def of_cell(source: str, transform: Callable[[str], str]) -> CellUsage:
    """Analyse a cell's source. One that does not parse will not run, and so reads nothing."""
    try:
        return of_tree(ast.parse(transform(source)), transform)
    except (SyntaxError, ValueError):
        return CellUsage()


def of_tree(tree: ast.AST, transform: Callable[[str], str]) -> CellUsage:
    """Analyse a cell's syntax tree. `transform` turns the code inside magics into Python."""
    visitor = _UsageVisitor(transform)
    try:
        visitor.visit(tree)
    except RecursionError:
        visitor.usage.everything = True
    visitor.usage.names |= visitor.usage.needs
    visitor.usage.conclude()
    return visitor.usage


class _UsageVisitor(ast.NodeVisitor):
    """Collects a cell's usage, in the order of execution.

    `_bound` has the names whose old value is certainly gone.
    """

    def __init__(self, transform: Callable[[str], str]) -> None:
        self.usage = CellUsage()
        self._transform = transform
        self._bound: set[str] = set()
        self._in_class = False
        self._callee = ""
        """The name of the function, or of the keyword, whose argument is being visited."""

    def _visit(self, *nodes: ast.AST | Iterable[ast.AST | None] | None) -> None:
        for node in nodes:
            if isinstance(node, ast.AST):
                self.visit(node)
            elif node is not None:
                self._visit(*node)

    @contextlib.contextmanager
    def _maybe(self) -> Iterator[None]:
        """Visit code that may not run, so that what it binds may not be bound after."""
        before = set(self._bound)
        yield
        self._bound &= before

    def _either(self, *blocks: ast.AST | Iterable[ast.AST]) -> None:
        """Visit blocks, each of which may not run."""
        for block in blocks:
            with self._maybe():
                self._visit(block)

    def _read(self, name: str, into: set[str]) -> None:
        if name not in self._bound:
            into.add(name)
        if defined := self.usage.defines.pop(name, None):
            self._run(defined)

    def _run(self, code: CodeUsage) -> None:
        self.usage.absorb(code, self._bound)
        self.usage.names_in_code |= code.names
        for name in code.names:
            self._read(name, self.usage.names)

    def _bind(self, name: str | None, origin: str = "") -> None:
        if name:
            self._bound.add(name)
            if not self._in_class:
                self._write(name, origin)

    def _write(self, name: str, origin: str = "") -> None:
        self.usage.writes.add(name)
        if self.usage.origins.setdefault(name, origin) != origin:
            self.usage.origins[name] = ""

    def visit_Module(self, node: ast.Module) -> None:
        self.usage.trees.append(node)
        self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            self._read(node.id, self.usage.needs)
        elif isinstance(node.ctx, ast.Del):
            self.usage.deletes.add(node.id)
            self._write(node.id)
        else:
            self._bind(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self._note_target(node)
        self.usage.words.add(node.attr)
        dotted = "".join(forms.target(node))
        if dotted and "[" not in dotted:
            self.usage.chains.add(tuple(dotted.split(".")))
        self.visit(node.value)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        """Only `__main__` leads from `sys.modules` to the notebook's names."""
        self._note_target(node)
        match forms.target(node.value), node.slice:  # sys.modules["numpy"]
            case ("sys", ".modules"), ast.Constant(str(name)) if name != "__main__":
                self._read("sys", self.usage.needs)
                self.usage.modules.add(name)
            case _:
                self._visit(node.value, None if forms.is_key(node.slice) else node.slice)

    def _note_target(self, node: ast.Attribute | ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Load) and (target := forms.target(node)):
            self.usage.targets.add(target)

    def visit_Dict(self, node: ast.Dict) -> None:
        for key, value in zip(node.keys, node.values, strict=True):
            self._visit(None if forms.is_key(key) else key, value)

    def visit_Compare(self, node: ast.Compare) -> None:
        match node.ops, node.comparators:  # name in sys.modules
            case [ast.In() | ast.NotIn()], [ast.Attribute(ast.Name("sys"), "modules")]:
                self.visit(node.left)
                self._read("sys", self.usage.needs)
            case _:
                self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> None:
        if not isinstance(node.value, str):
            return
        if len(node.value) <= LONGEST_PATH:
            self.usage.texts.add(node.value)
        code = CodeUsage()
        code.note_string(node.value, self._callee)
        self._run(code)

    def visit_JoinedStr(self, node: ast.JoinedStr | ast.BinOp) -> None:
        self.usage.texts.add(template := forms.pattern(node)[:LONGEST_PATH])
        if not strings.SHOWS_TEXT.fullmatch(self._callee):
            self.usage.beginnings.update(strings.beginnings(template))
        self.generic_visit(node)

    visit_BinOp = visit_JoinedStr

    def visit_Assign(self, node: ast.Assign) -> None:
        magic = forms.magic(node.value)
        if magic and magic[0] == "kcoral":
            self.usage.remote_values.add(magic[1])
        self._visit(node.value, node.targets)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):  # x += 1
            self._read(node.target.id, self.usage.needs)
        self._visit(node.value, node.target)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        binds_nothing = node.value is None and isinstance(node.target, ast.Name)  # x: int
        self._visit(node.value, node.annotation, None if binds_nothing else node.target)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.visit(node.value)
        self._write(node.target.id)  # c and (x := 1)

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            self.usage.everything |= "__main__" in (alias.name, getattr(node, "module", ""))
            self.usage.modules.add(getattr(node, "module", None) or alias.name)
            name = alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.ImportFrom):
                self._bind(name, f"{node.module}.{alias.name}")
            else:
                self._bind(name, alias.name if alias.asname else name)

    visit_ImportFrom = visit_Import

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        before = set(self._bound)
        self._visit(node.body)
        in_body = self._bound
        self._bound = before
        self._visit(node.orelse)
        self._bound &= in_body

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        self.visit(node.iter)
        self._either([node.target, *node.body], node.orelse)

    visit_AsyncFor = visit_For

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self._either(node.body, node.orelse)

    def visit_Try(self, node: Any) -> None:
        self._either([*node.body, *node.orelse], *node.handlers)
        self._visit(node.finalbody)

    visit_TryStar = visit_Try

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self._visit(node.type)
        self._bind(node.name)
        self._visit(node.body)

    def visit_With(self, node: ast.With | ast.AsyncWith) -> None:
        self._visit(node.items)
        self._either(node.body)  # with suppress(KeyError): x = d[k]

    visit_AsyncWith = visit_With

    def visit_match_case(self, node: ast.match_case) -> None:
        with self._maybe():
            for part in ast.walk(node.pattern):
                self._bind(getattr(part, "name", None) or getattr(part, "rest", None))
            self.generic_visit(node)

    def visit_ListComp(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
    ) -> None:
        with self._maybe():
            for loop in node.generators:
                self.visit(loop.iter)
                targets = (each for each in ast.walk(loop.target) if isinstance(each, ast.Name))
                self._bound |= {each.id for each in targets if isinstance(each.ctx, ast.Store)}
                self._visit(None if isinstance(loop.target, ast.Name) else loop.target, loop.ifs)
            self._visit([node.key, node.value] if isinstance(node, ast.DictComp) else node.elt)

    visit_SetComp = visit_DictComp = visit_ListComp

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> None:
        self.usage.names_in_code.update(n.id for n in ast.walk(node) if isinstance(n, ast.Name))
        self.visit_ListComp(node)

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self._visit(node.args)
        self._run(_body_usage(ast.copy_location(ast.Expr(node), node)))

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        with self._maybe():
            self._bound |= {each.name for each in getattr(node, "type_params", ())}
            self._visit(node.decorator_list, node.args, node.returns)
        self._define(node, may_run=bool(node.decorator_list) and not self._in_class)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._visit(node.decorator_list, node.bases, node.keywords)
        outer = self._in_class
        self._in_class = True
        known = dict(self.usage.defines)
        self._either(node.body)
        self._in_class = outer
        self.usage.defines = {k: v for k, v in known.items() if k in self.usage.defines}
        self._define(node, may_run=bool(node.decorator_list or node.keywords))

    def _define(
        self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, may_run: bool
    ) -> None:
        self._bind(node.name)
        self.usage.defines.setdefault(node.name, CodeUsage()).absorb(body := _body_usage(node))
        self.usage.names_in_code |= body.names
        if may_run:
            self._read(node.name, self.usage.names)

    def visit_Call(self, node: ast.Call) -> None:
        if magic := forms.magic(node):
            self._visit_magic(*magic)
            return
        match node:
            case ast.Call(ast.Name("setattr" | "delattr"), [owner, ast.Constant(str(name)), *_]):
                self._note_target(ast.Attribute(owner, name, ast.Store()))
        if isinstance(node.func, ast.Name) and not node.args:
            self.usage.everything |= node.func.id in ("locals", "vars")
            self.usage.lists_names |= node.func.id == "dir"
        self.visit(node.func)
        outer = self._callee
        function = getattr(node.func, "id", "") or getattr(node.func, "attr", "")
        for argument in (*node.args, *node.keywords):
            self._callee = getattr(argument, "arg", None) or function
            self.visit(argument)
        self._callee = outer

    def _visit_magic(self, name: str, line: str, body: str) -> None:
        if name in ("kcoral", "kcoral_peek"):
            return
        self.usage.lists_names |= name in _LIST_NAMES
        self.usage.runs_shell |= name in _RUN_SHELL
        self.usage.everything |= name == "whos" or (name == "run" and "-i" in line.split())
        if name == "xdel":
            self.usage.deletes.update(IDENTIFIER.findall(line))
        if not name.startswith("kcoral_"):
            words = forms.shell_words(line if name == "writefile" else f"{line} {body}")
            self.usage.texts.update(
                path_literals.in_command([name, *words] if name in ("ls", "mv") else words)
                if name in _RUN_NO_PYTHON
                else words
            )
        if name in _RUN_NO_PYTHON or name.startswith("kcoral_"):
            self._guess(" ".join(forms.EXPANSION.findall(line)))
        elif name in _RUN_PYTHON:
            self._guess(line)  # `%timeit -n1 x` parses, but not as it is meant.
            if name == "timeit":
                self._guess(body)
            else:
                self._visit_source(body)
        else:
            self._guess(f"{line} {body}")

    def _visit_source(self, source: str) -> None:
        try:
            tree = ast.parse(self._transform(source))
        except (SyntaxError, ValueError):
            self._guess(source)
        else:
            self._either(tree)

    def _guess(self, source: str) -> None:
        """Take every word of code that cannot be parsed for a name."""
        words = set(IDENTIFIER.findall(source))
        attributes = set(re.findall(r"\.(\w+)", source))
        bare = set(IDENTIFIER.findall(re.sub(r"\.\w+", "", source)))
        chains = {tuple(dotted.split(".")) for dotted in _DOTTED.findall(source)}
        texts = {text for _, text in re.findall(r"""(["'])(.*?)\1""", source)}
        self._run(CodeUsage(bare, set(), chains, attributes & words, texts, mentions=words))


def _body_usage(node: ast.stmt) -> CodeUsage:
    """What the body of a function or class uses.

    The compiler knows the scoping rules, so let it sort the globals from the locals.
    """
    found = CodeUsage()
    try:
        module = ast.fix_missing_locations(ast.Module([node], []))
        code = compile(module, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:
        return found
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found.absorb(bytecode.of_code(constant))
    return found
