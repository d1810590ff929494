"""Listing and searching tasks and calls, and grouping their failures by cause."""

from msgspec.structs import replace

from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.search import CallSearch, Causes, TaskSearch, TwoWayPage
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting.access import ANY_ROLE, CALLER, Audience
from agent_reach_hosting.exchange import Exchange, Limit
from agent_reach_hosting.routes import Route
from agent_reach_router.api.call_listing import CallListing
from agent_reach_router.api.task_listing import TaskListing
from agent_reach_router.tasks.store import TaskStore

CALL_READERS: Audience = (*ANY_ROLE, "approver")


class TaskQuery(TaskSearch, kw_only=True):
    limit: Limit = 50
    cursor: str | None = None


class CallQuery(CallSearch, kw_only=True):
    limit: Limit = 50
    cursor: str | None = None


class SearchApi:
    def __init__(self, store: TaskStore) -> None:
        self._store = store

    def routes(self) -> list[Route]:
        """Causes are not under `/v1/tasks`, where a task may have any name."""
        return [
            Route("GET", "/v1/tasks", CALLER, self.list_tasks, "Find tasks, newest first"),
            Route("GET", "/v1/calls", CALL_READERS, self.list_calls, "The audit log"),
            Route("GET", "/v1/causes/tasks", CALLER, self.task_causes, "Group failed tasks"),
            Route("GET", "/v1/causes/calls", ANY_ROLE, self.call_causes, "Group failed calls"),
        ]

    async def list_tasks(self, exchange: Exchange, query: TaskQuery) -> TwoWayPage[TaskRecord]:
        listing = await TaskListing.of(self._store, exchange.identity, query)
        return await listing.page(query.cursor, query.limit)

    async def list_calls(self, exchange: Exchange, query: CallQuery) -> TwoWayPage[CallRecord]:
        listing = CallListing(self._store.journal, exchange, query)
        return await listing.page(query.cursor, query.limit)

    async def task_causes(self, exchange: Exchange, query: TaskSearch) -> Causes:
        query = replace(query, state=query.state or ["failed", "timed_out", "unrouted"])
        return await (await TaskListing.of(self._store, exchange.identity, query)).causes()

    async def call_causes(self, exchange: Exchange, query: CallSearch) -> Causes:
        query = replace(query, state=query.state or ["failed", "unknown", "refused"])
        return await CallListing(self._store.journal, exchange, query).causes()
