"""Indexing the tasks and calls that a journal holds already, a page at a time."""

from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_router.journal import full_text, pages, searchable, values
from agent_reach_router.journal.pages import Window
from agent_reach_router.journal.records import CALLS, TASKS, Table, root_label
from agent_reach_router.journal.script import MAX_BATCH, Script, Sql, SqlValues


def fill(table: Table) -> Script[None]:
    """The index must be empty."""
    noun, window, has_more = table.noun, Window(oldest_first=True), True
    holder = "coalesce(tree_id, task_id)" if table is TASKS else "call_id"
    while has_more:
        found, last = yield from pages.page(f"{noun}s", f"{noun}_id", [], window, MAX_BATCH)
        window, has_more = window._replace(beyond=last), last is not None
        terms, labels = [], []
        for position in found:
            [(holder_id, stored)] = yield Sql(
                f"SELECT {holder}, record FROM {noun}s WHERE {noun}_id = ?", [position.id]
            )
            stored = yield from values.read_one(table.subject(holder_id), stored)
            if table is CALLS:
                call = codec.from_json(stored, CallRecord)
                terms.append((*position, searchable.call_digests(call)))
                continue
            task = codec.from_json(stored, TaskRecord)
            terms.append((*position, searchable.task_digests(task)))
            labels += [(root_label(task.root_task_id), *position)] if task.parent_task_id else []
        yield from full_text.put(table, terms)
        yield SqlValues("INSERT INTO task_labels {values} ON CONFLICT DO NOTHING", labels)
