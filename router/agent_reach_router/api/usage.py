"""Reports of what models have been used, and for whom."""

import time
from collections import defaultdict
from datetime import datetime
from typing import Annotated, get_args

from msgspec import Meta

from agent_reach.protocol.errors import invalid_field
from agent_reach.protocol.names import Page, moment
from agent_reach.protocol.usage import Dimension, UsageGroup
from agent_reach_hosting.access import ANY_IDENTITY, OPERATOR
from agent_reach_hosting.exchange import Exchange, Query
from agent_reach_hosting.protocol.spending import BudgetStatus
from agent_reach_hosting.routes import Route
from agent_reach_router.journal import usage
from agent_reach_router.journal.usage import Totals, UsageQuery
from agent_reach_router.tasks import budgets
from agent_reach_router.tasks.store import TaskStore

_COLUMNS = {
    "agent": "agent_id",
    "skill": "skill_id",
    "identity": "identity_id",
    "end_user": "on_behalf_of",
}
_NO_END = 2**40


class ReportQuery(Query):
    by: Annotated[str, Meta(max_length=256)] = "day"  # several, with commas between
    since: Annotated[datetime, Meta(tz=True)] | None = None
    until: Annotated[datetime, Meta(tz=True)] | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 1000


class UsageApi:
    def __init__(self, tasks: TaskStore) -> None:
        self._tasks = tasks

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/usage", ANY_IDENTITY, self.report, "Tokens and cost, in groups"),
            Route(
                "GET", "/v1/budgets", OPERATOR, self.budgets, "Identities' budgets, and their use"
            ),
        ]

    async def report(self, exchange: Exchange, query: ReportQuery) -> Page[UsageGroup]:
        names, label_key = _dimensions(query.by)
        columns = [_COLUMNS.get(each, each) for each in names]
        if "label" in names:
            every = "label_key || ':' || label_value"
            columns[names.index("label")] = "label_value" if label_key else every
        identity = exchange.identity
        wanted = UsageQuery(
            columns,
            query.since.timestamp() if query.since else 0,
            query.until.timestamp() if query.until else time.time() + usage.HOUR_SEC,
            label_key,
            None if "operator" in identity.roles else identity.id,
            query.limit + 1,
        )
        rows = await self._tasks.journal.read(usage.report(wanted))
        if len(rows) > query.limit and {"day", "hour"} & {*names}:
            raise invalid_field("/limit", "there are more groups than that; ask for a shorter time")
        groups = []
        for values, it in rows[: query.limit]:
            group = {name: _shown(name, value) for name, value in zip(names, values, strict=True)}
            cost = None if it.unpriced_calls and not it.cost else round(it.cost, 10)
            groups.append(UsageGroup(group, *it[:3], cost, *it[4:]))
        return Page(groups, None)

    async def budgets(self, exchange: Exchange) -> Page[BudgetStatus]:
        settings, now, found = exchange.settings, time.time(), []
        spent_since: dict[int, dict[str, Totals]] = {}
        for identity in settings.identities.values():
            if not (budget := identity.budget):
                continue
            [limit] = budgets.for_identity(identity.id, settings, now).limits
            if limit.since not in spent_since:
                spent_since[limit.since] = await self._spent_by_each(limit.since)
            spent = spent_since[limit.since][identity.id]
            amounts = budget.cost, budget.tokens, round(spent.cost, 10), spent.tokens
            found.append(BudgetStatus(identity.id, budget.per, moment(limit.since), *amounts))
        return Page(found, None)

    async def _spent_by_each(self, since: int) -> dict[str, Totals]:
        """A call counts for its task's caller and for its agent, and once if they are the same."""
        wanted = UsageQuery(["identity_id", "agent_id"], since, _NO_END, "", None, _NO_END)
        spent = defaultdict[str, Totals](Totals)
        for payers, totals in await self._tasks.journal.read(usage.report(wanted)):
            for each in set(payers):
                spent[each] = spent[each].plus(totals)
        return spent


def _dimensions(by: str) -> tuple[list[str], str | None]:
    """Their names, and the key of the labels that count."""
    given = [each.strip().partition(":") for each in by.split(",") if each.strip()]
    names = [name for name, _, _ in given]
    if len({*names}) < len(names) or any(
        name not in get_args(Dimension) or (key and name != "label") for name, _, key in given
    ):
        raise invalid_field(
            "/by", f"expected some of {', '.join(get_args(Dimension))}, or label:KEY"
        )
    return names, next((key or None for name, _, key in given if name == "label"), "")


def _shown(name: str, value: str | int | None) -> str | None:
    if not isinstance(value, int):
        return value
    return moment(value).strftime("%Y-%m-%d" if name == "day" else "%Y-%m-%dT%H:00:00Z")
