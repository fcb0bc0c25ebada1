"""What a release put in its pickles and records still means the same."""

import decimal
import fractions

import pytest
from msgspec.structs import replace

from kcoral_jupyter.values import library, pickling, renames
from kcoral_jupyter.values.context import Context
from tests.compat import releases, schema, values
from tests.support.pair import HERE, Pair


def test_names_in_pickles_are_found_and_keep_their_shape(version):
    stored = releases.formats(version)["pickled"]
    assert {place: schema.shape_now(place) for place in stored} == stored


@pytest.mark.parametrize("by_resolve", [False, True])
def test_the_unpickler_follows_a_moved_module_and_a_renamed_class(by_resolve, monkeypatch):
    monkeypatch.setitem(renames.RENAMED, "old", "fractions")
    monkeypatch.setitem(renames.RENAMED, "old:Number", "decimal:Decimal")

    def load(name):
        data = f"cold\n{name}\n."
        if by_resolve:
            data = f"c{library.__name__}\nresolve\n(Vold\nV{name}\ntR."
        return pickling.Unpickler(data.encode(), (), Context({}, HERE)).load()

    assert load("Fraction") is fractions.Fraction
    assert load("Number") is decimal.Decimal


@releases.since("0.2.0")
def test_stored_fields_keep_their_names_and_places(version):
    assert set(releases.formats(version)["stored"]) <= set(schema.stored_fields())


@pytest.mark.parametrize("has_torch", [True, False])
def test_the_schema_lists_each_name_that_pickles_use(has_torch, monkeypatch, tmp_path):
    """A name that it omits could be moved, and no other test would say that saves need it."""
    named = set()

    def recording(function, place):
        def wrapper(*args):
            named.add(place(args, found := function(*args)))
            return found

        return wrapper

    locate = recording(library.locate_definition, lambda args, found: found or ("", ""))
    find = recording(pickling.Unpickler.find_class, lambda args, found: args[1:])
    monkeypatch.setattr(library, "locate_definition", locate)
    monkeypatch.setattr(pickling.Unpickler, "find_class", find)
    monkeypatch.chdir(tmp_path)
    packages = {name: v for name, v in HERE.packages.items() if has_torch or name != "torch"}
    pair = Pair(notebook=replace(HERE, packages=packages))
    pair.notebook.context.peer = pair.worker.context.peer
    pair.remote("get_ipython = object\n" + values.MAKE)
    pair.remote("normed = torch.nn.utils.parametrizations.weight_norm(model)")
    pair.local("globals()")
    ours = {":".join(place) for place in named if place[0].startswith("kcoral_")}
    assert len(ours) > 25
    assert ours <= schema.pickled_names().keys()
