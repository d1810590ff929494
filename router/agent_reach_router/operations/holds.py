"""The holds that are open in a task and all below it: a view of its pending operations."""

from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.tasks import Hold
from agent_reach_router.journal import values
from agent_reach_router.journal.pages import within_page
from agent_reach_router.journal.script import Script, Sql
from agent_reach_router.operations.operation import Blocked
from agent_reach_router.operations.table import holder_of

MAX_LISTED = 1000


def below(task_id: str) -> Script[list[tuple[Hold, bytes | None]]]:
    """The oldest first, each with the mask of its task. Fewer than all if they are very large."""
    rows = yield Sql(
        f"""WITH RECURSIVE tree (task_id, mask) AS (
                SELECT task_id, mask FROM tasks WHERE task_id = ? AND finished_at IS NULL UNION ALL
                SELECT tasks.task_id, tasks.mask FROM tree CROSS JOIN tasks
                WHERE parent_task_id = tree.task_id AND finished_at IS NULL)
            SELECT hold, kind, ref, root_task_id, tree.task_id, mask FROM tree CROSS JOIN operations
            WHERE operations.task_id = tree.task_id AND state = 'pending'
            AND blocked = {Blocked.HELD} AND hold_id IS NOT NULL
            ORDER BY hold_id, attempt LIMIT {MAX_LISTED}""",
        (task_id,),
    )
    sized = [(len(row[0]) + values.bytes_referred_to(row[0]), *row) for row in rows]
    found = {}
    for _, stored, kind, ref, root_task_id, its_task_id, mask in within_page(sized, MAX_LISTED):
        stored = yield from values.read_one(holder_of(kind, ref, root_task_id), stored)
        hold = codec.from_json(stored, Hold)
        found[hold.hold_id] = replace(hold, task_id=its_task_id), mask
    return list(found.values())
