"""Counting what a bulk action would do, starting its job, and reading or stopping that."""

import time
from collections import Counter
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.bulk import BulkItem, BulkJob, CallBulk, Outcome, TaskBulk
from agent_reach.protocol.errors import Conflict, NotFound, Unavailable, invalid_field
from agent_reach.protocol.names import Page, moment, new_id
from agent_reach.protocol.search import CallSearch, TaskSearch
from agent_reach_hosting.access import CALLER, OPERATOR, check_role
from agent_reach_hosting.exchange import Exchange, Limit, Query
from agent_reach_hosting.routes import Reply, Route
from agent_reach_router.api.bulk import jobs
from agent_reach_router.api.bulk.actions import ACTIONS, Action
from agent_reach_router.api.call_listing import CallListing
from agent_reach_router.api.listings import Listing, each_of
from agent_reach_router.api.paging import cursor_of, position_of
from agent_reach_router.api.task_listing import TaskListing
from agent_reach_router.journal import bulk_jobs
from agent_reach_router.journal.bulk_jobs import SUBJECT, Item, StoredJob
from agent_reach_router.journal.journal import Journal
from agent_reach_router.journal.script import MAX_BATCH, Script
from agent_reach_router.tasks.engine import Engine

S = TypeVar("S", TaskSearch, CallSearch)

MAX_MATCHED = 100_000
MAX_OPEN_JOBS = 10  # of one identity
_SECOND_CLICK_SEC = 10


class JobQuery(Query):
    limit: Limit = 50
    cursor: str | None = None


class ItemQuery(Query):
    outcome: Outcome | None = None
    limit: Limit = 50
    cursor: Annotated[int, Meta(ge=0, le=MAX_MATCHED)] = 0


class BulkApi:
    def __init__(self, engine: Engine, runner: jobs.BulkJobs) -> None:
        self._runner = runner
        self._engine, self._journal = engine, engine.store.journal

    def routes(self) -> list[Route]:
        one, starts = "/v1/bulk/{id}", (200, 202)
        return [
            Route("POST", "/v1/tasks/bulk", CALLER, self.on_tasks, "Act on many tasks", starts),
            Route("POST", "/v1/calls/bulk", OPERATOR, self.on_calls, "Act on many calls", starts),
            Route("GET", "/v1/bulk", CALLER, self.list_jobs, "List bulk jobs, newest first"),
            Route("GET", one, CALLER, self.read, "Read a bulk job's progress"),
            Route("GET", f"{one}/items", CALLER, self.items, "What became of each of its records"),
            Route("POST", f"{one}/stop", CALLER, self.stop, "Stop a bulk job"),
        ]

    async def on_tasks(self, exchange: Exchange, body: TaskBulk) -> Reply[BulkJob]:
        if body.action == "route_again":
            check_role(exchange.identity, ("operator",))
        elif body.tags:
            raise invalid_field("/tags", "is only for route_again")
        search = _narrowed(body.filter, ACTIONS["tasks", body.action])
        listing = await TaskListing.of(self._engine.store, exchange.identity, search)
        return await self._begin(exchange, "tasks", body, listing)

    async def on_calls(self, exchange: Exchange, body: CallBulk) -> Reply[BulkJob]:
        search = _narrowed(body.filter, ACTIONS["calls", body.action])
        listing = CallListing(self._journal, exchange, search)
        return await self._begin(exchange, "calls", body, listing)

    async def list_jobs(self, exchange: Exchange, query: JobQuery) -> Page[BulkJob]:
        whose = None if "operator" in exchange.identity.roles else exchange.identity.id
        script = bulk_jobs.page(whose, position_of(query.cursor), query.limit)
        found, last = await self._journal.read(script)
        return Page(found, cursor_of(last))

    async def read(self, exchange: Exchange) -> BulkJob:
        identity = exchange.identity
        job = await self._journal.read(bulk_jobs.find(exchange.path("id")))
        # Who is an operator no longer must not learn of others' records from their own old job.
        is_own = job and job.record.identity_id == identity.id and not job.is_for_anyone
        if job is None or not (is_own or "operator" in identity.roles):
            raise NotFound("unknown_job", f"there is no bulk job {exchange.path('id')!r}")
        return job.record

    async def items(self, exchange: Exchange, query: ItemQuery) -> Page[BulkItem]:
        job = await self.read(exchange)
        script = bulk_jobs.items(exchange.path("id"), query.cursor, query.limit + 1, query.outcome)
        found = await self._journal.read(script)
        shown = [_shown(each, job) for each in found[: query.limit]]
        return Page(shown, str(found[-1].position) if len(found) > len(shown) else None)

    async def stop(self, exchange: Exchange) -> BulkJob:
        job = await self.read(exchange)
        script = jobs.stop(exchange.path("id"), exchange.actor)
        return await self._journal.write(script, SUBJECT) or job

    async def _begin(
        self,
        exchange: Exchange,
        kind: Literal["tasks", "calls"],
        body: TaskBulk | CallBulk,
        listing: Listing[Any],
    ) -> Reply[BulkJob]:
        identity, now = exchange.identity, time.time()
        request = codec.digest([identity.id, exchange.actor, kind, replace(body, job_id=None)])
        if not body.dry_run and (known := await self._journal.read(_known(body.job_id, request))):
            return _joined(known, request)
        tags = body.tags if isinstance(body, TaskBulk) else []
        await self._engine.check_tags(tags)
        items = await _items_of(self._journal, listing, ACTIONS[kind, body.action])
        skipped = Counter(each.reason for each in items if each.reason)
        record = BulkJob(
            job_id=None if body.dry_run else body.job_id or new_id(),
            kind=kind,
            action=body.action,
            state="counted" if body.dry_run else "running",
            identity_id=identity.id,
            started_by=exchange.actor,
            created_at=moment(now),
            matched=len(items),
            pending=len(items) - skipped.total(),
            skipped=dict(skipped),
        )
        if body.dry_run:
            return Reply(record, 200)
        if body.at_most is not None and record.pending > body.at_most:
            detail = f"this would act on {record.pending} now, not on {body.at_most}; count again"
            raise Conflict("count_changed", detail)
        is_operator, router_id = "operator" in identity.roles, self._engine.store.router_id
        job = StoredJob(record, request, is_operator, router_id, note=body.note, tags=tags)
        job = jobs.advanced(job, [], now)  # there may be nothing to do
        stored = await self._journal.write(_add(job, items, body.job_id), SUBJECT)
        if stored is None:
            detail = f"{identity.id} has {MAX_OPEN_JOBS} bulk jobs open; wait for one, or stop it"
            raise Unavailable("too_many_jobs", detail, status=429)
        self._runner.has_new.set()
        return Reply(job.record, 202) if stored is job else _joined(stored, request)


def _shown(item: Item, job: BulkJob) -> BulkItem:
    is_retried = (job.kind, job.action, item.outcome) == ("tasks", "retry", "done")
    if item.outcome == "done" and item.reason:
        return BulkItem(item.id, item.outcome, result=item.reason)
    return BulkItem(item.id, item.outcome, item.reason, item.mark if is_retried else None)


def _narrowed(search: S, action: type[Action[Any]]) -> S:
    """A blank value is a script's unset variable, which a listing would take for no filter."""
    for name, value in msgspec.to_builtins(search).items():
        if not all(each.strip() for each in each_of(value)):
            raise invalid_field(f"/filter/{name}", "is blank; give a value, or leave it out")
    states = search.state or (action.usual_states if search.id is None else [])
    now = moment(time.time())
    return replace(search, state=states, until=min(search.until or now, now))


async def _items_of(
    journal: Journal, listing: Listing[Any], action: type[Action[Any]]
) -> list[Item]:
    items: list[Item] = []
    missing = dict.fromkeys(listing.search.id or ())
    misses = 0
    unchecked: dict[int, Any] = {}  # records, by their positions

    async def check() -> None:
        reasons = await action.objections(journal, [*unchecked.values()])
        for position in unchecked:
            if reason := reasons.get(items[position].id):
                items[position] = items[position]._replace(outcome="skipped", reason=reason)
        unchecked.clear()

    async for record, is_match in listing.examine(oldest_first=True):
        if (len(items) if is_match else misses) == MAX_MATCHED:
            how = "matches" if is_match else "has words that are in"
            detail = f"{how} more than {MAX_MATCHED:,} records; narrow it, as by until"
            raise invalid_field("/filter", detail, "too_many_matches")
        if not is_match:
            misses += 1
            continue
        item = Item(len(items), listing.id_of(record), action.mark(record))
        reason = action.obstacle(record)
        items.append(item._replace(outcome="skipped", reason=reason) if reason else item)
        missing.pop(item.id, None)
        if not reason:
            unchecked[item.position] = record
        if len(unchecked) == MAX_BATCH:
            await check()
    await check()
    for its_id in missing:
        items.append(Item(len(items), its_id, "", "skipped", "not_found"))
    return items


def _known(job_id: str | None, request: str) -> Script[StoredJob | None]:
    """Without an id, the same request just after itself is taken for a second click."""
    if job_id:
        return bulk_jobs.find(job_id)
    return bulk_jobs.find_twin(request, time.time() - _SECOND_CLICK_SEC)


def _add(job: StoredJob, items: list[Item], given_id: str | None) -> Script[StoredJob | None]:
    """Gives the job, or the one that came first; or None if there is no room."""
    if known := (yield from _known(given_id, job.request)):
        return known
    if (yield from bulk_jobs.count_open(job.record.identity_id)) >= MAX_OPEN_JOBS:
        return None
    yield from bulk_jobs.add(job, items)
    return job


def _joined(known: StoredJob, request: str) -> Reply[BulkJob]:
    if known.request != request:
        raise invalid_field("/job_id", "was used before, for another request", "job_id_reused")
    return Reply(known.record, 200)
