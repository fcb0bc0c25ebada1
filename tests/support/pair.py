"""Two replicas joined in memory, and a way to run cells on either."""

import ast
import contextlib
import io
import itertools
import linecache

from kcoral_jupyter.namespace import reads
from kcoral_jupyter.namespace.replica import BUDGET, Replica
from kcoral_jupyter.values.site import Site
from kcoral_jupyter.wire.chunks import Reader, cut
from kcoral_jupyter.wire.environment import Environment

HERE = Environment.here()
_cells = itertools.count()


def execute(code, namespace):
    """Run a cell, and return what it printed."""
    name = f"<cell {next(_cells)}>"
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for node in ast.parse(code).body:
            exec(compile(ast.Module([node], []), name, "exec"), namespace)
    return printed.getvalue()


class Pair:
    def __init__(self, budget=BUDGET, notebook=HERE):
        self.notebook = Replica(Site({"__name__": "__main__"}, HERE), is_worker=False)
        self.worker = Replica(Site({"__name__": "__main__"}, notebook), is_worker=True)
        self.budget = budget
        self.up = self.down = 0

    def local(self, code):
        self.notebook.prepare(reads.of_cell(code, str), lambda p: self._ask(p, self.worker))
        try:
            return execute(code, self.notebook.site.namespace)
        finally:
            self.notebook.settle()

    def remote(self, code, meanwhile=lambda: None):
        found = reads.of_cell(code, str)
        self.carry(self.notebook.hand_over(found), self.worker)
        try:
            self.worker.prepare(found, lambda p: self._ask(p, self.notebook))
            meanwhile()
            return execute(code, self.worker.site.namespace)
        finally:
            self.worker.settle()
            self.carry(self.worker.hand_over(budget=self.budget), self.notebook)

    def carry(self, parcel, receiver):
        chunks = [bytes(chunk) for chunk in cut(parcel.pieces())]
        if receiver is self.worker:
            self.up += sum(map(len, chunks))
        else:
            self.down += sum(map(len, chunks))
        return receiver.receive(Reader(chunks))

    def _ask(self, parcel, other):
        self.carry(parcel, other)
        self.carry(other.answer(), self.notebook if other is self.worker else self.worker)
