"""What models have cost: over time, for whom, and against which budgets."""

import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Literal, NamedTuple

from aiohttp import web

from agent_reach.protocol.names import Page
from agent_reach.protocol.usage import UsageGroup
from agent_reach_hosting.exchange import Query
from agent_reach_hosting.protocol.spending import BudgetStatus
from agent_reach_registry.console.page_request import PageRequest

Measure = Literal["cost", "tokens"]
Report = Callable[[str, int], Awaitable[list[UsageGroup]]]


class Period(NamedTuple):
    name: str
    unit: Literal["hour", "day"]
    bars: int

    def starts(self, now: datetime) -> list[datetime]:
        """Of each bar. The last is the hour or day that is under way."""
        last = now.replace(minute=0, second=0, microsecond=0)
        last, hours = (last, 1) if self.unit == "hour" else (last.replace(hour=0), 24)
        return [last - timedelta(hours=hours * back) for back in reversed(range(self.bars))]


_PERIODS = {
    "24h": Period("24 hours", "hour", 24),
    "7d": Period("7 days", "day", 7),
    "30d": Period("30 days", "day", 30),
    "90d": Period("90 days", "day", 90),
}
_DIMENSIONS = ("agent", "model", "end_user", "label", "skill", "identity")
_FEW_VALUES = ("agent", "skill", "model", "identity")
_MAX_JOINT_GROUPS = 2000
_ROWS, _ROWS_ALONE = 8, 200
_MAX_BUDGETS = 50
_NOTHING = UsageGroup({}, 0, 0, 0, 0.0, 0, 0, 0)


class UsageQuery(Query):
    last: Literal["24h", "7d", "30d", "90d"] = "7d"
    by: Literal["agent", "model", "end_user", "label", "skill", "identity"] | None = None
    key: str | None = None  # of the labels
    chart: Measure | None = None


class Bar(NamedTuple):
    start: datetime
    used: UsageGroup
    share: float  # of the axis


class Chart(NamedTuple):
    measure: Measure
    top: float
    bars: list[Bar]


class Table(NamedTuple):
    dimension: str
    rows: list[UsageGroup]
    is_cut: bool


async def show_usage(page_request: PageRequest) -> web.Response:
    query = page_request.query(UsageQuery)
    period = _PERIODS[query.last]
    starts = period.starts(datetime.now(UTC))
    # One after another: each may read many rows, and the journal has other readers to serve.
    report = partial(_report, page_request, starts[0])
    over_time = await report(period.unit, 2 * period.bars)  # the router's clock may be ahead
    tables = await _tables(report, query) if over_time else []
    budgets = [] if query.by else (await page_request.get(Page[BudgetStatus], "budgets")).items
    total = _sum(over_time, {})
    fullest = sorted(((_share_spent(each), each) for each in budgets), key=lambda it: -it[0])
    return page_request.render(
        "usage.html",
        query=query,
        periods=_PERIODS,
        period=period,
        is_used=bool(over_time),
        total=total,
        chart=_chart(over_time, starts, query.chart or ("cost" if total.cost else "tokens")),
        tables=tables,
        budgets=fullest[:_MAX_BUDGETS],
        has_more_budgets=len(fullest) > _MAX_BUDGETS,
    )


async def _report(
    page_request: PageRequest, since: datetime, by: str, limit: int
) -> list[UsageGroup]:
    query = {"by": by, "since": since.isoformat(), "limit": limit}
    return (await page_request.get(Page[UsageGroup], "usage", **query)).items


async def _tables(report: Report, query: UsageQuery) -> list[Table]:
    """The dimensions that have few values come from one report, if it holds all their groups."""
    max_rows, tables = _ROWS_ALONE if query.by else _ROWS, []
    joint = [] if query.by else await report(",".join(_FEW_VALUES), _MAX_JOINT_GROUPS)
    for dimension in [query.by] if query.by else _DIMENSIONS:
        if dimension in _FEW_VALUES and 0 < len(joint) < _MAX_JOINT_GROUPS:
            rows = _regrouped(joint, dimension)
        else:
            by = f"label:{query.key}" if dimension == "label" and query.key else dimension
            rows = await report(by, max_rows + 1)
        tables.append(Table(dimension, rows[:max_rows], len(rows) > max_rows))
    return tables


def _regrouped(groups: Sequence[UsageGroup], dimension: str) -> list[UsageGroup]:
    alike = defaultdict[str | None, list[UsageGroup]](list)
    for each in groups:
        alike[each.group[dimension]].append(each)
    sums = (_sum(members, {dimension: value}) for value, members in alike.items())
    return sorted(sums, key=lambda each: (each.cost or 0, each.input_tokens), reverse=True)


def _sum(groups: Sequence[UsageGroup], group: dict[str, str | None]) -> UsageGroup:
    counts = {
        name: sum(getattr(each, name) for each in groups)
        for name in UsageGroup.__struct_fields__
        if name not in ("group", "cost")
    }
    cost = sum(each.cost or 0.0 for each in groups)
    return UsageGroup(group, cost=None if counts["unpriced_calls"] and not cost else cost, **counts)


def _chart(groups: Sequence[UsageGroup], starts: Sequence[datetime], measure: Measure) -> Chart:
    at = {
        datetime.fromisoformat(when or "").replace(tzinfo=UTC): each
        for each in groups
        for when in each.group.values()
    }
    used = [at.get(each, _NOTHING) for each in starts]
    sizes = [
        each.cost or 0 if measure == "cost" else each.input_tokens + each.output_tokens
        for each in used
    ]
    top = _round_up(max(sizes)) if any(sizes) else 0
    shares = [each / (top or 1) for each in sizes]
    return Chart(measure, top, list(map(Bar, starts, used, shares)))


def _round_up(size: float) -> float:
    """To a number whose half is round too."""
    power = 10.0 ** math.floor(math.log10(size))
    return next((each * power for each in (1, 2, 3, 4, 6, 8) if each * power >= size), 10 * power)


def _share_spent(budget: BudgetStatus) -> float:
    """Of the limit that is nearest."""
    pairs = (budget.spent_cost, budget.cost), (budget.spent_tokens, budget.tokens)
    return max(
        round(spent / limit, 6) if limit else 1 for spent, limit in pairs if limit is not None
    )
