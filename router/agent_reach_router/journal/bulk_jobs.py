"""Bulk jobs, and the ids that each matched when it began."""

from collections.abc import Sequence
from typing import NamedTuple

from agent_reach.protocol import codec
from agent_reach.protocol.bulk import BulkJob, Outcome
from agent_reach_router.journal import pages
from agent_reach_router.journal.pages import Position, Window, first_column
from agent_reach_router.journal.routers import LIVE_ROUTERS
from agent_reach_router.journal.script import Script, Sql, SqlValues

SUBJECT = "bulk jobs"  # of every write here


class StoredJob(NamedTuple):
    record: BulkJob
    request: str  # a digest of who asked, and for what
    is_for_anyone: bool  # an operator started it, so its records may be anyone's
    owner: str | None
    next_position: int = 0
    note: str = ""  # these two are dropped when it ends
    tags: Sequence[str] = ()


class Item(NamedTuple):
    position: int
    id: str
    mark: str  # by which its action knows the record as it was, or its own work
    outcome: Outcome = "pending"
    reason: str | None = None


def find(job_id: str) -> Script[StoredJob | None]:
    rows = yield Sql("SELECT job FROM bulk_jobs WHERE job_id = ?", [job_id])
    return codec.from_json(rows[0][0], StoredJob) if rows else None


def find_twin(request: str, since: float) -> Script[StoredJob | None]:
    """A job for the same request that is under way or has only just ended, and was not stopped."""
    ids = yield from first_column(
        """SELECT job_id FROM bulk_jobs WHERE request = ?
           AND (finished_at IS NULL OR finished_at >= ?)""",
        request,
        since,
    )
    for job_id in ids:
        if (job := (yield from find(job_id))) and not job.record.stopped_by:
            return job
    return None


def count_open(identity_id: str) -> Script[int]:
    select = "SELECT count(*) FROM bulk_jobs WHERE finished_at IS NULL AND identity_id = ?"
    [(count,)] = yield Sql(select, [identity_id])
    return int(count)


def add(job: StoredJob, items: Sequence[Item]) -> Script[None]:
    yield from put(job)
    yield SqlValues("INSERT INTO bulk_items {values}", [(job.record.job_id, *it) for it in items])


def put(job: StoredJob, settled: Sequence[Item] = ()) -> Script[None]:
    record = job.record
    ended = record.finished_at.timestamp() if record.finished_at else None
    head = record.job_id, record.identity_id, record.created_at.timestamp(), job.request
    yield SqlValues(
        """INSERT INTO bulk_jobs {values} ON CONFLICT (job_id) DO UPDATE
           SET owner = excluded.owner, finished_at = excluded.finished_at, job = excluded.job""",
        [(*head, job.owner, ended, codec.to_json(job))],
    )
    yield SqlValues(
        "UPDATE bulk_items SET outcome = ?, reason = ? WHERE job_id = ? AND position = ?",
        [(each.outcome, each.reason, record.job_id, each.position) for each in settled],
    )


def items(job_id: str, start: int, limit: int, outcome: Outcome | None) -> Script[list[Item]]:
    rows = yield Sql(
        """SELECT position, record_id, mark, outcome, reason FROM bulk_items
           WHERE job_id = ? AND position >= ? AND outcome = coalesce(?, outcome)
           ORDER BY position LIMIT ?""",
        (job_id, start, outcome, limit),
    )
    return [Item(*row) for row in rows]


def page(
    identity_id: str | None, before: Position | None, limit: int
) -> Script[tuple[list[BulkJob], Position | None]]:
    """Newest first. An identity's own are without those that it began as an operator."""
    walk = pages.Walk("bulk_jobs", "job_id", Window(beyond=before), limit)
    own = [Sql("identity_id = ?", [identity_id])] if identity_id else []
    where = pages.joined("AND", [*own, *walk.bounds])
    rows = yield Sql(
        f"""SELECT job, created_at, job_id FROM bulk_jobs WHERE {where.text}
            ORDER BY {walk.order} LIMIT ?""",
        [*where.params, limit + 1],
    )
    stored = (codec.from_json(row[0], StoredJob) for row in rows[:limit])
    jobs = [each.record for each in stored if not (identity_id and each.is_for_anyone)]
    return jobs, Position(*rows[limit - 1][1:]) if len(rows) > limit else None


def to_run(router_id: str) -> Script[dict[str, str | None]]:
    """The open jobs that are this router's, or that of no live one, each with its owner."""
    rows = yield Sql(
        f"""SELECT job_id, owner FROM bulk_jobs WHERE finished_at IS NULL
            AND (owner = ? OR owner NOT IN ({LIVE_ROUTERS}))""",
        [router_id],
    )
    return {row[0]: row[1] for row in rows}


def remove_one_before(cutoff: float) -> Script[bool]:
    rows = yield Sql("SELECT job_id FROM bulk_jobs WHERE finished_at < ? LIMIT 1", [cutoff])
    for table in ("bulk_items", "bulk_jobs") if rows else ():
        yield Sql(f"DELETE FROM {table} WHERE job_id = ?", rows[0])
    return bool(rows)
