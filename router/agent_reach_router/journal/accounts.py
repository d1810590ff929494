"""What counts against budgets, kept in the journal so that they hold across routers.

A request reserves its estimate before it is sent, and is charged what it really cost. A reservation
counts only while its router's lease does, so a crash leaks none. An account's name is also the
subject under which it is written.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from agent_reach_router.journal import usage
from agent_reach_router.journal.routers import LIVE_ROUTERS
from agent_reach_router.journal.script import Row, Script, Sql, SqlValues
from agent_reach_router.journal.usage import Totals, UsageQuery

# Sums of floats fall short of a round limit by less than this.
_ROUNDING = 1e-9


class Limit(NamedTuple):
    account: str
    name: str  # for people
    cost: float | None
    tokens: int | None
    since: int = 0  # of an identity's: when its present period began


class Overrun(NamedTuple):
    detail: str


def of_identity(identity_id: str) -> str:
    return f"identity {identity_id}"


def check(limits: Iterable[Limit], estimate: Totals) -> Script[Overrun | Literal["room", "full"]]:
    """While anything is left, a request that is alone may go: its estimate may be far too high."""
    verdict: Literal["room", "full"] = "room"
    for limit in limits:
        cost, tokens = yield from _spent(limit)
        if limit.tokens is not None and tokens >= limit.tokens:
            return Overrun(f"{limit.name} is spent: {tokens} of {limit.tokens} tokens")
        if limit.cost is not None and estimate.cost and cost >= limit.cost - _ROUNDING:
            return Overrun(f"{limit.name} is spent: a cost of {cost:.6g} of {limit.cost:g}")
        [(others, held_cost, held_tokens)] = yield Sql(
            f"""SELECT count(*), coalesce(sum(cost), 0), coalesce(sum(tokens), 0)
                FROM reservations WHERE account = ? AND owner IN ({LIVE_ROUTERS})""",
            (limit.account,),
        )
        tokens, cost = tokens + held_tokens + estimate.tokens, cost + held_cost + estimate.cost
        is_short = limit.tokens is not None and tokens > limit.tokens
        is_short |= limit.cost is not None and estimate.cost > 0 and cost > limit.cost
        verdict = "full" if others and is_short else verdict
    return verdict


def is_overdrawn(limit: Limit) -> Script[bool]:
    cost, tokens = yield from _spent(limit)
    is_over = limit.cost is not None and cost > limit.cost + _ROUNDING
    return is_over or (limit.tokens is not None and tokens > limit.tokens)


def recount(limits: Iterable[Limit]) -> Script[None]:
    """Identities' accounts, from the reports. Never lower: those may not reach back far enough."""
    for limit in limits:
        (cost, tokens), reported = (yield from _spent(limit)), (yield from _reported(limit))
        yield Sql(
            "UPDATE accounts SET cost = ?, tokens = ? WHERE account = ?",
            (max(cost, reported.cost), max(tokens, reported.tokens), limit.account),
        )


def reserve(limits: Iterable[Limit], request_id: str, owner: str, it: Totals) -> Script[None]:
    rows = [(each.account, request_id, owner, it.cost, it.tokens) for each in limits]
    yield SqlValues("INSERT INTO reservations {values}", rows)


def release(reservations: Sequence[Row]) -> Script[None]:
    """Each is an account and a request's id."""
    yield SqlValues("DELETE FROM reservations WHERE account = ? AND request_id = ?", reservations)


def charge(charges: Iterable[tuple[str, Totals]]) -> Script[None]:
    sums: dict[str, Totals] = {}
    for account, totals in charges:
        sums[account] = totals.plus(sums[account]) if account in sums else totals
    yield SqlValues(
        f"""INSERT INTO accounts (account, cost, tokens) {{values}} ON CONFLICT (account)
            DO UPDATE SET {usage.adding("accounts", ["cost", "tokens"])}""",
        [(account, each.cost, each.tokens) for account, each in sums.items()],
    )


def subtasks(account: str) -> Script[tuple[int, int]]:
    """How many a tree has begun, and how many of those a handler has delegated."""
    rows = yield Sql("SELECT subtasks, delegated FROM accounts WHERE account = ?", (account,))
    return (rows[0][0], rows[0][1]) if rows else (0, 0)


def add_subtask(account: str, *, is_delegated: bool) -> Script[None]:
    yield Sql(
        f"""INSERT INTO accounts (account, subtasks, delegated) VALUES (?, 1, ?)
            ON CONFLICT (account)
            DO UPDATE SET {usage.adding("accounts", ["subtasks", "delegated"])}""",
        (account, int(is_delegated)),
    )


def forget_lapsed_reservations() -> Script[None]:
    yield Sql("DELETE FROM reservations WHERE owner NOT IN (SELECT router_id FROM routers)")


def _spent(limit: Limit) -> Script[tuple[float, int]]:
    """A period starts from the reports, so a budget that is set at noon counts the morning."""
    rows = yield Sql("SELECT cost, tokens, since FROM accounts WHERE account = ?", (limit.account,))
    cost, tokens, since = rows[0] if rows else (0.0, 0, 0)
    if since != limit.since:
        reported = yield from _reported(limit)
        cost, tokens = reported.cost, reported.tokens
        yield Sql(
            """INSERT INTO accounts (account, cost, tokens, since) VALUES (?, ?, ?, ?)
               ON CONFLICT (account) DO UPDATE
               SET cost = excluded.cost, tokens = excluded.tokens, since = excluded.since""",
            (limit.account, cost, tokens, limit.since),
        )
    return cost, tokens


def _reported(limit: Limit) -> Script[Totals]:
    who = limit.account.partition(" ")[2]
    found = yield from usage.report(UsageQuery((), limit.since, 2**40, "", who, 1))
    return found[0][1] if found else Totals()
