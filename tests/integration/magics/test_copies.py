import pytest

from kcoral_jupyter.errors import CannotMove
from tests.support import scenarios
from tests.support.pair import Pair


@pytest.mark.system
@pytest.mark.parametrize("steps", scenarios.read("copies"))
def test_same_answers(steps, stock, sandboxed_server, open_notebook):
    scenarios.compare(steps, stock, open_notebook(sandboxed_server))


SETS = """
import pandas, random
text = "the quick brown fox jumps over a lazy dog and runs to far hills with no rest at all"
words = text.split(); chars = set(text); frozen = frozenset(words); held = {"chars": set(text)}
df = pandas.DataFrame(columns=words[:9])
def number(items): return {item: n for n, item in enumerate(items)}
class Vocab:
    def __init__(self, words): self.tokens = set(words); self.numbers = number(self.tokens)
    def decode(self, n): return list(self.tokens)[n]
"""
NUMBERINGS = [
    ("a = number(chars)", "b = dict(enumerate(chars))", "chars"),
    ("a = dict(zip(frozen, range(99)))", "b = [len(w) for w in frozen]", "frozen"),
    ("a = list(set(words))", "b = list(set(words))", "set(words)"),
    ("a = list({w[:3] for w in words})", "b = list({w[:3] for w in words})", "for w in words"),
    ("vocab = Vocab(words)", "b = vocab.decode(0)", "self.tokens"),
    ("a = [*held['chars']]", "b = {}\nfor c in chars: b[c] = len(b)", "chars"),
    ("train = list(frozen)[:9]", "test = list(frozen)[9:]", "frozen"),
    ("a = random.sample(list(chars), 3)", "b = ['<pad>']; b += chars", "chars"),
    ("a = df[list(set(df.columns))].values", "b = df[list(set(df.columns))].values", "df.columns"),
    ("a = [hash(w) % 64 for w in words]", "b = abs(hash('fox')) % 64", "zlib.crc32"),
    ("seen = {hash(w) for w in words}", "b = hash('fox') in seen", "`seen`"),
    ("ids = list(map(id, [held, words]))", "b = id(held) in ids", "`ids`"),
]


@pytest.mark.system
@pytest.mark.parametrize("starts_remote", [False, True])
def test_two_processes_hashes_are_not_mixed(starts_remote, sandboxed_server, open_notebook):
    notebook = open_notebook(sandboxed_server)
    one, other = notebook.magic * starts_remote, notebook.magic * (not starts_remote)
    for index, (first, second, name) in enumerate(NUMBERINGS):
        notebook.run(SETS.replace("dog", f"{index}dog"))
        notebook.run(one + first)
        refused = notebook.attempt(other + second)
        assert refused.error == "CannotMove", second
        assert name in refused.reply["evalue"]
        notebook.run(other + second)


@pytest.mark.system
def test_a_set_up_cell_may_number_a_set(sandboxed_server, open_notebook):
    notebook = open_notebook(sandboxed_server)
    notebook.run(SETS)
    notebook.run("%%kcoral --both\nletters = list(chars)")
    assert notebook.run("print(letters == list(chars))").stdout == "True\n"
    notebook.run("%kcoral_restart")
    assert "failed" not in str(notebook.run("%%kcoral\nlen(letters)").notices)
    notebook.run("again = list(chars)")


def test_a_kept_hash_of_unknown_origin_is_refused():
    pair = Pair()
    pair.local(
        "class Word:\n"
        "    def __init__(self, text): self.text, self._hash = text, hash(text[::-1])\n"
        "    def __hash__(self): return self._hash\n"
        "    def __eq__(self, other): return self.text == other.text\n"
        "words = [Word('ab')]"
    )
    with pytest.raises(CannotMove, match=r"words\[0\] is an object whose `_hash`"):
        pair.remote("words")
