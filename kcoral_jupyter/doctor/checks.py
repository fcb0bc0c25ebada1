"""The checks, each a list of notebook cells.

A cell skips its check by raising `SkipTest`, and fails it by raising anything else. The last thing
that a passing check prints goes in its row. The notebook begins with the server's `url`, a
`session_name`, the `command` that runs kcoral-jupyter, and the temporary server's `console` output.
"""

from typing import NamedTuple


class Raises(NamedTuple):
    """A cell that must fail with the named error."""

    code: str
    error: str


class Check(NamedTuple):
    """One row of the report: the cells to run, and what to advise if they fail."""

    name: str
    remedy: str
    cells: list[str | Raises]


_REPORT = "If it fails again, report this output as a fault of kcoral-jupyter."
_NEEDS_GPU = "if device == 'cpu': raise SkipTest('It needs a GPU that torch can use.')"
_NEEDS_LOCAL_TORCH = """if not find_spec('torch'): raise SkipTest('The notebook has no torch.')
import torch"""
_NEEDS_TORCH = """%%kcoral
try:
    import torch
except ModuleNotFoundError as error:
    if error.name != 'torch': raise
    raise SkipTest('The worker has no torch.')"""

CONNECTION = Check("connection", "Check the URL, the token and the server's log.", [
    "%load_ext kcoral_jupyter",
    """import glob, json, os, platform, secrets, subprocess, sys, time, numpy as np
from importlib.util import find_spec
from unittest import SkipTest
def run_command(*words):
    done = subprocess.run([*command, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
device = 'cpu'
cards = []""",
    "%kcoral_connect --name {session_name}",
    "%kcoral print(f'A worker on {platform.node()}, with Python {platform.python_version()}')",
])  # fmt: skip

# These three come before the first use of torch, which may download it.
BUILD = Check("build", "", [
    """from importlib.metadata import version
own = {'torch': version('torch')} if find_spec('torch') else {}""",
    """%%kcoral
from importlib.metadata import distributions
from kcoral_jupyter.hosts.bootstrap.private_env import is_private
from kcoral_jupyter.hosts.packages.worker import gpu_builds
if not (gpus := gpu_builds.gpus_here()): raise SkipTest('The session has no GPU.')
there = {'torch': each.version for each in distributions(name='torch')}
if not there and not (own and is_private(sys.prefix)): raise SkipTest('The worker has no torch.')
if not there:
    builds = gpu_builds.choose(own, {}, {}, gpus)[0]
    assert 'torch' not in builds.refusals, builds.refusals['torch']
build = (there or builds.pins)['torch']
assert not gpu_builds.is_unfit(build, gpus), (f'torch {build} cannot use '
    f'{gpu_builds.described(gpus)}. {gpu_builds.torch_remedy(build, there, gpus)}')
print(f'Nothing is known against torch {build} on {gpu_builds.described(gpus)}')""",
])  # fmt: skip

ROOM = Check("room", "Free some, or choose another disk on an ssh host with `--home PATH`.", [
    """%%kcoral
from importlib.metadata import distributions
from kcoral_jupyter.hosts.bootstrap import private_env, room
folder, needed = os.getcwd(), 1
if private_env.is_private(sys.prefix) and not any(distributions(name='torch')):
    folder, needed = sys.prefix, 8  # torch with its CUDA libraries
free = room.free_bytes(folder) / 1e9
assert free >= needed, f'{folder} has {free:.1f} GB free for you, and needs {needed} GB.'
print(f'{free:.0f} GB is free in {folder}')""",
])  # fmt: skip

HEADERS = Check(
    "headers",
    "Triton and torch.compile need both. On Debian or Ubuntu, install python3-dev and gcc there. "
    "conda's Python and uv's have headers.", [
    """%%kcoral
import shutil, sysconfig
if not os.getenv('CUDA_VISIBLE_DEVICES'): raise SkipTest('The session has no GPU.')
header = os.path.join(sysconfig.get_path('include'), 'Python.h')
compiler = os.getenv('CC') or shutil.which('gcc') or shutil.which('clang')
assert os.path.exists(header), f"The worker's Python has no {header}."
assert compiler, 'The worker has no C compiler.'
print(f'Triton has {header} and {compiler}')""",
])  # fmt: skip

DRIVER = Check(
    "driver",
    "On the GPU machine, see that `nvidia-smi` works. Then install, in the server's Python, a CUDA "
    "build of torch that supports this card, for the CUDA version that it shows or an older one.", [
    """devices = json.loads(run_command('devices', '--json'))
cards = [each for each in devices if each['index'] is not None]""",
    """%%kcoral
import pynvml
if find_spec('torch'): import torch
if not cards and not (find_spec('torch') and torch.cuda.is_available()):
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
        raise SkipTest(f'The worker has no NVIDIA driver ({error}), so checks run on its CPU.')
    raise SkipTest('The server offers no GPU, so checks run on its CPU.')
version = cards[0]['driver'] if cards else 'unknown'
listed = f"NVML lists {cards[0]['name']}" if cards else 'NVML lists no GPU'
listed += f' with driver {version}'
assert find_spec('torch'), f'{listed}, but the worker has no torch.'
try:
    total = torch.arange(5, device='cuda').sum().item()
except RuntimeError as error:
    raise AssertionError(f'{listed}, but torch {torch.__version__} cannot use it: {error}')
assert total == 10, f'The GPU added 0 to 4, and got {total}.'
device = 'cuda'
print(f'{torch.cuda.get_device_name()}, driver {version}, torch {torch.__version__}')""",
])  # fmt: skip

SANDBOX = Check(
    "sandbox",
    "Run `nvidia-modprobe -u -c=0` before the server starts, and name any driver folder outside "
    "/usr with `--sandbox-path`. `--sandbox none` shows whether the sandbox is the cause.", [
    """%%kcoral
import ctypes, psutil
if 'bwrap' not in [each.name() for each in psutil.Process().parents()[:2]]:
    said = [line.strip() for line in console.splitlines() if 'bubblewrap' in line]
    raise SkipTest(said[-1] if said else 'This server runs its workers with no sandbox.')
if cards:
    files = ', '.join(sorted(glob.glob('/dev/nvidia*') + glob.glob('/dev/dxg'))) or 'none'
    status = ctypes.CDLL('libcuda.so.1').cuInit(0)
    assert status == 0, f'In bubblewrap, cuInit gave error {status}. Device files: {files}.'
    print(f'The driver starts in bubblewrap. Device files: {files}')
else:
    print('The worker runs in bubblewrap. It has no GPU devices to check')""",
])  # fmt: skip

TENSORS = Check("tensors", f"Check the link, and the server's free disk. {_REPORT}", [
    _NEEDS_TORCH,
    """if find_spec('torch'): import torch  # Now, so that it is not timed.
seed = secrets.randbits(64)  # New numbers, which the upload cache cannot have.
def numbers(): return np.random.default_rng(seed).integers(-2**31, 2**31, 8 << 20, np.int32)""",
    "%kcoral data = torch.from_numpy(numbers()).to(device, copy=True)",
    "started = time.perf_counter()",
    "%%kcoral -o data\npass",
    """down = time.perf_counter() - started
assert np.array_equal(data, numbers()), 'The tensor changed on its way to the notebook.'
data ^= -1
started = time.perf_counter()""",
    "%%kcoral -i data\npass",
    "up = time.perf_counter() - started",
    """%%kcoral
assert data.device.type == device, f'The tensor came back on {data.device}.'
assert np.array_equal(data.cpu(), ~numbers()), 'The tensor changed on its way to the worker.'
print(f'32 MiB to {device} at {32 / up:.1f} MiB/s, and from it at {32 / down:.1f} MiB/s')
del data""",
])  # fmt: skip

# In float64 no card uses TF32, so the order of its sums is all that differs from the CPU.
TRAINING = Check("training", f"Use the same release of torch on both sides. {_REPORT}", [
    _NEEDS_TORCH,
    _NEEDS_LOCAL_TORCH,
    """import copy
from torch import nn
inputs = torch.randn(64, 4, dtype=torch.float64)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4)).double()
twin = copy.deepcopy(model)
def train(net, optimiser):
    batch = inputs.to(net[0].weight.device)
    for _ in range(5):
        optimiser.zero_grad()
        (net(batch) - batch.sin()).square().mean().backward()
        optimiser.step()""",
    """%%kcoral
adam = torch.optim.Adam(model.to(device).parameters(), 0.01)
train(model, adam)""",
    "train(model, adam)",
    """%%kcoral
assert model[0].weight.device.type == device, 'The model has left its device.'
train(model, adam)""",
    """twin_adam = torch.optim.Adam(twin.parameters(), 0.01)
for _ in range(3): train(twin, twin_adam)
gap = torch.cat([(a - b).flatten() for a, b in zip(model.parameters(), twin.parameters())])
gap = gap.abs().max().item()
assert gap < 1e-6, f'The weights are {gap:.1e} from those of a twin trained in the notebook.'
print(f'15 steps across both sides end {gap:.1e} from a twin trained in the notebook')""",
])  # fmt: skip

SEEDS = Check("seeds", _REPORT, [
    _NEEDS_TORCH,
    "np.random.seed(1)",
    """%%kcoral
def draw(): return torch.rand(4, device=device).tolist()
assert np.random.rand() == np.random.RandomState(1).rand(), "NumPy's seed did not arrive."
torch.manual_seed(1)
expected = [draw(), draw()]
torch.manual_seed(1)
drawn = [draw()]""",
    "assert np.random.rand() == np.random.RandomState(1).rand(2)[1], 'NumPy repeated a number.'",
    """%%kcoral
assert drawn + [draw()] == expected, "A local cell disturbed torch's random numbers."
print(f"NumPy's and torch's numbers, on {device}, go on from cell to cell")""",
])  # fmt: skip

LOCAL_SEEDS = Check("local seeds", _REPORT, [
    _NEEDS_TORCH,
    _NEEDS_LOCAL_TORCH,
    """%%kcoral
reference = torch.Generator(device).manual_seed(2)
def is_next(): return torch.rand(4, device=device).equal(
    torch.rand(4, device=device, generator=reference))""",
    "torch.manual_seed(2);",
    "%kcoral assert is_next(), 'The seed that a local cell set did not reach the worker.'",
    "torch.Generator().manual_seed(3);",
    """%%kcoral
assert is_next(), f'Seeding a private generator in a local cell also seeded {device}.'
del reference, is_next
print(f"A local torch.manual_seed seeds {device}, and a private generator's does not")""",
])  # fmt: skip

MEMORY = Check("out of memory", f"See in `nvidia-smi` that the card is not full. {_REPORT}", [
    _NEEDS_GPU,
    _NEEDS_TORCH,
    """%%kcoral
options = os.getenv('PYTORCH_CUDA_ALLOC_CONF', '') + os.getenv('PYTORCH_ALLOC_CONF', '')
if 'expandable_segments:True' in options.replace(' ', ''):
    raise SkipTest('With expandable_segments, torch may fill the card before it refuses.')
def fill(size):
    held = torch.ones(16 << 20, dtype=torch.uint8, device=device)
    return torch.empty(size, dtype=torch.uint8, device=device).copy_(held[0])[-1].item()
before = torch.cuda.memory_allocated()
too_much = 2 * torch.cuda.mem_get_info()[1]""",
    Raises("%%kcoral\nfill(too_much)", "OutOfMemoryError"),
    """%%kcoral
assert torch.cuda.memory_allocated() <= before, "The failed cell's tensors were not freed."
assert fill(16 << 20) == 1, 'The retry gave a wrong value.'
print(f'{too_much / 2**30:.0f} GiB was refused, the memory was freed, and a retry worked')""",
])  # fmt: skip

SAVING = Check("saved session", f"Check the free disk in the server's KCORAL_HOME. {_REPORT}", [
    "if url == 'local': raise SkipTest('The embedded server saves nothing.')",
    _NEEDS_TORCH,
    """%%kcoral
kept = torch.arange(1 << 20, device=device)  # Too large to come to the notebook unasked.
torch.manual_seed(4)
stream = [torch.rand(4, device=device).tolist() for _ in range(2)]
torch.manual_seed(4)
torch.rand(4, device=device)
old_worker = platform.node(), os.getpid()""",
    "run_command('release', session_name);",
    """%%kcoral
assert old_worker != (platform.node(), os.getpid()), 'The worker was not replaced.'
assert kept.device.type == device, f'The tensor was restored to {kept.device}.'
assert kept.cpu().equal(torch.arange(1 << 20)), 'The tensor changed.'
assert torch.rand(4, device=device).tolist() == stream[1], 'The random state was lost.'
del kept
print(f'A new worker has the tensor on {device}, and the random state')""",
])  # fmt: skip

CUDA = Check(
    "CUDA C++ kernel",
    "The worker's NVRTC must suit its driver: install `kcoral-jupyter[cuda]` there for CUDA 13, or "
    "`cuda-core[cu12]` for CUDA 12.", [
    _NEEDS_GPU,
    _NEEDS_TORCH,
    """%%kcoral
if not (find_spec('cuda') and find_spec('cuda.core') and find_spec('cuda.bindings')):
    raise SkipTest('The worker lacks the `cuda` extra: pip install "kcoral-jupyter[cuda]".')""",
    """%%kcoral_cuda
__global__ void scale(float* x, float by, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = x[i] * by + 1;
}""",
    """%%kcoral
x = torch.arange(1000.0, device=device)
scale[4, 256](x, 3.0, 1000)
assert x.tolist() == list(range(1, 3000, 3)), 'The kernel gave wrong values.'
print('Compiled and launched, and its 1,000 values are right')""",
])  # fmt: skip

TRITON = Check(
    "Triton kernel",
    "The worker needs the release of Triton that its torch asks for, a C compiler, Python's "
    "headers, and a card that Triton supports.", [
    _NEEDS_GPU,
    _NEEDS_TORCH,
    "%kcoral if not find_spec('triton'): raise SkipTest('The worker has no Triton.')",
    """%%kcoral
import triton, triton.language as tl
@triton.jit
def square(pointer, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(pointer + at, mask=at < n)
    tl.store(pointer + at, value * value, mask=at < n)
y = torch.arange(1000.0, device=device)
square[(4,)](y, 1000, BLOCK=256)
assert y.tolist() == [i * i for i in range(1000)], 'The kernel gave wrong values.'
print(f'Launched with Triton {triton.__version__}, and its 1,000 values are right')""",
])  # fmt: skip

CHECKS = [
    CONNECTION, BUILD, ROOM, HEADERS, DRIVER, SANDBOX, TENSORS, TRAINING, SEEDS, LOCAL_SEEDS,
    MEMORY, SAVING, CUDA, TRITON,
]  # fmt: skip
