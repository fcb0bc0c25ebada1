import gc
import weakref

import pytest

from kcoral_jupyter.errors import ProtocolError
from kcoral_jupyter.link.chunks import Reader, cut
from kcoral_jupyter.namespace.analysis import cells
from tests.support.pair import ZEROS, Pair


def test_a_delta_that_is_cut_off_changes_nothing():
    pair = Pair()
    pair.local("import numpy as np\nx, log = np.zeros(500_000), []")
    pair.remote("x, log")
    pair.local("x += 1; log.append(1)")
    chunks = list(cut(pair.notebook.hand_over(cells.of_cell("x, log", str)).pieces()))
    with pytest.raises(ProtocolError):
        pair.worker.receive(Reader(chunks[:-1]))
    assert not pair.worker.context.namespace["x"].any()
    pair.local("x[0] = 0")
    assert pair.remote("print(x[0], x[1:].min(), log)") == "0.0 1.0 [1]\n"


def test_reading_sends_nothing_back():
    pair = Pair()
    pair.local(
        "import torch\nrows = [{'a': [i]} for i in range(5000)]\nmodel = torch.nn.LSTM(30, 30)"
    )
    pair.remote("len(rows), model(torch.ones(1, 30))")
    pair.up = pair.down = 0
    pair.local("len(rows), repr(model)")
    pair.remote("len(rows), repr(model)")
    assert pair.up + pair.down < 500


def test_records_keep_nothing_alive():
    pair = Pair()
    pair.local("class Box: pass\nbox = Box(); ring = [box]; ring.append(ring); alias = ring")
    pair.remote("ring, alias, box")
    probes = [weakref.ref(side.context.namespace["box"]) for side in (pair.notebook, pair.worker)]
    gc.disable()
    try:
        pair.remote("del ring, alias, box")
    finally:
        gc.enable()
    assert [probe() for probe in probes] == [None, None]


def test_a_failure_on_arrival_leaves_the_object_stale():
    pair = Pair()
    pair.local(
        "import threading\nclass Fussy:\n    def __getstate__(self): return self.n\n"
        "    def __setstate__(self, n):\n        assert n != 2, 'not two'\n"
        "        self.n, self.lock = n, threading.Lock()\nit = Fussy(); it.__setstate__(1)"
    )
    pair.remote("it.n = 2")
    with pytest.raises(Exception, match="not two"):
        pair.local("print(it.n)")
    pair.remote("it.n = 3")
    assert pair.local("print(it.n)") == "3\n"


def test_a_function_in_a_large_value_is_followed_after_its_first_walk():
    pair = Pair(budget=0)
    pair.local(
        "import numpy as np\ndef g(): return 0\nmany = [[i] for i in range(60_000)] + [lambda: g()]"
    )
    pair.local("x = np.zeros(2)")
    pair.remote("x += 1")
    pair.local("many[-1]()")
    pair.local("def g(): return x")
    assert pair.local("print(many[-1]())") == "[1. 1.]\n"


@pytest.mark.parametrize("read", ["t.x.sum()", "t.describe()", "t.groupby('y').sum()", "t.loc[0]"])
def test_a_read_that_fills_a_librarys_cache_is_no_change(read):
    pair = Pair()
    pair.local("import pandas\nt = pandas.DataFrame({'x': range(9000), 'y': ['a', 'b'] * 4500})")
    pair.remote(read)
    pair.local(read)
    sent = pair.up
    pair.remote(read)
    assert pair.down < 1000 and pair.up - sent < 1000


def test_a_tensor_shares_the_memory_of_an_array_that_only_the_other_side_has_a_name_for():
    pair = Pair()
    pair.local("import numpy, torch\nv = numpy.zeros(4); view = v[::2]")
    pair.remote("v = torch.from_numpy(v)")
    assert pair.local("view += 1; print(v.tolist())") == "[1.0, 0.0, 1.0, 0.0]\n"


def test_an_alias_that_is_made_after_a_restore_stays_one_object():
    pair = Pair(budget=0, budgets=ZEROS)
    pair.local("a = [1]")
    pair.remote("len(a)")
    pair.save_and_restore()
    pair.remote("b = a; a.append(2)")
    pair.local("b")
    assert pair.local("print(a is b, a)") == "True [1, 2]\n"


@pytest.mark.parametrize(
    ("value", "goes"),
    [
        ("[1, 2.5]", True),
        ("np.ones(3)", True),
        ("pd.Series([1.0])", True),
        ("['k' * 2000]", False),
        ("[b'key']", False),
        ("np.array([b'key'])", False),
        ("pd.DataFrame({0: ['k' * 2000]})", False),
    ],
)
def test_a_name_that_is_only_a_word_in_a_string_takes_no_text_along(value, goes):
    pair = Pair()
    pair.local(f"import numpy as np, pandas as pd\nkeys = {value}")
    pair.remote("str.upper('keys')")
    assert ("keys" in pair.worker.context.namespace) == goes
