"""Two replicas joined in memory, and a way to run cells on either."""

import ast
import contextlib
import io
import itertools
import linecache

from kcoral_jupyter.link.chunks import Reader, cut
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.namespace import checkpoint, parts
from kcoral_jupyter.namespace.analysis import cells, partial_fetches
from kcoral_jupyter.namespace.budgets import BUDGET, Budgets
from kcoral_jupyter.namespace.replica import Replica
from kcoral_jupyter.values.context import Context

HERE = Environment.here()
DEFAULTS, ZEROS = Budgets(), Budgets(0, 0, 0)
_cells = itertools.count()


def execute(code, namespace, tree=None):
    """Run a cell, and return what it printed."""
    name = f"<cell {next(_cells)}>"
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for node in (tree or ast.parse(code)).body:
            exec(compile(ast.Module([node], []), name, "exec"), namespace)
    return printed.getvalue()


class Pair:
    def __init__(self, budget=BUDGET, notebook=HERE, budgets=DEFAULTS, free_memory=None):
        self.budgets = budgets
        context = Context({"__name__": "__main__"}, HERE)
        self.notebook = Replica(context, False, free_memory=free_memory, budgets=budgets)
        self.worker = self._new_worker(Context({"__name__": "__main__"}, notebook))
        self.budget = budget
        self.up = self.down = self.requests = 0

    def local(self, code):
        def ask(delta):
            self._ask(delta, self.worker)

        def prepare():
            self.notebook.prepare(reader.extend(cells.of_tree(tree, str)), ask)

        tree, namespace = ast.parse(code), self.notebook.context.namespace
        large = parts.worth_reading_in_part(self.notebook, cells.of_tree(tree, str))
        chains = partial_fetches.rewrite(
            tree, large, partial_fetches.Display(set(), False, bool)
        ).chains
        self.notebook.prepare(cells.of_tree(tree, str), ask)
        reader = parts.PartReader(self.notebook, lambda request, _: ask(request()), prepare)
        for chain in chains:
            reader.fetch(chain)
        namespace[partial_fetches.READ_PART] = lambda index: reader.read(chains[index])
        try:
            return execute(code, namespace, tree)
        finally:
            del namespace[partial_fetches.READ_PART]
            reader = None
            self.notebook.settle()

    def _new_worker(self, context):
        return Replica(context, is_worker=True, budgets=self.budgets)

    def remote(self, code, meanwhile=lambda: None, is_cut_off=False):
        found = cells.of_cell(code, str)
        self.carry(self.notebook.hand_over(found), self.worker)
        try:
            self.worker.prepare(found, lambda p: self._ask(p, self.notebook))
            meanwhile()
            return execute(code, self.worker.context.namespace)
        finally:
            self.worker.settle()
            delta = self.worker.hand_over(budget=self.budget)
            if is_cut_off:
                list(delta.pieces())
                self.save_and_restore()
            else:
                self.carry(delta, self.notebook)

    def save_and_restore(self):
        """Replace the worker, as after an idle timeout."""
        context = self.worker.context
        serving = self.worker  # It outlives a save, and its references count.
        self.worker = self._new_worker(context)
        saved = checkpoint.suspend(serving, self.worker.table)
        self.worker.names.refresh()
        old, names = self.worker, cells.CellUsage(names=set(self.worker.table.bindings))
        delta = old.hand_over(names)
        self.worker = self._new_worker(Context({"__name__": "__main__"}, context.peer))
        self.worker.table.next_number = old.table.next_number
        self.carry(delta, self.worker)
        checkpoint.resume(self.worker, saved, self.notebook.ack, self.notebook.table.refused)
        self.carry(self.worker.hand_over(budget=self.budget), self.notebook)

    def carry(self, delta, receiver):
        chunks = [bytes(chunk) for chunk in cut(delta.pieces())]
        if receiver is self.worker:
            self.up += sum(map(len, chunks))
        else:
            self.down += sum(map(len, chunks))
        return receiver.receive(Reader(chunks))

    def _ask(self, delta, other):
        self.requests += 1
        self.carry(delta, other)
        self.carry(other.answer(), self.notebook if other is self.worker else self.worker)
