"""Cells that make a value of every kind that we pickle ourselves, and cells that check them."""

MAKE = """
import collections, dataclasses, enum, functools, io, os, random, re, typing, weakref
import matplotlib.figure, numpy as np, torch
from kcoral_jupyter import Program

class Mode(enum.Enum):
    FAST = 1
class Point(typing.NamedTuple):
    x: int = 0
class Row(typing.TypedDict):
    name: str
class Oops(Exception):
    def __init__(self, code, text):
        super().__init__(text)
        self.code = code
@dataclasses.dataclass(eq=False)
class Config:
    rate: float = 0.5
    @functools.cached_property
    def twice(self):
        return 2 * self.rate
@functools.lru_cache
def square(n: int) -> int:
    return n * n
def counter(count):
    def step():
        nonlocal count
        count += 1
        return count
    return step

Id, config, step, oops = typing.NewType("Id", int), Config(), counter(4), Oops(3, "no")
table = {"mode": Mode.FAST, "point": Point(2), "deque": collections.deque([1], 3)}
alias, keys, match = [table], table.keys(), re.search("b+", "abbc")
weak, weak_set, shell = weakref.ref(config), weakref.WeakSet([config]), get_ipython()
grid = np.arange(6.0).reshape(2, 3)
column, objects = grid[:, 1], np.array([config, None])
buffer = io.BytesIO()
np.savez(buffer, grid=grid)
archive = np.load(io.BytesIO(buffer.getvalue()))
model = torch.nn.Linear(2, 1, bias=False)
torch.nn.init.ones_(model.weight)
optimiser = torch.optim.SGD(model.parameters(), 0.25, momentum=0.5)
shared, sparse = torch.from_numpy(grid), torch.eye(2).to_sparse()
generator = torch.Generator().manual_seed(5)
figure = matplotlib.figure.Figure(figsize=(1, 2))
program = Program()
program.upload(kind="module", source="x = 1")
random.seed(11)
open("résumé.txt", "w").write("kept");
"""

CHECK = """
assert alias[0] is table and list(keys) == ["mode", "point", "deque"]
assert table == {"mode": Mode.FAST, "point": Point(2), "deque": collections.deque([1])}
assert (config.twice, square(3), step(), oops.code, match.span()) == (1, 9, 5, 3, (1, 3))
assert weak() is config is objects[0] and list(weak_set) == [config] and shell is get_ipython()
assert Id.__supertype__ is int and Row(name="a") == {"name": "a"}
shared[0, 1] = -1
assert column.tolist() == [-1, 4] and archive["grid"].sum() == 15 and sparse.to_dense().trace() == 2
model(torch.ones(2)).backward()
optimiser.step()
assert model.weight.tolist() == [[0.75, 0.75]]
assert generator.initial_seed() == 5 and figure.get_figheight() == 2
assert isinstance(program, Program)
assert open("résumé.txt").read() == "kept"
"""

# The rest is in the records from 0.2.0 on. The worker needs `fake_cupy.py` as `cupy`.

MAKE_ARRAYS = """
import cupy, numpy as np, torch

def pattern(count, dtype):
    return (np.arange(count) % 251).astype(dtype)

large = pattern((1 << 20) + 4096, "u1")  # Over one chunk, and too large to be sent unasked.
tail, weights = large[-8:], torch.from_numpy(pattern(1 << 14, "f4")).clone()
small = [pattern(3, "i2"), pattern(4, "f8").reshape(2, 2).copy(), np.array(True)]
on_device = cupy.asarray(pattern(4096, "f4").reshape(2, -1))
device_row, frozen = on_device[1, :3], cupy.asarray(pattern(5, "i4"))
frozen._host.flags.writeable = False  # As JAX's arrays are, which are saved as copies.
"""

CHECK_ARRAYS = """
def same(array, expected):
    return array.dtype == expected.dtype and np.array_equal(array, expected)

assert same(large, pattern((1 << 20) + 4096, "u1"))
assert same(weights.numpy(), pattern(1 << 14, "f4"))
assert all(map(same, small, [pattern(3, "i2"), pattern(4, "f8").reshape(2, 2), np.array(True)]))
assert len(small) == 3 and small[0].flags.writeable
assert type(on_device) is type(device_row) is type(frozen) is cupy.ndarray
assert same(on_device.get(), pattern(4096, "f4").reshape(2, -1))
assert same(frozen.get(), pattern(5, "i4"))
tail[-1] = device_row[2] = 255
assert large[-1] == on_device.get()[1, 2] == 255
"""

FILES = {
    "data/sent.txt": "from the laptop",
    "out/came-home.txt": "on both sides",
    "out/left.txt": "on the server only",
}
"""The project's copy has these."""

JOB = """
import os, sys
os.mkdir("out")
open("out/résumé.txt", "w").write("loss 0.25")
open("run.sh", "w").write("true")
os.chmod("run.sh", 0o755)
print("époque 1")
print("warned", file=sys.stderr)
sys.exit(3)
"""
