"""Statuses change only in the table, and a save leaves the table as it was."""

import ast
import dataclasses
from pathlib import Path

import kcoral_jupyter
import kcoral_server
from kcoral_jupyter.namespace import checkpoint
from kcoral_jupyter.namespace.replica import Replica
from tests.support.pair import ZEROS, Pair


def test_only_the_table_assigns_a_status():
    assigners = set()
    for package in (kcoral_jupyter, kcoral_server):
        for path in Path(package.__file__).parent.rglob("*.py"):
            source = path.read_text("utf-8")
            for node in ast.walk(ast.parse(source if "SyncStatus" in source else "")):
                match node:
                    case ast.Attribute(owner, "status" | "possibly_changed", ast.Store()):
                        if ast.unparse(owner) != "change":  # That is a part of a manifest.
                            assigners.add(path.name)
    assert assigners == {"table.py"}


def _picture(table):
    entries = {
        item.key: [getattr(item, field.name) for field in dataclasses.fields(item)]
        for item in table.all_items()
    }
    return entries, set(table.unannounced), set(table.held), set(table.dropped), table.next_number


def test_a_save_records_both_fates_of_the_last_delta_and_changes_no_entry():
    pair = Pair(budgets=ZEROS)
    pair.local("rows = [[1]]; alias = rows")
    pair.remote("rows.append(2)")
    worker = pair.worker
    worker.context.namespace["new"] = 5
    delta = worker.hand_over(budget=1 << 20)
    before = _picture(worker.table)

    writer = Replica(worker.context, is_worker=True)
    saved = checkpoint.suspend(worker, writer.table)

    assert saved.undelivered.names["new"].status == "AHEAD"
    assert saved.delivered.names["new"].status == "SHARED"
    assert _picture(worker.table) == before
    assert worker.unacknowledged is delta
