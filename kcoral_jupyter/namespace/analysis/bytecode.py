"""What a piece of code may use when it runs, read from its bytecode."""

import dis
import functools
import itertools
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from types import CodeType

from kcoral_jupyter.namespace.analysis import strings
from kcoral_jupyter.namespace.analysis.strings import IDENTIFIER
from kcoral_jupyter.values.bytecode import nested

LONGEST_PATH = 1024
Target = tuple[str, ...]
"""What is assigned to: a global and the steps from it, as `("np", ".options", "['x']")`."""
_DYNAMIC_NAMES = {"eval", "exec", "globals", "breakpoint", "builtins", "__builtins__"}
_DYNAMIC_WORDS = {
    "user_ns", "user_global_ns", "f_globals", "f_locals", "__globals__", "run_cell", "set_trace",
    "get_type_hints",
}  # fmt: skip
# These are known to evaluate even a string that does not look like code, as in `pd.eval("w")`.
_EVALUATORS = {"query", "eval", "evaluate", "sql", "execute", "dmatrix"}
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_KEY = ("LOAD_CONST", "LOAD_SMALL_INT")
_UNPICKLERS = {"pickle", "torch", "joblib", "dill", "cloudpickle"}


@dataclass
class CodeUsage:
    """The global names, modules and strings that some code may use."""

    names: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    chains: set[tuple[str, ...]] = field(default_factory=set)
    """A global and the attributes that follow it, such as `("xml", "dom", "minidom")`."""
    words: set[str] = field(default_factory=set)
    """Attribute names."""
    texts: set[str] = field(default_factory=set)
    """Strings that might be paths. What an f-string fills in is a `*`."""
    mentions: set[str] = field(default_factory=set)
    """The words in the code's strings, which a library might take for names."""
    beginnings: set[str] = field(default_factory=set)
    """Prefixes: the code may read any name that begins with one."""
    modules: set[str] = field(default_factory=set)
    """The modules that the code imports, and those that define the importable things in reach."""
    targets: set[Target] = field(default_factory=set)
    """The attributes and items of globals that the code assigns or deletes."""
    everything: bool = False
    """Whether the code may read any name, as through `globals()`."""

    def absorb(self, other: "CodeUsage", bound: Set[str] = frozenset()) -> None:
        """Add what `other` uses, except the old values of names that are `bound` by then."""
        self.names |= other.names - bound
        self.writes |= other.writes
        self.chains |= other.chains
        self.words |= other.words
        self.texts |= other.texts
        self.mentions |= other.mentions
        self.beginnings |= other.beginnings
        self.modules |= other.modules
        self.targets |= other.targets
        self.everything |= other.everything

    def note_string(self, text: str, given_to: str = "") -> frozenset[str]:
        """Add the names in a string, which may be `given_to` a function. Returns those it reads."""
        found = strings.names_in(text)
        self.mentions |= found.mentioned
        if strings.SHOWS_TEXT.fullmatch(given_to):
            return frozenset()
        self.names |= found.read
        self.beginnings.update(strings.beginnings(text))
        return found.read

    def conclude(self) -> None:
        """Add the uses that follow from the others."""
        self.everything |= bool(
            self.names & _DYNAMIC_NAMES
            or self.words & _DYNAMIC_WORDS
            or "builtins" in self.modules
            or any(chain[:2] == ("sys", "modules") for chain in self.chains)
            or any("import" in text and "__main__" in text for text in self.texts)
        )
        if not _EVALUATORS.isdisjoint(self.words | self.names):
            self.names |= self.mentions
        if "rglob" in self.words:
            self.texts |= {f"**/{text}" for text in self.texts if "*" in text}

    @property
    def finds_classes(self) -> bool:
        """Whether the code may come upon any class of the notebook, as by loading a pickle."""
        return not self.words.isdisjoint(("read_pickle", "__subclasses__")) or any(
            chain[0] in _UNPICKLERS and chain[-1] in ("load", "loads") for chain in self.chains
        )


@functools.lru_cache(maxsize=8192)
def of_code(code: CodeType) -> CodeUsage:
    """What a code object may use. The result is cached, and must not be changed."""
    usage = CodeUsage()
    for each in nested(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        _scan(each, steps, usage)
        usage.targets.update(_targets(steps))
    usage.conclude()
    return usage


def _targets(steps: list[dis.Instruction]) -> Iterator[Target]:
    path: Target = ()
    for previous, step in itertools.pairwise(steps):
        op = step.opname
        if previous.opname in _LOADS_GLOBAL:
            path = (previous.argval,)
        if op.endswith("_ATTR"):
            path = path and (*path, f".{step.argval}")
        elif (op.endswith("_SUBSCR") or step.argrepr == "[]") and previous.opname in _LOADS_KEY:
            path = path and (*path, f"[{previous.argval!r}]")
        elif op not in _LOADS_KEY or type(step.argval) not in (str, int):
            path = ()
        if path and op.startswith(("STORE_", "DELETE_")):
            yield path
            path = ()


def _scan(code: CodeType, steps: list[dis.Instruction], usage: CodeUsage) -> None:
    chain: tuple[str, ...] = ()
    pieces: list[str] = []
    callee = ""  # The last name that was loaded, which is the function's for a first argument.
    for step in steps:
        op = step.opname
        argument = step.argval
        if op in (*_LOADS_GLOBAL, "LOAD_ATTR", "LOAD_METHOD"):
            callee = argument
        elif op.startswith("CALL"):
            callee = ""
        if op in _LOADS_GLOBAL:
            usage.names.add(argument)
            chain = (argument,)
            continue
        if op in ("LOAD_ATTR", "LOAD_METHOD"):
            usage.words.add(argument)
            if chain:
                usage.chains.add(chain := (*chain, argument))
            continue
        chain = ()
        if op in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            usage.writes.add(argument)
            if op == "DELETE_GLOBAL":
                usage.names.add(argument)
        elif op == "IMPORT_NAME":
            usage.everything |= argument == "__main__"
            usage.modules.add(argument)
        elif op == "LOAD_CONST" and isinstance(argument, str):
            pieces.append(argument)
            usage.note_string(argument, callee)
        elif op.startswith("FORMAT_"):
            if op == "FORMAT_WITH_SPEC" or (op == "FORMAT_VALUE" and (step.arg or 0) & 4):
                del pieces[-1:]
            pieces.append("*")
        elif op == "BUILD_STRING":
            usage.texts.add(template := "".join(pieces[-argument:]))
            usage.beginnings.update(strings.beginnings(template))
    for constant in code.co_consts:
        candidates = constant if isinstance(constant, tuple) else [constant]
        for text in candidates:
            if isinstance(text, str) and len(text) <= LONGEST_PATH:
                usage.texts.add(text)
    if "get_ipython" in code.co_names:  # A magic, whose arguments are code in a string.
        usage.names.update(*map(IDENTIFIER.findall, pieces))
