"""The holds that are open in a task and all below it: a view of its pending operations."""

from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.tasks import Hold, TaskRecord
from agent_reach_router.journal.pages import PAGE_BYTES
from agent_reach_router.journal.script import Script, Sql
from agent_reach_router.operations.table import read_hold

MAX_LISTED = 1000
_TREE = """WITH RECURSIVE tree (task_id) AS (
               SELECT task_id FROM tasks WHERE task_id = ? UNION ALL
               SELECT tasks.task_id FROM tree CROSS JOIN tasks
               WHERE parent_task_id = tree.task_id AND finished_at IS NULL)
           SELECT task_id FROM tree"""


def below(record: TaskRecord) -> Script[list[tuple[Hold, bytes | None]]]:
    """The oldest first, each with the mask of its task. Fewer than all if they are very large."""
    whose = "root_task_id = ?"
    if record.parent_task_id:
        whose = f"operations.task_id IN ({_TREE}) AND operations.state = 'pending'"
    rows = yield Sql(
        f"""SELECT kind, ref, operations.tree_id, hold, tasks.task_id, mask
            FROM operations CROSS JOIN tasks WHERE tasks.task_id = operations.task_id
            AND finished_at IS NULL AND hold_id IS NOT NULL AND {whose}
            ORDER BY hold_id LIMIT {MAX_LISTED}""",
        (record.task_id,),
    )
    found, size = {}, 0
    for *where, task_id, mask in rows:
        if size < PAGE_BYTES and (hold := (yield from read_hold(*where))):
            found[hold.hold_id] = replace(hold, task_id=task_id), mask
            size += len(codec.to_json(hold))
    return list(found.values())
