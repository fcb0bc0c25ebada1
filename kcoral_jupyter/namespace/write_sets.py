"""Find a background cell's write set, all that it may change, and whether a cell touches that.

The worker finds the write set, since only the worker has all of the cell's values. A doubt counts
as a touch.
"""

import fnmatch
import itertools
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import PurePath
from types import CellType, FunctionType, ModuleType
from typing import Any

from kcoral_jupyter.background.messages import WriteSet
from kcoral_jupyter.namespace import mirrors
from kcoral_jupyter.namespace.analysis import bytecode
from kcoral_jupyter.namespace.analysis.bytecode import CodeUsage
from kcoral_jupyter.namespace.analysis.cells import CellUsage
from kcoral_jupyter.namespace.process_state import user_modules
from kcoral_jupyter.namespace.table import SyncStatus, Table
from kcoral_jupyter.namespace.walk import Walk
from kcoral_jupyter.values.codec import ATOMS, Identity
from kcoral_jupyter.values.context import Context
from kcoral_jupyter.values.registry import Codecs

_RESULTS = ("_", "__", "___", "Out", "_oh")
_FILE_NAME = re.compile(r"[^\W_].*\.[A-Za-z]\w{0,10}$")
_GENERATORS = {
    "random": re.compile(r"random\.[a-z]"),
    "numpy": re.compile(r"(np|numpy)\.random\.(?!default_rng)[a-z]"),
    "torch": re.compile(r"torch\.(cuda\.)?(rand|manual_seed|seed|normal|bernoulli|multinomial)"),
}
"""How a cell plainly draws from each library's global generator."""
_SETTER = re.compile(r"set(?!_printoptions)(_\w+|err|context)|chdir|use_deterministic_algorithms")
"""How it plainly changes a setting that values depend on."""


def walk_all(table: Table, cell: CellUsage, apart: bool = False) -> Walk:
    """All that a cell can get at on this side, outdated copies included."""
    walk = Walk(table, frozenset(SyncStatus), cell=cell, follow_reach=True, apart=apart)
    return walk.from_names(cell.names)


def find(walk: Walk, cell: CellUsage, count: int) -> WriteSet:
    """Return the write set of cell number `count`, from the cell's `walk_all`."""
    context = walk.context
    usage = walk.usage
    namespace = context.namespace

    def is_module(name: str) -> bool:
        return isinstance(namespace.get(name), ModuleType)

    reached = walk.names & walk.table.bindings.keys()
    names = {name for name in reached if not _is_constant(namespace.get(name, []), context)}
    names |= {target[0] for target in usage.targets if not is_module(target[0])}
    names |= {name for name in reached if usage.everything and not is_module(name)}
    imports = {name: at for name, at in cell.origins.items() if at and name not in names}
    names |= usage.writes
    modules = filter(None, map(sys.modules.get, usage.modules))
    return WriteSet(
        sorted({f"_{count}", *_RESULTS, *(name for name in names if not mirrors.is_mirror(name))}),
        [each.key for each, obj in walk.known.items() if not _is_constant(obj, context)],
        [each.__name__ for each in modules if context.is_own(each) and _has_state(each)],
        [_attributes(target) for target in usage.targets if is_module(target[0])],
        sorted(file_names(usage)),
        sorted(_generators(usage) | (_packages(usage.modules) & {"torch"})),
        sorted(_set_libraries(usage, cell, namespace)),
        imports,
    )


def mutable_objects(walk: Walk) -> list[Any]:
    """What a `walk_all` has met that may have other owners too, known to the other side or not."""
    found = (*walk.known.values(), *walk.wanted.values())
    return [obj for obj in found if not _is_constant(obj, walk.context)]


def touched(write_set: WriteSet, walk: Walk, rebound: Collection[object]) -> str:
    """Name a member of a write set that a cell may use, or return "". `walk` is its `walk_all`.

    The names in `rebound` have been bound since, and no longer lead to the background cell's.
    """
    usage = walk.usage
    names = set(write_set.names).difference(rebound)
    names -= {
        name for name, at in write_set.imports.items() if _has_already(walk.context, name, at)
    }
    if found := names if usage.everything else names & walk.names:
        return f"`{min(found, key=lambda name: (name.startswith('_'), name))}`"
    objects = set(write_set.objects)

    def has_any(found: Walk) -> bool:
        return any(tracked.key in objects for tracked in found.known)

    if has_any(walk):
        for name in sorted(walk.names):
            if has_any(Walk(walk.table, walk.through, follow_reach=True).from_names([name])):
                return f"`{name}`"
        return "an object"
    for module in usage.modules.intersection(write_set.modules):
        return f"`{module}`"
    for path in write_set.attributes:
        if any(_overlap(path, chain) for chain in usage.chains):
            return f"`{'.'.join(path)}`"
    for ours, theirs in itertools.product(sorted(file_names(usage)), write_set.files):
        if fnmatch.fnmatch(ours, theirs) or fnmatch.fnmatch(theirs, ours):
            return f"the file `{ours}`"
    for library in _generators(usage).intersection(write_set.generators):
        return f"the random numbers of `{library}`"
    for library in _packages(usage.modules).intersection(write_set.settings):
        return f"the settings of `{library}`"
    if "os" in write_set.settings and file_names(usage):
        return "the working directory"
    return ""


def _has_already(context: Context, name: str, origin: str) -> bool:
    """Whether a name holds the module, class or function that an import would give it."""
    module, _, attribute = origin.rpartition(".")
    found = sys.modules.get(origin) or getattr(sys.modules.get(module), attribute, None)
    is_bound = found is not None and context.namespace.get(name) is found
    return is_bound and _is_constant(found, context)


def _is_constant(obj: Any, context: Context, depth: int = 3) -> bool:
    """Whether using an object cannot change it. Assigning to its attributes is seen otherwise."""
    cls = type(obj)
    if cls in ATOMS or issubclass(cls, ModuleType | PurePath):
        return True
    if cls is CellType:  # That of `super()`.
        return any(issubclass(type(each), type) for each in Codecs()[cls].parts(obj, context))
    codec = Codecs()[cls]
    if not issubclass(cls, list | dict | set) and codec.reference(obj, context):
        return not context.is_users(cls)
    if issubclass(cls, type):
        own = (each for name, each in vars(obj).items() if not name.startswith(("__", "_abc_")))
        return all(hasattr(type(each), "__get__") for each in own)
    if cls is FunctionType:
        parts = [obj.__defaults__, *(obj.__closure__ or ()), *vars(obj).values()]
        parts += (obj.__kwdefaults__ or {}).values()
    elif codec.identity is Identity.NEVER:
        parts = codec.parts(obj, context)
    else:
        return False
    return bool(depth) and all(_is_constant(each, context, depth - 1) for each in parts)


def _has_state(module: ModuleType) -> bool:
    """Whether a module has mutable data, or a function that binds a global."""
    for _, value in user_modules.attributes(module):
        if isinstance(value, FunctionType):
            if value.__module__ == module.__name__ and bytecode.of_code(value.__code__).writes:
                return True
        elif user_modules.is_mutable_data(value) and type(value).__module__ != "logging":
            return True
    return False


def _attributes(target: bytecode.Target) -> list[str]:
    """`_attributes(("plt", ".rcParams", "['x']")) == ["plt", "rcParams"]`"""
    return "".join(target).partition("[")[0].split(".")


def _overlap(path: Iterable[str], chain: Iterable[str]) -> bool:
    return all(a == b for a, b in zip(path, chain, strict=False))


def file_names(usage: CodeUsage) -> set[str]:
    """The last parts of the strings that look like paths of files."""
    names = (text.replace("\\", "/").rpartition("/")[2] for text in usage.texts)
    return {name for name in names if len(name) < 256 and _FILE_NAME.search(name)}


def _packages(modules: Iterable[str]) -> set[str]:
    return {module.partition(".")[0] for module in modules}


def _set_libraries(usage: CodeUsage, cell: CellUsage, namespace: dict[str, Any]) -> set[str]:
    """The packages of which some code calls a setter, as in `torch.set_default_dtype(…)`."""
    roots = {chain[0] for chain in usage.chains if _SETTER.fullmatch(chain[-1])}
    modules = (each for each in map(namespace.get, roots) if isinstance(each, ModuleType))
    imported = filter(None, map(cell.origins.get, roots))
    return _packages([*(each.__name__ for each in modules), *imported])


def _generators(usage: CodeUsage) -> set[str]:
    chains = list(map(".".join, usage.chains))
    return {name for name, draw in _GENERATORS.items() if any(map(draw.match, chains))}
