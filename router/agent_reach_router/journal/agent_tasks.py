"""Questions about the tasks that one agent has run, which have its label."""

from agent_reach_router.journal.script import Script, Sql


def has_label(table: str) -> str:
    """A condition on a row of `tasks`. Its parameter is the label."""
    return f"""EXISTS (SELECT 1 FROM task_labels
        WHERE label = ? AND task_labels.created_at = {table}.created_at
        AND task_labels.task_id = {table}.task_id)"""


def nested(task_ids: list[str], label: str) -> Script[set[str]]:
    """Those that have a task with the label somewhere above them."""
    rows = yield Sql(
        f"""WITH RECURSIVE above (own_id, ancestor_id) AS (
                SELECT task_id, parent_task_id FROM tasks WHERE task_id IN ?
                UNION ALL
                SELECT own_id, parent_task_id FROM above CROSS JOIN tasks
                WHERE task_id = ancestor_id)
            SELECT own_id FROM above CROSS JOIN tasks
            WHERE tasks.task_id = ancestor_id AND {has_label("tasks")}""",
        (task_ids, label),
    )
    return {row[0] for row in rows}
