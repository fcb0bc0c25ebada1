import pytest
from IPython.core.inputtransformer2 import TransformerManager

from kcoral_jupyter.namespace.analysis import cells

BUILTINS = {"print", "range", "open", "len"}


def read(source):
    return cells.of_cell(source, TransformerManager().transform_cell)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("x = 1; x", ""),
        ("x += 1", "x"),
        ("x = x + y", "x y"),
        ("if c: x = 1\nx", "c x"),
        ("if c: x = 1\nelse: x = 2\nx", "c"),
        ("for i in r: x = i\nx, i", "i r x"),
        ("try: x = f()\nexcept E as e: print(e, x)", "E f x"),
        ("with a as b: x = b\nx, b", "a x"),
        ("c and (x := 1)\nx", "c x"),
        ("x: int\nx", "int x"),
        ("[i * k for i in items], i", "i items k"),
        ("[i for i in range(3) if i]", ""),
        ("match v:\n case [a, *b]: print(a, b)\n case _: print(c)", "c v"),
        ("class A:\n w = w + 1\n v = w", "w"),
        ("class A:\n w = 1\nw", "w"),
        ("def f(): return big", ""),
        ("def f(a=d): return big + a\nf()", "big d"),
        ("def f(): return g()\ndef g(): return big\nf()", "big"),
        ("def f(): return big\nbig = 1\nf()", ""),
        ("@deco\ndef f(): return big", "big deco"),
        ("def f():\n global n\n n += 1\nf()", "n"),
        ("lambda a: a + b", "b"),
        ("import a.b, c as d\na, d", ""),
        ("del x", ""),
        ("df.query('a > @limit')", "a df limit"),
        ("fit('y ~ I(x*w)')", "fit I w x y"),
        ("run('select a from df join other')", "df other run"),
        ("w = 1; run('w + v')", "run v"),
        ("def f(): return run('big.sum()')\nf()", "big run sum"),
        ("pd.eval('w')", "pd w"),
        ("title('model'), title('loss (train)'), title('the model + its data')", "title"),
        ("load('~/data/model.pt'), load('data/*.csv'), load('me@model.org')", "load"),
        ("print('f(x) =', run('g(y)'))", "g run y"),
        ("plt.ylabel('log(loss)'), plot(label='a + b'), f('acc(%)', '$p(y|x)$')", "f plot plt"),
        (r"f(r'\d+', 'b+', 'Selected from data')", "f"),
        ("def f(): plt.title('log(loss)')\nf()", "plt"),
        ("!echo {word} $other plain", "other word"),
        ("%pip install torch", ""),
        ("%timeit -n1 f(x).y", "f n1 x"),
        ("%%time\nx = 1\nx + y", "y"),
        ("%%writefile a.py\nprint(x)", ""),
        ("%kcoral x + 1", ""),
        ("x?", "x"),
        ("def broken(:", ""),
    ],
)
def test_names(source, names):
    assert read(source).names - BUILTINS == set(names.split())


@pytest.mark.parametrize(
    ("source", "everything"),
    [
        ("eval(s)", True),
        ("vars()", True),
        ("from builtins import eval as run", True),
        ("__builtins__.eval(s)", True),
        ("import __main__", True),
        ("%whos", True),
        ("model.eval()", False),
        ("vars(a)", False),
        ("def f(): eval(s)", False),
    ],
)
def test_dynamic_code_reads_everything(source, everything):
    assert read(source).everything == everything


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("f'out/{n:03}.pt'", "out/*.pt"),
        ("d + '/a.csv'", "*/a.csv"),
        ("def f(n): return f'out/{n:03}.pt'\nf(1)", "out/*.pt"),
        ("!cat 'a b.txt'", "a b.txt"),
    ],
)
def test_paths(source, text):
    assert text in read(source).texts


@pytest.mark.parametrize(
    ("code", "may_read_any_name"),
    [
        ("'torch' in sys.modules", False),
        ("sys.modules['numpy'].pi", False),
        ("sys.modules['__main__'].x", True),
        ("sys.modules[name].x", True),
    ],
)
def test_only_the_notebooks_own_module_leads_to_every_name(code, may_read_any_name):
    found = cells.of_cell(code, str)
    assert found.everything == may_read_any_name and "sys" in found.needs
