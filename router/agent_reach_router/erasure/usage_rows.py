"""Taking end users and labels off the hourly reports of usage. The sums stay.

A row adds up many tasks, and cannot be split again. So a name goes with the last task that has it.
"""

from agent_reach.protocol.names import new_id
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_router.journal.script import MAX_BATCH, Script, Sql, SqlValues
from agent_reach_router.journal.usage import HOUR_SEC
from agent_reach_router.tasks.store import request_labels

_ROW = "hour = ? AND label_key = ? AND digest = ?"
_LABELLED = "hourly_usage WHERE identity_id = ? AND label_key = ? AND label_value = ? AND hour > ?"


def forget_names_of(records: list[TaskRecord], all_kept_since: float) -> Script[None]:
    """Once their labels are gone. Older rows may be of other tasks, which retention has removed."""
    if not records:
        return
    identity_id, requests = records[0].identity_id, [each.request for each in records]
    began = min(all_kept_since, *(each.created_at.timestamp() for each in records))
    after = int(began) - HOUR_SEC
    for key, value in {pair for each in requests for pair in each.labels.items()}:
        rows = identity_id, key, value, after
        is_reported = yield Sql(f"SELECT 1 FROM {_LABELLED} LIMIT 1", rows)
        if is_reported and not (yield from _is_in_use(identity_id, {key: value})):
            yield Sql(f"DELETE FROM {_LABELLED}", rows)
    for name in {each.on_behalf_of for each in requests if each.on_behalf_of}:
        if not (yield from _is_in_use(identity_id, {}, name)):
            while (yield from forget_end_user(identity_id, name, after)):
                pass


def forget_end_user(identity_id: str, name: str, after: int = -1) -> Script[bool]:
    """In some rows, with the labels that no task has any more. Says whether there were any."""
    rows = yield Sql(
        f"""SELECT hour, label_key, digest, label_value FROM hourly_usage
            WHERE identity_id = ? AND on_behalf_of = ? AND hour > ? LIMIT {MAX_BATCH}""",
        (identity_id, name, after),
    )
    unused = set()
    for key, value in {(row[1], row[3]) for row in rows if row[1]}:
        if not (yield from _is_in_use(identity_id, {key: value})):
            unused.add((key, value))
    yield SqlValues(
        f"DELETE FROM hourly_usage WHERE {_ROW}",
        [row[:3] for row in rows if (row[1], row[3]) in unused],
    )
    yield SqlValues(  # under its old digest, the user's later work would be added to it
        f"UPDATE hourly_usage SET on_behalf_of = NULL, digest = ? WHERE {_ROW}",
        [(new_id(), *row[:3]) for row in rows],
    )
    return bool(rows)


def _is_in_use(identity_id: str, label: dict[str, str], name: str | None = None) -> Script[bool]:
    rows = yield Sql(
        """SELECT 1 FROM task_labels label CROSS JOIN tasks
           WHERE label = ? AND tasks.task_id = label.task_id AND identity_id = ? LIMIT 1""",
        (*request_labels(label, name, None), identity_id),
    )
    return bool(rows)
