"""The erasures that have been asked for. Each is committed before anything is touched.

It lists its trees before it empties any, because emptying a task removes the labels by which it was
found. So any router can finish an erasure that was cut off anywhere.
"""

from typing import Literal, NamedTuple

from agent_reach.protocol.erasure import Erasure
from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Erased
from agent_reach_router.journal.pages import Position
from agent_reach_router.journal.script import MAX_BATCH, Script, Sql, SqlValues

# Erasures take turns, as each looks at what the others have left.
SUBJECT = "erasures"
MAX_UNFINISHED = 1000  # of one identity

Stage = Literal["listing", "emptying", "wiping", "done"]

_MAX_SHOWN = 20


class ErasureRow(NamedTuple):
    erasure_id: str
    identity_id: str
    task_id: str | None
    on_behalf_of: str | None
    asked_by: str
    asked_at: float
    stage: Stage
    tasks: int = 0
    calls: int = 0
    due_at: float | None = 0  # a router that works on it puts this off, and the others keep away
    finished_at: float | None = None

    @property
    def mark(self) -> Erased:
        return Erased(self.asked_by, moment(self.asked_at))


_COLUMNS = ", ".join(ErasureRow._fields)


def add(row: ErasureRow, tree_id: str | None) -> Script[bool]:
    """False if its identity has too many already."""
    [(count,)] = yield Sql(
        "SELECT count(*) FROM erasures WHERE due_at IS NOT NULL AND identity_id = ?",
        (row.identity_id,),
    )
    if count >= MAX_UNFINISHED:
        return False
    yield SqlValues(f"INSERT INTO erasures ({_COLUMNS}) {{values}}", [row])
    yield from add_trees(row, {tree_id} if tree_id else set())
    return True


def shown(erasure_id: str) -> Script[Erasure | None]:
    rows = yield Sql(f"SELECT {_COLUMNS} FROM erasures WHERE erasure_id = ?", (erasure_id,))
    if not rows:
        return None
    row = ErasureRow(*rows[0])
    select = "SELECT task_id, identity_id FROM tasks WHERE finished_at IS NULL AND"
    waited_for = yield Sql(
        f"{select} tree_id IS NULL AND task_id IN ? UNION ALL {select} tree_id IN ? LIMIT ?",
        (*[(yield from trees(row, "", _MAX_SHOWN))] * 2, _MAX_SHOWN),
    )
    return Erasure(
        erasure_id=erasure_id,
        state="erased" if row.finished_at else "erasing",
        identity_id=row.identity_id,
        task_id=row.task_id,
        by=row.asked_by,
        created_at=moment(row.asked_at),
        finished_at=moment(row.finished_at) if row.finished_at else None,
        tasks=row.tasks,
        calls=row.calls,
        open_task_ids=[task_id for task_id, whose in waited_for if whose == row.identity_id],
    )


def due(now: float, stages: list[Stage]) -> Script[list[str]]:
    rows = yield Sql(
        f"""SELECT erasure_id FROM erasures WHERE due_at <= ? AND stage IN ?
            ORDER BY due_at LIMIT {MAX_BATCH}""",
        (now, stages),
    )
    return [row[0] for row in rows]


def claim(erasure_ids: list[str], now: float, until: float) -> Script[list[ErasureRow]]:
    rows = yield Sql(
        f"""UPDATE erasures SET due_at = ? WHERE erasure_id IN ? AND due_at <= ?
            RETURNING {_COLUMNS}""",
        (until, erasure_ids, now),
    )
    return [ErasureRow(*row) for row in rows]


def put_off(erasure: ErasureRow, until: float) -> Script[None]:
    yield Sql(
        "UPDATE erasures SET due_at = ? WHERE erasure_id = ? AND stage IN ('listing', 'emptying')",
        (until, erasure.erasure_id),
    )


def count(erasure: ErasureRow, *, tasks: int = 0, calls: int = 0) -> Script[None]:
    yield Sql(
        "UPDATE erasures SET tasks = tasks + ?, calls = calls + ? WHERE erasure_id = ?",
        (tasks, calls, erasure.erasure_id),
    )


def labelled(
    label: str, identity_id: str, after: Position
) -> Script[tuple[set[str], Position | None]]:
    """The identity's trees among the next tasks that have the label, and where to go on."""
    rows = yield Sql(
        f"""SELECT label.created_at, label.task_id, identity_id, coalesce(tree_id, label.task_id)
            FROM task_labels label CROSS JOIN tasks
            WHERE label = ? AND (label.created_at, label.task_id) > (?, ?)
            AND tasks.task_id = label.task_id
            ORDER BY label.created_at, label.task_id LIMIT {MAX_BATCH}""",
        (label, *after),
    )
    own = {row[3] for row in rows if row[2] == identity_id}
    return own, Position(*rows[-1][:2]) if rows else None


def add_trees(erasure: ErasureRow, tree_ids: set[str]) -> Script[None]:
    rows = [(erasure.erasure_id, each) for each in tree_ids]
    yield SqlValues("INSERT INTO erasure_trees {values} ON CONFLICT DO NOTHING", rows)


def trees(erasure: ErasureRow, after: str, limit: int) -> Script[list[str]]:
    rows = yield Sql(
        """SELECT tree_id FROM erasure_trees WHERE erasure_id = ? AND tree_id > ?
           ORDER BY tree_id LIMIT ?""",
        (erasure.erasure_id, after, limit),
    )
    return [row[0] for row in rows]


def remove_trees(erasure: ErasureRow, tree_ids: set[str]) -> Script[None]:
    yield Sql(
        "DELETE FROM erasure_trees WHERE erasure_id = ? AND tree_id IN ?",
        (erasure.erasure_id, [*tree_ids]),
    )


def end_listing(erasure: ErasureRow) -> Script[None]:
    yield Sql(
        "UPDATE erasures SET stage = 'emptying' WHERE erasure_id = ? AND stage = 'listing'",
        (erasure.erasure_id,),
    )


def end_emptying(erasure: ErasureRow) -> Script[None]:
    yield Sql(
        """UPDATE erasures SET stage = 'wiping', on_behalf_of = NULL, due_at = 0
           WHERE erasure_id = ? AND stage = 'emptying'""",
        (erasure.erasure_id,),
    )


def claim_wipe(now: float, until: float) -> Script[list[str]]:
    """Those that wait for a wipe, unless one is under way.

    One that has found nothing needs it too, for its own name and for what retention has removed.
    """
    if (yield Sql("SELECT 1 FROM erasures WHERE due_at > ? AND stage = 'wiping' LIMIT 1", (now,))):
        return []
    ready = yield from claim((yield from due(now, ["wiping"])), now, until)
    return [each.erasure_id for each in ready]


def keep_wipe(erasure_ids: list[str], until: float) -> Script[None]:
    yield Sql(
        "UPDATE erasures SET due_at = ? WHERE erasure_id IN ? AND stage = 'wiping'",
        (until, erasure_ids),
    )


def has_wiped_between(start: float, end: float) -> Script[bool]:
    select = "SELECT 1 FROM erasures WHERE finished_at BETWEEN ? AND ? LIMIT 1"
    return bool((yield Sql(select, (start, end))))


def is_on_record(identity_id: str) -> Script[bool]:
    for name in ("tasks", "calls", "erasures", "hourly_usage"):
        if (yield Sql(f"SELECT 1 FROM {name} WHERE identity_id = ? LIMIT 1", (identity_id,))):
            return True
    return False


def finish(erasure_ids: list[str], now: float) -> Script[None]:
    yield Sql(
        """UPDATE erasures SET stage = 'done', due_at = NULL, finished_at = ?
           WHERE erasure_id IN ? AND stage = 'wiping'""",
        (now, erasure_ids),
    )


def last_finished_at() -> Script[float | None]:
    [(at,)] = yield Sql("SELECT max(finished_at) FROM erasures WHERE finished_at IS NOT NULL")
    return None if at is None else float(at)


def remove_finished_before(cutoff: float) -> Script[None]:
    old = "erasures WHERE finished_at < ?"
    yield Sql(
        f"DELETE FROM erasure_trees WHERE erasure_id IN (SELECT erasure_id FROM {old})", (cutoff,)
    )
    yield Sql(f"DELETE FROM {old}", (cutoff,))
