"""Looking at attempts that other routers run, without reading their tasks."""

from typing import NamedTuple

from agent_reach_router.journal.script import MAX_BATCH, Script, Sql


class AttemptHead(NamedTuple):
    state: str
    attempt_started_at: float | None
    wake_count: int
    revision: int


def heads(task_ids: list[str]) -> Script[dict[str, AttemptHead]]:
    found: dict[str, AttemptHead] = {}
    for start in range(0, len(task_ids), MAX_BATCH):
        rows = yield Sql(
            f"SELECT task_id, {', '.join(AttemptHead._fields)} FROM tasks WHERE task_id IN ?",
            [task_ids[start : start + MAX_BATCH]],
        )
        found |= {row[0]: AttemptHead(*row[1:]) for row in rows}
    return found
