"""Each router's one lease, on the database's clock, and the signals that others leave for it."""

from collections.abc import Sequence

from agent_reach_router.journal.script import Row, Script, Sql, SqlValues

LIVE_ROUTERS = "SELECT router_id FROM routers WHERE lease_until > unix_now()"


def renew_lease(router_id: str, lease_sec: float) -> Script[None]:
    yield Sql(
        """INSERT INTO routers VALUES (?, unix_now() + ?)
           ON CONFLICT (router_id) DO UPDATE SET lease_until = excluded.lease_until""",
        (router_id, lease_sec),
    )


def shorten_leases(max_sec: float) -> Script[None]:
    """When the clock is put back, a dead router's lease would last for longer by the jump."""
    yield Sql(
        "UPDATE routers SET lease_until = unix_now() + ? WHERE lease_until > unix_now() + ?",
        (max_sec, max_sec),
    )


def forget_the_dead() -> Script[None]:
    """A router that was only frozen still needs its signals when it wakes, so they stay a while."""
    yield Sql("DELETE FROM routers WHERE lease_until < unix_now() - 3600")
    yield Sql("DELETE FROM signals WHERE router_id NOT IN (SELECT router_id FROM routers)")


def give_up_lease(router_id: str) -> Script[None]:
    yield Sql("DELETE FROM routers WHERE router_id = ?", (router_id,))


def signal_owners(told: Sequence[Row]) -> Script[None]:
    """Each row is a task, and the router that has news of it and so needs no signal itself."""
    yield SqlValues(
        """INSERT INTO signals SELECT owner, task_id FROM ({values}) AS told CROSS JOIN tasks
           WHERE task_id = told.column1 AND owner <> told.column2""",
        told,
    )


def has_signals(router_id: str) -> Script[bool]:
    return bool((yield Sql("SELECT 1 FROM signals WHERE router_id = ? LIMIT 1", (router_id,))))


def take_signals(router_id: str) -> Script[set[str]]:
    rows = yield Sql("DELETE FROM signals WHERE router_id = ? RETURNING task_id", (router_id,))
    return {row[0] for row in rows}
