"""What has been used: for each task with all below it, and by the hour for reports."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from agent_reach.protocol import codec
from agent_reach.protocol.usage import Usage
from agent_reach_router.journal import erased
from agent_reach_router.journal.script import Row, Script, Sql, SqlValues

HOUR_SEC = 3600


class Totals(NamedTuple):
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: float = 0.0  # of those that have a price
    unpriced_calls: int = 0
    model_calls: int = 0
    replayed_calls: int = 0
    estimated_calls: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def plus(self, other: "Totals") -> "Totals":
        return Totals._make(own + theirs for own, theirs in zip(self, other, strict=True))


class Spender(NamedTuple):
    """Whom something is counted for."""

    identity_id: str  # that submitted the task; with no task, the agent
    agent_id: str
    skill_id: str | None = None
    on_behalf_of: str | None = None
    labels: Mapping[str, str] = {}
    task_ids: Sequence[str] = ()  # the task, and those above it


class TaskUsage(NamedTuple):
    usage: Usage = Usage()
    version: int = 0
    overrun: str | None = None


class UsageQuery(NamedTuple):
    columns: Sequence[str]  # to group by; `day` and `hour` are in seconds, and come first
    since: float
    until: float
    label_key: str | None  # None for every label, and "" to count each call once
    seen_by: str | None  # an identity, which sees what it has spent or submitted
    limit: int


UNUSED = TaskUsage()
_SUMS = ", ".join(Totals._fields)
COLUMNS = ", ".join(f"task_usage.{each}" for each in (*Totals._fields, "subtasks"))
COLUMNS += ", task_usage.version, task_usage.overrun"


def adding(table: str, columns: Iterable[str]) -> str:
    return ", ".join(f"{each} = {table}.{each} + excluded.{each}" for each in columns)


_ON_KNOWN_TASK = "ON CONFLICT (task_id) DO UPDATE SET version = task_usage.version + 1"
_ADD_TO_TASKS = f"""INSERT INTO task_usage (task_id, {_SUMS}) {{values}}
                    {_ON_KNOWN_TASK}, {adding("task_usage", Totals._fields)}"""
_ADD_TO_HOURS = f"""INSERT INTO hourly_usage {{values}} ON CONFLICT (hour, label_key, digest)
                    DO UPDATE SET {adding("hourly_usage", Totals._fields)}"""


def decode(row: Row) -> TaskUsage:
    """From `COLUMNS`, which are null for a task that has no row."""
    *sums, subtasks, version, overrun = row
    if version is None:
        return UNUSED
    it = Totals(*sums)
    cost = None if it.unpriced_calls else round(it.cost, 10)
    usage = Usage(
        *it[:3], cost, it.model_calls, it.replayed_calls, 1 + subtasks, it.estimated_calls
    )
    return TaskUsage(usage, version, overrun)


def of_tasks(task_ids: list[str]) -> Script[dict[str, TaskUsage]]:
    rows = yield Sql(f"SELECT task_id, {COLUMNS} FROM task_usage WHERE task_id IN ?", [task_ids])
    return {row[0]: decode(row[1:]) for row in rows}


def overrun_of(task_id: str) -> Script[str | None]:
    rows = yield Sql("SELECT overrun FROM task_usage WHERE task_id = ?", (task_id,))
    return rows[0][0] if rows else None


def mark_overrun(task_ids: Sequence[str], detail: str) -> Script[None]:
    yield SqlValues(
        f"""INSERT INTO task_usage (task_id, overrun) {{values}} {_ON_KNOWN_TASK},
            overrun = coalesce(task_usage.overrun, excluded.overrun)""",
        [(each, detail) for each in task_ids],
    )


def add_subtask(task_ids: Sequence[str]) -> Script[None]:
    yield SqlValues(
        f"""INSERT INTO task_usage (task_id, subtasks) {{values}}
            {_ON_KNOWN_TASK}, subtasks = task_usage.subtasks + 1""",
        [(each, 1) for each in task_ids],
    )


def add(router_id: str, now: float, uses: Sequence[tuple[Spender, str, Totals]]) -> Script[None]:
    """Each has its model. A router keeps hourly rows of its own, and so waits for no other.

    What a task is found to have used after its erasure is counted without its names.
    """
    nameless = yield from erased.among(
        {who.task_ids[0] for who, _, _ in uses if who.on_behalf_of or who.labels}
    )
    tasks: dict[str, Totals] = {}
    groups: dict[Row, Totals] = {}
    for who, model, totals in uses:
        for task_id in who.task_ids:
            tasks[task_id] = totals.plus(tasks[task_id]) if task_id in tasks else totals
        if nameless.intersection(who.task_ids[:1]):
            who = who._replace(on_behalf_of=None, labels={})
        for label in [("", None), *who.labels.items()]:
            group = (*label, *who[:4], model)
            groups[group] = totals.plus(groups[group]) if group in groups else totals
    hour = int(now // HOUR_SEC * HOUR_SEC)
    yield SqlValues(_ADD_TO_TASKS, [(task_id, *each) for task_id, each in tasks.items()])
    yield SqlValues(
        _ADD_TO_HOURS,
        [
            (hour, group[0], codec.digest([router_id, group]), *group[1:], *totals)
            for group, totals in groups.items()
        ],
    )


def report(query: UsageQuery) -> Script[list[tuple[Row, Totals]]]:
    """In order of time if that is among the columns, and then the costliest first."""
    tests: list[tuple[str, Row]] = [
        ("hour > ? AND hour < ?", [int(query.since) - HOUR_SEC, int(query.until)])
    ]
    tests.append(
        ("label_key <> ''", []) if query.label_key is None else ("label_key = ?", [query.label_key])
    )
    if query.seen_by is not None:
        tests.append(("? IN (identity_id, agent_id)", [query.seen_by]))
    groups = ["hour - hour % 86400" if each == "day" else each for each in query.columns]
    sums = [
        f"sum({each})" if each == "cost" else f"CAST(sum({each}) AS BIGINT)"
        for each in Totals._fields
    ]
    order = [each for each in groups if each.startswith("hour")]
    rows = yield Sql(
        f"""SELECT {", ".join(groups + sums)} FROM hourly_usage
            WHERE {" AND ".join(test for test, _ in tests)}
            {f"GROUP BY {', '.join(groups)}" if groups else ""}
            ORDER BY {", ".join([*order, "sum(cost) DESC", "sum(input_tokens) DESC"])} LIMIT ?""",
        [*(each for _, values in tests for each in values), query.limit],
    )
    width = len(groups)
    return [(row[:width], Totals(*row[width:])) for row in rows if row[width] is not None]


def remove_hour_before(cutoff: float) -> Script[bool]:
    """The oldest. Says whether there was one."""
    [(hour,)] = yield Sql("SELECT min(hour) FROM hourly_usage")
    if hour is None or hour + HOUR_SEC > cutoff:
        return False
    yield Sql("DELETE FROM hourly_usage WHERE hour = ?", (hour,))
    return True
