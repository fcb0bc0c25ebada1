"""Seeded random programs, which build, alias and change values, and with `files` also files."""

PRELUDE = """
import numpy as np, torch, warnings
warnings.filterwarnings("ignore", "Using a non-tuple sequence")
h = []
class Box:
    tally = 0
    def __init__(self, item):
        self.item = item
class Hooked(Box):
    # Each subclass would lose or repeat something in a trip by pickle.
    kinds = []
    def __init_subclass__(cls, kind=0):
        Hooked.kinds.append(kind)
        cls.kind = kind
def derive(k):
    bases = [Hooked, *[[], [list], [dict], [Exception], [tuple], [float]][k % 6]]
    class Derived(*bases, kind=k):
        __slots__ = ("extra",) if k % 6 < 4 else ()
        def __new__(cls, item):
            Box.tally += 1
            return super().__new__(cls)
        def __init__(self, item):
            super().__init__(item)
            self.extra = [k]
        if k % 5 == 1:
            def __getstate__(self):
                return {"item": None}
        if k % 5 == 2:
            def __reduce__(self):
                return type(self), (0,)
        if k % 5 == 3:
            def __setstate__(self, state):
                Box.tally += 1000
        if k % 7 == 0:
            def __setitem__(self, key, value):
                dict.__setitem__(self, key, [value])
    return Derived
def closure(start):
    def step(value=None):
        nonlocal start
        if value is not None:
            start = value
        return start
    return step
def child(x, k):
    if isinstance(x, Hooked) and k % 3:
        return [x.item, x.extra][k % 2]
    if isinstance(x, (list, tuple)) and x:
        return x[k % len(x)]
    if isinstance(x, dict) and x:
        return list(x.values())[k % len(x)]
    if isinstance(x, (np.ndarray, torch.Tensor)) and len(x) > 1:
        return [x[1:], x[::2], x[:-1], x[:]][k % 4]
    return x() if callable(x) else getattr(x, "item", x) if isinstance(x, Box) else x
def usable(x):
    is_number = isinstance(x, np.generic) or getattr(x, "ndim", 1) == 0
    return 0 if is_number or type(x) is type(len) else x
def convert(x):
    if isinstance(x, np.ndarray):
        return torch.from_numpy(x)
    return x.numpy() if isinstance(x, torch.Tensor) else vars(x) if isinstance(x, Box) else (x,)
def mutate(x, value, k):
    if isinstance(x, Hooked) and k % 3 == 1:
        x.extra = value
        type(x).kind += 1
    elif isinstance(x, list):
        x.pop() if k % 3 == 0 and x else x.append(value)
    elif isinstance(x, dict):
        x["item" if k % 2 else f"k{k % 3}"] = value
    elif isinstance(x, set):
        x ^= {k % 5}
    elif isinstance(x, (np.ndarray, torch.Tensor)):
        x[k % len(x)] += k
    elif isinstance(x, Box):
        x.item = value
        Box.tally += 1
    elif callable(x):
        x(value)
def show(x, seen):
    if isinstance(x, Hooked) and id(x) not in seen:
        seen[id(x)] = len(seen), x
        items = [*x.values()] if isinstance(x, dict) else [*x] if isinstance(x, list) else []
        return x.kind, x.kinds, x.tally, [show(each, seen) for each in (vars(x), x.extra, *items)]
    if isinstance(x, Hooked):
        return ("again", seen[id(x)][0])
    if isinstance(x, (int, str)):
        return x
    if isinstance(x, tuple):
        return ("tuple", [show(each, seen) for each in x])
    if id(x) in seen:
        return ("again", seen[id(x)][0])
    seen[id(x)] = len(seen), x
    if isinstance(x, (np.ndarray, torch.Tensor)):
        return (type(x).__name__, x.tolist())
    if isinstance(x, set):
        return sorted(x)
    if isinstance(x, list):
        return [show(each, seen) for each in x]
    if isinstance(x, dict):
        return {key: show(each, seen) for key, each in x.items()}
    return ("box", x.tally, show(vars(x), seen)) if isinstance(x, Box) else show(x(), seen)
"""
BUILD = [
    "[{k}]", "[[{k}], [{k}]]", "{{'a': [{k}]}}", "{{{k}}}", "Box([{k}])", "closure([{k}])",
    "np.arange(6.0) + {k}", "torch.arange(6.0) + {k}", "{k}", "([{k}],)",
    "[np.arange(3.0), np.arange(4)]", "(np.arange(7.0) + {k})[1:]",
    "Box({{'a': [{k}], 'x': Box([])}})",
    "derive({k})([{k}])", "derive({k})({k})",
]  # fmt: skip
DERIVE = ["{a}", "[{a}, {b}]", "{{'x': {a}}}", "Box({a})", "closure({a})", "convert({a})"]
DERIVE += ["derive({k})({a})", *["child({a}, {k})"] * 4]
FILE_PRELUDE = """
import glob, os, pathlib, shutil
def at(depth, a, b):
    return os.path.join(*(chr(120 + n) for n in (a, b, a)[: depth + 1]))
def write(path, text, mode):
    os.makedirs(os.path.dirname(path) or os.curdir, exist_ok=True)
    with open(path, mode) as file:
        file.write(text)
def attempt(operation):
    try:
        print(operation())
    except OSError as error:
        print(type(error).__name__)
"""
FILE_OPERATIONS = [
    "write({p}, '{k}', 'w')", "write({p}, '{k}', 'w')", "write({p}, '{k}', 'a')",
    "pathlib.Path({p}).read_text()", "pathlib.Path({p}).read_text()", "os.path.exists({p})",
    "os.path.isdir({p})", "sorted(os.listdir({p}))", "os.remove({p})", "os.makedirs({p})",
    "os.rename({p}, {q})", "shutil.rmtree({p})", "shutil.copy({p}, {q})", "os.rmdir({p})",
    "sorted(glob.glob(os.path.join({p}, chr(42))))",
    "sorted(map(str, pathlib.Path({p}).rglob(chr(42))))",
]  # fmt: skip


def statement(rng, bound):
    a, b = (rng.choice(sorted(bound)) if bound else "" for _ in range(2))
    fields, roll = {"a": a, "b": b, "k": rng.randrange(1, 100)}, rng.random()
    if not bound or roll < 0.45:
        name = rng.choice("abcdefg")
        source = rng.choice(BUILD if not bound or roll < 0.15 else DERIVE)
        bound.add(name)
        return f"{name} = {source.format(**fields)}"
    if roll < 0.52:
        bound.remove(a)
        return "h = []" if a == "h" else f"del {a}"
    if roll < 0.64:
        return look(rng, fields, bound)
    if roll < 0.87:
        target = rng.choice(["{a}", "child({a}, {k})"])
        return f"mutate({target}, {rng.choice(['{k}', '[{k}]', '{b}'])}, {{k}})".format(**fields)
    return f"print(show([{a}, {b}], {{}}))"


def look(rng, fields, bound):
    """A use of one chain of attributes and subscripts, which may well not exist."""
    steps = rng.choices([".item", ".extra", "[0]", "[-1]", "['a']", "['x']", "['item']"], k=2)
    chains = [fields["a"] + "".join(steps[:length]) for length in (2, 1)]
    use = rng.choice(["print(show({}, {{}}))", "mutate({}, [1], 5)", "h = {}", "mutate({}, h, 4)"])
    bound.add("h")
    attempt = "try:\n    {}\nexcept (AttributeError, LookupError, TypeError):\n    print('no')"
    return "\n".join(attempt.format(use.format(f"usable({chain})")) for chain in chains)


def file_statement(rng):
    """Its paths are numbers until it runs, so that no search for names can find them."""
    p, q = (f"at({rng.randrange(3)}, {rng.randrange(3)}, {rng.randrange(3)})" for _ in range(2))
    return f"attempt(lambda: {rng.choice(FILE_OPERATIONS)})".format(p=p, q=q, k=rng.randrange(100))


def program(rng, files=False):
    bound = set()

    def line():
        return file_statement(rng) if files and rng.random() < 0.8 else statement(rng, bound)

    cells = ["\n".join(line() for _ in range(rng.randint(1, 3))) for _ in range(25 + 25 * files)]
    last = f"print(show([{', '.join(sorted(bound))}], {{}}))"
    return [PRELUDE + FILE_PRELUDE * files, *cells, last, last]


PLAIN_PRELUDE = """
import numpy as np
def part(x, k):
    return x[k % len(x)] if type(x) is list and x else x[1:] if type(x) is np.ndarray else x
def change(x, k):
    x.append(k) if type(x) is list else x.__iadd__(k) if type(x) is np.ndarray else None
def show(x):
    return [show(e) for e in x] if type(x) is list else int(x.sum()) if type(x) is np.ndarray else x
"""
PLAIN = [
    "{n} = [{k}]", "{n} = [[{k}], [{k}]]", "{n} = {k} % 2", "{n} = np.arange(9) + {k}",
    "{n} = [np.arange(300_000) + {k}]", "{n} = {a}", "{n} = [{a}, {b}]", "{n} = part({a}, {k})",
    "change({a}, {k})", "change(part({a}, {k}), {k})", "print(show({a}))", "print(show({a}))",
    "del {a}; {a} = 0", "if {k} % 2: {n} = 1",
]  # fmt: skip


def plain_program(rng):
    """A program with no class that all its cells share, so that many of them are independent."""
    names = "abcdefghijkl"

    def line():
        n, a, b = rng.choices(names, k=3)
        return rng.choice(PLAIN).format(n=n, a=a, b=b, k=rng.randrange(100))

    cells = ["\n".join(line() for _ in range(rng.randint(1, 2))) for _ in range(80)]
    last = f"print(show([{', '.join(names)}]))"
    return [PLAIN_PRELUDE + "".join(f"{name} = [0]\n" for name in names), *cells, last, last]


ALIASING = [
    "{n} = [{k}]", "{n} = [[{k}]]", "{n} = {a}", "{n} = {a}", "{n} = part({a}, 0)",
    "change({a}, {k})", "change(part({a}, 0), {k})", "print(show({a}))", "type({a})",
    "print({a} is {b})",
]  # fmt: skip


def aliasing_program(rng):
    """A program of three names and one statement a cell, so that values gain and lose aliases.

    Few cells read a value, so it often stays unchecked while a later cell makes an alias of it.
    """

    def line():
        n, a, b = rng.choices("abc", k=3)
        return rng.choice(ALIASING).format(n=n, a=a, b=b, k=rng.randrange(100))

    last = "print(show([a, b, c]), a is b, b is c, a is c)"
    return [PLAIN_PRELUDE + "a, b, c = [0], [1], [2]", *(line() for _ in range(30)), last, last]
